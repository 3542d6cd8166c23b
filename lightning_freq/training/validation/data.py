"""The loader that a Trainer validates on, and the hooks that its batches go through."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_freq.attacks.forward import evaluating
from lightning_freq.data.external.batches import read_batch
from lightning_freq.data.external.dataloader import Reader, one_pass
from lightning_freq.errors import InputError
from lightning_freq.spectral import FULL, BandFilter

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def has_loop(trainer: Trainer) -> bool:
    return trainer.state.fn != TrainerFn.FITTING or trainer.enable_validation


@contextmanager
def as_in_validation(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Hooks ask `trainer.training` or `module.training` before they augment."""
    stage = trainer.state.stage
    if trainer.training:
        trainer.validating = True
    try:
        with evaluating(module):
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


def reader_for(
    trainer: Trainer,
    loader: Any,
    max_batches: int | None,
    index: int,
    filter_for: Callable[[int], BandFilter],
    *,
    given: bool,
) -> Reader:
    """The loader with the batch hooks that the user wrote, where they belong to it.

    `filter_for` gives the training band's filter for a number of channels.
    """
    module = trainer.lightning_module
    hooks = [getattr(_owner(trainer, module, name), name) for name in _BATCH_HOOKS]
    packages = {getattr(hook, "__module__", "").partition(".")[0] for hook in hooks}
    plain = Reader(loader, None, max_batches)
    if packages <= {"lightning", "lightning_freq"} or isinstance(loader, Iterator):
        return plain

    @torch.no_grad()
    def prepare(batch: Any) -> Any:
        batch = hooks[0](trainer.precision_plugin.convert_input(batch), index)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=index)

    batch = next(one_pass(loader), None)
    if batch is not None and not _hooks_apply(batch, prepare, filter_for, given):
        return plain
    return Reader(loader, prepare, max_batches)


def _hooks_apply(
    batch: Any, prepare: Callable[[Any], Any], filter_for: Callable[[int], BandFilter], given: bool
) -> bool:
    try:
        prepared = prepare(copy.deepcopy(batch))
    except Exception:
        # A loader that the callback was given need not have the form of the trainer's own.
        if given:
            return False
        raise
    try:
        before, after = (read_batch(one)[0].cpu() for one in (batch, prepared))
    except InputError:
        return True
    band_filter = filter_for(before.shape[1])
    if band_filter.band == FULL or before.shape != after.shape or torch.equal(before, after):
        return True
    # Hooks that only apply the training band are left out, or other bands would stack on it.
    return not torch.allclose(band_filter(before), after, atol=1e-4)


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
