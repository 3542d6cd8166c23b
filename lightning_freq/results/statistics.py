"""Intervals and the paired test, over the choice of images and, where there are several, of seeds.

Outcomes are a DataFrame with a row for each image and a column for each seed, with NaN where a
seed did not see an image. A Series is taken as one seed.

Images and seeds each give a margin at the stated level, and the two add as squares. The seeds'
margin is Student's, so that it holds for as few as two. Both contain the noise of one seed on one
image, which makes the sum a little wide.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

LEVEL = 0.95
ALPHA = 1 - LEVEL
_LEAST_P = 1e-12


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


UNKNOWN = Estimate(np.nan, np.nan, np.nan)


class Paired(NamedTuple):
    images: int
    first: float
    second: float
    change: Estimate
    """Second minus first."""
    p_value: float
    """McNemar's exact test for one seed's right and wrong answers. Otherwise, the level at which
    the interval reaches zero."""
    by_seed: dict[int, float]
    """The change under each seed, where both sides have the same several seeds."""

    def change_columns(self) -> dict[str, float]:
        by_seed = {f"change_seed{seed}": value for seed, value in self.by_seed.items()}
        return self.change.columns("change") | {"p_value": self.p_value} | by_seed


def exact_interval(successes: Any, trials: Any) -> tuple[Any, Any]:
    """The Clopper–Pearson interval of a proportion, for numbers or arrays of them."""
    tail, failures = ALPHA / 2, trials - successes
    low = np.where(successes <= 0, 0.0, special.betaincinv(successes, failures + 1, tail))
    high = np.where(failures <= 0, 1.0, special.betainccinv(successes + 1, failures, tail))
    return low, high


def seed_interval(mean: Any, deviation: Any, seeds: Any, images: Any) -> tuple[Any, Any]:
    """The interval of a proportion's mean over seeds, from its deviation among them."""
    low, high = exact_interval(mean * images, images)
    margin = np.nan_to_num(_student_margin(ALPHA, deviation / np.sqrt(seeds), seeds - 1))
    below, above = np.hypot(mean - low, margin), np.hypot(high - mean, margin)
    return np.maximum(0, mean - below), np.minimum(1, mean + above)


def proportion(outcomes: pd.DataFrame | pd.Series) -> Estimate:
    """The share of outcomes that are 1, as a mean over seeds."""
    by_seed = pd.DataFrame(outcomes).astype(float)
    means = by_seed.mean()
    low, high = seed_interval(means.mean(), means.std(), means.count(), by_seed.count().min())
    return Estimate(float(means.mean()), float(low), float(high))


def median(values: pd.DataFrame | pd.Series) -> Estimate:
    """The least value that at most half of the values exceed. They may be infinite.

    The interval holds the values at which the interval of that share covers one half.
    """
    by_seed = pd.DataFrame(values).dropna(how="all")
    candidates = np.unique(by_seed.stack().dropna())
    if not len(candidates):
        return UNKNOWN

    def first_below_half(end: int) -> float:
        def is_below(value: float) -> bool:
            return proportion((by_seed > value).where(by_seed.notna()))[end] <= 0.5

        place = bisect_left(candidates, True, key=is_below)
        return float(candidates[place]) if place < len(candidates) else np.inf

    value, low, high = map(first_below_half, range(3))
    # A few values cannot rule out a median below them all.
    return Estimate(
        value, low if exact_interval(len(by_seed), len(by_seed))[0] > 0.5 else 0.0, high
    )


def paired(
    first: pd.DataFrame | pd.Series,
    second: pd.DataFrame | pd.Series,
    level: float = LEVEL,
    *,
    peers: Sequence[pd.DataFrame] = (),
) -> Paired | None:
    """Compare two sets of outcomes on the images that they share, or None if there are none.

    The images' margin is Agresti and Min's (2005), which stays wide where a few happen to agree.

    Args:
        first: Images × seeds, 1 for right and 0 for wrong, or any other score of an image.
        second: The same under the other condition, or for the other model.
        level: The confidence of the interval.
        peers: The outcomes of all the kinds of training in an experiment, under this condition.
            Their variance over seeds is pooled, which gives a few seeds more degrees of freedom.
    """
    before, after = _on_shared_images(first, second)
    if before.empty or after.empty:
        return None
    differences = (after.mean(axis=1) - before.mean(axis=1)).to_numpy()
    # Half an image is added to each of the four cells of the paired table.
    total, padded = differences.sum(), len(differences) + 2
    centre = total / padded
    image_error = np.sqrt((differences**2).sum() + 1 - total**2 / padded) / padded
    seed_errors = _pooled_error(before, after, peers) or _seed_errors(before, after)

    def margin(alpha: float) -> float:
        of_seeds = [_student_margin(alpha, error, freedom) for error, freedom in seed_errors]
        return float(np.linalg.norm([stats.norm.isf(alpha / 2) * image_error, *of_seeds]))

    if not seed_errors and np.isin(differences, (-1, 0, 1)).all():
        p_value = _mcnemar(differences)
    else:
        p_value = _level_that_reaches(abs(centre), margin)
    change, half = float(differences.mean()), margin(1 - level)
    limit = 1 if np.abs(differences).max() <= 1 else np.inf
    low = min(change, max(-limit, centre - half))
    high = max(change, min(limit, centre + half))
    by_seed = (after.mean() - before.mean()).to_dict() if _same_seeds(before, after) else {}
    return Paired(
        images=len(differences),
        first=float(before.mean(axis=1).mean()),
        second=float(after.mean(axis=1).mean()),
        change=Estimate(change, float(low), float(high)),
        p_value=p_value,
        by_seed=by_seed,
    )


def mean_score(scores: pd.DataFrame | pd.Series, level: float = LEVEL) -> Paired | None:
    """The paired test of scores against 0. Its `change` is their mean, with its interval."""
    return paired(scores * 0, scores, level)


def holm(p_values: Sequence[float] | pd.Series) -> np.ndarray:
    """Holm's adjusted p-values, which hold the chance of any false finding in a family."""
    values = np.asarray(p_values, dtype=float)
    order = np.argsort(values)
    adjusted = np.maximum.accumulate(values[order] * np.arange(len(values), 0, -1))
    return np.minimum(1, adjusted)[np.argsort(order)]


def _student_margin(alpha: float, error: Any, freedom: Any) -> Any:
    return stats.t.isf(alpha / 2, freedom) * error


def _mcnemar(differences: np.ndarray) -> float:
    gained, lost = int((differences > 0).sum()), int((differences < 0).sum())
    return float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def _level_that_reaches(distance: float, margin: Callable[[float], float]) -> float:
    if distance <= _LEAST_P:
        return 1.0
    if margin(_LEAST_P) < distance:
        return _LEAST_P
    crossing = optimize.brentq(lambda x: margin(np.exp(x)) - distance, np.log(_LEAST_P), 0)
    return float(np.exp(crossing))


def _on_shared_images(first: Any, second: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    before, after = (pd.DataFrame(side).astype(float) for side in (first, second))
    before, after = before.align(after, join="inner", axis=0)
    if _same_seeds(before, after):
        before, after = before.where(after.notna()), after.where(before.notna())
    shared = before.notna().any(axis=1) & after.notna().any(axis=1)
    return before[shared].dropna(axis=1, how="all"), after[shared].dropna(axis=1, how="all")


def _same_seeds(before: pd.DataFrame, after: pd.DataFrame) -> bool:
    return before.shape[1] > 1 and set(before) == set(after)


def _seed_errors(before: pd.DataFrame, after: pd.DataFrame) -> list[tuple[float, float]]:
    """The standard errors that seeds add to a difference, each with its degrees of freedom."""
    if _same_seeds(before, after):
        return [((after.mean() - before.mean()).sem(), before.shape[1] - 1)]
    several = [side.mean() for side in (before, after) if side.shape[1] > 1]
    if len(several) == 1:
        # The side with one seed is taken to vary as much as the other.
        seeds = len(several[0])
        return [(several[0].std() * np.sqrt(1 + 1 / seeds), seeds - 1)]
    return [(means.sem(), len(means) - 1) for means in several]


def _pooled_error(
    before: pd.DataFrame, after: pd.DataFrame, peers: Sequence[pd.DataFrame]
) -> list[tuple[float, float]]:
    """The seeds' unpaired error from the peers' mean variance, with Satterthwaite's freedom."""
    sides, peers = (before, after), [peer for peer in peers if peer.shape[1] > 1]
    variances = np.array([peer.mean().var() for peer in peers])
    if not variances.any() or any(side.shape[1] == 1 for side in sides):
        return []
    # A pair that varies more than its peers keeps its own variance.
    own = sum(side.mean().var() / side.shape[1] for side in sides)
    shared = variances.mean() * sum(1 / side.shape[1] for side in sides)
    freedoms = np.array([peer.shape[1] - 1 for peer in peers])
    return [(np.sqrt(max(own, shared)), variances.sum() ** 2 / (variances**2 / freedoms).sum())]
