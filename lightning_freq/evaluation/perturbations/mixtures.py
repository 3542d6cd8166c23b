"""Mixtures of two images: by frequency, or as one's phase with the other's amplitude."""

from dataclasses import dataclass
from typing import Any

import torch

from lightning_freq.errors import check_range
from lightning_freq.evaluation.perturbations.base import Perturbation, PerturbationInput, Perturbed
from lightning_freq.spectral import Band, keep_band
from lightning_freq.spectral.band import number


@dataclass(frozen=True)
class Hybrid(Perturbation):
    """lpR(A) + hpR(B), where A is the record's image and B is of another class. Not clipped."""

    radius: float

    family = "hybrid"

    def __post_init__(self) -> None:
        check_range("radius", self.radius, 1, 10_000, " It is in cycles per image.")

    @property
    def replaced(self) -> Band:
        return Band.parse(f"hp{number(self.radius)}")

    def columns(self) -> dict[str, Any]:
        return {"attack": self.family, "attack_band": str(self.replaced)}

    def check(self, height: int, width: int) -> None:
        self.replaced.check(height, width)

    def apply(self, batch: PerturbationInput) -> Perturbed:
        others = batch.others()
        change = keep_band(others.pixels - batch.pixels, self.replaced)
        return Perturbed(batch.pixels + change, others.columns())


@dataclass(frozen=True)
class Phase(Perturbation):
    """Re IFFT(|F(B)| · exp(i · angle F(A))) for each channel, with A the record's image."""

    family = "phase"

    def apply(self, batch: PerturbationInput) -> Perturbed:
        others = batch.others()
        amplitude, phase = torch.fft.fft2(others.pixels).abs(), torch.fft.fft2(batch.pixels).angle()
        mixed = torch.fft.ifft2(torch.polar(amplitude, phase)).real
        return Perturbed(mixed.contiguous(), others.columns())
