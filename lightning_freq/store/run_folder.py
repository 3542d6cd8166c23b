"""A run's folder: its files and its lock."""

import errno
import fcntl
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from lightning_freq.errors import InputError
from lightning_freq.store.checkpoints import Checkpoints
from lightning_freq.store.files import (
    LEDGER,
    PARTIAL,
    DamagedFile,
    is_foreign,
    move_aside,
    read_json,
    write_json,
    write_text,
    writing,
)
from lightning_freq.store.identity import Replicate, replicate_of
from lightning_freq.store.masks import save_masks
from lightning_freq.store.metrics import MetricsFile
from lightning_freq.store.migrations import upgrade_manifest
from lightning_freq.store.paths import with_absolute_paths
from lightning_freq.store.records import Records, StoredRecords
from lightning_freq.store.status import LOCK, StatusFile

STUDY_MANIFEST = "study.json"
_PART = "[0-9]" * 6 + ".parquet"

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.manifest = self.path / "run.json"
        self.records = self.path / "records.parquet"
        self.results = self.path / "results.csv"
        self.report = self.path / "report.html"
        self.examples = self.path / "examples.png"
        self.images = self.path / "images.parquet"
        self.attacked = self.path / "attacked"
        self.parts = self.path / "parts"
        self.status = StatusFile(self.path)
        self.metrics = MetricsFile(self.path / "metrics.csv")
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @classmethod
    def containing(cls, path: Path) -> "RunFolder | None":
        """The run whose folder or checkpoint this is."""
        folder = cls(path.parent.parent if path.is_file() else path)
        return folder if folder.manifest.is_file() else None

    def read_manifest(self) -> dict[str, Any]:
        """What run.json holds, or nothing for a folder without a run."""
        return upgrade_manifest(read_json(self.manifest), self.path)

    def update_manifest(self, **entries: Any) -> None:
        write_json(self.manifest, self.read_manifest() | entries)

    def settings(self) -> dict[str, Any]:
        """The settings of the last launch by their dotted keys, with paths that hold anywhere."""
        manifest = self.read_manifest()
        settings = manifest.get("settings", {})
        return with_absolute_paths(settings, self.path, manifest.get("working_folder"))

    @property
    def id(self) -> str | None:
        return read_json(self.manifest).get("id")

    @property
    def command(self) -> str:
        """`train`, `eval` or `analyze`, and empty for a folder without a run."""
        return str(read_json(self.manifest).get("identity", {}).get("command", ""))

    @property
    def replicate(self) -> Replicate | None:
        return replicate_of(self.read_manifest())

    @property
    def is_study(self) -> bool:
        return (self.path / STUDY_MANIFEST).exists()

    @property
    def finished(self) -> bool:
        return bool(read_json(self.manifest).get("finished")) and self.records.exists()

    @property
    def has_progress(self) -> bool:
        return self.checkpoints.exist() or self.records.exists() or bool(self._interim())

    def read_records(self) -> Records | None:
        """The records so far, also of an evaluation that has saved only some parts."""
        if self.records.exists():
            return Records.read(self.records)
        parts = self._parts()
        return Records.join(map(Records.read, parts)) if parts else None

    def measured_images(self) -> set[str]:
        files = [self.records] if self.records.exists() else self._parts()
        columns = (StoredRecords(file).select(["image"])["image"] for file in files)
        return {name for column in columns for name in pc.unique(column).to_pylist()}

    def add_part(self, records: Records) -> None:
        number = max((int(part.stem) + 1 for part in self._parts()), default=0)
        records.write(self.parts / f"{number:06d}.parquet")

    def remove_parts(self) -> None:
        for file in (*self._interim(), self.parts / LEDGER):
            file.unlink(missing_ok=True)
        with suppress(OSError):
            self.parts.rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against a second launch. A finished run that is read-only needs no lock.

        The kernel drops a POSIX lock when its process dies, and unlike `flock` it does not pass
        to loader workers, which outlive a killed parent by seconds.
        """
        if not os.access(self.path, os.W_OK, effective_ids=True) and self.finished:
            yield
            return
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / LOCK).open("a")
        with file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(
                        f"{self.path} is in use by a run that is still going. "
                        "Wait for it, or give another out=FOLDER."
                    ) from error
                log.warning(f"{self.path} cannot be locked, so a second launch would go unseen.")
            for partial in self.path.glob(f"**/.*{PARTIAL}"):
                partial.unlink(missing_ok=True)
            yield

    def make_room(self) -> None:
        """Where no run has begun, move aside whatever a new one would read as its own."""
        if self.is_study:
            raise InputError(f"{self.path} holds a study. Give another out=FOLDER.")
        try:
            if self.id:
                return
        except DamagedFile:
            if self.has_progress:
                raise
        if self._interim() or (self.records.exists() and not is_foreign(self.records)):
            raise InputError(
                f"{self.path} holds records and no run.json, so what made them is unknown. "
                "Give another out=FOLDER."
            )
        taken = (self.manifest, self.records, self.examples, self.metrics.path)
        for path in filter(os.path.lexists, (*taken, *self.checkpoints.files)):
            move_aside(path)

    def check_free_for_callback(self) -> None:
        """A callback may replace what a callback wrote, and nothing of a run."""
        if self.manifest.exists():
            raise InputError(
                f"{self.path} holds a run, whose records the callback would replace. "
                "Give it another folder as out=."
            )

    def begin(self, entries: Mapping[str, Any], config: str, launch: Mapping[str, Any]) -> str:
        """Record one launch of the run. Returns the run's id, which all its launches share."""
        earlier = self.read_manifest()
        run_id: str = earlier.get("id", secrets.token_hex(6))
        manifest = {"id": run_id, "finished": False, **entries, "launches": [launch]}
        if self.has_progress:
            # The digest of starting weights stays when their file has gone.
            manifest["identity"] = earlier["identity"] | entries["identity"]
            manifest["launches"] = [*earlier["launches"], launch]
        write_json(self.manifest, manifest)
        save_masks(self.path, config)
        write_text(self.config, config)
        return run_id

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Inside, write the files of a result from Python. They become a finished run."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Give a new folder to save the result in.")
        with self.locked():
            self.make_room()
            if self.manifest.exists():
                raise InputError(
                    f"{self.path} already holds a run, and saving replaces nothing. "
                    "Give a new folder."
                )
            yield
            identity = {"command": "analyze"}
            self.update_manifest(
                id=secrets.token_hex(6), finished=True, identity=identity, launches=[]
            )

    def _interim(self) -> list[Path]:
        """The records of an unfinished evaluation, and what its perturbations have saved."""
        return sorted({*self._parts(), *(f for f in self.parts.glob("*") if not is_foreign(f))})

    def _parts(self) -> list[Path]:
        return sorted(self.parts.glob(_PART))
