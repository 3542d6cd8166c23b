"""Class names, and how they are matched to the outputs of a model."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from timm.data import ImageNetInfo

from lightning_freq.data.tables import read_table
from lightning_freq.errors import InputError, quoted, warn

_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")
_CIFAR_10 = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
_HOW_TO_MAP = (
    "Give data.class_map=FILE, a table with a class of the data and the model's output for it "
    "(a number from 0, a WordNet id or a class name) on each row."
)


def encode_labels(labels: pa.Array, first_label: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each label's position among the sorted classes, and those classes."""
    encoded = labels.dictionary_encode()
    written = encoded.dictionary.to_pylist()
    names = [canonical(name) for name in written]
    if first_label:
        names = [_count_from_zero(name, first_label) for name in names]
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
    return codes[encoded.indices.to_numpy()], classes


def canonical(name: str) -> str:
    """One spelling for "007", "7" and "7.0", and for the two ways to store an accent."""
    name = unicodedata.normalize("NFC", name.strip())
    number = _NUMBER.fullmatch(name)
    return str(int(number[1])) if number else name


def match_to_head(
    classes: Sequence[str], head: Sequence[str] | None, outputs: int, class_map: Path | None = None
) -> list[int]:
    """The model's output for each class of the data. `head` names the outputs, if they are known.

    A number is an output's position, unless the head's own names are numbers. Outputs without
    names are taken to be in the classes' sorted order, if there is one for each class.
    """
    is_named = not any(map(_NUMBER.fullmatch, classes))
    if head is None and class_map is None and is_named and len(classes) == outputs:
        if tuple(classes) != _CIFAR_10:
            warn(
                "The model does not name its outputs, so they are taken to be the classes in "
                f"sorted order, as in torchvision: {quoted(classes)}. If they are not, give "
                "data.class_map=FILE."
            )
        return list(range(outputs))
    mapping = _read_class_map(class_map) if class_map else {}
    names = [mapping.get(name, name) for name in classes]
    candidates = _candidates(head or ())
    if not mapping and all(map(_NUMBER.fullmatch, head or ["?"])):
        positions = {}
    else:
        positions = {str(index): [index] for index in range(outputs)}
    found = [positions.get(name) or candidates.get(_fold(name), []) for name in names]
    if unclear := [name for name, match in zip(names, found, strict=True) if len(match) > 1]:
        raise InputError(
            f"class {quoted(unclear)} fits several outputs of the model. {_HOW_TO_MAP}"
        )
    if unknown := [name for name, match in zip(names, found, strict=True) if not match]:
        hint = " If labels count from 1, set data.first_label=1." * all(map(str.isdigit, unknown))
        raise InputError(
            f"class {quoted(unknown)} is not among the {outputs:,} outputs of the model.{hint} "
            + _HOW_TO_MAP
        )
    return [match[0] for match in found]


def as_wordnet_ids(names: Sequence[str]) -> Sequence[str]:
    """WordNet ids in the place of a whole list of ImageNet's class descriptions, in their order.

    A few descriptions ("crane", "maillot") are shared, so only the whole list can tell them apart.
    """
    known = _descriptions()
    if len(names) != len(known):
        return names
    agreeing = sum(
        _fold(name.split(",")[0]) == _fold(text.split(",")[0])
        for name, text in zip(names, known.values(), strict=True)
    )
    return imagenet_classes() if agreeing >= 0.99 * len(known) else names


def imagenet_classes() -> tuple[str, ...]:
    return tuple(_descriptions())


def readable(names: Sequence[str]) -> list[str]:
    return [_descriptions().get(name, name).split(",")[0] for name in names]


def _candidates(head: Sequence[str]) -> dict[str, list[int]]:
    """The outputs that a name may mean: their own names, or else their ImageNet synonyms."""
    own, synonyms = defaultdict(list), defaultdict(list)
    for index, name in enumerate(head):
        own[_fold(name)].append(index)
        if text := _descriptions().get(name):
            for synonym in {_fold(text), *map(_fold, text.split(","))}:
                synonyms[synonym].append(index)
    return {**synonyms, **own}


def _read_class_map(path: Path) -> dict[str, str]:
    table = read_table(path)
    if table.shape[1] != 2:
        raise InputError(f"{path} has {table.shape[1]} columns: expected a class and its output.")
    names, targets = (table[column].map(canonical) for column in table)
    if len(repeated := names[names.duplicated()]):
        raise InputError(f"{path} repeats class {quoted(repeated)}.")
    return dict(zip(names, targets, strict=True))


def _count_from_zero(name: str, first_label: int) -> str:
    if not _NUMBER.fullmatch(name) or int(name) < first_label:
        raise InputError(
            f'data.first_label={first_label}, but the data has class "{name}": expected numbers '
            f"from {first_label}."
        )
    return str(int(name) - first_label)


def _sort_key(name: str) -> tuple[int, int, str]:
    return (0, int(name), "") if _NUMBER.fullmatch(name) else (1, 0, name)


def _fold(name: str) -> str:
    return name.strip().replace("_", " ").casefold()


@cache
def _descriptions() -> dict[str, str]:
    return ImageNetInfo().label_descriptions(as_dict=True)
