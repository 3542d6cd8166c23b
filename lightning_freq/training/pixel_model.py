"""A user's network as the evaluator needs it: pixels in [0, 1] in, logits out."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_freq.attacks.checks import check_pixels
from lightning_freq.attacks.forward import evaluating, input_type, predict
from lightning_freq.errors import InputError
from lightning_freq.spectral import IMAGENET_MEAN, Fill


@dataclass(frozen=True)
class Normalisation:
    """The network takes (pixels − mean) / std. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any) -> "Normalisation | None":
        if mean is None and std is None:
            return None
        if mean is None or std is None:
            raise InputError("mean and std go together: give both, or neither.")
        found = cls(_numbers("mean", mean), _numbers("std", std))
        if not all(0 <= value <= 1 for value in found.mean):
            raise InputError(f"mean={mean}: expected values from 0 to 1. Divide them by 255.")
        if not all(0 < value <= 2 for value in found.std):
            raise InputError(f"std={std}: expected values above 0, on the pixel scale of [0, 1].")
        return found

    def apply(self, pixels: Tensor) -> Tensor:
        mean, std = self._for(pixels)
        return (pixels - mean) / std

    def undo(self, images: Tensor) -> Tensor:
        mean, std = self._for(images)
        return images * std + mean

    def was_applied(self, images: Tensor) -> bool:
        """Whether the images are no pixels as they are, and become pixels when it is undone."""
        return not are_pixels(images) and are_pixels(self.undo(images))

    def _for(self, images: Tensor) -> tuple[Tensor, Tensor]:
        channels = images.shape[1]
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise InputError(
                f"mean has {len(self.mean)} values and std {len(self.std)}, but the images have "
                f"{channels} channels. Give one value, or one for each channel."
            )
        mean, std = images.new_tensor(self.mean), images.new_tensor(self.std)
        return mean[:, None, None], std[:, None, None]


class PixelModel(nn.Module):
    """`context` is entered around each pass, as a Lightning precision plugin wants."""

    def __init__(
        self,
        network: nn.Module,
        normalisation: Normalisation | None = None,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        super().__init__()
        # The evaluator casts pixels to a model's first type, and normalising needs them unrounded.
        self.register_buffer("takes_fp32", torch.zeros((), dtype=torch.float32))
        self.network, self.normalisation, self.context = network, normalisation, context
        self.network_type = input_type(network)

    def forward(self, pixels: Tensor) -> Any:
        inputs = pixels if self.normalisation is None else self.normalisation.apply(pixels)
        with self.context():
            output = self.network(inputs.to(self.network_type or inputs.dtype).contiguous())
        return output["logits"] if isinstance(output, Mapping) and "logits" in output else output

    def check_runs(self, pixels: Tensor) -> int:
        """Refuse a network that cannot take these pixels. Returns its number of outputs."""
        try:
            with evaluating(self):
                return predict(self, pixels).shape[1]
        except InputError:
            raise
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"{type(self.network).__name__}.forward must map a batch of images to logits, but "
                f"on pixels of shape {tuple(pixels.shape)} it fails: {reason}"
            ) from error


def usual_fill(normalisation: Normalisation | None, channels: int) -> Fill:
    """What a high-passed image sits on: the model's mean, where it has one."""
    if normalisation is not None and any(normalisation.mean):
        return normalisation.mean
    return IMAGENET_MEAN if channels == 3 else 0.5


def are_pixels(images: Tensor) -> bool:
    try:
        check_pixels(images)
    except InputError:
        return False
    return True


def check_loaded_pixels(images: Tensor) -> None:
    try:
        check_pixels(images)
    except InputError as error:
        raise InputError(
            f"{error} If the loader or a batch hook normalises them, it is enough to pass the "
            "same `mean` and `std` here."
        ) from error


def _numbers(name: str, values: Any) -> tuple[float, ...]:
    try:
        array = np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}={values!r}: expected a number, or one per channel.") from error
    return tuple(array.ravel().tolist())
