"""A Trainer's validation loop: its loader, its batch hooks, and what cannot be followed."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    XLAStrategy,
)
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_freq.errors import InputError, warn

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_UNSUPPORTED = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, XLAStrategy)


def check_trainer(trainer: Trainer, module: LightningModule, stage: str, own_loader: bool) -> None:
    if isinstance(trainer.strategy, _UNSUPPORTED):
        raise InputError(
            f"BandEvaluation cannot run under {type(trainer.strategy).__name__}: each process "
            "attacks its own images for its own number of steps, and needs the whole model. "
            "Use DDP, or measure a saved checkpoint with analyze()."
        )
    step = "test_step" if stage == "test" else "validation_step"
    if not own_loader and "dataloader_iter" in inspect.signature(getattr(module, step)).parameters:
        raise InputError(
            f"{step} takes a dataloader_iter, so BandEvaluation cannot know its batches. "
            "Pass a loader, as in BandEvaluation(loader)."
        )
    allows_empty = any(
        getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False)
        for owner in (module, getattr(trainer, "datamodule", None))
    )
    if allows_empty and stage != "fit" and trainer.world_size > 1:
        raise InputError(
            "with allow_zero_length_dataloader_with_multiple_devices, a process without batches "
            f"skips trainer.{stage}(), and BandEvaluation would wait for it. Use one device."
        )
    callbacks = getattr(trainer, "callbacks", ())
    if (
        stage == "fit"
        and any(isinstance(callback, StochasticWeightAveraging) for callback in callbacks)
        and not StochasticWeightAveraging.pl_module_contains_batch_norm(module)
    ):
        warn(
            "StochasticWeightAveraging puts its average into the model after the last "
            "validation, so that is not what BandEvaluation has measured. Call "
            "trainer.validate() after fit to measure it."
        )


def has_loop(trainer: Trainer) -> bool:
    return trainer.state.fn != TrainerFn.FITTING or trainer.enable_validation


@contextmanager
def as_in_validation(trainer: Trainer) -> Iterator[None]:
    """Hooks ask `trainer.training` before they augment."""
    stage = trainer.state.stage
    if trainer.training:
        trainer.validating = True
    try:
        yield
    finally:
        trainer.state.stage = stage


def loop_loader(trainer: Trainer, index: int | None) -> tuple[Any, int | None]:
    """The loop's loader as Lightning has rebuilt it, and how many of its batches it takes."""
    if trainer.testing:
        loaders, limits = trainer.test_dataloaders, trainer.num_test_batches
    elif trainer.state.fn == TrainerFn.FITTING:
        if trainer.val_dataloaders is None:
            # Lightning would wait until the first epoch that validates.
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
        loaders, limits = trainer.val_dataloaders, trainer.num_val_batches
    else:
        # After a fit, `trainer.val_dataloaders` goes on giving the fit's loaders.
        combined: Any = trainer.validate_loop._combined_loader
        loaders, limits = combined.iterables, trainer.num_val_batches
    loader, limit = _pick(loaders, index), limits[index or 0]
    return loader, None if math.isinf(limit) else int(limit)


def defined_loader(trainer: Trainer, module: LightningModule, index: int | None) -> Any:
    """Without a validation loop, what `val_dataloader` gives."""
    owner = _owner(trainer, module, "val_dataloader")
    if not is_overridden("val_dataloader", owner):
        raise InputError(
            "BandEvaluation has no images: the trainer runs no validation loop, and there is no "
            "val_dataloader. Pass a loader, as in BandEvaluation(loader)."
        )
    return _pick(owner.val_dataloader(), index)


def batch_hooks(trainer: Trainer, index: int) -> Callable[[Any], Any] | None:
    """What a batch goes through between the loader and the step, if the user wrote any of it."""
    module = trainer.lightning_module
    hooks = [getattr(_owner(trainer, module, name), name) for name in _BATCH_HOOKS]
    packages = {getattr(hook, "__module__", "").partition(".")[0] for hook in hooks}
    if packages <= {"lightning", "lightning_freq"}:
        return None

    @torch.no_grad()
    def prepare(batch: Any) -> Any:
        batch = hooks[0](trainer.precision_plugin.convert_input(batch), index)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=index)

    return prepare


def _owner(trainer: Trainer, module: LightningModule, hook: str) -> Any:
    """As in Lightning, the data module's hook goes before the module's."""
    data = getattr(trainer, "datamodule", None)
    return data if data is not None and is_overridden(hook, data) else module


def _pick(loaders: Any, index: int | None) -> Any:
    combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
    count = len(combined.flattened)
    if count > 1 and index is None:
        raise InputError(
            f"the trainer has {count} loaders to validate on, and BandEvaluation measures one. "
            "Give its dataloader_idx, as in BandEvaluation(0), or the loader itself."
        )
    if not 0 <= (index or 0) < count:
        raise InputError(f"BandEvaluation({index}): the loaders are numbered 0 to {count - 1}.")
    return combined.flattened[index or 0]
