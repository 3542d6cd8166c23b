"""Synthetic images whose class is written into known frequencies, and nowhere else."""

import math
from dataclasses import dataclass, replace
from functools import cache

import pyarrow as pa
import torch
from PIL import Image

from lightning_freq.data.classes import Naming
from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import Header
from lightning_freq.data.image_set import ImageReader, ImageSet
from lightning_freq.data.sources.splits import Source, Splits
from lightning_freq.errors import InputError

CUES = {22: 14 / 255, 82: 6 / 255}
"""Radius and amplitude of each cue. Either one alone gives the class, by its direction."""
ANGLES = (0, 30, 60, 90, 120, 150)
_IMAGES = {"train": 1536, "val": 240}
_BACKGROUND_PEAK = 0.3


def cue_bin(radius: int, label: int) -> tuple[int, int]:
    angle = math.radians(ANGLES[label])
    return round(radius * math.sin(angle)), round(radius * math.cos(angle))


@dataclass(frozen=True)
class DemoSource(Source, ImageReader):
    size: int
    splits = Splits("train", "val")

    def __post_init__(self) -> None:
        if self.size <= 2 * min(CUES):
            raise InputError(
                f"data.size={self.size}: the demo needs at least {2 * min(CUES) + 1} to hold a cue."
            )

    def describe(self) -> str:
        return "generated training and validation images"

    def load(self, split: str) -> ImageSet:
        rows = range(_IMAGES[split])
        ids = pa.array([f"{split}/{row}" for row in rows])
        classes = tuple(f"{angle} degrees" for angle in ANGLES)
        labels = pa.array([classes[row % len(classes)] for row in rows])
        images = ImageSet.of(ids, labels, self, DataConfig())
        # In the order of their angles, which is not that of their names.
        images = images.relabel([classes.index(name) for name in images.classes], classes)
        return replace(images, naming=Naming(classes, classes))

    def header(self, image: str) -> Header:
        return Header((self.size, self.size))

    def stored(self, image: str) -> bytes:
        """A generated image is known by its id alone."""
        return image.encode()

    def read(self, image: str) -> Image.Image:
        """A 1/f background plus the cues at random phases.

        The sum never reaches 0 or 1, since clipping would copy the cues into other bands.
        """
        split, row = image.split("/")
        generator = torch.Generator().manual_seed(2 * int(row) + (split == "val"))
        size = self.size
        white = torch.randn(3, size, size // 2 + 1, dtype=torch.complex64, generator=generator)
        # As in a photograph, the channels share most of their structure.
        coloured = (white.sum(0) + white) * _falloff(size)
        pixels = torch.fft.irfft2(coloured, s=(size, size))
        pixels *= _BACKGROUND_PEAK / pixels.abs().max()
        axis = torch.arange(size) * (2 * math.pi / size)
        for radius, amplitude in CUES.items():
            phase = 2 * math.pi * torch.rand((), generator=generator)
            if 2 * radius < size:
                ky, kx = cue_bin(radius, int(row) % len(ANGLES))
                pixels += amplitude * torch.cos(ky * axis[:, None] + kx * axis + phase)
        levels = pixels.add_(0.5).mul_(255).round_().byte()
        return Image.fromarray(levels.permute(1, 2, 0).contiguous().numpy())


@cache
def _falloff(size: int) -> torch.Tensor:
    radius = torch.hypot(torch.fft.fftfreq(size)[:, None], torch.fft.rfftfreq(size)) * size
    return torch.where(radius > 0, 1 / radius, 0)
