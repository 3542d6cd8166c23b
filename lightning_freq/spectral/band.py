"""A band: the set of FFT bins whose radius lies in, or outside, a half-open interval."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache

import torch
from torch import Tensor

from lightning_freq.errors import InputError, warn

MAX_BANDS_IN_RANGE = 1000

_NUMBER = r"(\d{1,6}(?:\.\d{1,6})?)"
_NAME = re.compile(rf"(lp|hp){_NUMBER}|(bp|bs){_NUMBER}-{_NUMBER}")
_RANGE = re.compile(rf"(lp|hp|bp|bs){_NUMBER}:{_NUMBER}:{_NUMBER}")
_COMPLEMENT = {"bp": "bs", "bs": "bp"}


def squared_radius(height: int, width: int) -> Tensor:
    """ky² + kx² for each bin of an unshifted H×W FFT, as exact integers."""
    ky, kx = (torch.minimum(torch.arange(n), n - torch.arange(n)) for n in (height, width))
    return ky[:, None] ** 2 + kx[None, :] ** 2


@dataclass(frozen=True)
class Band:
    """The bins with `low` ≤ r < `high`, or all the others for kind "bs". Use `Band.parse`."""

    kind: str
    low: float = 0.0
    high: float = math.inf

    @classmethod
    def parse(cls, name: "str | Band") -> "Band":
        """The band called `full`, `lp65`, `hp30`, `bp15-30` or `bs15-30`, in any letter case."""
        if isinstance(name, Band):
            return name
        text = str(name).strip().lower()
        if text == "full":
            return cls("full")
        match = _NAME.fullmatch(text)
        if match is None:
            raise InputError(
                f'band "{name}": expected lp65, hp30, bp15-30, bs15-30 or full.{_guess(text)}'
            )
        if match[1]:
            radius = float(match[2])
            return cls("lp", high=radius) if match[1] == "lp" else cls("hp", low=radius)
        low, high = float(match[4]), float(match[5])
        if low >= high:
            raise InputError(f'band "{name}": the first radius must be below the second.')
        return cls(match[3], low, high)

    def __str__(self) -> str:
        low, high = (f"{radius:f}".rstrip("0").rstrip(".") for radius in (self.low, self.high))
        return self.kind + {"full": "", "lp": high, "hp": low}.get(self.kind, f"{low}-{high}")

    def __invert__(self) -> "Band":
        if self.kind in _COMPLEMENT:
            return replace(self, kind=_COMPLEMENT[self.kind])
        if self.kind == "lp":
            return Band("hp", low=self.high) if self.high else FULL
        return Band("lp", high=self.low)

    @property
    def radius(self) -> float:
        """Where the band stands on an axis of radii: its one edge, or midway between its two."""
        return {"lp": self.high, "hp": self.low}.get(self.kind, (self.low + self.high) / 2)

    @property
    def keeps_mean(self) -> bool:
        return (self.low == 0 < self.high) != (self.kind == "bs")

    def mask(self, height: int, width: int) -> Tensor:
        """H×W booleans in the layout of an unshifted FFT."""
        squared = squared_radius(height, width).double()
        inside = (squared >= self.low**2) & (squared < self.high**2)
        return ~inside if self.kind == "bs" else inside

    def bins(self, height: int, width: int) -> int:
        return _count_shared(self, self, height, width)

    def overlaps(self, other: "Band", height: int, width: int) -> bool:
        return _count_shared(self, other, height, width) > 0

    def check(self, height: int, width: int) -> None:
        """Refuse a band that is empty at this size, and warn of one that removes nothing."""
        bins = self.bins(height, width)
        if bins == 0:
            raise InputError(
                f'band "{self}" is empty at {height}×{width}, where radii end at '
                f"{math.hypot(height // 2, width // 2):.1f}. Choose another band or image size."
            )
        if bins == height * width and self != FULL:
            warn(f'band "{self}" keeps every frequency at {height}×{width}, so it equals "full".')


FULL = Band("full")


def parse_bands(names: "str | Band | Iterable[str | Band]") -> list[Band]:
    """Bands from names and `start:stop:step` ranges, in order and without repeats.

    `lp10:30:10` is lp10, lp20 and lp30. `bp0:30:15` is bp0-15 and bp15-30.
    """
    if isinstance(names, str | Band):
        names = str(names).split(",")
    return list(dict.fromkeys(band for name in names for band in _expand(str(name))))


def _expand(name: str) -> list[Band]:
    if ":" not in name:
        return [Band.parse(name)]
    match = _RANGE.fullmatch(name.strip().lower())
    if match is None:
        raise InputError(f'band range "{name}": expected start:stop:step, as in lp10:110:20.')
    kind = match[1]
    start, stop, step = map(Decimal, match.groups()[1:])
    if not (step > 0 and 1 <= (stop - start) / step <= MAX_BANDS_IN_RANGE):
        raise InputError(
            f'band range "{name}": expected 1 to {MAX_BANDS_IN_RANGE:,} steps from start to stop.'
        )
    edges = [start + index * step for index in range(int((stop - start) / step) + 1)]
    if kind in _COMPLEMENT:
        return [Band.parse(f"{kind}{low:f}-{low + step:f}") for low in edges[:-1]]
    return [Band.parse(f"{kind}{edge:f}") for edge in edges]


def _guess(text: str) -> str:
    radii = re.findall(_NUMBER, text)
    kind = {"l": "lp", "h": "hp"}.get(text[:1], "bs" if "s" in text[:2] else "bp")
    guess = kind + "-".join(radii)
    if text.startswith("fu"):
        return ' Did you mean "full"?'
    return f' Did you mean "{guess}"?' if _NAME.fullmatch(guess) else ""


@lru_cache(maxsize=4096)
def _count_shared(first: Band, second: Band, height: int, width: int) -> int:
    return int((first.mask(height, width) & second.mask(height, width)).sum())
