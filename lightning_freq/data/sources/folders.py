"""Data stored as image files: in class folders, or beside a label file."""

from dataclasses import dataclass, replace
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
from lightning_freq.data.sources.index import LeftOut, list_files, subfolders
from lightning_freq.data.sources.labels import LabelFile
from lightning_freq.data.sources.splits import NO_SPLITS, OR_CLASSES, find_splits, role_of
from lightning_freq.errors import InputError, quoted, warn

_KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")
_KAGGLE_LABELS = "LOC_val_solution.csv"


@dataclass(frozen=True)
class _Files:
    root: Path
    config: DataConfig

    def read(self, image: str) -> Image.Image:
        file = self.root / image
        return decode(file, file, self.config.bit_depth, self.config.alpha)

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
        self._splits = find_splits(self._root, config)
        self._train, self._val = _prefix(self._splits.train), _prefix(self._splits.val)
        self._left_out: dict[str, LeftOut] = {}

    def train(self) -> ImageSet | None:
        return None if self._train is None else self._load(self._train)

    def val(self) -> ImageSet | None:
        return None if self._val is None or self._val_is_unlabelled else self._load(self._val)

    def describe(self) -> str:
        """Counts the files left out of the splits that have been read."""
        splits = self._splits
        if self._val_is_unlabelled:
            splits = replace(splits, val=None, unused=[*splits.unused, str(splits.val)])
        labels = f"labels from {self._label_path}" if self._listed else "a class for each folder"
        left_out = sum(files.count for files in self._left_out.values())
        others = f"; files left out, for want of an image's extension: {left_out:,}"
        return f"{splits.describe(_show)}; {labels}{others if left_out else ''}"

    @cached_property
    def _val_is_unlabelled(self) -> bool:
        """As in a competition, whose label file covers only the training images."""
        return (
            self._val is not None
            and self._config.val_split is None
            and list(self._listed) == [self._train]
            and role_of(self._val)[0] == "test"
            and len(subfolders(self._root / self._val)) < 2
        )

    def _load(self, prefix: str) -> ImageSet:
        ids, labels = self._listed.get(prefix) or self._in_class_folders(prefix)
        codes, classes = encode_labels(labels, self._config.first_label)
        files = _Files(self._root, self._config)
        return ImageSet(ids, codes, classes, files.read, files.stored)

    def _ids(self, prefix: str) -> pa.Array:
        folder = self._root / prefix
        paths, left_out = list_files(folder)
        self._left_out[prefix] = left_out
        doubt = (
            f" Files left out of {folder}, for want of an image's extension: {left_out.unknown:,}, "
            f"such as {quoted(left_out.examples)}. Rename any that are images to end in .jpg "
            "or .png."
        ) * bool(left_out.unknown)
        if not len(paths):
            raise InputError(f"{folder} holds no images.{doubt}")
        if doubt:
            warn(doubt.strip())
        return pc.binary_join_element_wise(prefix, paths, "") if prefix else paths

    def _in_class_folders(self, prefix: str) -> tuple[pa.Array, pa.Array]:
        folder, ids = self._root / prefix, self._ids(prefix)
        pattern = rf"^(?:[^/]*/){{{prefix.count('/')}}}(?P<name>[^/]*)/"
        labels = pc.struct_field(pc.extract_regex(ids, pattern), "name")
        if labels.null_count == len(ids):
            raise InputError(
                f"{folder} holds images but no class folders, so they have no labels. "
                "Sort them into a folder for each class, or give data.labels=FILE."
                + f" To do without that folder, give the other as data.path. {OR_CLASSES}"
                * bool(prefix)
            )
        if labels.null_count:
            loose = ids.filter(labels.is_null()).to_pylist()
            raise InputError(
                f"{folder} holds images outside its class folders: {quoted(loose)}. "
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
                        f"{file.path} has no row for {quoted(ids.take(others))}. "
                        f"Only the {inside.sum():,} images that it lists are used."
                    )
            start += len(ids)
        return listed

    def _may_list(self, file: LabelFile, prefix: str) -> bool:
        """A split with class folders keeps them, unless the label file gives paths inside it."""
        return len(subfolders(self._root / prefix)) < 2 or file.mentions(prefix.rstrip("/"))


def _prefix(folder: str | None) -> str | None:
    """What the ids of a split's images start with."""
    return "" if folder == NO_SPLITS else folder and f"{folder}/"


def _show(folder: str) -> str:
    return "the whole folder" if folder == NO_SPLITS else f'"{folder}"'


def _find_label_file(root: Path, given: str | None) -> Path | None:
    if given is not None:
        path = Path(given).expanduser()
        return path if path.exists() or not (root / path).exists() else root / path
    above = root.resolve().parents[2] if root.resolve().match(str(_KAGGLE_IMAGES)) else root
    return above / _KAGGLE_LABELS if (above / _KAGGLE_LABELS).is_file() else None
