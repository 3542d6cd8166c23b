"""The crops for training and evaluation, and the choice among them.

Resampling a photograph by a few per cent is harmless beside the shrinking that it needs anyway.
Resampling a 32-pixel image moves its frequencies, and damps the highest.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import Picture, size_of
from lightning_freq.data.image_set import ImageSet
from lightning_freq.models.classifier import RECIPE_CROP_PCT, ModelSpec

Crop = Callable[[Picture, np.random.Generator], Tensor]
"""Gives 3×S×S, as uint8 or as float32 in [0, 1], whichever the picture has."""
SMALL_SIDES = range(8, 97)
_NEARLY_ALL = 0.9
_USUAL_MIN_AREA = 0.08
_ASPECT_RATIOS = (3 / 4, 4 / 3)


def _tensor(image: Picture) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _four_channels(image: Image.Image) -> Tensor:
    """Pillow keeps a spare byte with each RGB pixel, and it is faster to leave that in."""
    levels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    return levels.view(image.height, image.width, 4).permute(2, 0, 1)


def _resized(
    image: Picture,
    size: tuple[int, int],
    interpolation: str,
    box: tuple[float, float, float, float] | None = None,
) -> Picture:
    resample = Image.Resampling[interpolation.upper()]
    if isinstance(image, Image.Image):
        return image.resize(size, resample, box)
    # Pillow holds floats only in one channel.
    planes = [Image.fromarray(image[..., c]).resize(size, resample, box) for c in range(3)]
    return np.stack([np.asarray(plane) for plane in planes], -1).clip(0, 1)


@dataclass(frozen=True)
class CenterCrop:
    """timm's validation crop: resize the short side to size / crop_pct, and take the centre."""

    size: int
    crop_pct: float = RECIPE_CROP_PCT
    interpolation: str = "bilinear"
    squash: bool = False
    """Resize both sides, and so change the aspect ratio."""

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        """The model's own crop."""
        return cls(spec.size, spec.crop_pct, spec.interpolation, spec.squash)

    def __call__(self, image: Picture, _generator: object = None) -> Tensor:
        # Resizing only the box gives the same pixels, and stays small for a long thin image.
        box = self.box(*size_of(image))
        return _tensor(_resized(image, (self.size, self.size), self.interpolation, box))

    def box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of the part that is kept."""
        short = math.floor(self.size / self.crop_pct + 1e-9)
        starts, ends = [], []
        for side in (width, height):
            resized = short if self.squash else int(short * side / min(width, height))
            start = round((resized - self.size) / 2)
            starts.append(start * side / resized)
            ends.append((start + self.size) * side / resized)
        return starts[0], starts[1], ends[0], ends[1]


@dataclass(frozen=True)
class RandomCrop:
    """The usual random resized crop and horizontal flip."""

    size: int
    min_area: float
    flip: bool = True

    def __call__(self, image: Picture, generator: np.random.Generator) -> Tensor:
        left, top, right, bottom = box = self._box(*size_of(image), generator)
        if isinstance(image, Image.Image):
            patch = _four_channels(image.crop(box))
        else:
            patch = _tensor(image[top:bottom, left:right])
        # Torch's uint8 kernel is Pillow's antialiased bilinear filter, vectorised.
        resized = F.interpolate(patch[None], self.size, mode="bilinear", antialias=True)
        planar = resized[0, :3].contiguous()
        return planar.flip(2) if generator.random() < 0.5 and self.flip else planar

    def _box(
        self, width: int, height: int, generator: np.random.Generator
    ) -> tuple[int, int, int, int]:
        narrowest, widest = _ASPECT_RATIOS
        for _ in range(10):
            area = width * height * generator.uniform(self.min_area, 1)
            ratio = math.exp(generator.uniform(math.log(narrowest), math.log(widest)))
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                left = int(generator.integers(width - w + 1))
                top = int(generator.integers(height - h + 1))
                return left, top, left + w, top + h
        w, h = min(width, round(height * widest)), min(height, round(width / narrowest))
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


@dataclass(frozen=True)
class PadCrop:
    """Pad by an eighth of the side, crop at random and flip. Nothing is resampled.

    Black padding makes an edge that only training images have, and that fills the high bands.
    """

    size: int
    padding: str = "reflect"
    flip: bool = True

    def __call__(self, image: Picture, generator: np.random.Generator) -> Tensor:
        width, height = size_of(image)
        if (short := min(width, height)) != self.size:
            covering = round(width / short * self.size), round(height / short * self.size)
            image = _resized(image, covering, "bilinear")
        return self.each(np.asarray(image).transpose(2, 0, 1)[None], [generator])[0]

    @property
    def margin(self) -> int:
        return self.size // 8

    def padded(self, images: np.ndarray) -> np.ndarray:
        widths = ((0, 0), (0, 0), (self.margin,) * 2, (self.margin,) * 2)
        return np.pad(images, widths, "reflect" if self.padding == "reflect" else "constant")

    def each(self, images: np.ndarray, generators: Sequence[np.random.Generator]) -> Tensor:
        """N×3×H×W images, each with its own generator."""
        size, padded = self.size, self.padded(images)
        crops = np.empty((len(images), 3, size, size), images.dtype)
        for row, generator in enumerate(generators):
            across, down, flip = generator.random(3).tolist()
            left = int(across * (padded.shape[3] - size + 1))
            top = int(down * (padded.shape[2] - size + 1))
            patch = padded[row, :, top : top + size, left : left + size]
            crops[row] = patch[..., ::-1] if flip < 0.5 and self.flip else patch
        return torch.from_numpy(crops)


def circular_shift(image: Picture, generator: np.random.Generator) -> Tensor:
    """The demo's augmentation, which changes phases and moves no frequency."""
    return _tensor(image).roll(generator.integers(size_of(image)[::-1]).tolist(), dims=(1, 2))


def small_side(images: ImageSet) -> int | None:
    """The short side that the images share, if they are small."""
    sides = Counter(min(one.size) for one in images.reader.headers(images.sample()).values())
    for side, count in sides.most_common(1):
        if side in SMALL_SIDES and count >= _NEARLY_ALL * sides.total():
            return side
    return None


def training_crop(config: DataConfig, images: ImageSet, size: int) -> Crop:
    if config.is_demo:
        return circular_shift
    wants_resizing = config.augmentation == "auto" and config.min_crop_area is not None
    if not wants_resizing and _keeps_scale(config, images, size):
        return PadCrop(size, config.padding, config.flip)
    return RandomCrop(size, config.min_crop_area or _USUAL_MIN_AREA, config.flip)


def evaluation_crop(config: DataConfig, images: ImageSet, usual: CenterCrop) -> CenterCrop:
    """`usual` is the model's own crop. One of 1 leaves an image of the right size as it is."""
    if config.crop_pct is not None:
        return replace(usual, crop_pct=config.crop_pct)
    if config.is_demo or _keeps_scale(config, images, usual.size):
        return replace(usual, crop_pct=1.0, squash=False)
    return usual


def _keeps_scale(config: DataConfig, images: ImageSet, size: int) -> bool:
    if config.augmentation != "auto":
        return config.augmentation == "pad_crop"
    if size in SMALL_SIDES:
        return small_side(images) == size
    return images.survey.sizes == {(size, size)}
