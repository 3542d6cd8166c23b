"""A claim's table: the paper's statistic and our controlled one, each with its interval.

The claims take a run's answers with a row for each image and a column for each seed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from lightning_freq.evaluation.conditions import suited_bands
from lightning_freq.report.page import Figure
from lightning_freq.report.tables import without_empty_columns
from lightning_freq.results.aggregate import clean_key
from lightning_freq.results.run import Run
from lightning_freq.results.statistics import (
    UNKNOWN,
    Estimate,
    exact_interval,
    median,
    paired,
    proportion,
)
from lightning_freq.spectral import Band

PAPERS, CONTROLLED, UNCONTROLLED, PLACEBO = "paper's", "controlled", "uncontrolled", "placebo"
_KINDS = [PAPERS, CONTROLLED, UNCONTROLLED, PLACEBO]
_IN_FINDINGS = {PAPERS: "the paper's statistic", CONTROLLED: "the controlled statistic"}
# For each unit, the factor and the format that a number is shown with.
_UNITS = {
    "points": (100, "+.1f"),
    "%": (100, ".1f"),
    "r": (1, ".2f"),
    "cycles": (1, ".1f"),
    "times": (1, ".2f"),
}
PAPERS_LOW_BAND = "lp30"
MIN_CLASS_IMAGES = 20


@dataclass(frozen=True)
class Row:
    """One estimate. Its methods take outcomes with a row for each image and a column for each
    seed, in which NaN is left out."""

    run: str
    kind: str
    statistic: str
    case: str = ""
    """What tells the rows of one run and statistic apart, such as a band."""
    paper: str = ""
    """The paper's own figure, where its text gives one."""
    note: str = ""
    estimate: Estimate = UNKNOWN
    unit: str = ""
    images: int | None = None
    seeds: int | None = None

    @property
    def is_measured(self) -> bool:
        return not math.isnan(self.estimate.value)

    def top1(self, outcomes: pd.DataFrame) -> Self:
        images, seeds = outcomes.shape
        return replace(self, estimate=proportion(outcomes), unit="%", images=images, seeds=seeds)

    def difference(
        self, first: pd.DataFrame, second: pd.DataFrame, peers: Sequence[pd.DataFrame] = ()
    ) -> Self:
        """Second minus first. With `peers`, the seeds' variance is pooled over those trainings."""
        if (pair := paired(first, second, peers=peers)) is None:
            return self.withheld("No image qualifies.")
        seeds = min(side.dropna(axis=1, how="all").shape[1] for side in (first, second))
        return replace(self, estimate=pair.change, unit="points", images=pair.images, seeds=seeds)

    def ratio(
        self, numerator: pd.DataFrame, denominator: pd.DataFrame, peers: Sequence[pd.DataFrame] = ()
    ) -> Self:
        """The ratio θ of two means. Its interval is that of numerator − θ·denominator, rescaled."""
        pair = paired(denominator, numerator)
        if pair is None or not pair.first > 0:
            return self.withheld("No image qualifies.")
        ratio = pair.second / pair.first
        residual = self.difference(ratio * denominator, numerator, peers)
        estimate = Estimate(*(ratio + end / pair.first for end in residual.estimate))
        return replace(residual, estimate=estimate, unit="%")

    def median_ratio(self, ratios: pd.DataFrame) -> Self:
        if ratios.empty:
            return self.withheld("No image qualifies.")
        images, seeds = ratios.shape
        return replace(self, estimate=median(ratios), unit="times", images=images, seeds=seeds)

    def noting(self, text: str) -> Self:
        return replace(self, note=f"{self.note} {text}".strip())

    def withheld(self, reason: str) -> Self:
        """Without its estimate, if there is a reason why that would not mean what it says."""
        if not reason:
            return self
        return replace(self, estimate=UNKNOWN, unit="", images=None, seeds=None, note=reason)

    def lacking(self, group: str) -> Self:
        return self.withheld(f"Not measured. It takes the study's `{group}` runs.")


def claim(
    name: str, statement: str, method: str, rows: Iterable[Row], runs: Sequence[Run]
) -> Iterator[Figure]:
    """The claim's figure, or none if it has no rows."""
    listed = sorted(rows, key=lambda row: _KINDS.index(row.kind))
    if not listed:
        return
    yield Figure(
        f"claim-{name}",
        statement,
        f"{method} Intervals are 95%, each for its own row. {data_beside_the_papers(runs)}",
        without_empty_columns(pd.DataFrame(map(_cells, listed))),
        numbers=pd.DataFrame(map(_numbers, listed)),
        finding=_finding(statement, listed),
    )


def data_beside_the_papers(runs: Sequence[Run]) -> str:
    height, width = runs[0].info.size
    classes = runs[0].labels.nunique()
    text = "The paper used ImageNet's 1,000 classes at 224×224"
    if (classes, height, width) == (1000, 224, 224):
        return f"{text}, and this data has as many at that size."
    return (
        f"This is not the paper's data. {text}, and this has {classes:,} at {height}×{width}. "
        "A result need not carry over from one to the other."
    )


def _text(row: Row) -> str:
    if not row.is_measured:
        return ""
    factor, pattern = _UNITS[row.unit]
    value, low, high = (format(factor * number, pattern) for number in row.estimate)
    return f"{value} [{low}, {high}]"


def _cells(row: Row) -> dict[str, str]:
    return {
        "kind": row.kind,
        "statistic": row.statistic,
        "run": row.run,
        "case": row.case,
        "estimate [95%]": _text(row),
        "unit": row.unit,
        "paper, ImageNet": row.paper,
        "images": str(row.images or ""),
        "seeds": str(row.seeds or ""),
        "note": row.note,
    }


def _numbers(row: Row) -> dict[str, Any]:
    names = {"kind": row.kind, "statistic": row.statistic, "run": row.run, "case": row.case}
    sizes = {"images": row.images, "seeds": row.seeds}
    return names | row.estimate.columns("value") | sizes | {"paper": row.paper, "note": row.note}


def _finding(statement: str, rows: Sequence[Row]) -> str:
    """The first statistic of each kind in one sentence, and then what that leaves out."""
    alike = defaultdict(list)
    for row in rows:
        if row.is_measured and row.kind in _IN_FINDINGS:
            alike[row.kind, row.statistic].append(row)
    if not alike:
        return ""
    # Only the first sentence opens a page, and the control may point the other way.
    opening: dict[str, str] = {}
    details = []
    for (kind, statistic), own in alike.items():
        own.sort(key=lambda row: row.estimate.value)
        name, least, greatest = f"{_IN_FINDINGS[kind]} ({statistic})", own[0], own[-1]
        if len(own) > 1:
            opening.setdefault(kind, f"{name} is {_text(least)} to {_text(greatest)}{_unit(least)}")
            details.append(f"{name} runs from {_cited(least)} to {_cited(greatest)}.")
        elif kind in opening:
            details.append(f"{name} is {_cited(least)}.")
        else:
            opening[kind] = f"{name} is {_cited(least)}"
    if CONTROLLED not in opening:
        details.append("there is no controlled estimate, and the table says why.")
    # Quoted, and with an estimate in its sentence, so that nobody takes the claim for a finding.
    first = f"For “{statement}”, {', and '.join(opening.values())}."
    return " ".join([first, *(text[0].upper() + text[1:] for text in details)])


def _unit(row: Row) -> str:
    return {"r": "", "%": "%"}.get(row.unit, f" {row.unit}")


def _cited(row: Row) -> str:
    return f"{_text(row)}{_unit(row)} for {', '.join(filter(None, [row.run, row.case]))}"


def right_through(run: Run, band: str) -> pd.DataFrame:
    """1 or 0, and no rows for a band that was not measured."""
    return run.correct(clean_key(band))


def right_under(run: Run, attack: str, attack_band: str, **more: Any) -> pd.DataFrame:
    """Under an attack on the model's own input. By default, after its filter and at the least ε."""
    wanted = {"attack_band": attack_band, "placement": "filter_first"} | more
    return run.correct(run.key(run.info.band, attack, **wanted))


def clean_column(run: Run, band: str, column: str) -> pd.DataFrame:
    return run.per_image(clean_key(band), column)


def has_column(run: Run, column: str) -> bool:
    return all(column in one.record_columns for one in run.seeds.values())


def mean(outcomes: pd.DataFrame) -> float:
    return float(outcomes.mean(axis=1).mean())


def names(*groups: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(run.name for group in groups for run in group))


def named(group: Sequence[Run], name: str) -> Run | None:
    return next((run for run in group if run.name == name), None)


def standard_model(group: Sequence[Run]) -> Run | None:
    return next((run for run in group if run.info.band == "full"), None)


def papers_low_band(run: Run) -> str:
    """`lp30` if the run has measured it, and otherwise what suits the size of its images."""
    if PAPERS_LOW_BAND in set(run.clean["band"]):
        return PAPERS_LOW_BAND
    return str(next(iter(suited_bands([PAPERS_LOW_BAND], run.info.size)), PAPERS_LOW_BAND))


def bins(band: str, run: Run) -> int:
    return round(Band.parse(band).bins(*run.info.size))


def only_guesses(run: Run, band: str) -> str:
    """A sentence that says so if the model may only be guessing through this band, or else "".

    A model that sees nothing is still right on the class that it always names, and no attack can
    move it. Its placebo is the same answers shuffled among the images, which are right as often.
    """
    outcomes = right_through(run, band)
    labels, answers = (
        clean_column(run, band, column).stack().value_counts(normalize=True)
        for column in ("label", "prediction")
    )
    accuracy, shuffled = mean(outcomes), (labels * answers).sum()
    least, _ = exact_interval(accuracy * len(outcomes), len(outcomes))
    if least > shuffled:
        return ""
    return (
        f"Through {band}, {run.name} may only be guessing: {accuracy:.1%} of {len(outcomes):,} "
        f"images are right, and {shuffled:.1%} with its answers shuffled."
    )
