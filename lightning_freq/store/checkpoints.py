"""Checkpoint files: plain tensors and values, so that they load with `weights_only`."""

import io
import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from lightning_freq.errors import InputError, quoted
from lightning_freq.spectral.array_mask import ArrayMask
from lightning_freq.store.files import FORMAT_VERSION, check_version, replacing

Checkpoint = dict[str, Any]
VERSION_KEY = "lightning_freq_format"

log = logging.getLogger(__name__)


class DamagedFile(InputError):
    pass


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
        except Exception as error:
            raise DamagedFile(f"{path} is damaged, or is not a file of weights.") from error
    if isinstance(content, dict) and VERSION_KEY in content:
        check_version(content[VERSION_KEY], path)
        for gains in content.get("masks", ()):
            ArrayMask.of(gains)
        return _from_format_1(content) if content[VERSION_KEY] == 1 else content
    return content


def _from_format_1(checkpoint: Checkpoint) -> Checkpoint:
    """Format 1 had its own names for what Lightning now saves."""
    optimizer, scaler = checkpoint.pop("optimizer"), checkpoint.pop("scaler")
    settings = checkpoint["config"]
    reading = {"seed": settings["seed"], "val_fraction": settings["data"]["val_fraction"]}
    return checkpoint | {
        "model": checkpoint["model"] | {"reading": reading},
        "pytorch-lightning_version": "2.6.0",
        "optimizer_states": [optimizer],
        "lr_schedulers": [],
        "callbacks": {},
        "finished": checkpoint["epoch"] == checkpoint["config"]["train"]["epochs"],
        **({"MixedPrecision": scaler} if scaler else {}),
    }


class Checkpoints:
    """`last.ckpt`, the one before it, and the one with the best validation accuracy."""

    def __init__(self, folder: Path) -> None:
        self.last = folder / "last.ckpt"
        self.previous = folder / "previous.ckpt"
        self.best = folder / "best.ckpt"

    def save(self, checkpoint: Checkpoint, *, is_best: bool = False) -> None:
        # Through memory, because torch.save hides a full disk behind an unrelated error.
        buffer = io.BytesIO()
        torch.save({VERSION_KEY: FORMAT_VERSION, **checkpoint}, buffer)
        buffer.seek(0)
        if objects := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
            raise InputError(
                f"a callback's state holds {quoted(objects)}, with which the run could not be "
                "resumed safely. Let its state_dict() give tensors and plain values."
            )
        if is_best:
            with replacing(self.best, checked=True) as file:
                file.write(buffer.getbuffer())
        with replacing(self.last, keep_old_as=self.previous, checked=True) as file:
            file.write(buffer.getbuffer())

    def exist(self) -> bool:
        return any(path.exists() for path in (self.last, self.previous, self.best))

    def check_own(self, run_id: str | None) -> None:
        """Refuse to go on from, or to replace, a file that was put here by hand."""
        for path in filter(Path.exists, (self.last, self.previous, self.best)):
            try:
                content = read_torch_file(path)
            except DamagedFile:
                continue
            is_ours = isinstance(content, dict) and "metric_rows" in content
            if not is_ours or content.get("run_id", run_id) != run_id:
                raise InputError(f"{path} is not a checkpoint of this run. Move it elsewhere.")

    def load_newest(self) -> Checkpoint | None:
        """The checkpoint to resume from, or None for a run that has saved none."""
        if not self.last.exists():
            older = next(filter(Path.exists, (self.previous, self.best)), None)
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
        log.warning(f"{self.last} is damaged. Falling back to {self.previous.name}.")
        # Out of the way, or the next save would put it in the place of the good one.
        self.last.replace(self.last.with_suffix(".damaged"))
        return checkpoint
