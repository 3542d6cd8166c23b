"""The names of classes: their one spelling and order, and ImageNet's."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from timm.data import ImageNetInfo

from lightning_freq.errors import InputError, quoted

BACKGROUND = "background"
_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")


class Naming(NamedTuple):
    """How the data itself names and numbers its classes."""

    written: tuple[str, ...]
    """Each class as the data spells it, before `data.first_label` is taken off."""
    stored_order: tuple[str, ...] = ()
    """All the classes, also those without images, where the data gives each a number."""
    in_folders: bool = False


def encode_labels(
    labels: pa.Array, first_label: int
) -> tuple[np.ndarray, tuple[str, ...], tuple[str, ...]]:
    """Each label's position among the sorted classes, those classes, and how each is written."""
    encoded = labels.dictionary_encode()
    written = encoded.dictionary.to_pylist()
    names = [class_name(name, first_label) for name in written]
    classes = tuple(sorted(set(names), key=_sort_key))
    spellings = defaultdict(list)
    for name in classes:
        spellings[" ".join(name.casefold().split())].append(name)
    if clash := next((group for group in spellings.values() if len(group) > 1), None):
        raise InputError(
            f"classes {quoted(clash)} differ only in case or spaces. Give them one name."
        )
    position = {name: index for index, name in enumerate(classes)}
    codes = np.array([position[name] for name in names], dtype=np.int32)
    spelling = dict(zip(names, written, strict=True))
    return codes[encoded.indices.to_numpy()], classes, tuple(spelling[name] for name in classes)


def canonical(name: str) -> str:
    """One spelling for "007", "7" and "7.0", and for the two ways to store an accent."""
    name = unicodedata.normalize("NFC", name.strip())
    number = _NUMBER.fullmatch(name)
    return str(int(number[1])) if number else name


def class_name(written: str, first_label: int) -> str:
    """A class in its one spelling and, if it is a number, counted from 0."""
    name = canonical(written)
    if not first_label:
        return name
    if not is_number(name) or int(name) < first_label:
        raise InputError(
            f'data.first_label={first_label}, but the data has class "{name}": expected numbers '
            f"from {first_label}."
        )
    return str(int(name) - first_label)


def is_number(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name))


def folded(name: str) -> str:
    """The form in which names are compared."""
    return canonical(name).replace("_", " ").casefold()


def as_wordnet_ids(names: Sequence[str]) -> Sequence[str]:
    """WordNet ids in the place of a whole list of ImageNet's class descriptions, in their order.

    A few descriptions ("crane", "maillot") are shared, so only the whole list can tell them apart.
    The list may start with a background class.
    """
    known = imagenet_descriptions()
    if len(names) == len(known) + 1 and folded(names[0]).strip() == BACKGROUND:
        rest = tuple(as_wordnet_ids(names[1:]))
        return (BACKGROUND, *rest) if rest == imagenet_classes() else names
    if len(names) != len(known):
        return names
    agreeing = sum(
        folded(name.split(",")[0]) == folded(text.split(",")[0])
        for name, text in zip(names, known.values(), strict=True)
    )
    return imagenet_classes() if agreeing >= 0.99 * len(known) else names


def imagenet_classes() -> tuple[str, ...]:
    return tuple(imagenet_descriptions())


@cache
def imagenet_descriptions() -> dict[str, str]:
    """The synonyms of each WordNet id, split by commas."""
    return ImageNetInfo().label_descriptions(as_dict=True)


def readable(names: Sequence[str]) -> list[str]:
    return [imagenet_descriptions().get(name, name).split(",")[0] for name in names]


def _sort_key(name: str) -> tuple[int, int, str]:
    return (0, int(name), "") if is_number(name) else (1, 0, name)
