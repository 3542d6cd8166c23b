"""Checks for the mistakes that make a model look more robust than it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_freq.attacks.forward import input_gradient, logits_of, predict
from lightning_freq.errors import InputError, warn
from lightning_freq.spectral import Band, keep_band, leak

DRAWS = 16
"""The passes over which a random model's logits are averaged."""
MASKED = (
    "That happens where a gradient is zero, NaN or misleading, as behind rounding, `detach`, a "
    "square root at 0 or a hard decision. Give such steps of the model a smooth backward pass. "
    "The black-box methods zoo and square need only its logits, and give a weak upper bound."
)

_REPEATS = 8
# For a model that uses torch's generator, to find a change that it makes only now and then.
_REPEATS_IF_IT_DRAWS = 200
# A figure can do without this many of its images, or this share.
_FEW, _SMALL_SHARE = 2, 0.1
# An FFT in fp32 leaves about 1e-7 of the amplitude in a band that a filter has emptied.
_NOISE_FLOOR = 1e-5
_PIXEL_SLACK = 0.05
_LOG_SOFTMAX: dict[Any, Any] = {
    F.softmax: F.log_softmax,
    torch.softmax: torch.log_softmax,
    Tensor.softmax: Tensor.log_softmax,
}


class CheckedModel(NamedTuple):
    model: nn.Module
    """It gives logits, even if the user's own gives probabilities."""
    outputs: int
    is_random: bool
    """One batch gives different outputs, through randomness or through a state that it keeps."""


@torch.no_grad()
def check_model(model: nn.Module, images: Tensor) -> CheckedModel:
    """Try a model in eval mode on the first image, beside made-up ones."""
    image = images[:1].float()
    # Noise has no symmetry that could hide a flip or a shift.
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0)).to(image)
    pair, other_pair = torch.cat([image, noise]), torch.cat([image, noise / 4])
    before = _generator_state(image.device)
    first = _together(model, pair)
    draws = not torch.equal(before, _generator_state(image.device))
    repeats = _REPEATS_IF_IT_DRAWS if draws else _REPEATS
    is_random = any(_differ(first, _together(model, pair)) for _ in range(repeats))
    if is_random:
        warn(
            "The model is not deterministic: one image gave two outputs in eval mode. Attacks "
            f"are on its mean logits over {DRAWS} passes, and other figures are for one pass."
        )
    elif _differ(first[0], _together(model, other_pair)[0]):
        raise InputError(
            "the model's output for an image depends on the other images in its batch, so every "
            "figure would depend on the batch size. Give its BatchNorm running statistics, or "
            "wrap it in a module that calls it on one image at a time."
        )
    # Half precision rounds a sum of probabilities by up to 1%.
    if first.min() >= 0 and (first.sum(1) - 1).abs().max() < 0.01:
        model = _Logarithm(model, pair)
    return CheckedModel(model, first.shape[1], is_random)


def _together(model: nn.Module, images: Tensor) -> Tensor:
    return logits_of(model, images).float()


def _differ(first: Tensor, second: Tensor) -> bool:
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(first, second, rtol=0, atol=1e-4 * scale, equal_nan=True)


def _generator_state(device: torch.device) -> Tensor:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


class _Logarithm(nn.Module):
    """Logits from a model that ends in a softmax. A second softmax would flatten its gradient."""

    def __init__(self, model: nn.Module, probe: Tensor) -> None:
        super().__init__()
        self.model = model
        with _LastSoftmax() as last:
            output = logits_of(model, probe).float()
        # A confident softmax rounds to 0 and 1, so its input is used wherever that can be had.
        same_shape = last.logarithm is not None and last.result.shape == output.shape
        self._undoes = same_shape and not _differ(output, last.result.float())

    def forward(self, pixels: Tensor) -> Tensor:
        if not self._undoes:
            return logits_of(self.model, pixels).float().clamp_min(1e-37).log()
        with _LastSoftmax() as last:
            shape = logits_of(self.model, pixels).shape
        assert last.logarithm is not None
        return last.logarithm().float().view(shape)


class _LastSoftmax(TorchFunctionMode):
    """Notes the last softmax within it, and how to take `log_softmax` in its place."""

    result: Tensor
    logarithm: Callable[[], Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _LOG_SOFTMAX:
            self.result, self.logarithm = result, partial(_LOG_SOFTMAX[func], *args, **kwargs or {})
        return result


class EOTModel(nn.Module):
    """A random model's mean logits over `DRAWS` passes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return _MeanOfDraws.apply(pixels, self.model)


class _MeanOfDraws(torch.autograd.Function):
    """Expectation over transformation (Athalye et al., 2018). The backward pass makes draws of
    its own, which is unbiased, and holds the activations of only one at a time."""

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, model: nn.Module) -> Tensor:
        ctx.save_for_backward(pixels)
        ctx.model = model
        return torch.stack([predict(model, pixels) for _ in range(DRAWS)]).mean(0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        x = ctx.saved_tensors[0].detach().requires_grad_()
        total = torch.zeros_like(x)
        for _ in range(DRAWS):
            with torch.enable_grad():
                score = (logits_of(ctx.model, x) * gradients[0]).sum(1)
            total += input_gradient(score, x)
        return total / DRAWS, None


def check_pixels(images: Tensor) -> None:
    """Refuse what cannot be an image in [0, 1], or a filtered one.

    A filtered image may leave [0, 1], but a channel's mean stays inside, and by Parseval's
    theorem its deviation stays under 1/2. Normalised and 8-bit images break one or the other.
    """
    if images.ndim != 4 or not images.is_floating_point() or not len(images):
        raise InputError(
            f"got {images.dtype} of shape {tuple(images.shape)}: expected N×C×H×W floating-point "
            "pixels in [0, 1]. Divide 8-bit pixels by 255."
        )
    deviation, mean = torch.std_mean(images.float(), dim=(2, 3), correction=0)
    if not mean.isfinite().all():
        raise InputError("the images hold NaN or infinite values: expected pixels in [0, 1].")
    if max((mean - 0.5).abs().max().item(), deviation.max().item()) > 0.5 + _PIXEL_SLACK:
        low, high = images.min().item(), images.max().item()
        cause = (
            "are on a 0–255 scale. Divide them by 255"
            if high > 10
            else "look normalised. Move the normalisation into the model"
        )
        raise InputError(
            f"expected pixels in [0, 1], but values run from {low:.3g} to {high:.3g} and {cause}."
        )


def check_labels(labels: Tensor, images: int, outputs: int, name: str = "labels") -> None:
    if labels.shape != (images,) or labels.is_floating_point():
        raise InputError(
            f"got {labels.dtype} {name} of shape {tuple(labels.shape)}: expected one integer "
            f"for each of the {images} images."
        )
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= outputs:
        raise InputError(
            f"{name} run from {low} to {high}, but the model's outputs are 0 to {outputs - 1}."
        )


def gradient_in_band(gradient: Tensor, band: Band) -> tuple[Tensor, Tensor]:
    """g_f up to a positive factor for each image, and whether each whole gradient is masked.

    A gradient that is zero or not finite is masked. One that is sound and has only rounding noise
    in the band is not: the model filters that band out. Both give g_f = 0.
    """
    peak = gradient.abs().amax(dim=(1, 2, 3), keepdim=True)
    # A confident model's gradient can be small enough for its square to underflow.
    scaled = (gradient / peak).nan_to_num_(0, 0, 0)
    kept = keep_band(scaled, band)
    before, after = (
        torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True) for x in (scaled, kept)
    )
    return kept.masked_fill_(after < _NOISE_FLOOR * before, 0), before.flatten() == 0


def hides_the_figure(masked: int, attacked: int) -> bool:
    """Whether an attack was masked on too many images for the others to give a figure."""
    return masked > max(_FEW, _SMALL_SHARE * attacked) or masked >= attacked > 0


@dataclass(frozen=True)
class Audit:
    """One value for each image. Sizes are on the pixel scale of [0, 1]."""

    linf: Tensor
    l2: Tensor
    leak: Tensor
    """The share of the perturbation's energy outside the attack band."""
    out_of_range: Tensor
    """The count of values outside [min(0, x₀), max(1, x₀)]."""


def audit(clean: Tensor, perturbed: Tensor, band: Band) -> Audit:
    delta = perturbed - clean
    outside = (perturbed < clean.clamp(max=0)) | (perturbed > clean.clamp(min=1))
    return Audit(
        linf=delta.abs().flatten(1).amax(1),
        l2=torch.linalg.vector_norm(delta.flatten(1), dim=1),
        leak=leak(delta, band),
        out_of_range=outside.flatten(1).sum(1),
    )
