"""A run's outcomes as verdicts take them: a row for each image and a column for each seed."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from lightning_freq.evaluation.conditions import suited_bands
from lightning_freq.paper.verdicts.thresholds import MAX_LUCK
from lightning_freq.results.aggregate import clean_key
from lightning_freq.results.keys import CLEAN, Key
from lightning_freq.results.result import Result
from lightning_freq.results.statistics import exact_interval
from lightning_freq.spectral import Band

PAPERS_LOW_BAND, BLANK = "lp30", "lp1"


def by_seed(run: Result, measure: Callable[[Result], pd.Series]) -> pd.DataFrame:
    return pd.DataFrame({seed: measure(one).astype(float) for seed, one in run.seeds.items()})


def right(run: Result, key: Key | None) -> pd.DataFrame:
    """1 or 0, and no rows for a condition that was not measured."""
    return by_seed(run, lambda one: one.correct(key))


def right_through(run: Result, band: str) -> pd.DataFrame:
    return right(run, clean_key(band))


def mean(outcomes: pd.DataFrame) -> float:
    return float(outcomes.mean(axis=1).mean())


def names(*groups: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(run.name for group in groups for run in group))


def named(group: Sequence[Result], name: str) -> Result | None:
    return next((run for run in group if run.name == name), None)


def papers_low_band(run: Result) -> str:
    """`lp30` if the run has measured it, and otherwise what suits the size of its images."""
    if PAPERS_LOW_BAND in set(run.clean["band"]):
        return PAPERS_LOW_BAND
    return str(next(iter(suited_bands([PAPERS_LOW_BAND], run.info.size)), PAPERS_LOW_BAND))


def bins(band: str, run: Result) -> int:
    return round(Band.parse(band).bins(*run.info.size))


class Skill(NamedTuple):
    """A model's accuracy beside its placebo: the same answers, shuffled among the images.

    A blank image, or noise, gets some class right by always naming it. Shuffling changes nothing
    for such answers, whatever the classes' sizes.
    """

    images: int
    accuracy: float
    shuffled: float

    @property
    def luck(self) -> float:
        """The share of the right answers that are guesses, if an answer is known or guessed."""
        return _luck(self.accuracy, self.shuffled)

    @property
    def shows_the_class(self) -> bool:
        least, _ = exact_interval(self.accuracy * self.images, self.images)
        return _luck(float(least), self.shuffled) <= MAX_LUCK

    def flaw(self, what: str) -> str:
        if self.shows_the_class:
            return ""
        return (
            f"{what} is not clearly better than guessing: {self.accuracy:.1%} of {self.images:,} "
            f"images are right, and {self.shuffled:.1%} with the answers shuffled."
        )


def skill(run: Result, band: str) -> Skill:
    answers = pd.concat(
        one.select(["label", "prediction"], band=band, family=CLEAN) for one in run.seeds.values()
    )
    labels, predictions = (answers[c].value_counts(normalize=True) for c in ("label", "prediction"))
    return Skill(answers.index.nunique(), answers["correct"].mean(), (labels * predictions).sum())


def _luck(accuracy: float, shuffled: float) -> float:
    if not accuracy > shuffled:
        return 1.0
    return (1 - accuracy) * shuffled / ((1 - shuffled) * accuracy)
