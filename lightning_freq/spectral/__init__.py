"""Bands, the filter and spectra. Radii are in cycles per image."""

from lightning_freq.spectral.array_mask import ArrayMask
from lightning_freq.spectral.band import Band, parse_bands, without_files
from lightning_freq.spectral.energy import leak, log_spectrum, radial_energy
from lightning_freq.spectral.filter import IMAGENET_MEAN, BandFilter, Fill, chunk_size, keep_band
from lightning_freq.spectral.masks import FULL

__all__ = [
    "FULL",
    "IMAGENET_MEAN",
    "ArrayMask",
    "Band",
    "BandFilter",
    "Fill",
    "chunk_size",
    "keep_band",
    "leak",
    "log_spectrum",
    "parse_bands",
    "radial_energy",
    "without_files",
]
