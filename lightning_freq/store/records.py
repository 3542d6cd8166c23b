"""Records: one row for each image under each condition, in a Parquet file."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_freq.errors import InputError
from lightning_freq.store.files import FORMAT_VERSION, DamagedFile, check_version, replacing
from lightning_freq.store.masks import recall_masks, save_masks
from lightning_freq.store.migrations import RECORD_COLUMNS_NEEDED, upgrade_info, upgrade_records

CONDITION = ["band", "attack", "attack_band", "placement", "eps", "steps", "norm", "variant"]
"""The columns that together name a condition. `variant` holds whatever else tells two apart."""

SCHEMA = pa.schema(
    {
        "run": pa.string(),
        "epoch": pa.int32(),
        "image": pa.string(),
        "band": pa.string(),
        "attack": pa.string(),
        "attack_band": pa.string(),
        "placement": pa.string(),
        "eps": pa.float64(),
        "steps": pa.int32(),
        "norm": pa.string(),
        "variant": pa.string(),
        "family": pa.string(),
        "label": pa.int32(),
        "prediction": pa.int32(),
        "confidence": pa.float32(),
        "rank": pa.int32(),
        "fooled_step": pa.int32(),
        "linf": pa.float32(),
        "l2": pa.float32(),
        "leak": pa.float32(),
        "out_of_range": pa.int32(),
        "gradient_spectrum": pa.list_(pa.float32()),
    }
)
"""The columns of every record. A perturbation may add its own, which are null in other rows.

`family` is the kind of condition: clean, attack, control, or that of another perturbation.
"""
_INFO_KEY = b"lightning_freq"
_MAX_BYTES_HELD = 256_000


@dataclass(frozen=True)
class RecordInfo:
    """What holds for all the records of a run."""

    model: str = ""
    data: str = ""
    band: str = "full"
    """The band that the model was trained on."""
    size: tuple[int, int] = (224, 224)
    classes: Sequence[str] = ()
    """A readable name for each output, or none if they are unknown."""
    synthetic: bool = False
    curves: Sequence[str] = ()
    """The attacks whose fooling step gives the accuracy-against-ε curve."""
    bounded: Sequence[str] = ()
    """The attacks that respect ε, and so enter the worst case."""
    skipped: Sequence[str] = ()
    """The ids of damaged images, which have no records."""
    warnings: Sequence[str] = ()
    pixels: Mapping[str, str] = field(default_factory=dict)
    """How files became pixels: `resizing`, `bit depth` and `alpha`, as far as each is known."""
    training_images_left_out: int = 0
    """How many of the data's images have no records because the model was trained on them."""
    training_images_kept: int = 0
    """How many such images were measured all the same, under `eval.training_images=keep`."""
    chose_checkpoint: int = 0
    """How many of the data's images are ones by which these weights were chosen as `best.ckpt`."""

    def pixel_differences(self, other: "RecordInfo") -> list[str]:
        """Why the same file was not the same pixels in both runs, as far as they record it."""
        own, theirs = (
            {"size": "{}×{}".format(*info.size), **info.pixels} for info in (self, other)
        )
        return [
            f"{key}: {value} against {theirs[key]}"
            for key, value in own.items()
            if theirs.get(key, value) != value
        ]


@dataclass(frozen=True)
class Records:
    table: pa.Table = field(default_factory=SCHEMA.empty_table)
    info: RecordInfo = field(default_factory=RecordInfo)

    @property
    def columns(self) -> list[str]:
        return list(self.table.column_names)

    @property
    def epochs(self) -> list[int]:
        return sorted(pc.unique(self.table["epoch"]).to_pylist())

    def select(self, columns: Sequence[str], **wanted: Any) -> pa.Table:
        """Some columns of the rows that have the wanted values. A list means any of its values."""
        return _matching(self.table.select(_needed(columns, wanted)), wanted).select(columns)

    def read_all(self) -> "Records":
        return self

    def frame(self) -> pd.DataFrame:
        frame = self.table.to_pandas()
        frame["correct"] = frame["rank"] == 1
        if (is_unmeasured := frame["rank"].isna()).any():
            frame["correct"] = frame["correct"].astype("boolean").mask(is_unmeasured)
        return frame

    def write(self, path: Path) -> None:
        save_masks(path.parent, self._band_names())
        with replacing(path) as file:
            pq.write_table(self.table.replace_schema_metadata(self._metadata()), file)

    def append_to(self, path: Path, epoch: int) -> None:
        """Add one epoch to a file, in the place of that epoch and any later one."""
        save_masks(path.parent, self._band_names())
        stored = []
        # Any other file of this name is moved aside.
        with suppress(DamagedFile, FileNotFoundError):
            stored.append(StoredRecords(path).schema)
        schema = pa.unify_schemas([SCHEMA, self.table.schema, *stored])
        schema = schema.with_metadata(self._metadata())
        with replacing(path) as file, pq.ParquetWriter(file, schema) as writer:
            for batch in _batches_of(path) if stored else ():
                earlier = pa.table(batch).filter(pc.field("epoch") < epoch)
                if len(earlier):
                    writer.write_table(
                        concatenated([schema.empty_table(), upgrade_records(earlier)])
                    )
            writer.write_table(concatenated([schema.empty_table(), self.table]))

    @classmethod
    def read(cls, path: Path) -> "Records":
        return StoredRecords(path).read_all()

    @classmethod
    def join(cls, parts: Iterable["Records"]) -> "Records":
        """The records of several sets of images, from one run."""
        parts = list(parts)
        info = replace(
            parts[-1].info,
            skipped=[image for part in parts for image in part.info.skipped],
            warnings=list(dict.fromkeys(text for part in parts for text in part.info.warnings)),
        )
        return cls(concatenated(part.table for part in parts), info)

    def _band_names(self) -> str:
        return str([self.table[name].unique().to_pylist() for name in ("band", "attack_band")])

    def _metadata(self) -> dict[bytes, bytes]:
        info = {"format_version": FORMAT_VERSION, **asdict(self.info)}
        return {_INFO_KEY: json.dumps(info).encode()}


class StoredRecords:
    """A file of records, read in pieces and never left open, so that many runs can be loaded.

    It keeps giving the epochs that it had at first, while a run that goes on adds others.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        recall_masks(path.parent)
        self._held = path.read_bytes() if path.stat().st_size <= _MAX_BYTES_HELD else None
        self._stamp: object = None
        self._checksums: dict[int, int] = {}
        self._epochs_in_group: list[set[int]] = []
        with self._opened() as file:
            info = json.loads((file.schema_arrow.metadata or {})[_INFO_KEY])
            self.schema = concatenated([upgrade_records(file.schema_arrow.empty_table())]).schema
        check_version(info["format_version"], path)
        info = upgrade_info(info, path)
        known = {entry.name: info[entry.name] for entry in fields(RecordInfo) if entry.name in info}
        self.info = replace(RecordInfo(**known), size=tuple(info["size"]))
        self.columns: list[str] = self.schema.names
        self.epochs: list[int] = sorted(self._checksums)

    def select(self, columns: Sequence[str], **wanted: Any) -> pa.Table:
        """Some columns of the rows that have the wanted values. A list means any of its values."""
        epochs = set(_as_list(wanted.get("epoch", self.epochs))) & set(self.epochs)
        wanted["epoch"] = sorted(epochs)
        needed = _needed(columns, wanted)
        with self._opened() as file:
            parts = [
                _matching(_read_group(file, group, needed), wanted).select(columns)
                for group, held in enumerate(self._epochs_in_group)
                if held & epochs
            ]
        return pa.concat_tables(parts) if parts else self.schema.empty_table().select(columns)

    def read_all(self) -> Records:
        with self._opened() as file:
            table = concatenated([upgrade_records(file.read())]).select(self.columns)
        return Records(_matching(table, {"epoch": self.epochs}), self.info)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        is_held = self._held is not None
        with pa.BufferReader(self._held) if is_held else self._path.open("rb") as source:
            status = None if is_held else os.fstat(source.fileno())
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns) if status else "held"
            try:
                file = pq.ParquetFile(source, pre_buffer=False)
                if stamp != self._stamp:
                    self._index(file)
                    self._stamp = stamp
                yield file
            except (pa.ArrowException, KeyError, OSError) as error:
                # Arrow reports bad bytes as an OSError too, but without the system's number.
                if isinstance(error, MemoryError) or getattr(error, "errno", None):
                    raise
                raise DamagedFile(f"{self._path} is damaged, or not a file of records.") from error

    def _index(self, file: pq.ParquetFile) -> None:
        """Note where each epoch lies, and refuse a file in which a known epoch has changed."""
        checksums: dict[int, int] = {}
        groups = []
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, ["epoch", "label", "prediction"])
            groups.append(set(pc.unique(table["epoch"]).to_pylist()))
            for epoch in groups[-1]:
                rows = _matching(table, {"epoch": epoch}).columns
                answers = np.stack([column.fill_null(-1).to_numpy() for column in rows], axis=1)
                checksums[epoch] = zlib.crc32(answers.tobytes(), checksums.get(epoch, 0))
        if not self._checksums.items() <= checksums.items():
            raise InputError(f"{self._path} now holds other records. Load the run again.")
        self._checksums, self._epochs_in_group = self._checksums or checksums, groups


AnyRecords = Records | StoredRecords


def _batches_of(path: Path) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:
        yield from pq.ParquetFile(file).iter_batches()


def _needed(columns: Sequence[str], wanted: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys([*columns, *wanted]))


def _matching(table: pa.Table, wanted: Mapping[str, Any]) -> pa.Table:
    for name, values in wanted.items():
        keep = pc.is_in(table[name], pa.array(_as_list(values), table[name].type))
        if not pc.all(keep).as_py():
            table = table.filter(keep)
    return table


def _as_list(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values]


def concatenated(tables: Iterable[pa.Table]) -> pa.Table:
    """One table with `SCHEMA`'s columns first, and null where a table lacks a column."""
    parts = [SCHEMA.empty_table(), *tables]
    return pa.concat_tables(parts, promote_options="default").combine_chunks()


def _read_group(file: pq.ParquetFile, group: int, columns: Sequence[str]) -> pa.Table:
    stored = set(file.schema_arrow.names)
    if stored.issuperset(columns):
        return file.read_row_group(group, columns)
    at_hand = sorted(stored & {*columns, *RECORD_COLUMNS_NEEDED})
    return upgrade_records(file.read_row_group(group, at_hand))
