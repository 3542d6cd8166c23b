"""The weights that a Trainer validates and saves, which need not be those it trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn

from lightning_freq.distributed import ranks

Weights = dict[str, Tensor]


def copy_of(module: nn.Module) -> Weights:
    return {name: tensor.detach().clone() for name, tensor in _tensors(module).items()}


def averaged(trainer: Trainer, module: LightningModule) -> Weights | None:
    """At the end of an epoch, the weights that `WeightAveraging` would swap in to validate."""
    for callback in getattr(trainer, "callbacks", ()):
        if isinstance(callback, WeightAveraging):
            # It may come later in the list. Lightning's own hook updates once an epoch at most.
            WeightAveraging.on_train_epoch_end(callback, trainer, module)
            callback.on_validation_epoch_start(trainer, module)
            weights = copy_of(module)
            callback.on_validation_epoch_end(trainer, module)
            return weights
    return None


@contextmanager
def in_place(module: nn.Module, weights: Weights | None) -> Iterator[None]:
    """For a while, the module has these weights, or its own, and the first process's buffers.

    BatchNorm statistics differ between processes, and a checkpoint holds the first one's.
    """
    tensors, buffers = _tensors(module), dict(module.named_buffers())
    wanted = _shared(weights, buffers)
    changed = [
        name
        for name, tensor in tensors.items()
        if name in wanted and tensor.shape == wanted[name].shape
        if name in buffers or not torch.equal(tensor, wanted[name].to(tensor.device))
    ]
    own = {name: tensors[name].detach().clone() for name in changed}
    for name in changed:
        tensors[name].data.copy_(wanted[name])
    try:
        yield
    finally:
        for name in changed:
            tensors[name].data.copy_(own[name])


def _shared(weights: Weights | None, buffers: Weights) -> Weights:
    own = weights or buffers
    if ranks.world_size() == 1:
        return own
    # A process that had no batch to validate has not seen the weights, and is sent them too.
    holders = ranks.gather(weights is not None)
    sender = holders.index(True) if any(holders) else 0
    names = [name for name in own if name in buffers or not all(holders)]
    sent = {name: own[name].cpu() for name in names} if ranks.rank() == sender else {}
    return own | ranks.gather(sent)[sender]


def _tensors(module: nn.Module) -> Weights:
    return dict(chain(module.named_parameters(), module.named_buffers()))
