"""Common corruptions (Hendrycks and Dietterich, 2019), as `eval.corruptions` names them."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

from lightning_freq.errors import InputError, nearest, quoted
from lightning_freq.evaluation.corruptions.base import Corruption
from lightning_freq.evaluation.corruptions.computed import ComputedCorruption
from lightning_freq.evaluation.corruptions.stored import StoredCorruption, StoredSet, open_set
from lightning_freq.results.corruptions import NAMES, SEVERITIES, in_usual_order

_ALL = "all"


def corruptions_for(setting: Sequence[str] | None) -> list[Corruption]:
    """Each corruption that the setting asks for, at each severity."""
    stored, names = _read(setting or ())
    if stored is None:
        return [ComputedCorruption(*one) for one in product(names, SEVERITIES)]
    return [StoredCorruption(*one, stored) for one in product(names, SEVERITIES)]


def fingerprint(setting: Sequence[str] | None) -> str | None:
    """A text that changes whenever the corrupted images do, and not when their folder moves."""
    stored, names = _read(setting or ())
    if stored is None:
        return ",".join(names) or None
    return f"{len(names)} stored corruptions ({stored.fingerprint(names)})"


def _read(setting: Sequence[str]) -> tuple[StoredSet | None, list[str]]:
    """The stored set, if the first item is a folder, and the names that the other items choose."""
    items, stored = list(setting), None
    if items and items[0].lower() not in (*NAMES, _ALL):
        folder = Path(items[0]).expanduser()
        if not folder.is_dir():
            raise InputError(
                f'eval.corruptions="{items[0]}" is neither a folder, nor "all", nor one of '
                f"{', '.join(NAMES)}.{nearest(items[0], NAMES)}"
            )
        stored, items = open_set(folder), items[1:] or [_ALL]
    known = list(NAMES if stored is None else stored.paths)
    names = [item if item in known else item.lower() for item in items]
    if unknown := [name for name in names if name not in (*known, _ALL)]:
        raise InputError(
            f"eval.corruptions has {quoted(unknown)}: expected at most one folder, first, and then "
            f"names among {', '.join(in_usual_order(known))}.{nearest(unknown[0], known)}"
        )
    return stored, in_usual_order(known if _ALL in names else names)
