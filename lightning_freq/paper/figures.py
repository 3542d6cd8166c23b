"""The paper's own statistics. They describe the data, and `studies.verdicts` judges the claims."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd
from scipy import stats

from lightning_freq.paper.verdicts.information import is_ring
from lightning_freq.paper.verdicts.outcomes import (
    BLANK,
    bins,
    by_seed,
    named,
    papers_low_band,
    right,
    right_through,
)
from lightning_freq.report.page import Figure
from lightning_freq.report.tables import formatted, per_cent, with_interval
from lightning_freq.results.aggregate import paired_columns
from lightning_freq.results.keys import sorted_bands
from lightning_freq.results.result import Result
from lightning_freq.results.statistics import LEVEL, Estimate, holm
from lightning_freq.spectral import Band

MIN_CLASS_IMAGES, MIN_CLASSES = 20, 5


def class_correlations(runs: Sequence[Result]) -> Iterator[Figure]:
    """Pearson's r with Fisher's interval. Resampling images would add noise, and so shrink r."""
    standard = next((run for run in runs if run.info.band == "full"), None)
    rows = []
    for run in filter(is_ring, runs) if standard else ():
        table = pd.concat(map(_class_accuracies, (run, standard or run)), axis=1, join="inner")
        if len(table) >= MIN_CLASSES and table.nunique().min() > 1:
            found = stats.pearsonr(*table.to_numpy().T)
            estimate = Estimate(found.statistic, *found.confidence_interval(LEVEL))
            rows.append({"run": run.name, "classes": len(table)} | estimate.columns("r"))
    if rows:
        numbers = pd.DataFrame(rows)
        cells = [f"{row['r']:.2f} [{row['r_low']:.2f}, {row['r_high']:.2f}]" for row in rows]
        yield Figure(
            "paper-1",
            "The paper's statistic for claim 1: do bands agree on which classes are easy?",
            "The correlation of each ring's accuracy by class with the standard model's, over the "
            f"classes of {MIN_CLASS_IMAGES} images or more. Its interval covers classes.",
            numbers[["run", "classes"]].assign(**{"r [95%]": cells}),
            numbers=numbers,
        )


def changed_predictions(runs: Sequence[Result], controls: Sequence[Result]) -> Iterator[Figure]:
    rows = [_where_predictions_differ(run, papers_low_band(run)) for run in runs]
    rows += [_where_predictions_differ(run, BLANK) for run in controls]
    return _described(
        "3",
        "The paper's statistic for claim 3: who is right when a filter changes the prediction?",
        "This decides nothing, since it never looks at what the high frequencies say. The placebo "
        f"{BLANK}, a blank image, scores too.",
        ("filtered", "unfiltered"),
        rows,
    )


def transferred_attack(views: Sequence[Result]) -> Iterator[Figure]:
    rows = []
    for run in views:
        low, chosen = papers_low_band(run), classified_by_low_frequencies(run)
        full, filtered = (
            right(run, run.key(band, "fpgd", attack_band="full", placement="filter_last"))
            for band in ("full", low)
        )
        rows.append({"run": run.name, "band": low} | _among(chosen, full, filtered))
    return _described(
        "4",
        "The paper's statistic for claim 4: an attack that ignores the filter",
        "One F-PGD attack on all frequencies, seen without and with a filter, on images that are "
        "right both ways when clean. This decides nothing: the filter discards most of the "
        "attack's energy, so it measures transfer and not robustness.",
        ("unfiltered", "filtered"),
        rows,
    )


def rings_of_one_width(attacked: Sequence[Result], views: Sequence[Result]) -> Iterator[Figure]:
    rows = []
    for run in attacked:
        rings = sorted_bands(b for b in run.attacked["attack_band"] if Band.parse(b).kind == "bp")
        if (filtered := named(views, run.name)) is None or not rings:
            continue
        chosen = classified_by_low_frequencies(filtered)
        lowest, *others = (
            right(run, run.key(run.info.band, "fpgd_l", attack_band=ring, placement="filter_first"))
            for ring in rings
        )
        rows += [
            {"run": run.name, "band": f"{ring} ({bins(ring, run):,} bins)"}
            | _among(chosen, lowest, survivors)
            for ring, survivors in zip(rings[1:], others, strict=True)
        ]
    return _described(
        "rings",
        "The paper's statistic for F-PGD-L: rings of one width",
        "Top-1 under F-PGD-L in the lowest ring and in each other one, on the images that low "
        "frequencies classify. This decides nothing, since an outer ring holds many more bins.",
        ("lowest ring", "this ring"),
        rows,
    )


def classified_by_low_frequencies(run: Result) -> pd.DataFrame:
    """For each seed, whether an image is right both unfiltered and through the paper's low band."""
    return right_through(run, papers_low_band(run)) * right_through(run, "full") == 1


def _class_accuracies(run: Result) -> pd.Series:
    classes = right_through(run, run.info.band).mean(axis=1).groupby(run.labels)
    return classes.mean()[classes.size() >= MIN_CLASS_IMAGES]


def _where_predictions_differ(run: Result, band: str) -> dict[str, Any]:
    def predictions(one: Result, band: str) -> pd.Series:
        return one.select(["prediction"], band=band, attack="none")["prediction"]

    filtered, full = (by_seed(run, partial(predictions, band=name)) for name in (band, "full"))
    differs = (filtered - full).abs() > 0
    outcomes = right_through(run, band), right_through(run, "full")
    return {"run": run.name, "band": band} | _among(differs, *outcomes)


def _among(chosen: pd.DataFrame, first: pd.DataFrame, second: pd.DataFrame) -> dict[str, float]:
    return paired_columns(*(side.where(chosen) for side in (first, second)))


def _described(
    name: str, title: str, caption: str, sides: tuple[str, str], rows: Iterable[dict[str, Any]]
) -> Iterator[Figure]:
    numbers = pd.DataFrame(row for row in rows if "change" in row)
    if not len(numbers):
        return
    numbers["p_holm"] = holm(numbers["p_value"])
    columns = {
        f"{sides[0]} %": per_cent(numbers["first_top1"]),
        f"{sides[1]} %": per_cent(numbers["second_top1"]),
        "difference [95%]": with_interval(numbers, "change", "+"),
        "p (Holm)": formatted(numbers["p_holm"], "{:.2g}"),
    }
    table = numbers[["run", "band", "images"]].assign(**columns)
    yield Figure(f"paper-{name}", title, caption, table, numbers=numbers)
