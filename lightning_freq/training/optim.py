"""The optimiser and its schedule."""

import math
from typing import Any

from torch import nn, optim

from lightning_freq.training.config import TrainConfig
from lightning_freq.training.muon import Muon

_REFERENCE_BATCH = 512


def peak_rate(config: TrainConfig, batch_size: int) -> float:
    scale = batch_size / _REFERENCE_BATCH
    if config.optimizer == "sgd":
        return (0.2 if config.lr is None else config.lr) * scale
    return (0.001 if config.lr is None else config.lr) * math.sqrt(scale)


def rate_factor(step: int, warmup: float, total: int) -> float:
    """A linear warm-up to 1, over a tenth of the steps at most, then half a cosine down to 0."""
    warmup = int(min(warmup, total // 10))
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def make_optimizer(backbone: nn.Module, config: TrainConfig, rate: float) -> optim.Optimizer:
    decay = config.weight_decay
    if decay is None:
        decay = 1e-4 if config.optimizer == "sgd" else 0.05
    # timm's transformers name their position embeddings and the like.
    exempt: set[str] = getattr(backbone, "no_weight_decay", set)()
    decayed: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in backbone.named_parameters():
        (others if parameter.ndim <= 1 or name in exempt else decayed).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": decayed, "weight_decay": decay},
        {"params": others, "weight_decay": 0.0},
    ]
    if config.optimizer == "muon":
        return Muon([groups[0] | {"matrices": True}, groups[1]], rate, config.momentum)
    if config.optimizer == "sgd":
        return optim.SGD(groups, rate, momentum=config.momentum, foreach=True)
    return optim.AdamW(groups, rate, betas=(config.momentum, 0.999), foreach=True)
