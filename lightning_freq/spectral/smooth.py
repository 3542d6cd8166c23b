"""Rings with Gaussian or Butterworth edges, which ring less than ideal ones."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_freq.spectral.band import Band, SortKey
from lightning_freq.spectral.bins import squared_radius
from lightning_freq.spectral.masks import FULL, Ring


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
