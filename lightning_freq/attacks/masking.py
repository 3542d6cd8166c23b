"""Gradients that hide part of a model: passing them through rounding, and finding other gaps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_freq.attacks.checks import EOTModel
from lightning_freq.attacks.forward import input_gradient, logits_of, predict
from lightning_freq.attacks.losses import lead, leads_of, probe
from lightning_freq.attacks.state import Task
from lightning_freq.spectral import Band, keep_band

_PROBES = 2
# The points at which a gradient is taken along a probe: for every image, and for those in doubt.
_FEW_POINTS, _MANY_POINTS = 2, 32
_ROUNDINGS = ("round", "floor", "ceil", "trunc", "fix")
_DIVISIONS = ("div", "divide", "floor_divide", "__floordiv__")
# What a gradient must fail to explain: this share of its own length, this many times its change
# along the probe, and this share of the largest logit.
_OF_ITS_LENGTH, _OF_ITS_CHANGE, _OF_THE_LOGITS = 0.5, 1.5, 1e-4


class _Rounding(TorchFunctionMode):
    """Gives rounding the gradient of the identity (Athalye et al., 2018), or leaves it out."""

    def __init__(self, *, skipped: bool) -> None:
        super().__init__()
        self.skipped, self.was_met = skipped, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        plain = name if name.startswith("__") else name.removesuffix("_")
        divides = plain in _DIVISIONS and ("floor" in plain or kwargs.get("rounding_mode"))
        if not ((plain in _ROUNDINGS or divides) and args and getattr(args[0], "grad_fn", None)):
            return func(*args, **kwargs)
        self.was_met = True
        result = exact = args[0] / args[1] if divides else args[0].clone()
        if not self.skipped:
            result = func(args[0].detach().clone(), *args[1:], **kwargs) + (exact - exact.detach())
        return result if plain == name else args[0].copy_(result)


class _PastRounding(nn.Module):
    def __init__(self, model: nn.Module, *, skipped: bool = False) -> None:
        super().__init__()
        self.model, self.skipped = model, skipped

    def forward(self, pixels: Tensor) -> Tensor:
        with _Rounding(skipped=self.skipped):
            return logits_of(self.model, pixels)


def past_rounding(task: Task) -> nn.Module:
    """The task's model, with gradients that pass through any rounding. Its logits are the same."""
    model = task.model.model if isinstance(task.model, EOTModel) else task.model
    with torch.enable_grad(), _Rounding(skipped=False) as rounding:
        logits_of(model, task.clean[:1].clone().requires_grad_())
    if not rounding.was_met:
        return task.model
    return _PastRounding(model) if model is task.model else EOTModel(_PastRounding(model))


def can_check_gradient(model: nn.Module, device: torch.device) -> bool:
    """Randomness and half precision move the logits more than a probe does."""
    is_half = any(weight.element_size() < 4 for weight in model.parameters())
    is_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
        device.type
    )
    return not (isinstance(model, EOTModel) or is_half or is_autocast)


class GradientCheck(NamedTuple):
    hides: Tensor
    """For each image, whether noise in the band moves the model in ways that its gradient lacks."""
    forward_passes: Tensor
    backward_passes: Tensor


def check_gradient(task: Task, band: Band) -> GradientCheck:
    """Along a probe, the runner-up's lead must change by the integral of its gradient.

    A branch behind `detach`, or behind a cast to integers, changes the lead and adds no gradient.
    A sound network can be too rough for two points to give that integral, so an image that fails
    with those is tried again with many.
    """
    hides = torch.ones_like(task.labels, dtype=torch.bool)
    forward, backward = torch.zeros_like(task.labels), torch.zeros_like(task.labels)
    for points in (_FEW_POINTS, _MANY_POINTS):
        if len(rows := hides.nonzero()[:, 0]):
            hides[rows] = _is_unexplained(task.take(rows), band, points)
            forward[rows] += 1 + _PROBES * (points + 1)
            backward[rows] += _PROBES * points
    return GradientCheck(hides, forward, backward)


def _is_unexplained(task: Task, band: Band, points: int) -> Tensor:
    model = task.model
    if isinstance(model, _PastRounding):
        model = _PastRounding(model.model, skipped=True)
    logits = _unrounded(model, task.clean)
    rivals = leads_of(logits, task.labels).argmax(1)
    bins = band.bins(*task.clean.shape[-2:]) * task.clean.shape[1]

    def slope(x: Tensor) -> Tensor:
        with torch.enable_grad():
            x = x.requires_grad_()
            leads = lead(logits_of(model, x), task.labels, rivals)
            return keep_band(input_gradient(leads, x), band)

    unexplained, allowed = torch.zeros_like(logits[:, 0]), torch.zeros_like(logits[:, 0])
    for number in range(_PROBES):
        noise = probe(task, band, number)
        # The mean gradient over each half of the probe, by the midpoint rule.
        first, second = torch.zeros_like(noise), torch.zeros_like(noise)
        for point in range(points):
            half = first if 2 * point < points else second
            half += slope(task.clean + (point + 0.5) / points * noise) * (2 / points)
        moved = _unrounded(model, task.clean + noise) - logits
        mean = (first + second) / 2
        unexplained += (lead(moved, task.labels, rivals) - (mean * noise).sum((1, 2, 3))).square()
        length = torch.maximum(_OF_ITS_LENGTH * _l2(mean), _OF_ITS_CHANGE * _l2(first - second))
        allowed += (length * _l2(noise)).square() / bins
    largest = logits.nan_to_num(0, 0, 0).abs().amax(1)
    return unexplained > allowed + (_OF_THE_LOGITS * largest).square()


def _unrounded(model: nn.Module, x: Tensor) -> Tensor:
    if not isinstance(model, _PastRounding):
        return predict(model, x)
    # Only a tensor with a gradient is known to depend on the image.
    with torch.enable_grad():
        return logits_of(model, x.clone().requires_grad_()).detach().float()


def _l2(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(1, 2, 3))
