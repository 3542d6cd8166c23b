"""Any number of runs, each set against the first on the images that the two share."""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.figures import stacked
from lightning_freq.report.tables import (
    condition_columns,
    formatted,
    per_cent,
    with_interval,
    without_empty_columns,
)
from lightning_freq.results.aggregate import TOP1, clean_key, paired_columns
from lightning_freq.results.classes import class_names
from lightning_freq.results.keys import KEY, SINUSOID, keys_of
from lightning_freq.results.result import Result
from lightning_freq.results.statistics import holm

_COLUMNS = [
    *("run", "reference", *KEY, "on_own_bands", "note", "images", "first_top1", "second_top1"),
    *("change", "change_low", "change_high", "p_value"),
]


def standard_first(runs: Sequence[Result]) -> list[Result]:
    """With the first run that was trained on all frequencies in front, as the reference."""
    standard = next((run for run in runs if run.info.band == "full"), runs[0])
    return [standard, *(run for run in runs if run is not standard)]


def shared_images(first: Result, second: Result) -> tuple[int, bool]:
    """How many images have the same id in both, and whether they also have the same class."""
    ours, theirs = first.labels.align(second.labels, join="inner")
    return len(ours), class_names(ours, first.info) == class_names(theirs, second.info)


def compare(runs: Sequence[Result]) -> pd.DataFrame:
    """A row for each later run on its own band, and under each condition that the first shares."""
    first, rows = runs[0], []
    notes = dict(zip(keys_of(first.results), first.results["note"], strict=True))
    for run in runs[1:]:
        own = clean_key(first.info.band), clean_key(run.info.band)
        pairs = [(k, k) for k in keys_of(run.results) if k in notes and k.family != SINUSOID]
        for ours, theirs in dict.fromkeys([own, *pairs]):
            if columns := paired_columns(first.correct(ours), run.correct(theirs)):
                band = " / ".join(dict.fromkeys([ours.band, theirs.band]))
                row = {"run": run.name, "reference": first.name, **ours._asdict(), "band": band}
                row |= {"on_own_bands": (ours, theirs) == own, "note": notes.get(ours, "")}
                rows.append(row | columns)
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.assign(p_holm=holm(table["p_value"]))


def comparison_table(table: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "second": table["run"] if table["run"].nunique() > 1 else "",
        **condition_columns(table),
        "images": table["images"],
        "first %": per_cent(table["first_top1"]),
        "second %": per_cent(table["second_top1"]),
        "second − first [95%]": with_interval(table, "change", "+"),
        "p": formatted(table["p_value"], "{:.2g}"),
        "Holm p": formatted(table["p_holm"], "{:.2g}"),
        "note": table["note"],
    }
    return without_empty_columns(pd.DataFrame(columns))


def comparison_figures(runs: Sequence[Result], table: pd.DataFrame) -> Iterator[Figure]:
    if len(runs) < 2:
        return
    own = stacked(runs, lambda run: run.clean[run.clean["band"] == run.info.band][["band", *TOP1]])
    yield Figure(
        "runs",
        "Each run on its training band",
        "Top-1 on clean images, with 95% intervals. Two intervals can overlap where a paired test "
        "still tells the runs apart.",
        own,
        charts.ranking(own, "run"),
    )
    if len(table):
        second = f', and the second is "{runs[1].name}"' if len(runs) == 2 else ""
        yield Figure(
            "comparison",
            f"Each run against {runs[0].name}",
            f'The first run is "{runs[0].name}"{second}. Differences are in points, paired on the '
            "images that both runs saw. Two bands in a row mean that each model sees its own. p is "
            "from McNemar's test, or covers seeds too where there are several. Holm's p allows "
            "for the number of rows: trust a difference where it is under 0.05.",
            comparison_table(table),
            numbers=table,
        )
