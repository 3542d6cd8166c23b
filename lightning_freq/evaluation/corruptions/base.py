"""What stored and computed corruptions share: their records, and their spectrum."""

from abc import abstractmethod
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_freq.errors import InputError
from lightning_freq.evaluation.perturbations import Perturbation, PerturbationInput, Perturbed
from lightning_freq.models.classifier import with_channels
from lightning_freq.results.corruptions import CORRUPTION
from lightning_freq.spectral.energy import radial_amplitude

SPECTRUM_IMAGES = 64
"""The spectrum of a corruption is recorded for this many images from the start of the order."""


@dataclass(frozen=True)
class Corruption(Perturbation):
    name: str
    severity: int

    family = CORRUPTION

    @abstractmethod
    def levels(self, batch: PerturbationInput) -> np.ndarray:
        """The corrupted images, as N×H×W×C in uint8."""

    @abstractmethod
    def origin(self) -> dict[str, Any]:
        """The record columns `corruption_set`, `corruption_digest` and `is_imagenet_c`."""

    def originals(self, batch: PerturbationInput, count: int) -> Tensor:
        """The first `count` clean images, as they were when they were corrupted."""
        return batch.pixels[:count]

    @property
    def key(self) -> str:
        return f"{self.family}:{self.name}:{self.severity}"

    def columns(self) -> dict[str, Any]:
        return {"attack": self.name, "variant": str(self.severity)}

    def apply(self, batch: PerturbationInput) -> Perturbed:
        if batch.pixels.shape[1] not in (1, 3):
            raise InputError(
                "eval.corruptions needs grey or RGB images, and these have "
                f"{batch.pixels.shape[1]} channels."
            )
        pixels = as_pixels(self.levels(batch), batch.pixels)
        spectra: list[Any] = [None] * batch.count
        if count := bisect_left(batch.positions, SPECTRUM_IMAGES):
            change = pixels[:count] - self.originals(batch, count)
            spectra[:count] = radial_amplitude(change).numpy()
        columns: dict[str, Any] = {key: [one] * batch.count for key, one in self.origin().items()}
        # The clean image may have another crop, so its distance from this one would mean nothing.
        unknown = pixels.new_full((batch.count,), torch.nan)
        columns |= {"corruption_spectrum": spectra, "linf": unknown, "l2": unknown}
        return Perturbed(pixels, columns)


def as_pixels(levels: np.ndarray, like: Tensor) -> Tensor:
    """N×H×W×C uint8 as N×C×H×W pixels, with the device, the type and the channels of `like`."""
    planar = torch.from_numpy(levels).to(like.device).permute(0, 3, 1, 2).contiguous()
    return with_channels(planar.to(like.dtype) / 255, like.shape[1])
