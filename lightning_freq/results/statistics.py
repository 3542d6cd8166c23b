"""Intervals and paired tests, over the choice of images and, where there are several, of seeds.

Images and seeds each give a margin at the stated level, and the two add as squares. The seeds'
margin is Student's, so that it holds for as few as two. Both contain the noise of one seed on one
image, which makes the sum a little wide.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy import optimize, stats

LEVEL = 0.95
_LEAST_P = 1e-12

Correct: TypeAlias = pd.Series | pd.DataFrame
"""Right or wrong, indexed by image. With seeds, a column for each, and NaN where it saw nothing."""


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


def seed_interval(mean: Any, deviation: Any, seeds: Any, images: Any) -> tuple[Any, Any]:
    """The interval of a proportion's mean over seeds, from its deviation among them."""
    low, high = exact_interval(mean * images, images)
    margin = np.nan_to_num(stats.t.isf((1 - LEVEL) / 2, seeds - 1) * deviation / np.sqrt(seeds))
    below, above = np.hypot(mean - low, margin), np.hypot(high - mean, margin)
    return np.maximum(0, mean - below), np.minimum(1, mean + above)


def proportion(outcomes: Correct) -> Estimate:
    if isinstance(outcomes, pd.Series):
        low, high = exact_interval(int(outcomes.sum()), len(outcomes))
        return Estimate(float(outcomes.mean()), float(low), float(high))
    means = outcomes.mean()
    low, high = seed_interval(means.mean(), means.std(), len(means), outcomes.count().min())
    return Estimate(float(means.mean()), float(low), float(high))


class Paired(NamedTuple):
    images: int
    first: float
    second: float
    change: Estimate
    """Second minus first. The images' margin is Agresti and Min's."""
    p_value: float
    """McNemar's exact test or, with seeds, the level at which the interval reaches zero."""


def paired(first: Correct, second: Correct, level: float = LEVEL) -> Paired | None:
    """Compare two sets of outcomes on the images that they share."""
    before, after = _on_shared_images(first, second)
    if before.empty or after.empty:
        return None
    differences = (after.mean(axis=1) - before.mean(axis=1)).to_numpy()
    total, padded = differences.sum(), len(differences) + 2
    centre = total / padded
    image_error = np.sqrt((differences**2).sum() + 1 - total**2 / padded) / padded
    seed_errors = _seed_errors(before, after)

    def margin(alpha: float) -> float:
        parts = [stats.t.isf(alpha / 2, seeds - 1) * error for error, seeds in seed_errors]
        return float(np.linalg.norm([stats.norm.isf(alpha / 2) * image_error, *parts]))

    if not seed_errors:
        gained, lost = int((differences > 0).sum()), int((differences < 0).sum())
        p_value = stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1.0
    elif margin(_LEAST_P) < abs(centre):
        p_value = _LEAST_P
    else:
        crossing = optimize.brentq(lambda x: margin(np.exp(x)) - abs(centre), np.log(_LEAST_P), 0)
        p_value = min(1.0, np.exp(crossing)) if abs(centre) > _LEAST_P else 1.0
    change, half = float(differences.mean()), margin(1 - level)
    low, high = min(change, max(-1, centre - half)), max(change, min(1, centre + half))
    means = (float(side.mean(axis=1).mean()) for side in (before, after))
    estimate = Estimate(change, float(low), float(high))
    return Paired(len(differences), next(means), next(means), estimate, float(p_value))


def holm(p_values: Sequence[float] | pd.Series) -> np.ndarray:
    """Holm's adjusted p-values, which hold the chance of any false finding in a family."""
    values = np.asarray(p_values, dtype=float)
    order = np.argsort(values)
    adjusted = np.maximum.accumulate(values[order] * np.arange(len(values), 0, -1))
    return np.minimum(1, adjusted)[np.argsort(order)]


def _on_shared_images(first: Correct, second: Correct) -> tuple[pd.DataFrame, pd.DataFrame]:
    before, after = (pd.DataFrame(side).astype(float) for side in (first, second))
    before, after = before.align(after, join="inner", axis=0)
    if set(before) == set(after):
        before, after = before.where(after.notna()), after.where(before.notna())
    shared = before.notna().any(axis=1) & after.notna().any(axis=1)
    return before[shared].dropna(axis=1, how="all"), after[shared].dropna(axis=1, how="all")


def _seed_errors(before: pd.DataFrame, after: pd.DataFrame) -> list[tuple[float, int]]:
    """The standard errors that seeds add to a difference, each with its count of seeds."""
    sides = [before.mean(), after.mean()]
    several = [means for means in sides if len(means) > 1]
    if len(several) == 2 and set(before) == set(after):
        return [((sides[1] - sides[0]).sem(), len(sides[0]))]
    if len(several) == 1:
        # The side with one seed is taken to vary as much as the other.
        seeds = len(several[0])
        return [(several[0].std() * np.sqrt(1 + 1 / seeds), seeds)]
    return [(means.sem(), len(means)) for means in several]
