"""A run's answers as the claims take them: a row for each image and a column for each seed."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from lightning_freq.evaluation.conditions import suited_bands
from lightning_freq.results.aggregate import clean_key
from lightning_freq.results.run import Run
from lightning_freq.results.statistics import exact_interval
from lightning_freq.spectral import Band

PAPERS_LOW_BAND = "lp30"
MIN_CLASS_IMAGES = 20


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
