"""Data stored as image files: in class folders, or beside a label file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from lightning_freq.data.classes import encode_labels
from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import decode
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.index import list_images, subfolders
from lightning_freq.data.label_file import LabelFile
from lightning_freq.errors import InputError, some, warn

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation")
TEST_NAMES = ("test", "testing")
_KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")
_KAGGLE_LABELS = "LOC_val_solution.csv"


@dataclass(frozen=True)
class _Files:
    root: Path

    def read(self, image: str) -> Image.Image:
        return decode(self.root / image, self.root / image)

    def stored(self, image: str) -> bytes:
        try:
            return (self.root / image).read_bytes()
        except OSError:
            return b""  # Reading it for the run reports the damage.


class FolderSource:
    def __init__(self, root: Path, config: DataConfig) -> None:
        self._config = config
        self._label_path = _find_label_file(root, config.labels)
        self._root = root / _KAGGLE_IMAGES if (root / _KAGGLE_IMAGES).is_dir() else root
        self._train, self._val = _find_splits(self._root)

    def train(self) -> ImageSet | None:
        return None if self._train is None else self._load(self._train)

    def val(self) -> ImageSet | None:
        return None if self._val is None else self._load(self._val)

    def _load(self, prefix: str) -> ImageSet:
        ids, labels = self._listed.get(prefix) or self._in_class_folders(prefix)
        codes, classes = encode_labels(labels, self._config.first_label)
        files = _Files(self._root)
        return ImageSet(ids, codes, classes, files.read, files.stored)

    def _ids(self, prefix: str) -> pa.Array:
        paths = list_images(self._root / prefix)
        if not len(paths):
            raise InputError(f"{self._root / prefix} holds no images.")
        return pc.binary_join_element_wise(prefix, paths, "") if prefix else paths

    def _in_class_folders(self, prefix: str) -> tuple[pa.Array, pa.Array]:
        folder, ids = self._root / prefix, self._ids(prefix)
        pattern = rf"^(?:[^/]*/){{{prefix.count('/')}}}(?P<name>[^/]*)/"
        labels = pc.struct_field(pc.extract_regex(ids, pattern), "name")
        if labels.null_count == len(ids):
            raise InputError(
                f"{folder} holds images but no class folders, so they have no labels. "
                "Sort them into a folder for each class, or give data.labels=FILE."
            )
        if labels.null_count:
            loose = ids.filter(labels.is_null()).to_pylist()
            raise InputError(
                f"{folder} holds images outside its class folders: {some(loose)}. "
                "Move them, or give data.labels=FILE."
            )
        return ids, labels

    @cached_property
    def _listed(self) -> dict[str, tuple[pa.Array, pa.Array]]:
        """The ids and labels of each split that the label file covers."""
        if self._label_path is None:
            return {}
        file = LabelFile(self._label_path, self._config.file_column, self._config.label_column)
        prefixes = [prefix for prefix in (self._train, self._val) if prefix is not None]
        if self._train and self._val and not self._may_list(file, self._train):
            prefixes = [self._val]
        splits = [self._ids(prefix) for prefix in prefixes]
        rows, labels = file.match(pa.concat_arrays(splits), self._root)
        listed, start = {}, 0
        for prefix, ids in zip(prefixes, splits, strict=True):
            inside = (rows >= start) & (rows < start + len(ids))
            if inside.any():
                listed[prefix] = ids.take(rows[inside] - start), labels.filter(inside)
                if len(others := np.delete(np.arange(len(ids)), rows[inside] - start)):
                    warn(
                        f"{file.path} has no row for {some(ids.take(others))}. "
                        f"Only the {inside.sum():,} images that it lists are used."
                    )
            start += len(ids)
        return listed

    def _may_list(self, file: LabelFile, prefix: str) -> bool:
        """A split with class folders keeps them, unless the label file gives paths inside it."""
        return len(subfolders(self._root / prefix)) < 2 or file.mentions(prefix.rstrip("/"))


def pick_split(names: list[str], wanted: tuple[str, ...], where: Path) -> str | None:
    found = [name for name in names if name.lower() in wanted]
    if len(found) > 1:
        raise InputError(f"{where} has both {some(found)}. Keep one of them.")
    return found[0] if found else None


def _find_splits(root: Path) -> tuple[str | None, str | None]:
    """The path prefixes of the training and validation images. The empty one means all."""
    names = subfolders(root)
    train = pick_split(names, TRAIN_NAMES, root)
    val = pick_split(names, VAL_NAMES, root) or pick_split(names, TEST_NAMES, root)
    found = [name for name in (train, val) if name]
    others = [name for name in names if name.lower() not in TRAIN_NAMES + VAL_NAMES + TEST_NAMES]
    # Beside "bus" and "car", a "train" without subfolders is a class.
    if not found or (len(found) == 1 and others and not subfolders(root / found[0])):
        return "", None
    return train and f"{train}/", val and f"{val}/"


def _find_label_file(root: Path, given: str | None) -> Path | None:
    if given is not None:
        path = Path(given).expanduser()
        return path if path.exists() or not (root / path).exists() else root / path
    above = root.resolve().parents[2] if root.resolve().match(str(_KAGGLE_IMAGES)) else root
    return above / _KAGGLE_LABELS if (above / _KAGGLE_LABELS).is_file() else None
