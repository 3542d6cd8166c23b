"""What a training run is made from."""

from collections.abc import Sequence
from functools import partial

import pyarrow.compute as pc
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lightning_freq.commands.identity import MEASURING, Origin, settings_of
from lightning_freq.config import Config, load_config
from lightning_freq.data.datamodule import BandDataModule
from lightning_freq.data.sampler import visited
from lightning_freq.errors import InputError
from lightning_freq.models.starting import fingerprint
from lightning_freq.store.identity import CHECKSUMS, HELD_OUT, MEASURED, TRAINED_ON
from lightning_freq.store.run_folder import RunFolder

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
