"""Keeps a run's training images out of its evaluations."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.config import Config
from lightning_freq.data.image_set import MEASURED_BYTES, ImageSet, checksums, ids_to_checksum
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError, quoted, warn
from lightning_freq.models.classifier import ModelSpec
from lightning_freq.store.identity import HELD_OUT, TRAINED_ON, read_images
from lightning_freq.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def unseen_by(folder: RunFolder, run: Config, images: ImageSet, *, is_own: bool) -> ImageSet:
    """The images that the run held out, if it drew them from these. Otherwise all of these.

    `is_own` says that they come from the place that the run names.
    """
    held_out = [] if images.is_validation else _held_out(folder, run, images, is_own)
    rows = np.flatnonzero(pc.is_in(images.ids, pa.array(held_out, pa.string())).to_numpy(False))
    if not held_out or (not is_own and len(rows) <= len(held_out) / 2):
        return images
    if not len(rows):
        raise InputError(
            f"none of the images that {folder.path} held out is in {run.data.path} now, such as "
            f"{quoted(held_out, 2)}. Restore them, or give other images as data.path."
        )
    if missing := sorted(set(held_out) - set(images.ids.take(rows).to_pylist())):
        warn(
            f"{len(missing):,} of the {len(held_out):,} images that the run held out are gone or "
            f"renamed, and are left out: {quoted(missing)}."
        )
    if ranks.rank() == 0:
        log.info(f"Of these, only the {len(rows):,} that {folder.path} held out are measured.")
    return images.take(rows)


def unseen_by_weights(spec: ModelSpec, images: ImageSet) -> ImageSet:
    """For a checkpoint that has left its run, and so knows only how its split was drawn."""
    if spec.held_out is None or images.is_validation:
        return images
    drawn = _redrawn(images, spec.reading["val_fraction"], spec.reading["seed"], spec.held_out)
    if drawn is None:
        warn(
            "The model was trained on a folder with no validation split. If these images come "
            "from it, they include ones that it was trained on. Give its run folder as "
            "model.checkpoint, which knows the images that were held out."
        )
    elif ranks.rank() == 0:
        log.info(f"Of these, only the {len(drawn):,} that the training held out are measured.")
    return drawn or images


def lies_in(folder: RunFolder, path: str | None) -> bool:
    """Whether a folder of files is the run's data, which has been moved or copied."""
    stored = read_images(folder.images)
    if stored is None or path is None:
        return False
    names = stored.loc[stored["role"] != TRAINED_ON, "image"].head(20)
    return any(Path(path, name).expanduser().is_file() for name in names)


def doubt_overlap(folder: RunFolder, images: ImageSet) -> None:
    """Warn of images that the run was trained on, under whatever name they have now."""
    stored = read_images(folder.images)
    if stored is None or ranks.rank() > 0:
        return
    ids = ids_to_checksum(images, MEASURED_BYTES)
    trained_on = stored.loc[stored["role"] == TRAINED_ON, "checksum"].dropna().to_numpy("int64")
    if seen := np.array(ids)[np.isin(checksums(images, ids), trained_on)].tolist():
        warn(
            f"At least {len(seen):,} of these {len(images):,} images are ones that the model was "
            f"trained on, so its accuracy is too high: {quoted(seen)}."
        )


def _redrawn(images: ImageSet, fraction: float, seed: int, fingerprint: str) -> ImageSet | None:
    if np.bincount(images.labels).min() < 2:
        return None
    _, drawn = images.split(fraction, seed)
    return drawn if drawn.fingerprint() == fingerprint else None


def _held_out(folder: RunFolder, run: Config, images: ImageSet, is_own: bool) -> list[str]:
    stored = read_images(folder.images)
    if stored is not None:
        return list(stored.loc[stored["role"] == HELD_OUT, "image"])
    # Format 1 did not store its split. Its seed gives it again, while the files are the same.
    fingerprint = folder.read_manifest()["identity"].get("validation data")
    if drawn := _redrawn(images, run.data.val_fraction, run.data.seed, fingerprint):
        return list(drawn.ids.to_pylist())
    measured = sorted(folder.measured_images())
    if is_own and not measured:
        raise InputError(
            f"the files of {run.data.path} have changed, and {folder.path} does not record which "
            "of them it held out. Restore them, or give other images as data.path."
        )
    return measured
