"""A study's named lists, and the `{name}` that stands for one in a setting."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

from lightning_freq.errors import InputError, check_choice, nearest
from lightning_freq.evaluation.conditions import suited_bands
from lightning_freq.parsing import Setting, as_list
from lightning_freq.spectral import FULL, parse_bands

PLACEHOLDER = re.compile(r"\{(\w+)\}")
FROM_BANDS = ("complements", "plain_bands", "plain_complements")
"""The lists that are made from `bands`. An attack takes a plain band: one without `_periodic`."""

Lists = dict[str, list[str]]


def study_lists(
    own: Mapping[str, Any],
    given: Sequence[Setting],
    follow_size: Sequence[str],
    optional: Sequence[str],
    side: Callable[[Lists], int],
) -> Lists:
    """The file's own lists, or those that the user gave in their place.

    The bands of the file's lists in `follow_size` are made to suit images of this `side`. Only
    the lists in `optional` may be empty, or `none`.
    """
    known = [f"study.{name}" for name in dict.fromkeys([*own, "seeds"])]
    users = {}
    for key, value, _ in given:
        if key.startswith("study."):
            check_choice("setting", key, known)
            users[key.removeprefix("study.")] = value
    values = {**own, **users}
    lists = {name: list(dict.fromkeys(map(str, as_list(values[name])))) for name in values}
    for name in follow_size:
        check_choice("follow_size", str(name), own)
    if following := [name for name in follow_size if name not in users]:
        size = side(lists)
        for name in following:
            lists[name] = _suited(lists[name], size)
    for name, items in lists.items():
        if name in optional and items == ["none"]:
            lists[name] = []
        elif name not in optional and not items:
            raise InputError(f"study.{name} is empty: expected at least one value.")
    if "bands" in lists:
        bands = parse_bands(lists["bands"])
        lists["bands"] = [str(band) for band in bands]
        lists["complements"] = [str(~band) for band in bands if band != FULL]
        plain = dict.fromkeys(band.plain for band in bands)
        lists["plain_bands"] = [str(band) for band in plain]
        lists["plain_complements"] = [str(~band) for band in plain if band != FULL]
    return lists


def _suited(items: list[str], side: int) -> list[str]:
    """Bands or bare radii that were written for 224×224, for images of this side."""
    if not all(item.isdigit() for item in items):
        return list(map(str, suited_bands(items, (side, side))))
    bands = suited_bands([f"lp{radius}" for radius in items], (side, side))
    return [str(band).removeprefix("lp") for band in bands]


def filled(text: str, lists: Lists, where: str) -> str:
    """Each item of a text, repeated for every combination of the lists that it names."""
    return ",".join(one for item in text.split(",") for one in _combinations(item, lists, where))


def _combinations(item: str, lists: Lists, where: str) -> list[str]:
    names = list(dict.fromkeys(PLACEHOLDER.findall(item)))
    if unknown := next((name for name in names if name not in lists), None):
        raise InputError(f"{where}: no list is called {{{unknown}}}.{nearest(unknown, lists)}")

    def with_values(values: Sequence[str]) -> str:
        return PLACEHOLDER.sub(lambda found: values[names.index(found[1])], item)

    return [with_values(values) for values in product(*(lists[name] for name in names))]
