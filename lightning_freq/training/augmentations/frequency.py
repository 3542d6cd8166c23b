"""Augmentations that are defined on the spectrum. None clamps, which would add frequencies."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_freq.errors import check_range
from lightning_freq.spectral import Band, BandFilter

_IMAGE = (1, 2, 3)


@dataclass(frozen=True)
class BandNoise:
    """Adds Gaussian noise in a band, whose root mean square is `deviation` in each image.

    With `lowest`, each image draws its own deviation from between the two, as in Yin et al. (2019).
    """

    band: str = "full"
    deviation: float = 0.1
    lowest: float | None = None

    def __post_init__(self) -> None:
        Band.parse(self.band).require_mask("noise in a band")
        hint = " Pixels are in [0, 1], so 8 grey levels are 8/255."
        check_range("deviation", self.deviation, 0, 1, hint)
        check_range("lowest", self.lowest, 0, self.deviation)

    def __call__(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        noise = BandFilter(self.band)(torch.randn_like(pixels))
        found = noise.square().mean(_IMAGE, keepdim=True).sqrt()
        lowest = self.deviation if self.lowest is None else self.lowest
        wanted = torch.empty_like(found).uniform_(lowest, self.deviation)
        return pixels + noise * (wanted / found), labels


@dataclass(frozen=True)
class AmplitudePhaseRecombination:
    """APR-P of Chen et al. (2021): IFFT(|FFT(partner)| · exp(i·phase(FFT(image)))).

    It changes a whole batch with this probability. As in the authors' code, the transform runs
    over the channels too.
    """

    probability: float = 0.6

    def __post_init__(self) -> None:
        check_range("probability", self.probability, 0, 1)

    def __call__(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if not _happens(self.probability):
            return pixels, labels
        spectrum = torch.fft.rfftn(pixels, dim=_IMAGE)
        mixed = torch.polar(_shuffled(spectrum.abs()), spectrum.angle())
        return torch.fft.irfftn(mixed, pixels.shape[1:], dim=_IMAGE), labels


@dataclass(frozen=True)
class HybridAugment:
    """Yucel et al. (2023): blur(image) + partner − blur(partner), with the image's label.

    It changes a whole batch with this probability. The blur is a 3×3 Gaussian of `sigma` pixels.
    """

    probability: float = 0.6
    sigma: float = 0.5

    def __post_init__(self) -> None:
        check_range("probability", self.probability, 0, 1)
        check_range("sigma", self.sigma, 0.01, 100)

    def __call__(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        from torchvision.transforms.v2.functional import gaussian_blur

        if not _happens(self.probability):
            return pixels, labels
        low = gaussian_blur(pixels, [3, 3], [self.sigma, self.sigma])
        high = _shuffled(pixels - low)
        return self._changed_low(low, labels) + high, labels

    def _changed_low(self, low: Tensor, labels: Tensor) -> Tensor:
        return low


class HybridAugmentPlus(HybridAugment):
    """HybridAugment++, in which the low part then goes through APR, with a draw of its own."""

    def _changed_low(self, low: Tensor, labels: Tensor) -> Tensor:
        return AmplitudePhaseRecombination(self.probability)(low, labels)[0]


@dataclass(frozen=True)
class FourierBasisAugmentation:
    """AFA of Vaish et al. (2024): adds one plane wave to each channel of each image.

    The wave is sin(2πf·(y·cos ω + x·sin ω)/side − π/4), with a whole f from 1 to the side and ω
    from 0 to π. Its L2 norm is side/32 times an exponential draw whose mean is `strength`.
    """

    strength: float = 5.0

    def __post_init__(self) -> None:
        check_range("strength", self.strength, 0, 1000)

    def __call__(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        count, channels, height, width = pixels.shape
        side, each = math.isqrt(height * width), pixels.new_empty(count, channels, 1, 1)
        frequency = torch.randint_like(each, 1, side + 1)
        direction = math.pi * torch.rand_like(each)
        norm = side / 32 * self.strength * torch.empty_like(each).exponential_()
        y = torch.arange(height, device=pixels.device)[:, None]
        x = torch.arange(width, device=pixels.device)
        along = y * direction.cos() + x * direction.sin()
        wave = torch.sin(2 * math.pi / side * frequency * along - math.pi / 4)
        return pixels + wave * (norm / wave.norm(dim=(2, 3), keepdim=True)), labels


def _happens(probability: float) -> bool:
    """Drawn on the CPU, so that reading it does not wait for the device."""
    return torch.rand(()).item() < probability


def _shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows)).to(rows.device, non_blocking=True)]
