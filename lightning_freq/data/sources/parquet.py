"""Data stored as a downloaded Hugging Face image data set: Parquet files of encoded images."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.data.classes import as_wordnet_ids
from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import File
from lightning_freq.data.image_set import EncodedReader, ImageSet
from lightning_freq.data.sources.index import is_hidden, subfolders
from lightning_freq.data.sources.splits import USUAL_NAMES, Source, choose_splits
from lightning_freq.errors import InputError, quoted

_SPLIT = re.compile(rf"(?:^|[/_-])({'|'.join(USUAL_NAMES)})[/_.-]", re.I)
_SHARD = re.compile(r"-\d+-of-\d+.*|[-_]\d+$")


def parquet_files(root: Path) -> list[Path]:
    """The Parquet files where the Hub puts them: at the top, or one folder down."""
    folders = [root, *(root / name for name in subfolders(root)[:20])]
    files = (file for folder in folders for file in folder.glob("*.parquet"))
    return sorted(f for f in files if not is_hidden(f.name) and f.name != "records.parquet")


def _by_split(root: Path) -> dict[str, list[Path]]:
    """A split has its usual name if it can, and otherwise that of its files, as "eval" has."""
    files = parquet_files(root)
    usual: dict[str | None, list[Path]] = {}
    for file in files:
        named = _SPLIT.search(file.relative_to(root).as_posix())
        usual.setdefault(named[1] if named else None, []).append(file)
    splits: dict[str, list[Path]] = {}
    for name, group in usual.items():
        own = [_SHARD.sub("", file.stem) for file in group]
        # The Hub counts each split's files, so "test" and "test_hard" both have a first one.
        are_several = sum("-00000-of-" in file.name for file in group) > 1
        is_apart = are_several or (name is None and len(usual) > 1)
        for file, stem in zip(group, own, strict=True):
            splits.setdefault(stem if is_apart else name or "train", []).append(file)
    return splits


@dataclass(frozen=True)
class _Rows(EncodedReader):
    """Reads the image whose id starts with its row, as in "validation/17/name.JPEG"."""

    dataset: Any
    column: str

    def open(self, image: str) -> tuple[File, object]:
        return io.BytesIO(self.stored(image)), image

    def stored(self, image: str) -> bytes:
        return self.dataset[int(image.split("/")[1])][self.column]["bytes"] or b""


class ParquetSource(Source):
    def __init__(self, root: Path, config: DataConfig) -> None:
        self._root, self._config = root, config
        self._files = _by_split(root)
        for split, files in self._files.items():
            if len(folders := {file.parent.name for file in files}) > 1:
                raise InputError(
                    f'{root} has split "{split}" in each of {quoted(sorted(folders))}. '
                    "Give one of those folders as data.path."
                )
        self.splits = choose_splits(list(self._files), config, root)

    @classmethod
    def open(cls, path: Path, config: DataConfig) -> Self | None:
        is_parquet = path.is_dir() and config.labels is None and parquet_files(path)
        return cls(path, config) if is_parquet else None

    def describe(self) -> str:
        return self.splits.describe('the Parquet files of "{}"'.format)

    def load(self, split: str) -> ImageSet:
        try:
            import datasets
        except ImportError as error:
            raise InputError(
                f"{self._root} holds Parquet files, which need the datasets extra: "
                'pip install ".[datasets]" in the lightning_freq checkout.'
            ) from error
        try:
            dataset = datasets.Dataset.from_parquet([str(file) for file in self._files[split]])
        except (pa.ArrowException, datasets.exceptions.DatasetsError) as error:
            reason = error.__cause__ or error
            raise InputError(f'{self._root}: split "{split}" cannot be read: {reason}') from error
        features = dataset.features
        images = self._column(features, datasets.Image, "file_column", "image")
        labels = self._column(features, datasets.ClassLabel, "label_column", "label")
        names = as_wordnet_ids(getattr(features[labels], "names", ()))
        values = self._labels(dataset.data.column(labels).combine_chunks(), names, split)
        paths = pc.struct_field(dataset.data.column(images), "path").to_pylist()
        ids = [f"{split}/{row}/{Path(path or str(row)).name}" for row, path in enumerate(paths)]
        encoded = dataset.cast_column(images, datasets.Image(decode=False))
        rows = _Rows(self._config, encoded, images)
        return ImageSet.of(pa.array(ids), values, rows, self._config, stored_order=names)

    def _column(self, features: dict[str, Any], kind: type, key: str, usual: str) -> str:
        given = getattr(self._config, key)
        typed = [name for name, feature in features.items() if isinstance(feature, kind)]
        name = given or (typed[0] if len(typed) == 1 else usual)
        if name not in features:
            raise InputError(
                f"{self._root} has columns {quoted(features, 20)}. "
                f"Name the one with the {usual}s as data.{key}."
            )
        return name

    def _labels(self, values: pa.Array, names: Sequence[str], split: str) -> pa.Array:
        if values.null_count or (
            pa.types.is_integer(values.type) and pc.min(values).as_py() < 0  # the Hub's "unknown"
        ):
            raise InputError(f'{self._root}: split "{split}" has images without a label.')
        return pa.array(names).take(values) if names else values.cast(pa.string())
