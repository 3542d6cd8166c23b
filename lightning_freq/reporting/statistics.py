"""Intervals and paired tests. They cover the choice of images, not of training seeds."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

LEVEL = 0.95
_Z = float(stats.norm.ppf((1 + LEVEL) / 2))


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def exact_interval(successes: Any, trials: Any) -> tuple[Any, Any]:
    """The Clopper–Pearson interval of a proportion, for numbers or arrays of them."""
    tail, failures = (1 - LEVEL) / 2, trials - successes
    low = np.where(successes > 0, stats.beta.ppf(tail, successes, failures + 1), 0.0)
    high = np.where(failures > 0, stats.beta.isf(tail, successes + 1, failures), 1.0)
    return low, high


def proportion(outcomes: pd.Series) -> Estimate:
    low, high = exact_interval(int(outcomes.sum()), len(outcomes))
    return Estimate(float(outcomes.mean()), float(low), float(high))


class Paired(NamedTuple):
    images: int
    first: float
    second: float
    change: Estimate
    """Second minus first, with Agresti and Min's interval."""
    p_value: float
    """McNemar's exact test."""


def paired(first: pd.Series, second: pd.Series) -> Paired | None:
    """Compare two series of right-or-wrong, indexed by image, on the images that they share."""
    first, second = first.align(second, join="inner")
    images = len(first)
    if not images:
        return None
    gained, lost = int((second & ~first).sum()), int((first & ~second).sum())
    centre, padded = (gained - lost) / (images + 2), images + 2
    margin = _Z * np.sqrt(gained + lost + 1 - (gained - lost) ** 2 / padded) / padded
    change = (gained - lost) / images
    low, high = min(change, max(-1, centre - margin)), max(change, min(1, centre + margin))
    return Paired(
        images,
        float(first.mean()),
        float(second.mean()),
        Estimate(change, float(low), float(high)),
        float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0,
    )
