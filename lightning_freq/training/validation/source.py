"""Finds the classifier and the images that a Trainer validates with."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_freq.data.batch_source import BatchSource
from lightning_freq.data.datamodule import BandDataModule
from lightning_freq.data.external.batches import (
    LEVELS,
    NORMALISED,
    PIXELS,
    ValueRange,
    read_batch,
    to_floats,
    to_pixels,
)
from lightning_freq.data.external.dataloader import (
    LoaderImages,
    Reader,
    drawn_groups,
    one_pass,
    survey,
)
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError, ask
from lightning_freq.models.classifier import (
    NO_NORMALISATION,
    TO_LEVELS,
    Classifier,
    Normalisation,
    ask_for_normalisation,
    count_outputs,
    per_channel,
)
from lightning_freq.models.optimise import frozen_copy
from lightning_freq.spectral import FULL, Band, BandFilter
from lightning_freq.training import validation_loop as loop
from lightning_freq.training.module import BandModule
from lightning_freq.training.validation.step import StepWatch


class Reading(NamedTuple):
    """One way from a batch to the input of `forward`."""

    kind: str
    """What the batch holds."""
    normalisation: Normalisation
    """What `forward` takes."""


@dataclass
class ValidationSource:
    """The public fields come from `BandEvaluation`'s arguments."""

    loader: Any
    band: Band | None
    fill: Sequence[float] | None
    normalisation: Normalisation | None
    inputs: str | None
    seed: int
    fold: bool
    _defined: tuple[int, Any] | None = field(default=None, init=False)
    """Without a validation loop: the epoch in which the loader was asked for, and the loader."""
    _surveyed: tuple[Any, set[int], BatchSource] | None = field(default=None, init=False)
    _watch: tuple[StepWatch, list[Reading], ValueRange] | None = field(default=None, init=False)
    _has_watched: bool = field(default=False, init=False)
    _reading: Reading | None = field(default=None, init=False)
    """What the step showed."""

    @property
    def index(self) -> int | None:
        return self.loader if isinstance(self.loader, int) else None

    @property
    def has_own_loader(self) -> bool:
        return self.loader is not None and self.index is None

    def training_band(self, trainer: Trainer) -> Band:
        for owner in (getattr(trainer, "datamodule", None), trainer.lightning_module):
            if isinstance(owner, BandDataModule | BandModule):
                return self.band or owner.band
        return self.band or FULL

    def find(self, trainer: Trainer) -> tuple[Classifier, BatchSource]:
        """Every process must call it."""
        images = self._images(trainer)
        kind, normalisation = self._agreed_reading(trainer, images)
        images = images.with_pixels(partial(to_pixels, kind=kind, normalisation=normalisation))
        # Whatever its batches hold, a BandModule's forward takes pixels.
        is_ours = isinstance(trainer.lightning_module, BandModule)
        classifier = self._classifier(trainer, NO_NORMALISATION if is_ours else normalisation)
        if self.inputs is None and self._comes_filtered(trainer, classifier, images):
            raise ask(
                f"the images come filtered to {self.training_band(trainer)} already, so every "
                "other band would be measured on top of that one.",
                {
                    "loader=…": "a loader of the unfiltered images",
                    f"inputs={PIXELS if kind == LEVELS else kind}": "these are the unfiltered ones",
                },
            )
        return classifier, images

    def before_step(self, trainer: Trainer, batch: Any) -> None:
        """Watch the first step, whose end `after_step` must be told of."""
        if self._has_watched or isinstance(trainer.lightning_module, BandModule):
            return
        self._has_watched = True
        try:
            if not self.has_own_loader:
                loop.loop_loader(trainer, self.index)
            self._watch = self._watching(trainer, read_batch(batch)[0])
        except InputError:
            # With a loader of the callback's own, the trainer's batches may be anything.
            if not self.has_own_loader:
                raise

    def stop_watching(self) -> None:
        if self._watch is not None:
            self._watch[0].close()
        self._watch = None

    def after_step(self, step: str) -> None:
        if self._watch is None:
            return
        (watch, readings, values), self._watch = self._watch, None
        match = watch.close()
        if match is not None:
            self._reading = readings[match]
            self._check_declared(self._reading, values)
        elif watch.ran_a_layer and not (self.has_own_loader and self.normalisation):
            difference = (
                "preprocesses the images before it calls that. If it only normalises them, pass "
                "its `mean` and `std`"
                if watch.ran_forward
                else "runs another network"
            )
            raise InputError(
                f"BandEvaluation measures forward, but {step} {difference}. Make forward compute "
                "what the step does. To measure forward all the same, pass a loader and forward's "
                'normalisation, as in BandEvaluation(loader, normalisation="none").'
            )

    def _watching(
        self, trainer: Trainer, images: Tensor
    ) -> tuple[StepWatch, list[Reading], ValueRange]:
        values, floats = ValueRange.of(images), to_floats(images.to(trainer.strategy.root_device))
        readings: list[Reading] = []
        trials: list[Callable[[], Any]] = []
        with trainer.precision_plugin.val_step_context():
            for reading in self._possible_readings(values):
                classifier = self._wrapped(trainer, reading.normalisation)
                pixels = to_pixels(floats, *reading)
                if not trials:
                    count_outputs(classifier, pixels[:2])
                # The step may apply the training band's filter itself.
                filtered = self._filter(trainer, classifier, pixels)(pixels)
                for view in [pixels] if filtered is pixels else [pixels, filtered]:
                    readings.append(reading)
                    trials.append(partial(classifier, view))
            return StepWatch(trainer.lightning_module, trials), readings, values

    def _possible_readings(self, values: ValueRange) -> list[Reading]:
        are_floats = values.dtype.is_floating_point
        if self.inputs is not None and not self.has_own_loader:
            kinds = [values.kind(self.normalisation, self.inputs)]
        elif values.fits_levels:
            kinds = [LEVELS]
        elif self.normalisation and are_floats:
            # A network that standardises each image for itself fits both.
            kinds = [NORMALISED, PIXELS] if values.is_well_beyond_pixels else [PIXELS, NORMALISED]
        else:
            kinds = [PIXELS]
        if self.normalisation is not None:
            return [Reading(kind, self.normalisation) for kind in kinds]
        if are_floats and kinds == [PIXELS]:
            return [Reading(PIXELS, NO_NORMALISATION)]
        return [Reading(kinds[0], NO_NORMALISATION), Reading(kinds[0], TO_LEVELS)]

    def _agreed_reading(self, trainer: Trainer, images: BatchSource) -> Reading:
        """A process without batches has seen no step."""
        seen = next(filter(None, ranks.gather(self._reading)), None)
        is_to_come = loop.has_loop(trainer) and not any(ranks.gather(self._has_watched))
        module = trainer.lightning_module
        normalisation = seen.normalisation if seen else self.normalisation
        if not isinstance(images, LoaderImages):
            return Reading(PIXELS, normalisation or NO_NORMALISATION)
        values = images.values
        if isinstance(module, BandModule):
            normalisation = module.classifier.spec.normalisation
            inputs = self.inputs or module.loader_batches.inputs
            return Reading(values.kind(normalisation, inputs), normalisation)
        if seen and not self.has_own_loader:
            self._check_declared(seen, values)
            return seen
        kind = values.kind(normalisation, self.inputs)
        # Floats in [0, 1] reach the module as they are. Ours it may not be made for.
        is_made = kind == LEVELS or not values.dtype.is_floating_point
        if normalisation is None and is_made and not is_to_come:
            raise ask_for_normalisation(type(module).__name__)
        return Reading(kind, normalisation or NO_NORMALISATION)

    def _check_declared(self, reading: Reading, values: ValueRange) -> None:
        is_undeclared = self.normalisation is None and self.inputs is None
        if is_undeclared and reading.kind == PIXELS and values.is_well_beyond_pixels:
            raise ask(
                f"forward is given values from {values.ends.min():.3g} to {values.ends.max():.3g}, "
                "which look normalised. Filters and attacks need the pixels behind them.",
                {
                    "mean=… std=…": "the values that your transform or batch hook normalises with",
                    "normalisation=imagenet": "it normalises with ImageNet's",
                },
            )

    def _classifier(self, trainer: Trainer, normalisation: Normalisation) -> Classifier:
        module = trainer.lightning_module
        is_plain = type(module).forward is BandModule.forward and module.dtype == torch.float32
        if is_plain and isinstance(module, BandModule):
            classifier = frozen_copy(module.classifier, fold=self.fold)
            spec = classifier.spec
            classifier.spec = spec.with_input(spec.normalisation, self._fill(trainer))
            return classifier
        return self._wrapped(trainer, normalisation)

    def _wrapped(self, trainer: Trainer, normalisation: Normalisation) -> Classifier:
        module: nn.Module = trainer.lightning_module
        name, device = type(module).__name__, trainer.strategy.root_device
        is_grey = isinstance(module, BandModule) and module.classifier.spec.grey
        # Under mixed precision the weights are fp32, and so is the measurement.
        if "mixed" not in str(trainer.precision):
            module = _InPrecision(module, trainer.precision_plugin.forward_context)
        fill = self._fill(trainer)
        return Classifier.wrap(module, normalisation, device, name=name, fill=fill, grey=is_grey)

    def _fill(self, trainer: Trainer) -> tuple[float, ...] | None:
        """The fill that training uses, unless another is given."""
        module, data = trainer.lightning_module, getattr(trainer, "datamodule", None)
        if self.fill is not None:
            return tuple(self.fill)
        if isinstance(data, BandDataModule):
            return tuple(per_channel("fill", data.fill) or ())
        if isinstance(module, BandModule):
            spec = module.classifier.spec
            return spec.fill or (spec.mean if any(spec.mean) else None)
        return None

    def _filter(self, trainer: Trainer, classifier: Classifier, pixels: Tensor) -> BandFilter:
        return BandFilter(self.training_band(trainer), classifier.spec.fill_for(pixels.shape[1]))

    def _comes_filtered(
        self, trainer: Trainer, classifier: Classifier, images: BatchSource
    ) -> bool:
        if not (
            isinstance(images, LoaderImages) and (~self.training_band(trainer)).bins(*images.size)
        ):
            return False
        pixels = images.example(torch.device("cpu")).pixels
        # Images of one colour pass every low-pass filter.
        is_flat = bool((pixels == pixels[..., :1, :1]).all())
        return not is_flat and _alike(self._filter(trainer, classifier, pixels)(pixels), pixels)

    def _images(self, trainer: Trainer) -> BatchSource:
        """They are surveyed again only when the loader, or what its sampler draws, is another."""
        loader, max_batches = ranks.on_every(lambda: self._find_loader(trainer))
        groups = drawn_groups(loader, max_batches, self.seed) or []
        indices, last = {index for group in groups for index in group}, self._surveyed
        is_stale = last is None or last[0] is not loader or last[1] != indices
        if ranks.any_of(is_stale)[0] or last is None:
            reader = Reader(loader, self._hooks(trainer, loader), max_batches)
            last = self._surveyed = loader, indices, survey(reader, self.seed)
        return last[2]

    def _find_loader(self, trainer: Trainer) -> tuple[Any, int | None]:
        trial_batches = int(getattr(trainer, "fast_dev_run", 0)) or None
        if self.has_own_loader:
            return self.loader, trial_batches
        if loop.has_loop(trainer):
            return loop.loop_loader(trainer, self.index)
        epoch, every = trainer.current_epoch, vars(trainer)["reload_dataloaders_every_n_epochs"]
        if self._defined is None or 0 < every <= epoch - self._defined[0]:
            module: LightningModule = trainer.lightning_module
            self._defined = epoch, loop.defined_loader(trainer, module, self.index)
        return self._defined[1], trial_batches

    def _hooks(self, trainer: Trainer, loader: Any) -> Callable[[Any], Any] | None:
        """The user's batch hooks, unless all that they do is apply the training band."""
        hooks = loop.batch_hooks(trainer, self.index or 0)
        batch = (
            None if hooks is None or isinstance(loader, Iterator) else next(one_pass(loader), None)
        )
        if hooks is None or batch is None:
            return hooks
        try:
            prepared = hooks(copy.deepcopy(batch))
        except Exception:
            # A loader that the callback was given need not have the form of the trainer's own.
            if self.has_own_loader:
                return None
            raise
        if self.training_band(trainer) == FULL:
            return hooks
        try:
            before, after = (to_floats(read_batch(one)[0]).cpu() for one in (batch, prepared))
        except InputError:
            return hooks
        classifier = self._wrapped(trainer, self.normalisation or NO_NORMALISATION)
        return None if _alike(self._filter(trainer, classifier, before)(before), after) else hooks


class _InPrecision(nn.Module):
    """Enters a precision plugin's context around each pass."""

    def __init__(
        self, module: nn.Module, context: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        super().__init__()
        self.module, self.context = module, context

    def forward(self, inputs: Tensor) -> Any:
        with self.context():
            return self.module(inputs)


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-4)
