"""The optimiser and its schedule."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from lightning_freq.training.config import TrainConfig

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


def make_optimizer(
    backbone: nn.Module, config: TrainConfig, rate: float, more: Iterable[nn.Parameter] = ()
) -> optim.Optimizer:
    """For the backbone's weights, and for any of `more` that are not among them."""
    decay = config.weight_decay
    if decay is None:
        decay = 1e-4 if config.optimizer == "sgd" else 0.05
    # timm's transformers name their position embeddings and the like.
    exempt: set[str] = getattr(backbone, "no_weight_decay", set)()
    decayed: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    names = {parameter: name for name, parameter in backbone.named_parameters()}
    for parameter, name in (names | {one: names.get(one, "") for one in more}).items():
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


_ADAMW_RMS = 0.2
_POLYNOMIAL, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_SECOND_MOMENTUM, _TINY = 0.999, 1e-8


class Muon(optim.Optimizer):
    """Muon (Jordan et al., 2024), scaled as by Liu et al. (2025) so that it takes AdamW's rates.

    Groups with `matrices=True` step along their orthogonalised momentum, and others as AdamW.
    torch's own Muon takes no convolutions. It and timm's both work in bf16, which on a CPU without
    those instructions takes longer than a small network's whole step.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": 0.0, "matrices": False}
        super().__init__(groups, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                direction_of = _muon if group["matrices"] else _adam
                for weight in group["params"]:
                    if weight.grad is not None:
                        direction = direction_of(weight.grad, self.state[weight], group["momentum"])
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
                        weight.sub_(direction, alpha=group["lr"])
        return loss


def _muon(gradient: Tensor, state: dict[str, Any], momentum: float) -> Tensor:
    if not state:
        state["mean"] = torch.zeros_like(gradient)
    mean = state["mean"].lerp_(gradient, 1 - momentum)
    matrix = gradient.lerp(mean, momentum).flatten(1).float()  # Nesterov's look ahead.
    scale = _ADAMW_RMS * max(matrix.shape) ** 0.5
    return (scale * _orthogonalised(matrix)).reshape(gradient.shape)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz: the same singular vectors, with singular values of about 0.7 to 1.2."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + _TINY)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix


def _adam(gradient: Tensor, state: dict[str, Any], momentum: float) -> Tensor:
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    state["step"] += 1
    mean = state["mean"].lerp_(gradient, 1 - momentum)
    square = state["square"].lerp_(gradient.square(), 1 - _SECOND_MOMENTUM)
    spread = (square / (1 - _SECOND_MOMENTUM ** state["step"])).sqrt()
    return mean / (1 - momentum ** state["step"]) / (spread + _TINY)
