"""What the images themselves show: a lossy reading, a low resolution, a leak, duplicates."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from PIL import Image

from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import DamagedImage, Picture, size_of
from lightning_freq.data.image_set import TOP_OF_14_BITS, ImageSet, Survey
from lightning_freq.data.transforms import CenterCrop, small_side
from lightning_freq.errors import ask, quoted, warn

UNREAD = 0
"""The digest of an image that could not be read."""
_FAINT_RANGE = 16
_OUTLIERS = 0.001
_FAINT_SHARE = 0.25
_IMAGENET_TRAINING_NAME = r"(^|/)n\d{8}_\d+[^/]*$"
_IMAGENET_VALIDATION_NAME = "ILSVRC2012_val_"
_IMAGENETTE_COUNTS = (
    [357, 386, 387, 389, 390, 394, 395, 399, 409, 419],
    [858, 931, 941, 951, 955, 956, 960, 961, 963, 993],
)


def refuse_lossy_reading(surveys: Sequence[Survey], config: DataConfig) -> None:
    """Ask for the bit depth or the use of alpha, where the images need one and none is given."""
    peak = max((survey.peak for survey in surveys if survey.peak is not None), default=None)
    if config.bit_depth is None and peak is not None and peak <= TOP_OF_14_BITS:
        depths = [bits for bits in (8, 10, 12, 14, 16) if peak < 2**bits]
        raise ask(
            f"the 16-bit images reach only {peak:,} of 65,535, so it is unknown which value is "
            "white.",
            {f"data.bit_depth={bits}": f"{2**bits - 1:,} is white" for bits in depths},
        )
    transparent = next((survey.transparent for survey in surveys if survey.transparent), None)
    if config.alpha is None and transparent:
        raise ask(
            f'image "{transparent}" has transparent pixels, or a second or fourth channel that '
            "varies, and it is unknown what the model should see there.",
            {
                "data.alpha=white": "lay the images on white",
                "data.alpha=black": "lay the images on black",
                "data.alpha=only": "take that channel alone, as a grey picture",
                "data.alpha=drop": "leave that channel out, and show any colour that it hides",
            },
        )


def highest_radius(images: ImageSet, crop: CenterCrop) -> float:
    """The `resolution` of the split's largest image."""
    return max((resolution(size, crop) for size in images.survey.sizes), default=math.inf)


def resolution(size: tuple[int, int], crop: CenterCrop) -> float:
    """The highest radius that an image of this width and height holds after the crop.

    A part that is s pixels wide holds s/2 cycles along that axis, however far it is enlarged. The
    radius is infinite where nothing is enlarged.
    """
    left, top, right, bottom = crop.box(*size)
    sides = [min(round(side, 6), crop.size) for side in (right - left, bottom - top)]
    return math.inf if min(sides) == crop.size else math.hypot(*sides) / 2


def is_faint(picture: Picture) -> bool:
    """Whether each channel spans only a few of 255 levels."""
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray((picture * 255).astype(np.uint8))
    below = np.reshape(picture.histogram(), (3, 256)).cumsum(1) / (picture.width * picture.height)
    # The darkest and brightest few may be dead or hot pixels.
    low, high = (below > _OUTLIERS).argmax(1), (below >= 1 - _OUTLIERS).argmax(1)
    return bool((high - low).max() <= _FAINT_RANGE)


def faint_in_sample(images: ImageSet) -> list[bool]:
    """For each readable image of a small sample, whether it is faint."""
    faint = []
    for image in images.sample():
        with suppress(DamagedImage):
            faint.append(is_faint(images.read(image)))
    return faint


def warn_if_faint(name: str, faint: Sequence[bool]) -> None:
    if sum(faint) > _FAINT_SHARE * len(faint):
        warn(
            f"Of {len(faint):,} {name} that were looked at, {sum(faint):,} have next to no "
            "contrast. They may be blank, masks, or saved on the wrong scale."
        )


def warn_if_resampled(images: ImageSet, size: int) -> None:
    if (side := small_side(images)) not in (None, size):
        warn(
            f"The images are resampled from {side} to {size} pixels, which changes their "
            f"spectrum. With data.size={side} they stay as they are."
        )


def imagenet_training_images(images: ImageSet) -> np.ndarray:
    """Whether each image of a whole split has the file name of an ImageNet training image.

    Imagenette is mostly such images, so a copy of it that has lost its names is refused.
    """
    named = pc.match_substring_regex(images.ids, _IMAGENET_TRAINING_NAME).to_numpy(False)
    unseen = pc.match_substring(images.ids, _IMAGENET_VALIDATION_NAME).to_numpy(False)
    counts = sorted(np.unique(images.labels, return_counts=True)[1].tolist())
    if counts in _IMAGENETTE_COUNTS and not (named | unseen).all():
        raise ask(
            "by the count in each class these images are Imagenette, most of which a model "
            "pretrained on ImageNet has been trained on. Their file names no longer tell which. "
            "Use a copy with the original names, or ImageNet's validation images.",
            {"eval.training_images=keep": "measure them all, though the accuracy is too high"},
        )
    return named


def pixel_digest(picture: Picture) -> int:
    """The same for the same pixels, whatever the file's name, format or metadata."""
    digest = hashlib.sha256(f"{size_of(picture)}".encode() + picture.tobytes()).digest()
    return int.from_bytes(digest[:8], signed=True)


def duplicates(splits: Mapping[str, tuple[ImageSet, np.ndarray]]) -> Iterator[str]:
    """A line for each group of identical images. Each split comes with its images' digests."""
    table = pd.concat(
        pd.DataFrame({"split": name, "row": range(len(images)), "digest": digests})
        for name, (images, digests) in splits.items()
    )
    repeated = table[table["digest"].duplicated(keep=False) & (table["digest"] != UNREAD)]
    for _, group in repeated.groupby("digest", sort=False):
        ids, classes = [], set()
        for split, row in zip(group["split"], group["row"], strict=True):
            images = splits[split][0]
            ids.append(images.ids[row].as_py())
            classes.add(images.classes[images.labels[row]])
        if group["split"].nunique() > 1:
            also = " and two classes" if len(classes) > 1 else ""
            yield f"identical images are in two splits{also}: {quoted(ids)}."
        elif len(classes) > 1:
            yield f"identical images are in two classes: {quoted(ids)}."
