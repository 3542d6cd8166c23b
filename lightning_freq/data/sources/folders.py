"""Data stored as image files: in class folders, or beside a label file."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.data.config import DataConfig
from lightning_freq.data.image_set import FileReader, ImageSet
from lightning_freq.data.sources.index import LeftOut, list_files, subfolders
from lightning_freq.data.sources.labels import LabelFile
from lightning_freq.data.sources.splits import (
    IN_EACH_CLASS,
    NO_SPLITS,
    OR_CLASSES,
    Source,
    are_splits,
    find_splits,
    role_of,
)
from lightning_freq.errors import InputError, ask, quoted, warn

_KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")
_KAGGLE_LABELS = "LOC_val_solution.csv"
_TINY_IMAGENET_LABELS = "val/val_annotations.txt"


class FolderSource(Source):
    """A split is known by its prefix, which is what its images' ids start with."""

    def __init__(self, root: Path, config: DataConfig) -> None:
        self._config = config
        self._label_path = _find_label_file(root, config.labels)
        self._root = root / _KAGGLE_IMAGES if (root / _KAGGLE_IMAGES).is_dir() else root
        self.splits = find_splits(self._root, config)
        self._train, self._val = _prefix(self.splits.train), _prefix(self.splits.val)
        self._left_out: dict[Path, LeftOut] = {}

    @classmethod
    def open(cls, path: Path, config: DataConfig) -> Self | None:
        return cls(path, config) if path.is_dir() else None

    def load(self, split: str) -> ImageSet:
        prefix = _prefix(split) or ""
        ids, labels = self._listed.get(prefix) or self._in_class_folders(prefix)
        reader = FileReader(self._config, self._root)
        return ImageSet.of(ids, labels, reader, self._config, in_folders=prefix not in self._listed)

    def val(self) -> ImageSet | None:
        return None if self._val_is_unlabelled else super().val()

    def describe(self) -> str:
        """Counts the files left out of the splits that have been read."""
        splits = self.splits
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
            and not self._has_class_folders(self._val)
        )

    def _has_class_folders(self, prefix: str) -> bool:
        return prefix.startswith(IN_EACH_CLASS) or len(subfolders(self._root / prefix)) > 1

    def _ids(self, prefix: str) -> pa.Array:
        if not prefix.startswith(IN_EACH_CLASS):
            paths = self._files(self._root / prefix)
            return pc.binary_join_element_wise(prefix, paths, "") if prefix else paths
        paths = self._files(self._root)
        if len(loose := paths.filter(pc.less(pc.count_substring(paths, "/"), 2))):
            raise InputError(
                f"{self._root} has its splits inside its class folders, and {quoted(loose)} in "
                f"none of them. Move those, or give data.train_split={NO_SPLITS} for no splits."
            )
        inside = "^[^/]*/" + re.escape(prefix.removeprefix(IN_EACH_CLASS))
        if not len(ids := paths.filter(pc.match_substring_regex(paths, inside))):
            raise InputError(f"{self._root / prefix} holds no images.")
        return ids

    def _files(self, folder: Path) -> pa.Array:
        paths, left_out = list_files(folder)
        self._left_out[folder] = left_out
        note = ""
        if left_out.unknown:
            note = (
                f"Files left out of {folder}, for want of an image's extension: "
                f"{left_out.unknown:,}, such as {quoted(left_out.examples)}. Rename any that are "
                "images to end in .jpg or .png."
            )
        if not len(paths):
            raise InputError(f"{folder} holds no images. {note}".strip())
        if note:
            warn(note)
        return paths

    def _in_class_folders(self, prefix: str) -> tuple[pa.Array, pa.Array]:
        folder, ids = self._root / prefix, self._ids(prefix)
        depth = 0 if prefix.startswith(IN_EACH_CLASS) else prefix.count("/")
        pattern = rf"^(?:[^/]*/){{{depth}}}(?P<name>[^/]*)/"
        labels = pc.struct_field(pc.extract_regex(ids, pattern), "name")
        if labels.null_count == len(ids):
            other = f" To do without that folder, give the other as data.path. {OR_CLASSES}"
            raise InputError(
                f"{folder} holds images but no class folders, so they have no labels. Sort them "
                f"into a folder for each class, or give data.labels=FILE.{other if prefix else ''}"
            )
        if labels.null_count:
            loose = ids.filter(labels.is_null()).to_pylist()
            raise InputError(
                f"{folder} holds images outside its class folders: {quoted(loose)}. "
                "Move them, or give data.labels=FILE."
            )
        if not prefix and self._config.train_split is None:
            _refuse_merged_splits(ids, folder)
        return ids, labels

    @cached_property
    def _listed(self) -> dict[str, tuple[pa.Array, pa.Array]]:
        """The ids and labels of each split that the label file covers."""
        if self._label_path is None:
            return {}
        file = LabelFile(self._label_path, self._config)
        prefixes = [prefix for prefix in (self._train, self._val) if prefix is not None]
        if self._train and self._val and not self._may_list(file, self._train):
            prefixes = [self._val]
        splits = [self._ids(prefix) for prefix in prefixes]
        rows, labels = file.match(pa.concat_arrays(splits), self._root, has_splits=bool(self._val))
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
        folder = prefix.removeprefix(IN_EACH_CLASS).rstrip("/")
        return not self._has_class_folders(prefix) or file.mentions(folder)


def _refuse_merged_splits(ids: pa.Array, root: Path) -> None:
    """Test images that lie deeper in a class folder must not be trained on unasked."""
    inside = defaultdict(set)
    for folder in pc.replace_substring_regex(ids, r"/[^/]*$", "").unique().to_pylist():
        parent, _, name = folder.rpartition("/")
        while parent:
            inside[parent].add(name)
            parent, _, name = parent.rpartition("/")
    for parent, names in inside.items():
        if are_splits(names):
            raise ask(
                f"{root / parent} holds {quoted(sorted(names))}, which look like splits. To keep "
                "them apart, move the images to train/CLASS and val/CLASS.",
                {f"data.train_split={NO_SPLITS}": "take all the images of a class together"},
            )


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
    if (root / "val/images").is_dir() and (root / _TINY_IMAGENET_LABELS).is_file():
        return root / _TINY_IMAGENET_LABELS
    return above / _KAGGLE_LABELS if (above / _KAGGLE_LABELS).is_file() else None
