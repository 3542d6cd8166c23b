"""Chooses the crops, so that small images reach the model without being resampled.

Resampling a photograph by a few per cent is harmless beside the shrinking that it needs anyway.
Resampling a 32-pixel image moves its frequencies, and damps the highest.
"""

from collections import Counter
from dataclasses import replace

from lightning_freq.data.config import USUAL_MIN_CROP_AREA, DataConfig
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sample import sample
from lightning_freq.data.transforms import (
    CenterCrop,
    Crop,
    PadCrop,
    RandomCrop,
    circular_shift,
)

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
