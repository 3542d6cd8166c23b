"""What a result is made from: its settings, weights and images. `train`, `eval` and studies all
ask here whether a folder's result is the one that is wanted."""

import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import pyarrow.compute as pc
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lightning_freq.config import Config, load_config
from lightning_freq.data.datamodule import BandDataModule
from lightning_freq.data.decode import DamagedImage
from lightning_freq.data.image_set import (
    MEASURED_BYTES,
    TRAINING_BYTES,
    ImageSet,
    checksums,
    ids_to_checksum,
)
from lightning_freq.data.sampler import visited
from lightning_freq.errors import InputError, quoted
from lightning_freq.models.load import fingerprint
from lightning_freq.store.identity import (
    CHECKSUMS,
    HELD_OUT,
    MEASURED,
    TRAINED_ON,
    differences,
    read_images,
    write_images,
)
from lightning_freq.store.run_folder import RunFolder

MEASURING = ("eval.", "attack.")
_WHAT_TO_DO = "Restore them to continue it, or give another out=FOLDER."


def settings_of(config: Config, *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in config.flat().items() if key.startswith(prefixes)}


@dataclass(frozen=True)
class Origin:
    identity: Mapping[str, Any]
    """The settings and digests that decide the result. Paths are not among them."""
    images: Mapping[str, ImageSet]
    """By their role."""
    trained_on: Callable[[RunFolder, list[str]], Collection[str]] = lambda _, changed: changed
    """Which of some training images have gone into the weights so far."""
    measuring: Mapping[str, Any] = field(default_factory=dict)
    """Settings that may change between the launches of a run, until it is finished."""

    def check(self, folder: RunFolder) -> None:
        """Refuse a folder whose results were made from anything else. Then record the images."""
        folder.check_free()
        stored = read_images(folder.images) if folder.has_progress else None
        if folder.has_progress:
            manifest = folder.read_manifest()
            # What format 1 did where there are now settings.
            implied = {
                "data.augmentation": "resized_crop",
                "data.seed": manifest["identity"].get("seed"),
            }
            if changed := differences(
                manifest["identity"], self.identity, Config().flat() | implied
            ):
                causes = changed[:1] if changed[0].startswith("command ") else changed
                raise InputError(
                    f"{folder.path} holds a run with other settings: {'; '.join(causes)}. "
                    + _WHAT_TO_DO
                )
            if stored is None:
                self._check_samples(folder, manifest["identity"].get(CHECKSUMS, ()))
        listed = list_images(self.images) if stored is None else self._followed(folder, stored)
        if stored is None or not listed.equals(stored):
            write_images(listed, folder.images)

    def check_measuring(self, folder: RunFolder) -> None:
        """A finished training keeps the table that it ended with."""
        stored = folder.read_manifest()["launches"][-1].get("measuring")
        if stored is None:
            stored = settings_of(load_config(files=[folder.config]), *MEASURING)
        if changed := differences(stored, self.measuring, Config().flat()):
            # Unlike `train`, `eval` attacks only when it is told to.
            asked = {**self.measuring, "attack.method": self.measuring["attack.method"] or "fpgd"}
            words = [f"{k}={_typed(v)}" for k, v in asked.items() if v != Config().flat()[k]]
            command = ["lightning-freq", "eval", f"model.checkpoint={folder.path}", *words]
            raise InputError(
                f"{folder.path} is finished, and its table was measured with other settings: "
                f"{'; '.join(changed)}. To measure its weights again: {shlex.join(command)}"
            )

    def _followed(self, folder: RunFolder, stored: pd.DataFrame) -> pd.DataFrame:
        """The stored list, brought up to date where a change has not touched the results."""
        listed = stored.copy()
        used: list[str] = []
        for role, images in self.images.items():
            rows = stored[stored["role"] == role].dropna()
            now = pd.Series(checksums(images, rows["image"].tolist()), rows.index, "Int64")
            changed = rows.loc[now != rows["checksum"], "image"]
            # A damaged image is named when the run meets it. Whatever mends it is then taken.
            damaged = [] if folder.finished else [n for n in changed if _is_damaged(images, n)]
            listed.loc[rows.index, "checksum"] = now.mask(rows["image"].isin(damaged))
            if whole := changed[~changed.isin(damaged)].tolist():
                used += self._used(folder, role, whole)
        if used:
            raise InputError(
                f"{folder.path} holds a run on images with the same names as before, and other "
                f"content: {quoted(used)}. {_WHAT_TO_DO}"
            )
        return listed

    def _used(self, folder: RunFolder, role: str, changed: list[str]) -> Collection[str]:
        if folder.finished:
            return changed
        if role == TRAINED_ON:
            return self.trained_on(folder, changed)
        return sorted(folder.measured_images().intersection(changed))

    def _check_samples(self, folder: RunFolder, stored: Collection[int]) -> None:
        """Format 1 knows 16 images. Of an unfinished run, a few may have been mended."""
        changed = sum(
            old != new for old, new in zip(stored, self.identity[CHECKSUMS], strict=False)
        )
        if changed > (0 if folder.finished else len(stored) / 2):
            raise InputError(
                f"{folder.path} holds a run on images with the same names as before, and other "
                f"content. {_WHAT_TO_DO}"
            )


def list_images(by_role: Mapping[str, ImageSet]) -> pd.DataFrame:
    """The images whose content is followed, and all that were held out, since that is the split."""
    parts = []
    for role, images in by_role.items():
        ids = ids_to_checksum(images, TRAINING_BYTES if role == TRAINED_ON else MEASURED_BYTES)
        sums = pd.Series(checksums(images, ids), ids, "Int64")
        if role == HELD_OUT:
            sums = sums.reindex(images.ids.to_pylist())
        parts.append(pd.DataFrame({"image": sums.index, "role": role, "checksum": sums.array}))
    return pd.concat(parts, ignore_index=True)


def _is_damaged(images: ImageSet, name: str) -> bool:
    try:
        images.read(name)
    except DamagedImage:
        return True
    return False


def _typed(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


_ALTERS_TRAINING = (
    *("band", "seed", "train.", "model.name", "model.pretrained", "model.mean", "model.std"),
    *("data.size", "data.batch_size", "data.min_crop_area", "data.val_fraction", "data.seed"),
    *("data.augmentation", "data.crop_pct", "data.bit_depth", "data.alpha"),
    *("trainer.precision", "trainer.sync_batchnorm", "trainer.gradient_clip_val"),
)


def training_origin(config: Config, data: BandDataModule, callbacks: Sequence[Callback]) -> Origin:
    settings = settings_of(config, *_ALTERS_TRAINING)
    train, val = data.splits
    averaging = [c for c in callbacks if isinstance(c, WeightAveraging | StochasticWeightAveraging)]
    identity = {
        "command": "train",
        **{key: value for key, value in settings.items() if "checkpoint_" not in key},
        **fingerprint(config.model),
        "model.checkpoint": "given" if config.model.checkpoint else None,
        "the averaging callback": ", ".join(type(one).__name__ for one in averaging) or None,
        "classes": list(data.classes),
        "training data": train.fingerprint(),
        "validation data": val.fingerprint(),
        CHECKSUMS: train.checksums(),
    }
    images = {TRAINED_ON: train, MEASURED if val.is_validation else HELD_OUT: val}
    return Origin(identity, images, partial(_trained_on, data), settings_of(config, *MEASURING))


def check_starting_weights(config: Config, origin: Origin, folder: RunFolder) -> None:
    """A run can do without the file that it began from, but another missing file is not that."""
    file = config.model.checkpoint
    if file and "starting weights" not in origin.identity and folder.has_progress:
        earlier = folder.config.exists() and load_config(files=[folder.config]).model.checkpoint
        if file != earlier:
            raise InputError(f"model.checkpoint={file}: no such run or file of weights.")


def _trained_on(data: BandDataModule, folder: RunFolder, changed: list[str]) -> list[str]:
    checkpoint, images = folder.checkpoints.load_newest(), data.splits[0]
    if checkpoint is None:
        return []
    seen = visited(len(images), data.batch_size, data.seed, checkpoint["global_step"])
    rows = pc.index_in(changed, images.ids).to_pylist()
    used = [name for name, row in zip(changed, rows, strict=True) if seen[row]]
    # Which images were skipped is not stored, so as many as were may have been mended.
    return used if len(used) > checkpoint["skipped"] else []
