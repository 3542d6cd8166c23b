"""Checks for the mistakes that make a model look more robust than it is."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_freq.attacks.forward import input_gradient, logits_of, predict
from lightning_freq.errors import InputError, warn
from lightning_freq.spectral import Band, keep_band, leak

DRAWS = 16
"""The passes over which a random model's logits are averaged."""

_REPEATS = 8
# For a model that uses torch's generator, to find a change that it makes only now and then.
_REPEATS_IF_IT_DRAWS = 200


@dataclass(frozen=True)
class ModelTraits:
    outputs: int
    is_random: bool
    """One batch gives different outputs, through randomness or through a state that it keeps."""
    depends_on_batch: bool
    returns_probabilities: bool


@torch.no_grad()
def probe_model(model: nn.Module, images: Tensor) -> ModelTraits:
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
    return ModelTraits(
        outputs=first.shape[1],
        is_random=is_random,
        depends_on_batch=not is_random and _differ(first[0], _together(model, other_pair)[0]),
        # Half precision rounds a sum of probabilities by up to 1%.
        returns_probabilities=bool(first.min() >= 0 and (first.sum(1) - 1).abs().max() < 0.01),
    )


def _together(model: nn.Module, images: Tensor) -> Tensor:
    return logits_of(model, images).float()


def _differ(first: Tensor, second: Tensor) -> bool:
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(first, second, rtol=0, atol=1e-4 * scale, equal_nan=True)


def _generator_state(device: torch.device) -> Tensor:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


class EOTModel(nn.Module):
    """A model as an attack should see it: with logits, and averaged over its randomness."""

    def __init__(self, model: nn.Module, traits: ModelTraits) -> None:
        super().__init__()
        self.model, self.traits = model, traits

    def forward(self, pixels: Tensor) -> Tensor:
        if self.traits.is_random:
            output = _MeanOfDraws.apply(pixels, self.model)
        else:
            output = logits_of(self.model, pixels).float()
        return output.clamp_min(1e-37).log() if self.traits.returns_probabilities else output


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


# An FFT in fp32 leaves about 1e-7 of the amplitude in a band that a filter has emptied.
_NOISE_FLOOR = 1e-5
_PIXEL_SLACK = 0.05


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


def check_model(model: nn.Module, images: Tensor) -> int:
    """Warn of a model, in eval mode, that defeats gradient attacks. Returns its output count."""
    traits = probe_model(model, images)
    if traits.is_random:
        warn(
            "The model is not deterministic: one image gave two outputs in eval mode. The "
            f"thorough attack averages its logits over {DRAWS} passes. The other attacks do not, "
            "so they overstate its robustness."
        )
    if traits.depends_on_batch:
        warn(
            "The model's output for an image depends on the other images in its batch, as with "
            "BatchNorm that keeps no running statistics. Every figure then depends on the batch "
            "size, and an attack that works in one batch may fail in another."
        )
    if traits.returns_probabilities:
        warn(
            "The model returns probabilities, not logits. A second softmax flattens the "
            "gradient and overstates robustness. Remove the model's softmax."
        )
    return traits.outputs


class GradientGuard:
    """Makes gradients safe to take a step along, and remembers the faults it found."""

    def __init__(self, band: Band, device: torch.device) -> None:
        self._band = band
        # Kept on the device and read once, so that a step never waits for the host.
        self._faults = torch.zeros(3, dtype=torch.bool, device=device)

    def in_band(self, gradient: Tensor) -> Tensor:
        """g_f up to a positive factor for each image, or 0 where it holds no information."""
        peak = gradient.abs().amax(dim=(1, 2, 3), keepdim=True)
        broken, zero = ~peak.isfinite(), peak == 0
        # A confident model's gradient can be small enough for its square to underflow.
        scaled = (gradient / peak).nan_to_num_(0, 0, 0)
        kept = keep_band(scaled, self._band)
        before, after = (
            torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True) for x in (scaled, kept)
        )
        noise = after < _NOISE_FLOOR * before
        self._faults |= torch.stack([broken.any(), zero.any(), noise.any()])
        return kept.masked_fill_(noise, 0)

    def report(self) -> None:
        causes = (
            "NaN or infinite, often from a square root or a division at 0 in the model",
            "zero, masked by a saturated softmax or a step such as rounding, detach or no_grad",
            f'only rounding noise in band "{self._band}", which the model filters out',
        )
        for found, cause in zip(self._faults.tolist(), causes, strict=True):
            if found:
                warn(
                    f"The gradient of some images is {cause}. No gradient step can move them, "
                    "so robust accuracy may be overstated."
                )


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
