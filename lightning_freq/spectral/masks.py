"""The kinds of band: ideal, equal and smooth rings, wedges, and random masks."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_freq.spectral.band import (
    Band,
    SortKey,
    frequencies,
    mirrored,
    number,
    pair_index,
    squared_radius,
)

_SERIES = {"full": None, "lp": "low-pass", "hp": "high-pass", "bp": "band-pass", "bs": "band-stop"}


@dataclass(frozen=True)
class Ring(Band):
    """The bins with `low` ≤ r < `high`, or all the others for kind "bs"."""

    kind: str
    low: float = 0.0
    high: float = math.inf

    def __str__(self) -> str:
        low, high = number(self.low), number(self.high)
        return self.kind + {"full": "", "lp": high, "hp": low}.get(self.kind, f"{low}-{high}")

    def __invert__(self) -> "Ring":
        if self.kind in ("bp", "bs"):
            return replace(self, kind="bs" if self.kind == "bp" else "bp")
        if self.kind == "lp":
            return Ring("hp", low=self.high) if self.high else FULL
        return Ring("lp", high=self.low)

    def mask(self, height: int, width: int) -> Tensor:
        squared = squared_radius(height, width).double()
        inside = (squared >= self.low**2) & (squared < self.high**2)
        return ~inside if self.kind == "bs" else inside

    @property
    def mean_gain(self) -> float:
        return float((self.low == 0 < self.high) != (self.kind == "bs"))

    @property
    def sort_key(self) -> SortKey:
        return 0, list(_SERIES).index(self.kind), self.low, self.high

    @property
    def series(self) -> str | None:
        return _SERIES[self.kind]

    @property
    def radius(self) -> float:
        """Its one edge, or midway between its two."""
        return {"lp": self.high, "hp": self.low}.get(self.kind, (self.low + self.high) / 2)

    @property
    def reach(self) -> float:
        return math.inf if self.kind == "bs" else self.high


FULL = Ring("full")


@dataclass(frozen=True)
class EqualRing(Band):
    """`ring2of8`: the second of eight equal parts of the bins, taken in order of radius.

    An edge may divide the bins of one radius, but never a bin from its mirror.
    """

    place: int
    parts: int

    def __str__(self) -> str:
        return f"ring{self.place}of{self.parts}"

    def mask(self, height: int, width: int) -> Tensor:
        total = height * width
        order = squared_radius(height, width) * total + pair_index(height, width)
        bins_before = torch.searchsorted(order.flatten().sort().values, order)
        return bins_before * self.parts // total == self.place - 1

    @property
    def mean_gain(self) -> float:
        return float(self.place == 1)

    @property
    def sort_key(self) -> SortKey:
        return 3, self.parts, self.place


@dataclass(frozen=True)
class SmoothRing(Band):
    """`lp30_gauss` or `hp8_butter2`: the difference of the low-passes at a ring's two edges."""

    ring: Ring
    order: int | None = None
    """The Butterworth order n, or None for Gaussian edges."""

    def __str__(self) -> str:
        return f"{self.ring}_butter{self.order}" if self.order else f"{self.ring}_gauss"

    def __invert__(self) -> Band:
        return FULL if ~self.ring == FULL else replace(self, ring=~self.ring)

    def mask(self, height: int, width: int) -> Tensor:
        squared = squared_radius(height, width).double()
        inside = self._low_pass(squared, self.ring.high) - self._low_pass(squared, self.ring.low)
        return 1 - inside if self.ring.kind == "bs" else inside

    def _low_pass(self, squared: Tensor, cutoff: float) -> Tensor:
        """2^(−(r/c)²), or 1 / (1 + (r/c)^(2n)). Both are ½ at the cut-off c."""
        if cutoff in (0, math.inf):
            return torch.full_like(squared, float(cutoff > 0))
        ratio = squared / cutoff**2
        return 1 / (1 + ratio**self.order) if self.order else torch.exp2(-ratio)

    @property
    def mean_gain(self) -> float:
        return self.ring.mean_gain

    @property
    def sort_key(self) -> SortKey:
        return 1, self.order or 0, *self.ring.sort_key

    @property
    def is_projection(self) -> bool:
        return False

    @property
    def series(self) -> str:
        edge = f"Butterworth {self.order}" if self.order else "Gaussian"
        return f"{self.ring.series}, {edge}"

    @property
    def radius(self) -> float:
        return self.ring.radius


@dataclass(frozen=True)
class Wedge(Band):
    """`bp15-30_or0-45`: the bins with `start` ≤ atan2(ky, kx) mod 180° < `stop`, and never DC.

    A range with `start` above `stop` wraps through 180°.
    """

    band: Band
    start: float
    stop: float

    def __str__(self) -> str:
        return f"{self.band}_or{number(self.start)}-{number(self.stop)}"

    def mask(self, height: int, width: int) -> Tensor:
        ky, kx = frequencies(height, width)
        # Rounded, so that the axes and diagonals fall exactly on 0°, 45°, 90° and 135°.
        angle = (torch.atan2(ky.double(), kx.double()).rad2deg() % 180).round(decimals=9) % 180
        after, before = angle >= self.start, angle < self.stop
        inside = after & before if self.start < self.stop else after | before
        inside[0, 0] = False
        # On the Nyquist row and column, a bin and its mirror have different angles.
        return self.band.mask(height, width) * (inside | mirrored(inside))

    @property
    def mean_gain(self) -> float:
        return 0.0

    @property
    def sort_key(self) -> SortKey:
        return 2, *self.band.sort_key, self.start, self.stop

    @property
    def is_projection(self) -> bool:
        return self.band.is_projection

    @property
    def series(self) -> str | None:
        series = self.band.series
        return series and f"{series}, {number(self.start)}° to {number(self.stop)}°"

    @property
    def radius(self) -> float:
        return self.band.radius

    @property
    def reach(self) -> float:
        return self.band.reach


@dataclass(frozen=True)
class RandomMask(Band):
    """`lp30_random0`: the band's gains, shuffled over the bins with seed 0.

    DC stays in place, so the control keeps the mean exactly if the band does.
    """

    band: Band
    seed: int

    def __str__(self) -> str:
        return f"{self.band}_random{self.seed}"

    def __invert__(self) -> Band:
        return replace(self, band=~self.band)

    def mask(self, height: int, width: int) -> Tensor:
        gains = self.band.mask(height, width).flatten()
        pairs = pair_index(height, width)
        members = torch.bincount(pairs.flatten())
        members[0] = 0
        # Unlike other generators, this one promises the same numbers in every version.
        generator = np.random.RandomState(self.seed)
        shuffled = gains.clone()
        # Pairs and the bins that are their own mirror move apart, which keeps the count exact.
        for count in (2, 1):
            places = (members == count).nonzero().flatten()
            shuffled[places] = gains[places[generator.permutation(len(places))]]
        return shuffled[pairs]

    @property
    def mean_gain(self) -> float:
        return self.band.mean_gain

    @property
    def sort_key(self) -> SortKey:
        return 4, *self.band.sort_key, self.seed

    @property
    def is_projection(self) -> bool:
        return self.band.is_projection
