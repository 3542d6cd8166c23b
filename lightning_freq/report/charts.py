"""The kinds of chart that every figure is made of, in one style."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import pandas as pd

Chart = Any

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000", "#999999"]
MAX_COLOURS = len(_COLOURS)
_TITLES = {
    "top1": "top-1 accuracy",
    "change": "change in top-1 (points)",
    "radius": "radius (cycles per image)",
    "budget": "ε (grey levels of 255)",
    "l2_budget": "ε (L2 norm, for pixels in [0, 1])",
    "bins_kept": "share of frequency bins kept",
    "band": "input band",
    "ky": "vertical frequency (cycles per image)",
    "kx": "horizontal frequency (cycles per image)",
}
_FRACTIONS = ("top1", "bins_kept", "share", "error", "precision", "change", "relative_change")
_WIDTH, _FACET_WIDTH, _HEIGHT, _COLUMNS = 520, 280, 240, 3


def lines(
    table: pd.DataFrame,
    x: str,
    y: str = "top1",
    *,
    colour: str | None = None,
    facet: str | None = None,
    log: Sequence[str] = (),
    points: bool = True,
    steps: bool = False,
) -> Chart:
    """Lines over a number, each in its 95% interval where the table has one.

    With `steps`, a value holds until the next one.
    """
    path: Any = "step-after" if steps else "linear"
    whole = {"tickMinStep": 1} if pd.api.types.is_integer_dtype(table[x]) else {}
    across = alt.X(**_number(x, log, tickCount=6, labelFlush=False, **whole))
    base = alt.Chart().encode(across, *_colour(table, colour))
    layers = [base.mark_line(strokeWidth=1.8, interpolate=path).encode(alt.Y(**_number(y, log)))]
    if f"{y}_low" in table:
        layers.insert(0, base.mark_area(opacity=0.13, interpolate=path).encode(*_interval(y)))
    marks = base.mark_point(filled=True, size=45, opacity=int(points))
    marks = marks.encode(alt.Y(**_number(y, log)), tooltip=_tooltip(table))
    layers.append(marks.encode(*_shape(table, colour)) if points else marks)
    return _assemble(layers, table, facet, _FACET_WIDTH if facet else _WIDTH)


def dots(
    table: pd.DataFrame,
    x: str,
    y: str = "top1",
    *,
    colour: str | None = None,
    facet: str | None = None,
    x_title: str | None = None,
) -> Chart:
    """A fraction with its 95% interval, side by side for each value of `x`.

    A `change` gets a line at zero.
    """
    axis = alt.Axis(labelAngle=-35, title=x_title or _title(x))
    base = alt.Chart().encode(alt.X(**_category(table, x), axis=axis))
    if colour:
        order = _order(table, colour)
        base = base.encode(*_colour(table, colour), alt.XOffset(f"{colour}:N", sort=order))
    marks = base.mark_point(filled=True, size=55, opacity=1).encode(
        alt.Y(**_number(y)), *_shape(table, colour), tooltip=_tooltip(table)
    )
    per_value = 24 + 9 * (table[colour].nunique() if colour else 1)
    width = max(_FACET_WIDTH if facet else _WIDTH, per_value * table[x].nunique())
    layers = [base.mark_rule().encode(*_interval(y)), marks]
    if y == "change":
        layers.insert(0, alt.Chart().mark_rule(color="#999999").encode(y=alt.datum(0)))
    return _assemble(layers, table, facet, width)


def ranking(table: pd.DataFrame, y: str) -> Chart:
    """Top-1 with its 95% interval, in a row for each value of `y`, with the best on top."""
    table = table.sort_values("top1", ascending=False, kind="stable")
    base = alt.Chart().encode(alt.Y(**_category(table, y)).title(None), *_colour(table, None))
    bars = base.mark_rule().encode(alt.X("top1_low:Q", title=_title("top1")), alt.X2("top1_high:Q"))
    marks = base.mark_point(filled=True, size=55, opacity=1)
    marks = marks.encode(alt.X(**_number("top1")), tooltip=_tooltip(table))
    return _assemble([bars, marks], table, None, _WIDTH, 22 * len(table))


def matrix(
    table: pd.DataFrame,
    x: str,
    y: str,
    value: str = "top1",
    *,
    facet: str | None = None,
    labelled: bool = True,
    x_ticks: Sequence[int] = (),
) -> Chart:
    """A grid of fractions. A cell with a `note` gets a star, and a `collapsed` one a dagger."""
    across = alt.Axis(labelAngle=-45, labelOverlap=not labelled)
    base = alt.Chart().encode(
        alt.X(
            **_category(table, x),
            axis=alt.Axis(values=list(x_ticks), labelAngle=0) if x_ticks else across,
        ),
        alt.Y(**_category(table, y), axis=alt.Axis(labelOverlap=not labelled)),
        tooltip=_tooltip(table),
    )
    scale = alt.Scale(scheme="viridis", domain=[0, 1], clamp=True)
    shade = alt.Color(f"{value}:Q", scale=scale, title=_title(value), legend=alt.Legend(format="%"))
    layers = [base.mark_rect().encode(shade)]
    if labelled:
        ink = alt.when(alt.datum[value] > 0.55).then(alt.value("black"))
        text = base.transform_calculate(
            cell=f"format(100 * datum.{value}, '.0f') + (datum.note ? '*' : '')"
            " + (datum.collapsed ? '†' : '')"
        ).mark_text(fontSize=11)
        layers.append(text.encode(text="cell:N", color=ink.otherwise(alt.value("white"))))
    columns, rows = table[x].nunique(), table[y].nunique()
    side = _FACET_WIDTH - 20
    width, height = (36 * columns, 24 * rows) if labelled else (side, min(side, 32 * rows))
    return _assemble(layers, table, facet, width, height)


def specification(chart: Chart) -> dict[str, Any]:
    """The chart as Vega-Lite, with its data inside."""
    styled = (
        chart.configure(font="Helvetica, Arial, Liberation Sans, sans-serif")
        .configure_axis(labelFontSize=12, titleFontSize=13, gridColor="#eee", labelLimit=260)
        .configure_legend(labelFontSize=12, titleFontSize=13, labelLimit=340, symbolOpacity=1)
        .configure_header(labelFontSize=13, labelFontWeight="bold", labelLimit=340)
        .configure_view(stroke=None)
    )
    with alt.data_transformers.enable("default", max_rows=None):
        return dict(styled.to_dict(validate=False))


def _assemble(
    layers: list[Chart], table: pd.DataFrame, facet: str | None, width: int, height: int = _HEIGHT
) -> Chart:
    chart = alt.layer(*layers, data=table).properties(width=width, height=height)
    if facet is None:
        return chart
    panels = alt.Facet(f"{facet}:N", sort=_order(table, facet), title=None)
    return chart.facet(panels, columns=max(1, min(_COLUMNS, 1000 // width))).resolve_axis(
        x="independent"
    )


def _title(column: str) -> str:
    return _TITLES.get(column, column.replace("_", " "))


def _order(table: pd.DataFrame, column: str) -> list[Any]:
    return table[column].drop_duplicates().tolist()


def _category(table: pd.DataFrame, column: str) -> dict[str, Any]:
    return {"shorthand": f"{column}:O", "sort": _order(table, column), "title": _title(column)}


def _number(column: str, log: Sequence[str] = (), **axis: Any) -> dict[str, Any]:
    scale: dict[str, Any] = {"domain": [0, 1]} if column == "top1" else {"zero": column != "epoch"}
    if column in _FRACTIONS:
        axis["format"] = "~%"
    if column == "change":
        axis["labelExpr"] = "format(100 * datum.value, '~f')"
    if column in log:
        scale, axis["tickCount"] = {"type": "log"}, 4
    return {"shorthand": f"{column}:Q", "title": _title(column), "scale": scale, "axis": axis}


def _interval(y: str) -> tuple[Any, Any]:
    return alt.Y(f"{y}_low:Q", title=_title(y)), alt.Y2(f"{y}_high:Q")


def _colour(table: pd.DataFrame, column: str | None) -> list[Any]:
    if column is None:
        return [alt.ColorValue(_COLOURS[0])]
    order = _order(table, column)
    palette: dict[str, Any] = (
        {"range": _COLOURS} if len(order) <= len(_COLOURS) else {"scheme": "viridis"}
    )
    return [alt.Color(f"{column}:N", scale={"domain": order, **palette}, title=_title(column))]


def _shape(table: pd.DataFrame, column: str | None) -> list[Any]:
    """Shapes repeat the colours, for print in grey."""
    if column is None:
        return []
    return [alt.Shape(f"{column}:N", scale={"domain": _order(table, column)}, title=_title(column))]


def _tooltip(table: pd.DataFrame) -> Any:
    fields = []
    for column in map(str, table):
        if not pd.api.types.is_any_real_numeric_dtype(table[column]):
            fields.append(alt.Tooltip(f"{column}:N", title=_title(column)))
        else:
            pattern = ".1%" if column.startswith(_FRACTIONS) else ",.6~g"
            fields.append(alt.Tooltip(f"{column}:Q", title=_title(column), format=pattern))
    return fields
