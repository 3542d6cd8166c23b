"""The mean and deviation that a network's input is normalised with."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_freq.errors import InputError, ask
from lightning_freq.spectral import IMAGENET_MEAN


@dataclass(frozen=True)
class Normalisation:
    """The network takes (pixels − mean) / std. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def undo(self, images: Tensor) -> Tensor:
        """From normalised N×C×H×W images back to pixels."""
        self.check_channels(images.shape[1])
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return images * std + mean

    def check_channels(self, channels: int) -> None:
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise InputError(
                f"mean has {len(self.mean)} values and std {len(self.std)}, but the images have "
                f"{channels} channels. Give one value, or one for each channel."
            )


NONE = Normalisation((0.0,), (1.0,))
IMAGENET = Normalisation(IMAGENET_MEAN, (0.229, 0.224, 0.225))
LEVELS = Normalisation((0.0,), (1 / 255,))
"""For a network that takes values from 0 to 255."""


def per_channel(name: str, values: Any) -> list[float] | None:
    """A number, a sequence, an array or a tensor as a list."""
    if values is None:
        return None
    try:
        array = np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}={values!r}: expected a number, or one per channel.") from error
    return list(array.ravel().tolist())


def ask_for_normalisation(name: str, published: Normalisation | None = None) -> InputError:
    choices = {
        "model.normalisation=none": "it takes pixels in [0, 1], or normalises them itself",
        "model.normalisation=imagenet": "it takes them normalised with ImageNet's mean and std",
    }
    if published is not None:
        choices["model.normalisation=published"] = (
            f"as the architecture's published weights, with mean {published.mean} and std "
            f"{published.std}"
        )
    choices["model.mean=… model.std=…"] = "the values of its training, on the scale of [0, 1]"
    return ask(
        f'nothing records how the input of model "{name}" is normalised, and that decides its '
        "accuracy.",
        choices,
    )
