"""The perturbation of a Fourier heat map (Yin et al., 2019): one frequency at a fixed L2 norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_freq.attacks.noise import uniform_noise


@dataclass(frozen=True)
class Sinusoid:
    ky: int
    kx: int
    norm: float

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
