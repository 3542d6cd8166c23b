"""The LightningDataModule: workers crop to uint8, and the device converts and filters."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_freq.data.batches import (
    CroppedImages,
    EpochSampler,
    Loaded,
    ResidentImages,
    refuse_damage,
    to_pixels,
)
from lightning_freq.data.config import DataConfig
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.opening import native_size, training_images
from lightning_freq.data.transforms import CenterCrop, evaluation_crop, training_crop
from lightning_freq.data.workers import default_workers, make_loader
from lightning_freq.errors import InputError, capture_warnings, warn
from lightning_freq.models.classifier import per_channel, with_channels
from lightning_freq.spectral import IMAGENET_MEAN, Band, BandFilter, Fill, parse_bands

DEFAULT_SIZE = 224
DEFAULT_BATCH_SIZE = 512

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    inputs: Tensor
    """N×3×S×S, through the training band."""
    pixels: Tensor
    """The same images unfiltered, in [0, 1]."""
    labels: Tensor
    ids: Sequence[str]


@dataclass
class TrainingBatch:
    """What an objective is given."""

    inputs: Tensor
    """N×C×H×W, augmented and then filtered."""
    labels: Tensor
    """Those of `inputs`: N class numbers, or N×classes probabilities."""
    pixels: Tensor
    """The images before any augmentation or filter, in [0, 1]."""
    clean_labels: Tensor
    """Those of `pixels` and `clean`."""
    ids: Sequence[str]
    """The images' ids, if they come from a `BandDataModule`."""
    band_filter: BandFilter
    """The training band's filter."""

    @cached_property
    def clean(self) -> Tensor:
        """The images filtered and not augmented. They are computed when first asked for."""
        return self.band_filter(with_channels(self.pixels, self.inputs.shape[1]))


class RandomBands:
    """An augmentation that filters each image through one of these bands, at random."""

    def __init__(self, *bands: str, fill: Fill) -> None:
        if not bands:
            raise InputError("expected one band or more.")
        self.bands, self._fill = parse_bands(bands), fill

    def __call__(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.filtered(pixels, torch.rand(len(pixels), dtype=torch.float64)), labels

    def filtered(self, pixels: Tensor, draws: Tensor) -> Tensor:
        """`draws` holds a uniform draw for each image, on the CPU, which picks its band."""
        choices = (draws * len(self.bands)).long()
        inputs = torch.empty_like(pixels)
        for choice in choices.unique().tolist():
            rows = (choices == choice).nonzero()[:, 0].to(pixels.device, non_blocking=True)
            inputs[rows] = BandFilter(self.bands[choice], self._fill)(pixels[rows])
        return inputs


class BandDataModule(LightningDataModule):
    """Gives batches of images that are filtered to a band on the device.

    A batch has `inputs` (filtered), `pixels` (unfiltered, in [0, 1]), `labels` and `ids`. Beside a
    `BandModule`, the band, the size and the fill are by default that module's.

    Args:
        data: A folder, a file of arrays or a `DataConfig`. None means the synthetic demo.
        band: The filter. By default `full`, which keeps everything.
        fill: The grey that a high-passed image sits on. By default ImageNet's mean.
        seed: Decides the order and the crops, and also the split where one is drawn.
        limit: Train on a subset of this many images, in proportion to the classes.
        random_bands: In training, each image gets one of these bands in the place of `band`.
        **settings: `data.*` settings. `size` is by default 224 or the side of small images, and
            `batch_size` counts the images of all processes.

    Example:
        >>> data = BandDataModule(band="lp8", size=64, batch_size=4)
        >>> batch = data.on_after_batch_transfer(next(iter(data.train_dataloader())))
        >>> tuple(batch.inputs.shape)
        (4, 3, 64, 64)
    """

    def __init__(
        self,
        data: str | PathLike[str] | DataConfig | None = None,
        band: Band | str | None = None,
        *,
        fill: Fill | None = None,
        seed: int | None = None,
        limit: int | None = None,
        random_bands: Sequence[Band | str] = (),
        **settings: Any,
    ) -> None:
        super().__init__()
        if not isinstance(data, DataConfig):
            data = DataConfig(builtin="demo") if data is None else DataConfig(path=fspath(data))
        if seed is not None:
            settings["seed"] = seed
        self.config = replace(data, given=data.keys_given.union(settings), **settings)
        self._own_config, self._own_band = self.config, band
        self.own_fill = tuple(per_channel("fill", fill) or ()) or None
        """The fill that was given here, which a `BandModule` records when it trains."""
        self.band, self.seed, self.limit = Band.parse(band or "full"), seed or 0, limit
        self.fill = self.own_fill or IMAGENET_MEAN
        self.size = self._own_size = self.config.size or native_size(self.config) or DEFAULT_SIZE
        self._usual_crop = CenterCrop(self.size)
        self.batch_size = self.config.batch_size or DEFAULT_BATCH_SIZE
        self.random_bands = parse_bands(random_bands)
        for named in (self.band, *self.random_bands):
            named.check(self.size, self.size)
        self.start = (0, 0)
        """The epoch, and the step within it, at which training resumes."""
        self.skipped = 0
        """How many damaged training images this process has replaced."""
        self.warnings: list[str] = []
        """The warnings that reading the data gave."""
        self.val_limit: int | None = None
        """Validate on a subset of this many images."""
        self.val_left_out: Collection[str] = ()
        """The ids of validation images that the model was trained on, which are not measured."""
        self.augment: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
        """The augmentations of the `BandModule` that is being trained, if it has any."""
        self.before_training_batch: Callable[[], None] | None = None
        """Called before a training batch is augmented. Lightning's callbacks come only after."""

    def setup(self, stage: str) -> None:
        self.augment = None
        # Here, since callbacks may copy the module in their own setup, before the module's.
        module = self.trainer and self.trainer.lightning_module
        if match_data := getattr(module, "match_data", None):
            match_data(self, training=stage == "fit")

    def default_to(
        self,
        band: Band | str | None,
        size: int | None,
        fill: tuple[float, ...],
        settings: Mapping[str, Any] | None = None,
        crop: CenterCrop | None = None,
    ) -> None:
        """Take a model's values for those not given here, and forget an earlier model's."""
        self.band = Band.parse(self._own_band or band or "full")
        self.fill = self.own_fill or fill
        config = self._own_config.with_defaults(settings or {})
        size = self._own_config.size or size or self._own_size
        crop = replace(crop, size=size) if crop else CenterCrop(size)
        if (config, crop) != (self.config, self._usual_crop):
            self.config, self.size, self._usual_crop = config, size, crop
            vars(self).pop("splits", None)
            vars(self).pop("val_crop", None)

    @cached_property
    def splits(self) -> tuple[ImageSet, ImageSet]:
        with capture_warnings() as self.warnings:
            train, val = training_images(self.config, self.size, self.config.seed)
        for message in self.warnings:
            warn(message)
        return train if self.limit is None else train.subset(self.seed, self.limit), val

    @cached_property
    def val_crop(self) -> CenterCrop:
        return evaluation_crop(self.config, self.splits[1], self._usual_crop)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.splits[0].classes

    @property
    def steps_per_epoch(self) -> int:
        """Images that do not fill a last batch wait for another epoch's order."""
        images = len(self.splits[0])
        if images < self.batch_size:
            raise InputError(
                f"data.batch_size={self.batch_size} is more than the {images:,} training images. "
                "Choose a smaller one."
            )
        return images // self.batch_size

    def train_dataloader(self) -> DataLoader[Loaded]:
        rank, world_size, accumulation = self._placement()
        if self.steps_per_epoch and self.batch_size % (world_size * accumulation):
            raise InputError(
                f"data.batch_size={self.batch_size} cannot be split evenly among {world_size} "
                f"processes and {accumulation} accumulated batches. Choose a multiple of "
                f"{world_size * accumulation}."
            )
        config, images = self.config, self.splits[0]
        crop = training_crop(config, images, self.size)
        dataset = CroppedImages(images, crop, self.size, self.seed, config.skip_damaged)
        sampler = EpochSampler(
            len(images), self.batch_size, self.seed, rank, world_size, self.start
        )
        options: dict[str, Any] = {
            "batch_size": self.batch_size // (world_size * accumulation),
            "sampler": sampler,
        }
        if not config.workers and ResidentImages.can_hold(dataset):
            resident = ResidentImages(dataset, self._device())
            return DataLoader(
                resident, collate_fn=_as_it_is, generator=torch.Generator(), **options
            )
        workers = self._workers()
        return make_loader(
            dataset, workers, self._device(), persistent_workers=workers > 0, **options
        )

    def val_dataloader(self) -> DataLoader[Loaded]:
        _, world_size, accumulation = self._placement()
        images, seed = self.splits[1], self.config.seed
        if self.val_left_out:
            left_out = pc.is_in(images.ids, pa.array(list(self.val_left_out), pa.string()))
            images = images.take(np.flatnonzero(~left_out.to_numpy(zero_copy_only=False)))
        if self.val_limit is not None:
            images = images.subset(seed, self.val_limit)
        return make_loader(
            CroppedImages(images, self.val_crop, self.size, seed, self.config.skip_damaged),
            self._workers(),
            self._device(),
            batch_size=max(1, self.batch_size // (world_size * accumulation)),
        )

    def test_dataloader(self) -> DataLoader[Loaded]:
        return self.val_dataloader()

    def predict_dataloader(self) -> DataLoader[Loaded]:
        return self.val_dataloader()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        return batch._replace(
            pixels=batch.pixels.to(device, non_blocking=True),
            labels=batch.labels.to(device, non_blocking=True),
        )

    def on_after_batch_transfer(
        self, batch: Loaded, dataloader_idx: int = 0
    ) -> Batch | TrainingBatch:
        training = self.trainer is None or self.trainer.training
        if training and self.before_training_batch:
            self.before_training_batch()
        if any(batch.damage):
            batch = self._without_damage(batch, training)
        pixels, band_filter = to_pixels(batch.pixels), BandFilter(self.band, self.fill)
        if not training:
            return Batch(band_filter(pixels), pixels, batch.labels, batch.ids)
        inputs, labels = pixels, batch.labels
        if self.augment:
            inputs, labels = self.augment(inputs, labels)
        if self.random_bands:
            # The draws come with the images, so they do not depend on the number of processes.
            random_bands = RandomBands(*map(str, self.random_bands), fill=self.fill)
            inputs = random_bands.filtered(inputs, batch.band_draw)
        else:
            inputs = band_filter(inputs)
        if self.augment:
            return TrainingBatch(inputs, labels, pixels, batch.labels, batch.ids, band_filter)
        return Batch(inputs, pixels, labels, batch.ids)

    def _without_damage(self, batch: Loaded, training: bool) -> Loaded:
        if not self.config.skip_damaged:
            refuse_damage(batch.damage)
        for damage in filter(None, batch.damage):
            log.warning(f"Skipped: {damage}")
            self.skipped += training
        if training:
            return batch
        rows = [row for row, damage in enumerate(batch.damage) if not damage]
        ids = [batch.ids[row] for row in rows]
        return batch._replace(pixels=batch.pixels[rows], labels=batch.labels[rows], ids=ids)

    def _placement(self) -> tuple[int, int, int]:
        if self.trainer is None:
            return 0, 1, 1
        trainer = self.trainer
        return trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches

    def _workers(self) -> int:
        if self.config.workers is not None:
            return self.config.workers
        if self.trainer is None:
            return 0
        return default_workers(self.trainer.num_devices, self._device().type == "cpu")

    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")


def _as_it_is(batch: Any) -> Any:
    return batch
