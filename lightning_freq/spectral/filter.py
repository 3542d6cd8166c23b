"""The filter, which multiplies an image's spectrum by a band's mask."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_freq.errors import InputError
from lightning_freq.spectral.band import Band
from lightning_freq.spectral.border import smooth_part
from lightning_freq.spectral.masks import FULL

Fill = float | Sequence[float]
IMAGENET_MEAN = (0.485, 0.456, 0.406)

# A CPU works fastest on this many pixels at once, whose intermediates stay in its cache.
_CPU_CHUNK_PIXELS = 8 * 224 * 224


def chunk_size(images: Tensor) -> int:
    """How many of these N×…×H×W images to work on at once, on their device."""
    pixels = images.shape[-2] * images.shape[-1]
    return max(1, _CPU_CHUNK_PIXELS // pixels if images.is_cpu else len(images))


class BandFilter(nn.Module):
    """fill + IFFT(FFT(x − fill) ⊙ M) on …×H×W images: differentiable, and never clamped.

    Args:
        band: The band whose mask M is, or its name.
        fill: One number, or one for each channel. It only shows in a band without the mean: a
            high-passed image sits on it.

    Example:
        >>> images = torch.rand(4, 3, 32, 32)
        >>> low, high = BandFilter("lp8")(images), BandFilter("hp8", fill=0.5)(images)
        >>> torch.allclose(low + high - 0.5, images, atol=1e-5)
        True
    """

    def __init__(self, band: Band | str, fill: Fill | Tensor = 0.0) -> None:
        super().__init__()
        self.band = Band.parse(band)
        values = torch.as_tensor(fill, dtype=torch.float64).flatten().tolist()
        self._fill = tuple(values)

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_floating_point() or images.ndim < 2:
            raise InputError(
                f"BandFilter got {images.dtype} of shape {tuple(images.shape)}: expected "
                "floating-point …×H×W images. Divide 8-bit pixels by 255."
            )
        self.band.check(*images.shape[-2:])
        filtered = keep_band(images, self.band)
        if self.band.keeps_mean or not any(self._fill):
            return filtered
        # A constant lives in the DC bin alone, so the formula adds back what DC's gain took.
        fill = tuple((1 - self.band.mean_gain) * value for value in self._fill)
        if len(fill) == 1:
            return filtered + fill[0]
        if images.shape[-3:-2] != (len(self._fill),):
            raise InputError(
                f"fill has {len(self._fill)} values, and the images have shape "
                f"{tuple(images.shape)}. Give one value, or one for each channel."
            )
        return filtered + _constant(fill, images.dtype, images.device)

    def extra_repr(self) -> str:
        return f"{self.band}, fill={self._fill}"


def keep_band(images: Tensor, band: Band) -> Tensor:
    """IFFT(FFT(x) ⊙ M) on …×H×W: an orthogonal projection if `band.is_projection`."""
    if band == FULL:
        return images
    if not band.is_periodic or not images.numel():
        return _Masking.apply(images, band.plain)
    # This filter is not its own adjoint, so autograd finds the gradient through the smooth part.
    precise = images.to(torch.promote_types(images.dtype, torch.float32))
    smooth = smooth_part(precise)
    return (keep_band(precise - smooth, band.plain) + band.mean_gain * smooth).to(images.dtype)


class _Masking(torch.autograd.Function):
    """A real, symmetric mask is its own adjoint, so the backward pass stores nothing."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, band: Band) -> Tensor:
        ctx.band = band
        height, width = images.shape[-2:]
        # FFTs in half precision are either missing or limited to powers of two.
        dtype = torch.promote_types(images.dtype, torch.float32)
        mask = _half_mask(band, height, width, dtype, images.device)
        if images.numel() and not images.is_cpu:
            return _by_fft(images.to(dtype), mask).to(images.dtype).contiguous()
        result = images.new_empty(images.shape)
        planes, targets = images.reshape(-1, height, width), result.view(-1, height, width)
        step = chunk_size(planes)
        for start in range(0, len(planes), step):
            targets[start : start + step] = _by_fft(planes[start : start + step].to(dtype), mask)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return keep_band(gradients[0], ctx.band), None


def _by_fft(planes: Tensor, mask: Tensor) -> Tensor:
    height, width = planes.shape[-2:]
    columns = mask.shape[1]
    if columns == width // 2 + 1:
        spectrum = torch.fft.rfft2(planes)
        torch.view_as_real(spectrum).mul_(mask)
        return torch.fft.irfft2(spectrum, s=(height, width))
    # A low band empties most columns, which then need no vertical transform.
    rows = torch.fft.rfft(planes)
    spectrum = torch.fft.fft(rows[..., :columns].mT)
    torch.view_as_real(spectrum).mul_(mask.transpose(0, 1))
    rows[..., :columns] = torch.fft.ifft(spectrum).mT
    rows[..., columns:] = 0
    return torch.fft.irfft(rows, n=width)


@lru_cache(maxsize=256)
def _half_mask(
    band: Band, height: int, width: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """H×columns×2, for the real and imaginary parts. A low band's has only its own columns."""
    columns = max(1, math.ceil(band.reach)) if band.reach <= width / 4 else width // 2 + 1
    mask = band.mask(height, width)[:, :columns, None].expand(-1, -1, 2)
    return mask.to(device, dtype).contiguous()


@lru_cache(maxsize=16)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)[:, None, None]
