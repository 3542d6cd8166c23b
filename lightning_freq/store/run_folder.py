"""A run's folder: its files and its lock."""

import errno
import fcntl
import json
import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from lightning_freq.errors import InputError, quoted
from lightning_freq.store.checkpoints import Checkpoints
from lightning_freq.store.files import FORMAT_VERSION, PARTIAL, read_json, write_text, writing
from lightning_freq.store.masks import save_masks
from lightning_freq.store.metrics import MetricsFile
from lightning_freq.store.ownership import LEDGER, is_foreign, listed_in, refuse_foreign
from lightning_freq.store.records import Records, StoredRecords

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
        self.parts = self.path / "parts"
        self.metrics = MetricsFile(self.path / "metrics.csv")
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def read_manifest(self) -> dict[str, Any]:
        """What run.json holds, or nothing for a folder without a run."""
        return read_json(self.manifest)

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

    @property
    def finished(self) -> bool:
        return bool(self.read_manifest().get("finished")) and self.records.exists()

    @property
    def has_progress(self) -> bool:
        return self.checkpoints.exist() or self.records.exists() or bool(self._interim())

    @property
    def began_in_format_1(self) -> bool:
        manifest = self.read_manifest()
        return (
            self.has_progress and manifest.get("first_format", manifest.get("format_version")) == 1
        )

    def mark_finished(self) -> None:
        self._write_manifest(self.read_manifest() | {"finished": True})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against a second launch.

        The kernel drops a POSIX lock when its process dies, and unlike `flock` it does not pass
        to loader workers, which outlive a killed parent by seconds.
        """
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a")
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

    def check_free(self) -> None:
        """Refuse a folder in which a run would replace anything that is not its own."""
        if not self.manifest.exists():
            others = (self.config, self.metrics.path, self.path / "study.json")
            if self.has_progress or any(path.exists() for path in others):
                raise InputError(
                    f"{self.path} holds files that a run would overwrite, and no run.json: "
                    f"{quoted(sorted(file.name for file in self.path.glob('[!.]*')))}. "
                    "Give another out=FOLDER."
                )
        self.metrics.refuse_foreign()
        if not self.finished:
            refuse_foreign(self.report, self.images, *self._measurements())

    def check_free_for_callback(self) -> None:
        """A callback may replace what a callback wrote, and nothing of a run or of the user."""
        if self.manifest.exists():
            raise InputError(
                f"{self.path} holds a run, whose records the callback would replace. "
                "Give it another folder as out=."
            )
        refuse_foreign(*self._measurements())

    def begin(self, identity: Mapping[str, Any], config: str, launch: Mapping[str, Any]) -> str:
        """Record one launch of the run. Returns the run's id, which all its launches share."""
        earlier = self.read_manifest()
        run_id: str = earlier.get("id", secrets.token_hex(6))
        self._write_manifest(
            {
                "format_version": FORMAT_VERSION,
                "first_format": 1 if self.began_in_format_1 else FORMAT_VERSION,
                "id": run_id,
                "finished": False,
                "identity": earlier.get("identity", {}) | identity
                if self.has_progress
                else identity,
                "launches": [*earlier.get("launches", []), launch],
            }
        )
        save_masks(self.path, config)
        # A user may have edited it, to launch with it.
        if not is_foreign(self.config):
            write_text(self.config, config)
        return run_id

    def _measurements(self) -> list[Path]:
        tables = [self.path / name for name in ("classes.csv", "budgets.csv")]
        return [self.records, self.results, self.examples, *tables]

    def _interim(self) -> list[Path]:
        """The records of an unfinished evaluation, and what its perturbations have saved."""
        return sorted({*self._parts(), *listed_in(self.parts)})

    def _parts(self) -> list[Path]:
        return sorted(self.parts.glob(_PART))

    def _write_manifest(self, manifest: Mapping[str, Any]) -> None:
        text = json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
        write_text(self.manifest, text, checked=True)
