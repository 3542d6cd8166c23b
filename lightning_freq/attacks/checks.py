"""Checks for the mistakes that make a model look more robust than it is."""

import torch
from torch import Tensor, nn

from lightning_freq.attacks.habits import DRAWS, find_habits
from lightning_freq.errors import InputError, warn
from lightning_freq.spectral import Band, keep_band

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
    habits = find_habits(model, images)
    if habits.is_random:
        warn(
            "The model is not deterministic: one image gave two outputs in eval mode. The "
            f"thorough attack averages its logits over {DRAWS} passes. The other attacks do not, "
            "so they overstate its robustness."
        )
    if habits.depends_on_batch:
        warn(
            "The model's output for an image depends on the other images in its batch, as with "
            "BatchNorm that keeps no running statistics. Every figure then depends on the batch "
            "size, and an attack that works in one batch may fail in another."
        )
    if habits.returns_probabilities:
        warn(
            "The model returns probabilities, not logits. A second softmax flattens the "
            "gradient and overstates robustness. Remove the model's softmax."
        )
    return habits.outputs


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
