"""Which of a data set's folders or named parts trains, and which validates."""

import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Self

from lightning_freq.data.config import DataConfig
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.index import list_images, subfolders
from lightning_freq.errors import InputError, nearest, quoted

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation")
TEST_NAMES = ("test", "testing")
USUAL_NAMES = TRAIN_NAMES + VAL_NAMES + TEST_NAMES
NO_SPLITS = "."
IN_EACH_CLASS = "*/"
"""Starts the name of a split that is a subfolder of every class, as in "*/train"."""
NAME_THEM = "Name the splits with data.train_split=NAME and data.val_split=NAME"
_WORDS = {
    "train": TRAIN_NAMES,
    "val": (*VAL_NAMES, "validate", "eval", "evaluation", "dev", "holdout", "heldout"),
    "test": TEST_NAMES,
}


@dataclass(frozen=True)
class Splits:
    train: str | None
    """Data without splits is all here."""
    val: str | None
    unused: Sequence[str] = ()

    def describe(self, show: Callable[[str], str] = '"{}"'.format) -> str:
        taken = {"training" if self.val else "all": self.train, "validation": self.val}
        parts = [f"{use} images from {show(name)}" for use, name in taken.items() if name]
        return ", ".join(parts) + (f"; not used: {quoted(self.unused)}" if self.unused else "")


class Source(ABC):
    """A data set as it is stored. Data without a validation split is all in `train`.

    A new kind sets `splits`, gives `open` and `load`, and is listed in `opening.SOURCES`.
    """

    splits: Splits

    @classmethod
    def open(cls, path: Path, config: DataConfig) -> Self | None:
        """The source at `data.path`, or None if the data there is of another kind."""
        return None

    @abstractmethod
    def load(self, split: str) -> ImageSet:
        """One split's images, made with `ImageSet.of`."""

    def train(self) -> ImageSet | None:
        return self.load(self.splits.train) if self.splits.train else None

    def val(self) -> ImageSet | None:
        return self.load(self.splits.val) if self.splits.val else None

    def describe(self) -> str:
        """Which of its parts are taken as what."""
        return self.splits.describe()


def role_of(name: str) -> tuple[str | None, str]:
    """The split that a name such as "seg_test" or "TrainSet" speaks of, and the rest of it."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    found = [
        (role, match)
        for role, words in _WORDS.items()
        if (match := re.search(rf"(?<![a-z])({'|'.join(words)})(?=(set|data)?(?![a-z]))", spaced))
    ]
    if len(found) != 1:
        return None, name
    role, match = found[0]
    return role, spaced[: match.start()] + spaced[match.end() :]


def choose_splits(names: Sequence[str], config: DataConfig, where: object) -> Splits:
    """Among parts that are known to be splits. A validation split goes before a test split."""
    train, val = config.train_split, config.val_split
    for key, name in (("data.train_split", train), ("data.val_split", val)):
        if name is not None and name not in names:
            raise InputError(
                f'{key} "{name}": {where} has {quoted(names, 20)}.{nearest(name, names)}'
            )
    if train is not None and train == val:
        raise InputError(f'data.train_split and data.val_split both name "{train}".')
    free = [name for name in names if name not in (train, val)]
    val = val or _usual(free, VAL_NAMES, where) or _usual(free, TEST_NAMES, where)
    if train is None:
        val = val or _with_role(free, "val", where) or _with_role(free, "test", where)
        train = _usual(free, TRAIN_NAMES, where) or _with_role(free, "train", where)
    unused = [name for name in names if name not in (train, val)]
    if len(names) == 1 and unused:
        return Splits(unused[0], None)
    if val is None and unused and config.train_split is None:
        raise InputError(
            f"{where} has {quoted(names, 20)}, and it is unclear which is for validation. "
            f"{NAME_THEM}. With the first alone, a part of it is held out."
        )
    return Splits(train, val, unused)


def _usual(names: Sequence[str], usual: Sequence[str], where: object) -> str | None:
    return _only([name for name in names if name.lower() in usual], where)


def _with_role(names: Sequence[str], role: str, where: object) -> str | None:
    return _only([name for name in names if role_of(name)[0] == role], where)


def _only(found: Sequence[str], where: object) -> str | None:
    if len(found) > 1:
        raise InputError(f"{where} has both {quoted(found)}. {NAME_THEM}.")
    return found[0] if found else None


# More folders than this are classes, and to look into each would mean listing every image.
_MOST_SPLITS = 12
_WRAPPERS = ("images", "data")
OR_CLASSES = f"If these folders are classes, give data.train_split={NO_SPLITS}"


def find_splits(root: Path, config: DataConfig) -> Splits:
    """The folders of the training and validation images, relative to `root`."""
    in_classes = _splits_in_each_class(root)
    if in_classes and {config.train_split, config.val_split} <= {None, *in_classes}:
        chosen = choose_splits(in_classes, config, root / "*")
        train, val = (name and IN_EACH_CLASS + name for name in (chosen.train, chosen.val))
        return Splits(train, val, chosen.unused)
    train, val = (_named(root, key, getattr(config, key)) for key in ("train_split", "val_split"))
    if train == NO_SPLITS and val is None:
        return Splits(NO_SPLITS, None)
    names = subfolders(root)
    given = [name for name in (train, val) if name]
    if given:
        if NO_SPLITS in given or (train and val and _overlap(root / train, root / val)):
            raise InputError(f"{root}: data.train_split and data.val_split overlap.")
        names = [name for name in names if not any(_overlap(root / name, root / g) for g in given)]
        parts = given + [name for name in names if role_of(name)[0]]
    elif len(names) == 1 and not role_of(names[0])[0] and are_splits(subfolders(root / names[0])):
        inner = find_splits(root / names[0], config)
        train, val = (name and f"{names[0]}/{name}" for name in (inner.train, inner.val))
        return Splits(train, val, inner.unused)
    elif not (parts := _split_folders(root, names, has_label_file=config.labels is not None)):
        return Splits(NO_SPLITS, None)
    chosen = choose_splits(parts, DataConfig(train_split=train, val_split=val), root)
    unused = [name for name in names if name not in (chosen.train, chosen.val)]
    train, val = (name and _unwrapped(root, name) for name in (chosen.train, chosen.val))
    return Splits(train, val, unused)


def _splits_in_each_class(root: Path) -> list[str]:
    """The folders' names, for a layout such as "cat/train", "cat/test", "dog/train"."""
    classes, names = subfolders(root), set()
    for name in classes:
        inner = subfolders(root / name)
        training = [one for one in inner if role_of(one)[0] == "train"]
        # A training folder with folders of its own may hold the classes.
        if not training or len(subfolders(root / name / training[0])) > 1:
            return []
        names.update(inner)
    return sorted(names) if len(classes) > 1 and are_splits(names) else []


def are_splits(names: Iterable[str]) -> bool:
    """Whether the names speak of two or more kinds of split."""
    return len({role_of(name)[0] for name in names} - {None}) > 1


def _split_folders(root: Path, names: list[str], *, has_label_file: bool) -> list[str]:
    """Those of the folders that are splits: none, if they are classes."""
    usual = [name for name in names if name.lower() in USUAL_NAMES]
    named = [name for name in names if role_of(name)[0]]
    if len(usual) > 1 or usual == names or _has_twins(named):
        return named
    # Beside "bus" and "car", a "train" without subfolders is a class.
    usual = [name for name in usual if subfolders(root / name)]
    if len(names) > _MOST_SPLITS:
        return usual
    nested = {name: held for name in names if len(held := _class_folders(root, name)) > 1}
    if usual:
        return usual + _splits_beside(root, usual[0], nested, has_label_file=has_label_file)
    alike = _alike(nested)
    if named and (named == alike or named == names == list(nested)[:1]):
        return named
    if not has_label_file and len(alike) >= max(2, len(names) / 2):
        _refuse_if_splits(root, {name: nested[name] for name in alike})
    return []


def _has_twins(names: list[str]) -> bool:
    """As "seg_train" and "seg_test" are, and the classes "bullet_train" and "test_tube" are not."""
    return any(
        first[0] != second[0] and first[1] == second[1]
        for first, second in combinations(map(role_of, names), 2)
    )


def _splits_beside(
    root: Path, split: str, nested: dict[str, set[str]], *, has_label_file: bool
) -> list[str]:
    """The other folders that hold the classes of a split with a usual name."""
    others = [name for name in nested if name != split and len(list_images(root / name))]
    classes = nested.get(split, set())
    found = [name for name in others if role_of(name)[0] or _share(classes, nested[name])]
    if others and not found and split.lower() in TRAIN_NAMES and not has_label_file:
        raise InputError(
            f'{root}: "{split}" may be a split, or a class like {quoted(others)}. '
            f"{NAME_THEM}. {OR_CLASSES}"
        )
    return found


def _refuse_if_splits(root: Path, alike: dict[str, set[str]]) -> None:
    """Folders with the same subfolders are splits, or classes that are divided in one way."""
    counts = Counter(name for names in alike.values() for name in names)
    shared = sorted(name for name, count in counts.items() if count > 1)
    if len(alike) <= max(3, len(shared)) and not are_splits(shared):
        raise InputError(
            f"{root}: {quoted(alike)} each hold the folders {quoted(shared)}, so they may be "
            f"splits or classes. {NAME_THEM}. {OR_CLASSES}"
        )


def _alike(nested: dict[str, set[str]]) -> list[str]:
    pairs = (pair for pair in combinations(nested, 2) if _share(*map(nested.__getitem__, pair)))
    return sorted({name for pair in pairs for name in pair})


def _share(first: set[str], second: set[str]) -> bool:
    return len(first & second) >= max(2, min(len(first), len(second)) / 2)


def _class_folders(root: Path, name: str) -> set[str]:
    return set(subfolders(root / _unwrapped(root, name)))


def _unwrapped(root: Path, name: str) -> str:
    """Unpacking an archive often doubles a folder, as in "seg_train/seg_train/CLASS"."""
    inner = subfolders(root / name)
    is_wrapper = len(inner) == 1 and (inner[0].lower() in _WRAPPERS or role_of(inner[0])[0])
    if is_wrapper and len(subfolders(root / name / inner[0])) > 1:
        return f"{name}/{inner[0]}"
    return name


def _named(root: Path, key: str, name: str | None) -> str | None:
    if name is None:
        return None
    folder = root / Path(name).expanduser()
    if not folder.is_dir():
        names = subfolders(root)
        raise InputError(
            f'data.{key} "{name}": {root} has {quoted(names, 20)}.{nearest(name, names)}'
        )
    return Path(os.path.relpath(folder, root)).as_posix()


def _overlap(first: Path, second: Path) -> bool:
    first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)
