"""The spectra in a clean record: of the image itself, and of the loss's gradient."""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_freq.attacks.forward import chunk_size, input_gradient, logits_of
from lightning_freq.spectral import Band, radial_energy


def energy_shares(pixels: Tensor) -> Tensor:
    """N×H×(W/2 + 1): each bin's share, with its mirror's, of the energy about the channel means.

    It is NaN for an image of one colour.
    """
    parts = []
    for part in pixels.split(chunk_size(pixels)):
        # Taking off one pixel, unlike the mean, leaves exactly nothing of a flat channel.
        spectrum = torch.fft.rfft2(part.float() - part[..., :1, :1].float())
        parts.append((spectrum.real.square() + spectrum.imag.square()).sum(1))
    power = torch.cat(parts)
    power[:, 0, 0].zero_()
    power[..., 1 : (pixels.shape[-1] + 1) // 2] *= 2
    return power / power.sum((1, 2), keepdim=True)


def energy_kept(shares: Tensor, band: Band, pixels: Tensor) -> Tensor:
    """The part of each image's `energy_shares` that passes the band."""
    return (shares * _squared_gain(band, *pixels.shape[-2:], shares.device)).sum((1, 2))


@lru_cache(maxsize=256)
def _squared_gain(band: Band, height: int, width: int, device: torch.device) -> Tensor:
    return band.mask(height, width)[:, : width // 2 + 1].float().square().to(device)


def gradient_spectrum(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """N×R: the share of the loss gradient's energy at each radius."""
    spectra = []
    size = chunk_size(inputs)
    for part, part_labels in zip(inputs.split(size), labels.split(size), strict=True):
        with torch.inference_mode(False), torch.enable_grad():
            x = part.clone().requires_grad_()
            logits = logits_of(model, x).float()
            loss = F.cross_entropy(logits, part_labels.long().clone(), reduction="none")
            spectra.append(radial_energy(input_gradient(loss, x)))
    return torch.cat(spectra)
