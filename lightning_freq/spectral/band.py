"""The interface of every band: a real gain for each FFT bin, under a name that parses back."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_freq.errors import InputError, warn


def frequencies(height: int, width: int) -> tuple[Tensor, Tensor]:
    """ky as a column and kx as a row: signed integers, in cycles per image."""
    ky, kx = ((torch.arange(n) + n // 2) % n - n // 2 for n in (height, width))
    return ky[:, None], kx[None, :]


def squared_radius(height: int, width: int) -> Tensor:
    """ky² + kx² for each bin, as exact integers."""
    ky, kx = frequencies(height, width)
    return ky**2 + kx**2


def mirrored(values: Tensor) -> Tensor:
    """…×H×W with the value of bin (−ky, −kx) at bin (ky, kx)."""
    return values.flip(-2, -1).roll((1, 1), (-2, -1))


def pair_index(height: int, width: int) -> Tensor:
    """H×W: for each bin, the lower of its own flat index and its mirror's.

    A real image ties each bin to its mirror, so a mask must treat the two alike. DC, and up to
    three bins at the Nyquist frequency, are their own mirror.
    """
    index = torch.arange(height * width).view(height, width)
    return torch.minimum(index, mirrored(index))


SortKey = tuple[float, ...]


class Band(ABC):
    """A mask on the spectrum of images of any size. Use `Band.parse`.

    Each kind is a frozen dataclass in a file of its own, which `names.py` lists.
    """

    # These three describe a ring. A band that is not cut by radius keeps the defaults.
    kind: str = "mask"
    low: float = 0.0
    high: float = math.inf

    def __new__(cls, *args: Any, **kwargs: Any) -> "Band":
        """`Band(kind, low, high)` is the ideal ring."""
        from lightning_freq.spectral.masks import Ring

        return super().__new__(Ring if cls is Band else cls)

    @classmethod
    def parse(cls, name: "str | Band") -> "Band":
        """The band with a name such as `lp65` or `hp8_gauss`, or the one in a `.npy` file."""
        from lightning_freq.spectral.names import parse_band

        return name if isinstance(name, Band) else parse_band(str(name))

    @abstractmethod
    def __str__(self) -> str:
        """A lower-case name that is safe in a list, a metric's name and a path."""

    @abstractmethod
    def mask(self, height: int, width: int) -> Tensor:
        """H×W gains in the layout of an unshifted FFT, equal for a bin and its mirror.

        They are booleans for a projection, and otherwise float64 in [0, 1].
        """

    @property
    @abstractmethod
    def mean_gain(self) -> float:
        """The gain at DC, which is the same at every size."""

    @property
    @abstractmethod
    def sort_key(self) -> SortKey:
        """Orders the bands of all kinds: by kind first, and then from low to high."""

    def __invert__(self) -> "Band":
        """The band with gain 1 − M."""
        return Complement(self)

    @property
    def is_projection(self) -> bool:
        """Whether every gain is 0 or 1, so that filtering twice equals filtering once."""
        return True

    @property
    def series(self) -> str | None:
        """The curve over `radius` that the band is a point of, such as "low-pass", if any."""
        return None

    @property
    def radius(self) -> float:
        """Where the band stands on an axis of radii, if it has a `series`."""
        return math.nan

    @property
    def reach(self) -> float:
        """A radius from which on every gain is 0."""
        return math.inf

    @property
    def keeps_mean(self) -> bool:
        return self.mean_gain == 1

    def bins(self, height: int, width: int) -> int:
        """The bins kept. Under a smooth mask each counts by its gain, and the sum is rounded."""
        return _count(self, height, width)

    def overlaps(self, other: "Band", height: int, width: int) -> bool:
        return _overlap(self, other, height, width)

    def check(self, height: int, width: int) -> None:
        """Refuse a band that is empty at this size, and warn of one that removes nothing."""
        if not self.bins(height, width):
            raise InputError(
                f'band "{self}" is empty at {height}×{width}, where radii end at '
                f"{math.hypot(height // 2, width // 2):.1f}. Choose another band or image size."
            )
        if self.kind != "full" and not (~self).bins(height, width):
            warn(f'band "{self}" keeps every frequency at {height}×{width}, so it equals "full".')

    def require_projection(self, purpose: str) -> None:
        """Refuse a smooth mask. `purpose` names what needs a projection: "the strict attack"."""
        if not self.is_projection:
            raise InputError(
                f'band "{self}" is a smooth mask, and {purpose} needs a projection. Gains between '
                "0 and 1 weaken frequencies without removing them, so nothing lies inside or "
                "outside such a band. Use one whose gains are all 0 or 1, such as lp30."
            )


@dataclass(frozen=True)
class Complement(Band):
    """`not_NAME`: what a band leaves, where that has no name of its own."""

    band: Band

    def __str__(self) -> str:
        return f"not_{self.band}"

    def __invert__(self) -> Band:
        return self.band

    def mask(self, height: int, width: int) -> Tensor:
        gains = self.band.mask(height, width)
        return ~gains if self.is_projection else 1 - gains

    @property
    def mean_gain(self) -> float:
        return 1 - self.band.mean_gain

    @property
    def sort_key(self) -> SortKey:
        return (*self.band.sort_key, 1)

    @property
    def is_projection(self) -> bool:
        return self.band.is_projection


def number(value: float) -> str:
    """A radius or an angle as it stands in a name."""
    return f"{value:f}".rstrip("0").rstrip(".")


@lru_cache(maxsize=4096)
def _count(band: Band, height: int, width: int) -> int:
    total = band.mask(height, width).sum().item()
    return max(1, round(total)) if total else 0


@lru_cache(maxsize=4096)
def _overlap(first: Band, second: Band, height: int, width: int) -> bool:
    return bool(first.mask(height, width).logical_and(second.mask(height, width)).any())
