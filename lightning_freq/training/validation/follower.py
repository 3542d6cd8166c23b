"""What one Trainer's validation shows its module: which images, and through what."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_freq.data.datamodule import BandDataModule
from lightning_freq.data.external.batches import read_batch
from lightning_freq.data.external.dataloader import drawn_groups
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError, warn
from lightning_freq.spectral import FULL, Band, BandFilter, Fill
from lightning_freq.training.measurement import UserImages
from lightning_freq.training.module import BandModule
from lightning_freq.training.pixel_model import (
    Normalisation,
    PixelModel,
    are_pixels,
    check_loaded_pixels,
    usual_fill,
)
from lightning_freq.training.validation import data
from lightning_freq.training.validation.step import StepWatch


@dataclass
class Follower:
    """The first five fields are `BandEvaluation`'s arguments."""

    loader: Any
    band: Band | None
    fill: Fill | None
    normalisation: Normalisation | None
    seed: int
    _defined: tuple[int, Any] | None = field(default=None, init=False)
    """Without a validation loop: the epoch in which the loader was asked for, and the loader."""
    _known: tuple[Any, set[int], UserImages] | None = field(default=None, init=False)
    _watch: StepWatch | None = field(default=None, init=False)
    _watches_pixels: bool = field(default=True, init=False)

    @property
    def index(self) -> int | None:
        return self.loader if isinstance(self.loader, int) else None

    @property
    def has_own_loader(self) -> bool:
        return self.loader is not None and self.index is None

    def band_and_fill(self, trainer: Trainer, channels: int) -> tuple[Band, Fill]:
        """The training band, and the model's mean."""
        module, datamodule = trainer.lightning_module, getattr(trainer, "datamodule", None)
        band: Band = FULL
        fill = usual_fill(self.normalisation, channels)
        if isinstance(datamodule, BandDataModule):
            band, fill = datamodule.band, datamodule.fill
        elif isinstance(module, BandModule):
            band, fill = module.band, module.classifier.spec.mean
        return self.band or band, fill if self.fill is None else self.fill

    def model(self, trainer: Trainer) -> PixelModel:
        """Under mixed precision the weights are fp32, and so is the measurement."""
        is_mixed = "mixed" in str(trainer.precision)
        context: Callable[[], Any] = (
            nullcontext if is_mixed else trainer.precision_plugin.forward_context
        )
        return PixelModel(trainer.lightning_module, self.normalisation, context)

    def images(self, trainer: Trainer, module: LightningModule) -> UserImages:
        """They are surveyed again only when the loader, or what its sampler draws, is another."""
        loader, max_batches = ranks.on_every(lambda: self._find_loader(trainer, module))
        draws = drawn_groups(loader, max_batches, self.seed)
        indices = {index for groups in draws for group in groups for index in group}
        known = self._known
        is_stale = known is None or known[0] is not loader or known[1] != indices
        if ranks.any_of(is_stale)[0] or known is None:
            known = self._known = loader, indices, self._survey(trainer, loader, max_batches)
        return known[2]

    def start_watching(self, trainer: Trainer, batch: Any) -> None:
        """Call it before a step, and `judge_step` after it."""
        model = self.model(trainer)
        # With a loader of the callback's own, the trainer's batches may be anything.
        with suppress(InputError) if self.has_own_loader else nullcontext():
            if not self.has_own_loader:
                data.loop_loader(trainer, self.index)
            pixels = self._as_pixels(read_batch(batch)[0].to(trainer.strategy.root_device))
            self._watches_pixels = are_pixels(pixels)
            if not self.has_own_loader:
                check_loaded_pixels(pixels)
            band_filter = BandFilter(*self.band_and_fill(trainer, pixels.shape[1]))
            candidates = [pixels] if band_filter.band == FULL else [pixels, band_filter(pixels)]
            with trainer.precision_plugin.val_step_context():
                model.check_runs(pixels[:2])
                self._watch = StepWatch(model, candidates)

    def stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()

    def judge_step(self, step: str) -> None:
        watch, self._watch = self._watch, None
        if watch is None:
            return
        finding = watch.close()
        if not self._watches_pixels:
            if finding.ran and finding.difference is None and self.normalisation is None:
                raise InputError(
                    f"{step} gives forward images that are not pixels in [0, 1], but "
                    "BandEvaluation's loader gives pixels. Pass the `mean` and `std` that "
                    "forward expects its images to be normalised with."
                )
        elif finding.difference is not None:
            cause = f"BandEvaluation measures forward(pixels), but {step} {finding.difference}."
            if not self.has_own_loader:
                raise InputError(
                    f"{cause} Make forward compute what the step does. To measure forward all "
                    "the same, pass a loader, as in BandEvaluation(loader)."
                )
            warn(f"{cause} Its numbers are not those of your own validation.")
        elif finding.does_more:
            warn(
                f"{step} runs the network on more than the batch's images. BandEvaluation "
                "measures forward(pixels) alone, without any test-time augmentation."
            )

    def _as_pixels(self, images: Tensor) -> Tensor:
        if self.normalisation is not None and self.normalisation.was_applied(images):
            return self.normalisation.undo(images)
        return images

    def _find_loader(self, trainer: Trainer, module: LightningModule) -> tuple[Any, int | None]:
        trial_batches = int(getattr(trainer, "fast_dev_run", 0)) or None
        if self.has_own_loader:
            return self.loader, trial_batches
        if data.has_loop(trainer):
            return data.loop_loader(trainer, self.index)
        epoch, every = trainer.current_epoch, vars(trainer)["reload_dataloaders_every_n_epochs"]
        if self._defined is None or 0 < every <= epoch - self._defined[0]:
            self._defined = epoch, data.defined_loader(trainer, module, self.index)
        return self._defined[1], trial_batches

    def _survey(self, trainer: Trainer, loader: Any, max_batches: int | None) -> UserImages:
        def filter_for(channels: int) -> BandFilter:
            return BandFilter(*self.band_and_fill(trainer, channels))

        reader = data.reader_for(
            trainer, loader, max_batches, self.index or 0, filter_for, given=self.has_own_loader
        )
        images = UserImages.of(reader, self.seed, self.normalisation)
        band_filter, pixels = filter_for(images.channels), images.sample.pixels
        if (
            len(pixels)
            and (~band_filter.band).bins(*images.size)
            and torch.allclose(band_filter(pixels), pixels, atol=1e-4)
        ):
            doubt = (
                f"The images come filtered to {band_filter.band} already, so every other band "
                "is measured on top of that one. Give BandEvaluation a loader of unfiltered images."
            )
            return replace(images, warnings=[*images.warnings, doubt])
        return images
