"""Added signals: noise in a band, the critical band's masking noise, and one sinusoid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_freq.attacks.noise import uniform_noise
from lightning_freq.attacks.norms import EPS_HINT
from lightning_freq.errors import InputError, check_range
from lightning_freq.evaluation.perturbations.base import (
    Perturbation,
    PerturbationInput,
    Perturbed,
    sizes,
)
from lightning_freq.models.classifier import with_channels
from lightning_freq.spectral import Band, keep_band
from lightning_freq.spectral.band import number

# An attack's random start and its control take each image's seed and the one after it.
_OWN_STREAM = 2


@dataclass(frozen=True)
class BandNoise(Perturbation):
    """Adds noise whose root mean square is `deviation` in each image. Nothing is clipped."""

    band: Band
    deviation: float

    family = "noise"

    def __post_init__(self) -> None:
        object.__setattr__(self, "band", Band.parse(self.band))
        self.band.require_mask("noise in a band")
        check_range("deviation", self.deviation, 0, 1, EPS_HINT)

    def columns(self) -> dict[str, Any]:
        variant = f"sd{number(self.deviation)}"
        return {"attack": self.family, "attack_band": str(self.band), "variant": variant}

    def apply(self, batch: PerturbationInput) -> Perturbed:
        noise = self.noise(batch.pixels, batch)
        return Perturbed(batch.pixels + noise, {"deviation": [float(self.deviation)] * batch.count})

    def noise(self, like: Tensor, batch: PerturbationInput) -> Tensor:
        """An image has one draw for all bands and strengths, so that only they differ."""
        white = batch.shared(("white", like.shape), lambda: _white(like, batch.seeds))
        noise = keep_band(white, self.band)
        return noise * (self.deviation / noise.square().mean((1, 2, 3), keepdim=True).sqrt())


def _white(like: Tensor, seeds: Sequence[int]) -> Tensor:
    """Drawn on the CPU, so every device gets the same values."""
    generators = (torch.Generator().manual_seed(seed + _OWN_STREAM) for seed in seeds)
    return torch.stack([torch.randn(like.shape[1:], generator=one) for one in generators]).to(like)


MEAN = 0.449


@dataclass(frozen=True)
class Masking(BandNoise):
    """Grey noise on a grey image: 0.449 + contrast · (grey − its mean) + noise."""

    contrast: float

    family = "masking"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("contrast", self.contrast, 0.001, 1, " For 20%, give 0.2.")

    def columns(self) -> dict[str, Any]:
        columns = super().columns()
        return columns | {"variant": f"{columns['variant']}_contrast{number(self.contrast)}"}

    def apply(self, batch: PerturbationInput) -> Perturbed:
        grey = _grey(batch.pixels)
        faint = MEAN + self.contrast * (grey - grey.mean((2, 3), keepdim=True))
        noise = self.noise(faint, batch).expand_as(batch.pixels)
        settings = {"deviation": float(self.deviation), "contrast": float(self.contrast)}
        columns = {name: [value] * batch.count for name, value in settings.items()}
        return Perturbed(faint + noise, columns | sizes(noise))


def _grey(pixels: Tensor) -> Tensor:
    return with_channels(pixels, 1) if pixels.shape[1] == 3 else pixels.mean(1, keepdim=True)


@dataclass(frozen=True)
class Sinusoid(Perturbation):
    ky: int
    kx: int
    norm: float

    family = "sinusoid"

    def __post_init__(self) -> None:
        check_range("norm", self.norm, 0, 4096)

    def columns(self) -> dict[str, Any]:
        return {"attack": "sinusoid", "attack_band": f"k({self.ky},{self.kx})"}

    def check(self, height: int, width: int) -> None:
        if abs(self.ky) > height // 2 or abs(self.kx) > width // 2:
            raise InputError(
                f'perturbation "{self.key}": at {height}×{width}, frequencies end at '
                f"({height // 2}, {width // 2})."
            )

    def apply(self, batch: PerturbationInput) -> Perturbed:
        return Perturbed(batch.pixels + self.delta(batch.pixels, batch.seeds))

    def delta(self, like: Tensor, seeds: Sequence[int]) -> Tensor:
        """N×C×H×W, with a random sign for each image and channel. It is not clipped."""
        height, width = like.shape[-2:]
        turns = (
            self.ky * torch.arange(height, dtype=torch.float64)[:, None] / height
            + self.kx * torch.arange(width, dtype=torch.float64) / width
        )
        # An eighth of a turn gives cosine and sine equal parts, and is non-zero at DC and Nyquist.
        wave = torch.cos(2 * math.pi * (turns + 1 / 8))
        signs = torch.where(uniform_noise(like[:, :, :1, :1], seeds) < 0, -1, 1)
        return signs * (wave * (self.norm / wave.norm())).to(like)


def grid(size: tuple[int, int], stride: int, norm: float) -> list[Sinusoid]:
    """Half of the grid: (ky, kx) and (−ky, −kx) are one frequency of a real image."""
    rows, columns = ((side // 2) // stride for side in size)
    return [
        Sinusoid(y * stride, x * stride, norm)
        for y in range(rows + 1)
        for x in range(-columns if y else 0, columns + 1)
    ]
