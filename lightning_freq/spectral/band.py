"""The interface of every band: a real gain for each FFT bin, under a name that parses back.

A name is a base, such as `bp15-30`, and suffixes, such as `_gauss`. Each kind of band registers
its own with `@base` or `@suffix`.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise, product
from math import prod

import torch
from torch import Tensor

from lightning_freq.errors import InputError, warn

NUMBER = r"(\d{1,6}(?:\.\d{1,6})?)"
"""The pattern of a radius or an angle in a name."""
FILE_ENDING = r"\.npy(?:_centred|_unshifted)?"
"""The pattern that ends the name of an array's file, with its layout if that is given."""
FILE_NAME = re.compile(rf"(.*{FILE_ENDING})((?:_[^_/]+)*)", re.IGNORECASE)
"""Splits a name into such a file and its suffixes."""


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
    """A mask on the spectrum of images of any size. Make one with `Band.parse`.

    `~band` is its complement, and `str(band)` its name.

    Example:
        >>> band = Band.parse("lp65")
        >>> band.bins(224, 224), str(~band)
        (13237, 'hp65')
    """

    # These three describe a ring. A band that is not cut by radius keeps the defaults.
    kind: str = "mask"
    low: float = 0.0
    high: float = math.inf

    @classmethod
    def parse(cls, name: "str | Band") -> "Band":
        """The band with this name.

        Args:
            name: A name such as `lp65` or `hp8_gauss`, the path of a `.npy` file, or a band.

        Example:
            >>> Band.parse("bp15-30").radius
            22.5
        """
        if isinstance(name, Band):
            return name
        try:
            return _parse(str(name).strip())
        except BadName as error:
            raise InputError(f'band "{name}": {error}') from None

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

    def domain(self, height: int, width: int) -> Tensor:
        """H×W booleans: the bins that it was cut from, and that its random control may take."""
        return torch.ones(height, width, dtype=torch.bool)

    @property
    def plain(self) -> "Band":
        """The band without the suffix `_periodic`."""
        return self

    @property
    def is_periodic(self) -> bool:
        return self.plain is not self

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
        """Whether something of one can pass the other. The smooth part has every frequency."""
        return self.is_periodic or other.is_periodic or _overlap(self, other, height, width)

    def lies_beyond(self, radius: float, height: int, width: int) -> bool:
        """Whether it keeps no bin up to this radius at half of its highest gain or more."""
        if radius == math.inf:
            return False
        gains = self.mask(height, width).double()
        kept = squared_radius(height, width)[gains >= gains.max() / 2]
        return int(kept.min()) > radius**2

    def check(self, height: int, width: int) -> None:
        """Refuse a band that is empty at this size, and warn of one that removes nothing."""
        if not self.bins(height, width):
            raise InputError(
                f'band "{self}" is empty at {height}×{width}, where radii end at '
                f"{math.hypot(height // 2, width // 2):.1f}. Choose another band or image size."
            )
        if self.kind != "full" and not (~self).bins(height, width):
            warn(f'band "{self}" keeps every frequency at {height}×{width}, so it equals "full".')

    def require_mask(self, purpose: str) -> None:
        """Refuse a periodic band. `purpose` names what needs plain gains: "an attack"."""
        if self.is_periodic:
            raise InputError(
                f'band "{self}" treats an image\'s border apart, so it is no set of frequencies, '
                f'and {purpose} needs one. Use "{self.plain}" there.'
            )

    def require_projection(self, purpose: str) -> None:
        """Refuse a smooth or periodic band. `purpose` names what needs a projection."""
        self.require_mask(purpose)
        if not self.is_projection:
            raise InputError(
                f'band "{self}" is a smooth mask, and {purpose} needs a projection. Gains between '
                "0 and 1 weaken frequencies without removing them, so nothing lies inside or "
                "outside such a band. Use one whose gains are all 0 or 1, such as lp30."
            )


@dataclass(frozen=True)
class Derived(Band):
    """A band that is made from another, and is like it unless it says otherwise."""

    band: Band

    @property
    def mean_gain(self) -> float:
        return self.band.mean_gain

    @property
    def is_projection(self) -> bool:
        return self.band.is_projection

    @property
    def radius(self) -> float:
        return self.band.radius if self.series else math.nan

    def domain(self, height: int, width: int) -> Tensor:
        return self.band.domain(height, width)


@dataclass(frozen=True)
class Complement(Derived):
    """`not_NAME`: what a band leaves, where that has no name of its own."""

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


class BadName(Exception):
    """What is wrong with a band's name, without the name itself."""


Maker = Callable[..., Band]
_BASES: dict[str, Maker] = {}
_SUFFIXES: dict[str, Maker] = {}


def base(pattern: str) -> Callable[[Maker], Maker]:
    """Register a function that makes a band from this pattern's groups."""
    return lambda make: _BASES.setdefault(pattern, make)


def suffix(pattern: str) -> Callable[[Maker], Maker]:
    """Register a function that makes a band from the preceding one and this pattern's groups."""
    return lambda make: _SUFFIXES.setdefault(pattern, make)


def _parse(name: str) -> Band:
    # A path keeps its letter case, and may hold underscores.
    if file := FILE_NAME.fullmatch(name):
        first, suffixes = file[1], file[2].lower().split("_")[1:]
    elif name.lower().startswith("not_"):
        return ~_parse(name[len("not_") :])
    else:
        first, *suffixes = name.lower().split("_")
    band = _make(_BASES, first)
    if band is None:
        raise BadName(
            "expected lp65, hp30, bp15-30, bs15-30, full, ring2of8 or a .npy file."
            + _nearest(name.lower())
        )
    for text in suffixes:
        if band.is_periodic:
            raise BadName("_periodic comes last.")
        if (band := _make(_SUFFIXES, text, band)) is None:
            raise BadName(
                "expected _gauss, _butter2, _or0-45, _disc, _random0 or _periodic in place of "
                f'"_{text}".'
            )
    return band


def _make(makers: dict[str, Maker], text: str, *preceding: Band) -> Band | None:
    for pattern, make in makers.items():
        if match := re.fullmatch(pattern, text):
            return make(*preceding, *match.groups())
    return None


def _nearest(text: str) -> str:
    if text.startswith("fu"):
        return ' Did you mean "full"?'
    kind = {"l": "lp", "h": "hp"}.get(text[:1], "bs" if "s" in text[:2] else "bp")
    guess = kind + "-".join(re.findall(NUMBER, text))
    is_name = any(re.fullmatch(pattern, guess) for pattern in _BASES)
    return f' Did you mean "{guess}"?' if is_name else ""


MAX_BANDS_IN_RANGE = 1000

_RANGE = re.compile(rf"(lp|hp|bp|bs|or|random){NUMBER}:{NUMBER}:{NUMBER}")
_RING_RANGE = re.compile(r"ring(\d{1,6}):(\d{1,6})(?::(\d{1,6}))?(of\d+)")


def parse_bands(names: "str | Band | Iterable[str | Band]") -> list[Band]:
    """Bands from names and `start:stop:step` ranges, in order and without repeats.

    `lp10:30:10` is lp10, lp20 and lp30. `bp0:30:15` is bp0-15 and bp15-30.
    """
    if isinstance(names, str | Band):
        names = str(names).split(",")
    expanded = (one for name in names for one in _expand(_without_file(str(name))))
    return list(dict.fromkeys(map(Band.parse, expanded)))


def without_files(names: str | Band) -> str:
    """The same names and ranges, with each `.npy` file's content name in the place of its path."""
    return ",".join(map(_without_file, str(names).split(",")))


def _without_file(name: str) -> str:
    match = FILE_NAME.fullmatch(name.strip())
    return f"{Band.parse(match[1])}{match[2]}" if match else name


def _expand(name: str) -> list[str]:
    if ":" not in name:
        return [name]
    try:
        choices = [_choices(part) for part in name.strip().lower().split("_")]
        if prod(map(len, choices)) > MAX_BANDS_IN_RANGE + 1:
            raise BadName(f"it holds over {MAX_BANDS_IN_RANGE:,} bands.")
    except BadName as error:
        raise InputError(f'band range "{name}": {error}') from None
    return ["_".join(parts) for parts in product(*choices)]


def _choices(part: str) -> list[str]:
    """What one part of a name stands for."""
    if ":" not in part:
        return [part]
    if match := _RING_RANGE.fullmatch(part):
        return [f"ring{place}{match[4]}" for place in _steps(match[1], match[2], match[3] or "1")]
    if not (match := _RANGE.fullmatch(part)):
        raise BadName("expected start:stop:step, as in lp10:110:20, or ring1:8of8.")
    kind, edges = match[1], _steps(*match.groups()[1:])
    if kind in ("bp", "bs", "or"):
        return [f"{kind}{low}-{high}" for low, high in pairwise(edges)]
    return [kind + edge for edge in edges]


def _steps(*numbers: str) -> list[str]:
    start, stop, step = map(Decimal, numbers)
    if not (step > 0 and 1 <= (stop - start) / step <= MAX_BANDS_IN_RANGE):
        raise BadName(f"expected 1 to {MAX_BANDS_IN_RANGE:,} steps from start to stop.")
    return [f"{start + index * step:f}" for index in range(int((stop - start) / step) + 1)]
