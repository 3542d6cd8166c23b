"""A page of figures: written as one offline HTML file, or exported for a paper."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import altair as alt
import jinja2
import pandas as pd
import vl_convert

from lightning_freq.reporting.charts import Chart, specification
from lightning_freq.reporting.tables import is_numeric, to_latex, write_csv
from lightning_freq.store.files import replacing, write_text

_VEGA_LITE = ".".join(alt.VEGALITE_VERSION.split(".")[:2])
_PRINT_DPI = 300


@dataclass(frozen=True)
class Figure:
    """A chart with the numbers behind it, a picture, or else a table. With none, just its words."""

    name: str
    title: str
    caption: str
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    chart: Chart = None
    picture: Path | None = None


@dataclass(frozen=True)
class Page:
    title: str
    facts: Mapping[str, str]
    warnings: Sequence[str]
    figures: Sequence[Figure]

    def write(self, path: Path) -> None:
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, ""), autoescape=True
        )
        html = templates.get_template("page.html").render(
            page=self,
            figures=[_view(figure) for figure in self.figures],
            vega=_vega_script(),
        )
        write_text(path, html)

    def export(self, folder: Path) -> None:
        """Each chart as PDF, SVG and PNG, each table as LaTeX, and the numbers of both as CSV."""
        for figure in self.figures:
            if not len(figure.table):
                continue
            write_csv(figure.table, folder / f"{figure.name}.csv")
            if figure.chart is None:
                write_text(folder / f"{figure.name}.tex", to_latex(figure.table))
                continue
            chart = specification(figure.chart)
            for suffix, content in (
                ("svg", vl_convert.vegalite_to_svg(chart, _VEGA_LITE).encode()),
                ("pdf", vl_convert.vegalite_to_pdf(chart, _VEGA_LITE)),
                ("png", to_png(figure.chart, _PRINT_DPI)),
            ):
                with replacing(folder / f"{figure.name}.{suffix}") as file:
                    file.write(content)


def to_png(chart: Chart, dpi: int) -> bytes:
    return vl_convert.vegalite_to_png(specification(chart), _VEGA_LITE, ppi=dpi)


@cache
def _vega_script() -> str:
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;", _VEGA_LITE)


def _view(figure: Figure) -> dict[str, Any]:
    view: dict[str, Any] = {"name": figure.name, "title": figure.title, "caption": figure.caption}
    if figure.chart is not None:
        view["chart"] = specification(figure.chart)
    elif figure.picture is not None:
        view["picture"] = base64.b64encode(figure.picture.read_bytes()).decode()
    elif len(table := figure.table) > 0:
        view["columns"] = [(name, is_numeric(table[name])) for name in table]
        view["rows"] = table.astype(str).to_numpy().tolist()
    return view
