"""Which of a data set's named parts trains, and which validates."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightning_freq.data.config import DataConfig
from lightning_freq.data.image_set import ImageSet
from lightning_freq.errors import InputError, nearest, some

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation")
TEST_NAMES = ("test", "testing")
USUAL_NAMES = TRAIN_NAMES + VAL_NAMES + TEST_NAMES
NO_SPLITS = "."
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
        return ", ".join(parts) + (f"; not used: {some(self.unused)}" if self.unused else "")


class SplitSource(ABC):
    """A `Source` that loads each split by its name."""

    _splits: Splits

    def train(self) -> ImageSet | None:
        return self._load(self._splits.train) if self._splits.train else None

    def val(self) -> ImageSet | None:
        return self._load(self._splits.val) if self._splits.val else None

    @abstractmethod
    def _load(self, split: str) -> ImageSet: ...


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
                f'{key} "{name}": {where} has {some(names, 20)}.{nearest(name, names)}'
            )
    if train is not None and train == val:
        raise InputError(f'data.train_split and data.val_split both name "{train}".')
    free = [name for name in names if name not in (train, val)]
    val = val or _usual(free, VAL_NAMES, where) or _usual(free, TEST_NAMES, where)
    if train is None:
        val = val or _alike(free, "val", where) or _alike(free, "test", where)
        train = _usual(free, TRAIN_NAMES, where) or _alike(free, "train", where)
    unused = [name for name in names if name not in (train, val)]
    if len(names) == 1 and unused:
        return Splits(unused[0], None)
    if val is None and unused and config.train_split is None:
        raise InputError(
            f"{where} has {some(names, 20)}, and it is unclear which is for validation. "
            f"{NAME_THEM}. With the first alone, a part of it is held out."
        )
    return Splits(train, val, unused)


def _usual(names: Sequence[str], usual: Sequence[str], where: object) -> str | None:
    return _only([name for name in names if name.lower() in usual], where)


def _alike(names: Sequence[str], role: str, where: object) -> str | None:
    return _only([name for name in names if role_of(name)[0] == role], where)


def _only(found: Sequence[str], where: object) -> str | None:
    if len(found) > 1:
        raise InputError(f"{where} has both {some(found)}. {NAME_THEM}.")
    return found[0] if found else None
