"""Lists of bands: names with commas between them, and ranges such as `lp10:110:20`."""

import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import pairwise, product
from math import prod

from lightning_freq.errors import InputError
from lightning_freq.spectral.band import FILE_NAME, NUMBER, BadName, Band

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
