"""Checkpoint files: plain tensors and values, so that they load with `weights_only`."""

import io
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lightning_freq.errors import InputError, quoted
from lightning_freq.spectral.array_mask import ArrayMask
from lightning_freq.store.files import (
    FORMAT_VERSION,
    DamagedFile,
    check_version,
    move_aside,
    replacing,
)
from lightning_freq.store.migrations import upgrade_checkpoint

Checkpoint = dict[str, Any]
VERSION_KEY = "lightning_freq_format"


def read_torch_file(path: Path) -> Any:
    """Load a file that torch saved, without running any code from it."""
    with path.open("rb") as file:
        try:
            # torch.load ignores the checksums that torch.save writes.
            if zipfile.is_zipfile(file) and (member := zipfile.ZipFile(file).testzip()):
                raise zipfile.BadZipFile(f"bad checksum in {member}")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise DamagedFile(
                f"{path} is damaged, or holds Python objects, which are not safe to load. "
                "Save the model's state_dict() alone."
            ) from error
        except MemoryError:
            raise
        except Exception as error:
            raise DamagedFile(f"{path} is damaged, or is not a file of weights.") from error
    if isinstance(content, dict) and VERSION_KEY in content:
        check_version(content[VERSION_KEY], path)
        for gains in content.get("masks", ()):
            ArrayMask.of(gains)
        return upgrade_checkpoint(content, content[VERSION_KEY], path)
    return content


class Checkpoints:
    """`last.ckpt`, the one before it, and the one with the best validation accuracy."""

    def __init__(self, folder: Path) -> None:
        self.last = folder / "last.ckpt"
        self.previous = folder / "previous.ckpt"
        self.best = folder / "best.ckpt"
        self.files = (self.last, self.previous, self.best)

    def save(self, checkpoint: Checkpoint, *, is_best: bool = False) -> None:
        content = _serialised(checkpoint)
        if is_best:
            with replacing(self.best, checked=True) as file:
                file.write(_serialised(checkpoint | {"is_best": True}))
        with replacing(self.last, keep_old_as=self.previous, checked=True) as file:
            file.write(content)

    def exist(self) -> bool:
        return any(path.exists() for path in self.files)

    def keep_own(self, run_id: str | None) -> None:
        """Move aside each file that was put here by hand, so that it is not used or replaced."""
        for path in filter(Path.exists, self.files):
            content = None
            with suppress(DamagedFile):
                content = read_torch_file(path)
            if content is None and path == self.last:
                continue
            stored = content if isinstance(content, dict) else {}
            if "metric_rows" not in stored or stored.get("run_id", run_id) != run_id:
                move_aside(path, "is not a sound checkpoint of this run")

    def load_newest(self) -> Checkpoint | None:
        """The checkpoint to resume from, or None for a run that has saved none."""
        if not self.last.exists():
            older = next(filter(Path.exists, self.files), None)
            return read_torch_file(older) if older else None
        try:
            return read_torch_file(self.last)
        except DamagedFile:
            if not self.previous.exists():
                raise DamagedFile(
                    f"{self.last} is damaged, and there is no previous checkpoint. "
                    "Delete it to start again, or give another out=FOLDER."
                ) from None
        checkpoint = read_torch_file(self.previous)
        # Out of the way, or the next save would put it in the place of the good one.
        move_aside(self.last, f"is damaged, gives way to {self.previous.name}")
        return checkpoint


def _serialised(checkpoint: Checkpoint) -> memoryview:
    """Through memory, because torch.save hides a full disk behind an unrelated error."""
    buffer = io.BytesIO()
    torch.save({VERSION_KEY: FORMAT_VERSION, **checkpoint}, buffer)
    buffer.seek(0)
    if objects := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise InputError(
            f"a callback's state holds {quoted(objects)}, with which the run could not be "
            "resumed safely. Let its state_dict() give tensors and plain values."
        )
    return buffer.getbuffer()
