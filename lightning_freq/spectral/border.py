"""An image's border: the jump between its opposite edges, which the FFT takes for detail.

Moisan (2011) splits an image into a periodic part and a smooth part that holds the jump.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from lightning_freq.spectral.band import Band, Derived, SortKey, suffix
from lightning_freq.spectral.masks import FULL


def smooth_spectrum(images: Tensor) -> Tensor:
    """The `rfft2` of the smooth part of …×H×W images, which is linear in them.

    With v the image of the jumps, laid on the four edges, it is
    v̂ / (2cos(2πky/H) + 2cos(2πkx/W) − 4), and 0 at DC.
    """
    for_rows, for_columns = _responses(*images.shape[-2:], images.dtype, images.device)
    # v holds one row and one column, each with both signs, so two short transforms give v̂.
    rows = torch.fft.rfft(images[..., -1:, :] - images[..., :1, :], dim=-1)
    columns = torch.fft.fft(images[..., :, -1:] - images[..., :, :1], dim=-2)
    return rows * for_rows + columns * for_columns


def smooth_part(images: Tensor) -> Tensor:
    return torch.fft.irfft2(smooth_spectrum(images), s=images.shape[-2:])


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _responses(
    height: int, width: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """What multiplies the spectrum of the row of jumps, and that of the column."""
    y = math.tau * torch.fft.fftfreq(height, dtype=torch.float64)[:, None]
    x = math.tau * torch.fft.rfftfreq(width, dtype=torch.float64)
    laplacian = 2 * y.cos() + 2 * x.cos() - 4
    # Both numerators are 0 at DC.
    laplacian[0, 0] = 1
    rows, columns = ((1 - torch.exp(1j * angle)) / laplacian for angle in (y, x))
    return rows.to(device, dtype.to_complex()), columns.to(device, dtype.to_complex())


@dataclass(frozen=True)
class Periodic(Derived):
    """`hp30_periodic`: the band of the periodic part. The smooth part goes with DC, whole.

    It is linear, but no mask describes it. `mask` gives the gains on the periodic part.
    """

    def __str__(self) -> str:
        return f"{self.band}_periodic"

    def __invert__(self) -> Band:
        return _periodic(~self.band)

    def mask(self, height: int, width: int) -> Tensor:
        return self.band.mask(height, width)

    @property
    def plain(self) -> Band:
        return self.band

    @property
    def sort_key(self) -> SortKey:
        return 6, *self.band.sort_key

    @property
    def is_projection(self) -> bool:
        return False

    @property
    def series(self) -> str | None:
        return self.band.series and f"{self.band.series}, periodic"


@suffix("periodic")
def _periodic(band: Band) -> Band:
    return FULL if band == FULL else Periodic(band)
