"""How far a mean score lies from a threshold, and how sure that is over images and seeds.

`reporting.statistics.paired` tests against zero. A verdict tests against a threshold, and must
say how many more images or seeds would decide, so it keeps the two sources of error apart.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import optimize, special

from lightning_freq.results.statistics import Estimate

# Made-up images, half of them 1 above the threshold and half 1 below. Without them, a few images
# that happen to agree would show no error at all.
_PADDING = 4
_LEAST_P = 1e-12
# An effect of 1.4 margins is found about four times in five.
_HEADROOM = 1.4
_MOST_SEEDS, _MOST_IMAGES = 100, 1_000_000


@dataclass(frozen=True)
class Effect:
    value: float
    threshold: float
    images: int
    seeds: int
    excess: float
    """The padded mean, minus the threshold."""
    image_error: float
    seed_deviation: float
    chance_deviation: float
    """How far seeds would differ just by their luck on single images."""

    @classmethod
    def of(cls, scores: pd.DataFrame, threshold: float) -> Self:
        """`scores` has a row for each image and a column for each seed, and may have gaps."""
        by_image, by_seed = scores.mean(axis=1).dropna(), scores.mean().dropna()
        excesses = by_image.to_numpy() - threshold
        padded = len(excesses) + _PADDING
        excess = excesses.sum() / padded
        squares = (excesses**2).sum() + _PADDING - padded * excess**2
        return cls(
            value=by_image.mean(),
            threshold=threshold,
            images=len(by_image),
            seeds=len(by_seed),
            excess=excess,
            image_error=math.sqrt(squares) / padded,
            seed_deviation=by_seed.std() if len(by_seed) > 1 else 0.0,
            chance_deviation=np.nan_to_num(scores.var(axis=1).mean() / padded) ** 0.5,
        )

    def estimate(self, alpha: float) -> Estimate:
        centre, margin = self.threshold + self.excess, self._margin(alpha)
        return Estimate(
            self.value, min(self.value, centre - margin), max(self.value, centre + margin)
        )

    @property
    def p_value(self) -> float:
        """Two-sided: the level at which the interval just reaches the threshold."""

        def overlap(log_alpha: float) -> float:
            return self._margin(math.exp(log_alpha)) - abs(self.excess)

        least = math.log(_LEAST_P)
        if overlap(least) < 0:
            return _LEAST_P
        return 1.0 if overlap(0) >= 0 else math.exp(optimize.brentq(overlap, least, 0, xtol=1e-4))

    def enough(self, alpha: float) -> tuple[int, int] | None:
        """The images and seeds that would decide, if the effect is what it seems to be."""
        allowed = abs(self.value - self.threshold) / _HEADROOM
        counts = np.arange(self.seeds, max(self.seeds, _MOST_SEEDS) + 1)
        # Two or three seeds often agree by luck, and a forecast from that would ask for too few.
        margins = _seed_margin(alpha, counts, max(self.seed_deviation, self.chance_deviation))
        # Seeds may take half of the squared margin, and images get what they leave.
        fitting = np.flatnonzero(margins < allowed / math.sqrt(2))
        if not len(fitting):
            return None
        left = allowed**2 - margins[fitting[0]] ** 2
        images = math.ceil((self.images + _PADDING) * self._image_margin(alpha) ** 2 / left)
        if images > _MOST_IMAGES:
            return None
        return max(images, self.images), int(counts[fitting[0]])

    def _margin(self, alpha: float) -> float:
        of_seeds = _seed_margin(alpha, np.array(self.seeds), self.seed_deviation)
        return math.hypot(self._image_margin(alpha), of_seeds)

    def _image_margin(self, alpha: float) -> float:
        return float(-special.ndtri(alpha / 2) * self.image_error)


def _seed_margin(alpha: float, seeds: np.ndarray, deviation: float) -> np.ndarray:
    if not deviation:
        return np.zeros_like(seeds, float)
    return np.asarray(-special.stdtrit(seeds - 1, alpha / 2) * deviation / np.sqrt(seeds))
