"""The kinds of band: ideal, equal and smooth rings, wedges, and random masks."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_freq.spectral.band import (
    NUMBER,
    BadName,
    Band,
    Derived,
    SortKey,
    base,
    frequencies,
    mirrored,
    number,
    pair_index,
    squared_radius,
    suffix,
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


@base("full")
def _full() -> Band:
    return FULL


@base(f"(lp|hp){NUMBER}")
def _one_edge(kind: str, radius: str) -> Band:
    return Ring(kind, high=float(radius)) if kind == "lp" else Ring(kind, low=float(radius))


@base(f"(bp|bs){NUMBER}-{NUMBER}")
def _two_edges(kind: str, low: str, high: str) -> Band:
    if float(low) >= float(high):
        raise BadName("the first radius must be below the second.")
    return Ring(kind, float(low), float(high))


@dataclass(frozen=True)
class EqualRing(Band):
    """`ring2of8`: the second of eight equal parts of the bins, taken in order of radius.

    An edge may divide the bins of one radius, but never a bin from its mirror.
    """

    place: int
    parts: int
    disc: bool = False
    """`ring2of8_disc` divides only the bins with r < min(H, W)/2, and leaves out the corners."""

    def __str__(self) -> str:
        name = f"ring{self.place}of{self.parts}"
        return f"{name}_disc" if self.disc else name

    def mask(self, height: int, width: int) -> Tensor:
        order = squared_radius(height, width) * height * width + pair_index(height, width)
        bins_before = torch.searchsorted(order.flatten().sort().values, order)
        return bins_before * self.parts // self.domain(height, width).sum() == self.place - 1

    def domain(self, height: int, width: int) -> Tensor:
        radius = min(height, width) / 2 if self.disc else math.inf
        return Ring("lp", high=radius).mask(height, width)

    @property
    def mean_gain(self) -> float:
        return float(self.place == 1)

    @property
    def sort_key(self) -> SortKey:
        return 3, self.disc, self.parts, self.place


@base(r"ring(\d{1,6})of(\d{1,6})")
def _equal_ring(place: str, parts: str) -> Band:
    if not 1 <= int(place) <= int(parts):
        raise BadName(f"rings are counted from 1 to {parts}.")
    return EqualRing(int(place), int(parts))


@suffix("disc")
def _of_disc(band: Band) -> Band:
    if not isinstance(band, EqualRing):
        raise BadName("_disc comes right after an equal ring, as in ring2of3_disc.")
    return replace(band, disc=True)


@dataclass(frozen=True)
class SmoothRing(Derived):
    """`lp30_gauss` or `hp8_butter2`: the difference of the low-passes at a ring's two edges."""

    band: Ring
    order: int | None = None
    """The Butterworth order n, or None for Gaussian edges."""

    def __str__(self) -> str:
        return f"{self.band}_butter{self.order}" if self.order else f"{self.band}_gauss"

    def __invert__(self) -> Band:
        return FULL if ~self.band == FULL else replace(self, band=~self.band)

    def mask(self, height: int, width: int) -> Tensor:
        squared = squared_radius(height, width).double()
        inside = self._low_pass(squared, self.band.high) - self._low_pass(squared, self.band.low)
        return 1 - inside if self.band.kind == "bs" else inside

    def _low_pass(self, squared: Tensor, cutoff: float) -> Tensor:
        """2^(−(r/c)²), or 1 / (1 + (r/c)^(2n)). Both are ½ at the cut-off c."""
        if cutoff in (0, math.inf):
            return torch.full_like(squared, float(cutoff > 0))
        ratio = squared / cutoff**2
        return 1 / (1 + ratio**self.order) if self.order else torch.exp2(-ratio)

    @property
    def sort_key(self) -> SortKey:
        return 1, self.order or 0, *self.band.sort_key

    @property
    def is_projection(self) -> bool:
        return False

    @property
    def series(self) -> str:
        edge = f"Butterworth {self.order}" if self.order else "Gaussian"
        return f"{self.band.series}, {edge}"


@suffix(r"gauss|butter([1-9]\d?)")
def _smooth(band: Band, order: str | None) -> Band:
    if not isinstance(band, Ring) or band == FULL:
        raise BadName("a smooth edge comes right after lp, hp, bp or bs, as in lp30_gauss.")
    return SmoothRing(band, int(order) if order else None)


@dataclass(frozen=True)
class Wedge(Derived):
    """`bp15-30_or0-45`: the bins with `start` ≤ atan2(ky, kx) mod 180° < `stop`, and never DC.

    A range with `start` above `stop` wraps through 180°.
    """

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
    def series(self) -> str | None:
        series = self.band.series
        return series and f"{series}, {number(self.start)}° to {number(self.stop)}°"

    @property
    def reach(self) -> float:
        return self.band.reach


@suffix(f"or{NUMBER}-{NUMBER}")
def _wedge(band: Band, start: str, stop: str) -> Band:
    if float(start) == float(stop) or float(start) >= 180 or float(stop) > 180:
        raise BadName("expected two different angles from 0 to 180, as in or0-45 or or170-10.")
    return Wedge(band, float(start), float(stop))


@base(f"or{NUMBER}-{NUMBER}")
def _wedge_of_every_radius(start: str, stop: str) -> Band:
    return _wedge(FULL, start, stop)


@dataclass(frozen=True)
class RandomMask(Derived):
    """`lp30_random0`: the band's gains, shuffled over the bins of its domain with seed 0.

    DC stays in place, so the control keeps the mean exactly if the band does.
    """

    seed: int

    def __str__(self) -> str:
        return f"{self.band}_random{self.seed}"

    def __invert__(self) -> Band:
        return replace(self, band=~self.band)

    def mask(self, height: int, width: int) -> Tensor:
        gains = self.band.mask(height, width).flatten()
        pairs = pair_index(height, width)
        members = torch.bincount(pairs[self.band.domain(height, width)])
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
    def sort_key(self) -> SortKey:
        return 4, *self.band.sort_key, self.seed


@suffix(r"random(\d{1,9})")
def _random(band: Band, seed: str) -> Band:
    return RandomMask(band, int(seed))
