"""From text to bands. A name is a base, such as `bp15-30`, and suffixes, such as `_gauss`."""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import pairwise, product
from math import prod

from lightning_freq.errors import InputError
from lightning_freq.spectral import array_mask
from lightning_freq.spectral.array_mask import ArrayMask
from lightning_freq.spectral.band import Band
from lightning_freq.spectral.masks import FULL, EqualRing, RandomMask, Ring, SmoothRing, Wedge

MAX_BANDS_IN_RANGE = 1000

_NUMBER = r"(\d{1,6}(?:\.\d{1,6})?)"
_FILE = re.compile(r"(.*\.npy)((?:_[^_/]+)*)", re.IGNORECASE)
_RANGE = re.compile(rf"(lp|hp|bp|bs|or|random){_NUMBER}:{_NUMBER}:{_NUMBER}")
_RING_RANGE = re.compile(r"ring(\d{1,6}):(\d{1,6})(?::(\d{1,6}))?(of\d+)")


class _Mistake(Exception):
    """What is wrong with a name."""


def _two_edges(kind: str, low: str, high: str) -> Band:
    if float(low) >= float(high):
        raise _Mistake("the first radius must be below the second.")
    return Ring(kind, float(low), float(high))


def _equal_ring(place: str, parts: str) -> Band:
    if not 1 <= int(place) <= int(parts):
        raise _Mistake(f"rings are counted from 1 to {parts}.")
    return EqualRing(int(place), int(parts))


def _smooth(band: Band, order: str | None = None) -> Band:
    if not isinstance(band, Ring) or band == FULL:
        raise _Mistake("a smooth edge comes right after lp, hp, bp or bs, as in lp30_gauss.")
    return SmoothRing(band, int(order) if order else None)


def _wedge(band: Band, start: str, stop: str) -> Band:
    if float(start) == float(stop) or float(start) >= 180 or float(stop) > 180:
        raise _Mistake("expected two different angles from 0 to 180, as in or0-45 or or170-10.")
    return Wedge(band, float(start), float(stop))


# Each maker gets its pattern's groups. That of a suffix first gets the band that precedes it.
_Makers = dict[str, Callable[..., Band]]
_BASES: _Makers = {
    "full": lambda: FULL,
    f"lp{_NUMBER}": lambda radius: Ring("lp", high=float(radius)),
    f"hp{_NUMBER}": lambda radius: Ring("hp", low=float(radius)),
    f"(bp|bs){_NUMBER}-{_NUMBER}": _two_edges,
    f"or{_NUMBER}-{_NUMBER}": lambda start, stop: _wedge(FULL, start, stop),
    r"ring(\d{1,6})of(\d{1,6})": _equal_ring,
    f"({array_mask.NAME})": ArrayMask,
}
_SUFFIXES: _Makers = {
    "gauss": _smooth,
    r"butter([1-9]\d?)": _smooth,
    f"or{_NUMBER}-{_NUMBER}": _wedge,
    r"random(\d{1,9})": lambda band, seed: RandomMask(band, int(seed)),
}


def parse_band(name: str) -> Band:
    text = _without_file(name).strip().lower()
    base, *suffixes = text.removeprefix("not_").split("_")
    try:
        band = _make(_BASES, base)
        if band is None:
            raise _Mistake(
                "expected lp65, hp30, bp15-30, bs15-30, full, ring2of8 or a .npy file."
                + _guess(text)
            )
        for suffix in suffixes:
            if (band := _make(_SUFFIXES, suffix, band)) is None:
                raise _Mistake(
                    f'expected _gauss, _butter2, _or0-45 or _random0 in place of "_{suffix}".'
                )
    except _Mistake as mistake:
        raise InputError(f'band "{name}": {mistake}') from None
    return ~band if text.startswith("not_") else band


def parse_bands(names: "str | Band | Iterable[str | Band]") -> list[Band]:
    """Bands from names and `start:stop:step` ranges, in order and without repeats.

    `lp10:30:10` is lp10, lp20 and lp30. `bp0:30:15` is bp0-15 and bp15-30.
    """
    if isinstance(names, str | Band):
        names = str(names).split(",")
    expanded = (one for name in names for one in _expand(_without_file(str(name))))
    return list(dict.fromkeys(map(parse_band, expanded)))


def without_files(names: str | Band) -> str:
    """The same names and ranges, with each `.npy` file's content name in the place of its path."""
    return ",".join(map(_without_file, str(names).split(",")))


def _without_file(name: str) -> str:
    match = _FILE.fullmatch(name.strip())
    return f"{ArrayMask.read(match[1])}{match[2]}" if match else name


def _make(makers: _Makers, text: str, *preceding: Band) -> Band | None:
    for pattern, make in makers.items():
        if match := re.fullmatch(pattern, text):
            return make(*preceding, *match.groups())
    return None


def _expand(name: str) -> list[str]:
    if ":" not in name:
        return [name]
    try:
        choices = [_choices(part) for part in name.strip().lower().split("_")]
        if prod(map(len, choices)) > MAX_BANDS_IN_RANGE + 1:
            raise _Mistake(f"it holds over {MAX_BANDS_IN_RANGE:,} bands.")
    except _Mistake as mistake:
        raise InputError(f'band range "{name}": {mistake}') from None
    return ["_".join(parts) for parts in product(*choices)]


def _choices(part: str) -> list[str]:
    """What one part of a name stands for."""
    if ":" not in part:
        return [part]
    if match := _RING_RANGE.fullmatch(part):
        return [f"ring{place}{match[4]}" for place in _steps(match[1], match[2], match[3] or "1")]
    if not (match := _RANGE.fullmatch(part)):
        raise _Mistake("expected start:stop:step, as in lp10:110:20, or ring1:8of8.")
    kind, edges = match[1], _steps(*match.groups()[1:])
    if kind in ("bp", "bs", "or"):
        return [f"{kind}{low}-{high}" for low, high in pairwise(edges)]
    return [kind + edge for edge in edges]


def _steps(*numbers: str) -> list[str]:
    start, stop, step = map(Decimal, numbers)
    if not (step > 0 and 1 <= (stop - start) / step <= MAX_BANDS_IN_RANGE):
        raise _Mistake(f"expected 1 to {MAX_BANDS_IN_RANGE:,} steps from start to stop.")
    return [f"{start + index * step:f}" for index in range(int((stop - start) / step) + 1)]


def _guess(text: str) -> str:
    if text.startswith("fu"):
        return ' Did you mean "full"?'
    kind = {"l": "lp", "h": "hp"}.get(text[:1], "bs" if "s" in text[:2] else "bp")
    guess = kind + "-".join(re.findall(_NUMBER, text))
    is_name = any(re.fullmatch(pattern, guess) for pattern in _BASES)
    return f' Did you mean "{guess}"?' if is_name else ""
