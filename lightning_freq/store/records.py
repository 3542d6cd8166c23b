"""Records: one row for each image under each condition, in a Parquet file."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_freq.errors import InputError
from lightning_freq.store.files import FORMAT_VERSION, check_version, replacing
from lightning_freq.store.masks import recall_masks, save_masks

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
        return frame

    def last_epoch(self) -> "Records":
        epochs = self.table["epoch"]
        return replace(self, table=self.table.filter(pc.equal(epochs, pc.max(epochs))))

    def write(self, path: Path) -> None:
        save_masks(path.parent, self._band_names())
        with replacing(path) as file:
            pq.write_table(self.table.replace_schema_metadata(self._metadata()), file)

    def append_to(self, path: Path, epoch: int) -> None:
        """Add one epoch to a file, in the place of that epoch and any later one."""
        save_masks(path.parent, self._band_names())
        stored = [pq.read_schema(path)] if path.exists() else []
        schema = pa.unify_schemas([SCHEMA, self.table.schema, *stored])
        schema = schema.with_metadata(self._metadata())
        with replacing(path) as file, pq.ParquetWriter(file, schema) as writer:
            for batch in pq.ParquetFile(path).iter_batches() if stored else ():
                earlier = pa.table(batch).filter(pc.field("epoch") < epoch)
                if len(earlier):
                    writer.write_table(concatenated([schema.empty_table(), _upgraded(earlier)]))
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
    """A file of records, read in pieces, so that many runs can be open at once.

    The file stays open. A run that goes on replaces it with another, and so changes nothing here.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        recall_masks(path.parent)
        with self._reading():
            self._file = pq.ParquetFile(path, pre_buffer=False)
            info = json.loads((self._file.schema_arrow.metadata or {})[_INFO_KEY])
        check_version(info["format_version"], path)
        known = {entry.name: info[entry.name] for entry in fields(RecordInfo) if entry.name in info}
        self.info = replace(RecordInfo(**known), size=tuple(info["size"]))
        self._empty = concatenated([_upgraded(self._file.schema_arrow.empty_table())])
        self.columns: list[str] = self._empty.column_names
        self._epochs_in_group = [
            set(pc.unique(self._read_group(group, ["epoch"])["epoch"]).to_pylist())
            for group in range(self._file.num_row_groups)
        ]
        self.epochs: list[int] = sorted(set().union(*self._epochs_in_group))

    def select(self, columns: Sequence[str], **wanted: Any) -> pa.Table:
        """Some columns of the rows that have the wanted values. A list means any of its values."""
        needed = _needed(columns, wanted)
        epochs = set(_as_list(wanted.get("epoch", self.epochs)))
        parts = [
            _matching(self._read_group(group, needed), wanted).select(columns)
            for group, held in enumerate(self._epochs_in_group)
            if held & epochs
        ]
        return pa.concat_tables(parts) if parts else self._empty.select(columns)

    def read_all(self) -> Records:
        with self._reading():
            return Records(concatenated([_upgraded(self._file.read())]), self.info)

    def _read_group(self, group: int, columns: Sequence[str]) -> pa.Table:
        stored = set(self._file.schema_arrow.names)
        with self._reading():
            if stored.issuperset(columns):
                return self._file.read_row_group(group, columns)
            released = stored & {*columns, "attack", "steps"}
            return _upgraded(self._file.read_row_group(group, sorted(released)))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, KeyError) as error:
            raise InputError(
                f"{self._path} is missing, damaged, or not a file of records."
            ) from error


AnyRecords = Records | StoredRecords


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


def _upgraded(table: pa.Table) -> pa.Table:
    """Format 1 had L∞ attacks, their two controls and sinusoids, told apart by name alone."""
    if "family" in table.column_names:
        return table
    names = table["attack"]
    family = pc.if_else(pc.match_substring_regex(names, "^noise_like_|_8bit$"), "control", "attack")
    family = pc.if_else(pc.equal(names, "sinusoid"), "sinusoid", family)
    family = pc.if_else(pc.equal(names, "none"), "clean", family)
    return (
        table.append_column("norm", pc.if_else(pc.greater(table["steps"], 0), "linf", ""))
        .append_column("variant", pa.repeat("", len(table)))
        .append_column("family", family)
    )
