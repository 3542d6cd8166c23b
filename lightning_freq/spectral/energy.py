"""Where the energy of images lies: by band, by radius and by bin."""

from functools import lru_cache

import torch
from torch import Tensor

from lightning_freq.spectral.band import Band, squared_radius
from lightning_freq.spectral.border import smooth_spectrum
from lightning_freq.spectral.filter import chunk_size, keep_band


class BandEnergy:
    """The energy of N×C×H×W images about their channel means, from one FFT for all bands."""

    def __init__(self, images: Tensor) -> None:
        self._size = tuple(images.shape[-2:])
        parts = [_powers(part.float()) for part in images.split(chunk_size(images))]
        self._image, self._smooth, self._cross = torch.cat(parts, dim=1)
        self._total = self._image.sum((1, 2))

    def columns(self, band: Band) -> dict[str, Tensor]:
        """Three values for each image. A share of no energy is NaN.

        `energy_kept` is the share of its energy that passes the band, and `rms` the root mean
        square of what passes. `border_share` is the smooth part's energy over that. The smooth
        and the periodic part can cancel, so it is capped at 1.
        """
        gain = _half_gain(band, *self._size, self._total.device)
        kept = (self._image * gain.square()).sum((1, 2))
        if band.is_periodic:
            # The filter gives gain · image + extra · smooth.
            extra = band.mean_gain - gain
            added = self._smooth * extra.square() + self._cross * (2 * gain * extra)
            kept = (kept + added.sum((1, 2))).clamp_min(0)
            border = self._smooth.sum((1, 2)) * band.mean_gain**2
        else:
            border = (self._smooth * gain.square()).sum((1, 2))
        return {
            "energy_kept": kept / self._total,
            "border_share": (border / kept).clamp(max=1),
            "rms": kept.sqrt(),
        }


def _powers(images: Tensor) -> Tensor:
    """3×N×H×(W/2 + 1): what each bin and its mirror add to the mean of x², of s² and of x·s.

    Here x is the image about its channel means, and s its smooth part.
    """
    height, width = images.shape[-2:]
    # Taking off one pixel, unlike the mean, leaves exactly nothing of a flat channel.
    image, smooth = torch.fft.rfft2(images - images[..., :1, :1]), smooth_spectrum(images)
    pairs = (image, image), (smooth, smooth), (image, smooth)
    powers = torch.stack([(a.real * b.real + a.imag * b.imag).mean(1) for a, b in pairs])
    powers[..., 0, 0].zero_()
    powers[..., 1 : (width + 1) // 2] *= 2
    return powers / (height * width) ** 2


@lru_cache(maxsize=256)
def _half_gain(band: Band, height: int, width: int, device: torch.device) -> Tensor:
    return band.mask(height, width)[:, : width // 2 + 1].float().to(device)


def leak(images: Tensor, band: Band) -> Tensor:
    """Each image's share of energy outside the band, and 0 for an image without energy."""
    outside = (images - keep_band(images, band)).square().flatten(1).sum(1)
    total = images.square().flatten(1).sum(1)
    return torch.where(total > 0, outside / total, 0)


def ring_of_bins(height: int, width: int) -> tuple[Tensor, Tensor]:
    """H×W twice: the ring r ≤ radius < r + 1 that each bin is in, and its radius."""
    radii = squared_radius(height, width).double().sqrt()
    return radii.long(), radii


def radial_amplitude(images: Tensor) -> Tensor:
    """N×R: the mean |FFT| over the channels and over the bins of each ring, from r = 0."""
    rings = ring_of_bins(*images.shape[-2:])[0].flatten()
    amplitude = torch.fft.fft2(images.cpu().float(), norm="ortho").abs().mean(1).flatten(1)
    bins = rings.bincount()
    return amplitude.new_zeros(len(images), len(bins)).index_add_(1, rings, amplitude) / bins


def radial_energy(images: Tensor) -> Tensor:
    """N×R: each image's share of energy in each ring, from r = 0."""
    rings = ring_of_bins(*images.shape[-2:])[0].flatten()
    power = torch.fft.fft2(images.cpu().double()).abs().square().sum(1).flatten(1)
    energy = power.new_zeros(len(images), int(rings.max()) + 1).index_add_(1, rings, power)
    return (energy / energy.sum(1, keepdim=True)).nan_to_num().float()


def log_spectrum(images: Tensor) -> Tensor:
    """N×H×W: log₁₀ of each bin's amplitude, averaged over channels, with DC at the centre."""
    amplitude = torch.fft.fft2(images.float(), norm="forward").abs().mean(1)
    return torch.fft.fftshift(amplitude, dim=(-2, -1)).clamp_min(1e-12).log10()
