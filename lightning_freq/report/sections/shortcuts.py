"""The table of shortcuts, the rates beside their controls, and the maps with example images."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
from PIL import Image

from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.results.classes import class_names
from lightning_freq.results.keys import SHORTCUTS
from lightning_freq.results.result import Result
from lightning_freq.results.shortcuts import CONTROLS, SHORTCUT, shortcut_table
from lightning_freq.spectral import Band

_MAX_CLASSES = 12
_TILE, _GAP = 128, 8
_HEADINGS = ("map", "its image", "through the map", "another class", "through the map")


def shortcut_figures(runs: Sequence[Result]) -> Iterator[Figure]:
    for place, run in enumerate(runs, 1):
        if (rates := run.shortcuts).empty:
            continue
        suffix, of_run = (f"-{place}", f": {run.name}") if len(runs) > 1 else ("", "")
        yield _summary(rates, f"summary-shortcuts{suffix}", f"Shortcuts{of_run}")
        for key, table in rates.groupby(["band", "percent"], sort=False):
            band, percent = key
            on_band = [str(band)] * (rates["band"].nunique() > 1)
            name = "-".join([f"{percent:g}{suffix}", *on_band])
            title = " on ".join([f"maps of {percent:g}% of the bins", *on_band]) + of_run
            shown = _most_telling(table)
            yield _rates(shown, f"shortcut-rates-{name}", f"Rates through {title}")
            yield _gallery(run, shown, f"shortcut-maps-{name}", title[0].upper() + title[1:])


def _most_telling(table: pd.DataFrame) -> pd.DataFrame:
    """Shortcuts first, and then by false-positive rate."""
    ranked = table.assign(flagged=table["verdict"] == SHORTCUT)
    order = ranked.sort_values(["flagged", "fpr"], ascending=False, kind="stable").index
    return table.loc[order[:_MAX_CLASSES]]


def _summary(rates: pd.DataFrame, name: str, title: str) -> Figure:
    return Figure(
        name,
        title,
        "Images that the search did not see are filtered to a class's map. TPR is the share of "
        "its own images that then get its label, and FPR that of all other images. Each control "
        "gives TPR / FPR in per cent. A shortcut has a TPR of at least 50% and an FPR above "
        "chance and above every control's, by the 95% intervals. Collapse means that a control "
        "has as high an FPR, so the answer does not come from this map. The last column names "
        "the map's file in the run's folder masks/.",
        shortcut_table(rates),
        numbers=rates,
    )


def _rates(shown: pd.DataFrame, name: str, title: str) -> Figure:
    views = {"": "its map"} | {f"_{control}": words for control, words in CONTROLS.items()}
    table = pd.concat(
        shown[["class"]].assign(
            through=words,
            rate=f"{kind}-positive rate",
            **{f"share{end}": shown[f"{rate}{view}{end}"] for end in ("", "_low", "_high")},
        )
        for rate, kind in (("tpr", "true"), ("fpr", "false"))
        for view, words in views.items()
    )
    return Figure(
        name,
        title,
        "How often a class is the answer, with 95% intervals: for its own images, and for the "
        f"others. A shortcut's map stands high in both. At most {_MAX_CLASSES} classes are shown, "
        "shortcuts first and then by false-positive rate.",
        table,
        charts.dots(table, "class", "share", colour="through", facet="rate"),
    )


def _gallery(run: Result, shown: pd.DataFrame, name: str, title: str) -> Figure:
    columns = ["variant", "label", "prediction", "example"]
    wanted = {"band": shown["band"].iloc[0], "variant": shown["variant"].tolist()}
    examples = run.select(columns, family=SHORTCUTS, attack="map", **wanted)
    examples = examples[examples["example"].notna()]
    tiles: list[dict[str, Any]] = []
    for row in shown.to_dict("records"):
        mask = np.fft.fftshift(Band.parse(row["map"]).mask(*run.info.size).numpy())
        cells = {0: (Image.fromarray(mask), row["verdict"])}
        for example in examples[examples["variant"] == row["variant"]].to_dict("records"):
            pair = Image.open(io.BytesIO(example["example"]))
            half, column = pair.width // 2, 1 if example["label"] == row["label"] else 3
            truth, answer = class_names([example["label"], example["prediction"]], run.info)
            cells[column] = pair.crop((0, 0, half, pair.height)), truth
            cells[column + 1] = pair.crop((half, 0, 2 * half, pair.height)), f"answer: {answer}"
        tiles += [
            {"class": row["class"], "column": column, "url": _url(picture), "note": note}
            for column, (picture, note) in cells.items()
        ]
    return Figure(
        name,
        title,
        "Each class's map, with frequency 0 at the centre and the kept bins in white. The "
        "examples are the first unseen image of the class and of another, not chosen by their "
        "answers. Filtered images are stretched to full contrast.",
        shown[["class", "map", "verdict", "tpr", "fpr"]],
        _sheet(pd.DataFrame(tiles)),
    )


def _sheet(tiles: pd.DataFrame) -> charts.Chart:
    """A chart and not a picture, so that it is exported and logged as the others are."""
    plain: dict[str, Any] = {"title": None, "ticks": False, "domain": False}
    across = alt.Axis(orient="top", labelAngle=0, labelExpr=f"{[*_HEADINGS]}[datum.value]", **plain)
    base = alt.Chart(tiles).encode(
        alt.X("column:O", axis=across), alt.Y("class:N", sort=None, axis=alt.Axis(**plain))
    )
    pictures = base.mark_image(width=_TILE, height=_TILE, aria=False).encode(url="url:N")
    notes = base.mark_text(dy=_TILE // 2 + _GAP, limit=_TILE, fontSize=11).encode(text="note:N")
    steps = {"width": alt.Step(_TILE + _GAP), "height": alt.Step(_TILE + 4 * _GAP)}
    return (pictures + notes).properties(**steps)


def _url(picture: Image.Image) -> str:
    """Enlarged without smoothing, so that single bins stay sharp."""
    scale = -(-_TILE // max(picture.size))
    enlarged = picture.resize(
        (scale * picture.width, scale * picture.height), Image.Resampling.NEAREST
    )
    file = io.BytesIO()
    enlarged.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
