"""Ideal rings: the bins whose radius lies in, or outside, a half-open interval."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_freq.spectral.band import Band, SortKey, number
from lightning_freq.spectral.bins import squared_radius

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
