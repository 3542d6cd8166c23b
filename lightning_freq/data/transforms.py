"""The crops for training and evaluation, and the choice among them.

Resampling a photograph by a few per cent is harmless beside the shrinking that it needs anyway.
Resampling a 32-pixel image moves its frequencies, and damps the highest.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from lightning_freq.data.config import USUAL_MIN_CROP_AREA, DataConfig
from lightning_freq.data.image_set import ImageSet, sample

Crop = Callable[[Image.Image, np.random.Generator], Tensor]
RECIPE_CROP_PCT = 224 / 232
_ASPECT_RATIOS = (3 / 4, 4 / 3)


def _tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@dataclass(frozen=True)
class CenterCrop:
    """timm's validation crop: resize the short side to size / crop_pct, and take the centre."""

    size: int
    crop_pct: float = RECIPE_CROP_PCT
    interpolation: str = "bilinear"
    squash: bool = False
    """Resize both sides, and so change the aspect ratio."""

    def __call__(self, image: Image.Image, _generator: object = None) -> Tensor:
        short = math.floor(self.size / self.crop_pct + 1e-9)
        starts, ends = [], []
        for side in image.size:
            resized = short if self.squash else int(short * side / min(image.size))
            start = round((resized - self.size) / 2)
            starts.append(start * side / resized)
            ends.append((start + self.size) * side / resized)
        # Resizing only the box gives the same pixels, and stays small for a long thin image.
        box = (starts[0], starts[1], ends[0], ends[1])
        resample = Image.Resampling[self.interpolation.upper()]
        return _tensor(image.resize((self.size, self.size), resample, box))


@dataclass(frozen=True)
class RandomCrop:
    """The usual random resized crop and horizontal flip."""

    size: int
    min_area: float

    def __call__(self, image: Image.Image, generator: np.random.Generator) -> Tensor:
        patch = _tensor(image.crop(self._box(*image.size, generator)))
        # Torch's uint8 kernel is Pillow's antialiased bilinear filter, vectorised.
        resized = F.interpolate(patch[None], self.size, mode="bilinear", antialias=True)[0]
        planar = resized.contiguous()
        return planar.flip(2) if generator.random() < 0.5 else planar

    def _box(
        self, width: int, height: int, generator: np.random.Generator
    ) -> tuple[int, int, int, int]:
        narrowest, widest = _ASPECT_RATIOS
        for _ in range(10):
            area = width * height * generator.uniform(self.min_area, 1)
            ratio = math.exp(generator.uniform(math.log(narrowest), math.log(widest)))
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                left, top = map(int, generator.integers((width - w + 1, height - h + 1)))
                return left, top, left + w, top + h
        w, h = min(width, round(height * widest)), min(height, round(width / narrowest))
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


@dataclass(frozen=True)
class PadCrop:
    """Pad with black by an eighth of the side, crop at random and flip. Nothing is resampled."""

    size: int

    def __call__(self, image: Image.Image, generator: np.random.Generator) -> Tensor:
        size = self.size
        if min(image.size) != size:
            image = ImageOps.cover(image, (size, size), Image.Resampling.BILINEAR)
        return self.each(np.asarray(image).transpose(2, 0, 1)[None], [generator])[0]

    def each(self, images: np.ndarray, generators: Sequence[np.random.Generator]) -> Tensor:
        """N×3×H×W images, each with its own generator."""
        size, padding = self.size, self.size // 8
        count, _, height, width = images.shape
        padded = np.zeros((count, 3, height + 2 * padding, width + 2 * padding), np.uint8)
        padded[..., padding:-padding, padding:-padding] = images
        crops = np.empty((count, 3, size, size), np.uint8)
        for row, generator in enumerate(generators):
            across, down, flip = generator.random(3).tolist()
            left = int(across * (padded.shape[3] - size + 1))
            top = int(down * (padded.shape[2] - size + 1))
            patch = padded[row, :, top : top + size, left : left + size]
            crops[row] = patch[..., ::-1] if flip < 0.5 else patch
        return torch.from_numpy(crops)


def circular_shift(image: Image.Image, generator: np.random.Generator) -> Tensor:
    """The demo's augmentation, which changes phases and moves no frequency."""
    return _tensor(image).roll(generator.integers(image.size[::-1]).tolist(), dims=(1, 2))


SMALL_SIDES = range(8, 97)
_NEARLY_ALL = 0.9


def small_side(images: ImageSet) -> int | None:
    """The short side that the images share, if they are small."""
    sides = Counter(min(image.size) for image in sample(images))
    for side, count in sides.most_common(1):
        if side in SMALL_SIDES and count >= _NEARLY_ALL * sides.total():
            return side
    return None


def training_crop(config: DataConfig, images: ImageSet, size: int) -> Crop:
    if config.is_demo:
        return circular_shift
    wants_resizing = config.augmentation == "auto" and config.min_crop_area != USUAL_MIN_CROP_AREA
    if not wants_resizing and _keeps_scale(config, images, size):
        return PadCrop(size)
    return RandomCrop(size, config.min_crop_area)


def evaluation_crop(config: DataConfig, images: ImageSet, usual: CenterCrop) -> CenterCrop:
    """`usual` is the model's own crop. One of 1 leaves an image of the right size as it is."""
    if config.crop_pct is not None:
        return replace(usual, crop_pct=config.crop_pct)
    if config.is_demo or _keeps_scale(config, images, usual.size):
        return replace(usual, crop_pct=1.0, squash=False)
    return usual


def _keeps_scale(config: DataConfig, images: ImageSet, size: int) -> bool:
    if config.augmentation == "auto":
        return size in SMALL_SIDES and small_side(images) == size
    return config.augmentation == "pad_crop"
