"""Faults that the images themselves show: a lost picture, a low resolution, duplicates."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from PIL import Image

from lightning_freq.data.decode import HAD_16_BITS, HAD_ALPHA
from lightning_freq.data.image_set import ImageSet, sample
from lightning_freq.data.transforms import small_side
from lightning_freq.errors import quoted, warn

_FAINT_RANGE = 16
_OUTLIERS = 0.001
_FAINT_SHARE = 0.25
_TOP_OF_14_BITS = 63
_IMAGENET_TRAINING_NAME = r"(^|/)n\d{8}_\d+[^/]*$"
_IMAGENETTE_VAL_COUNTS = [357, 386, 387, 389, 390, 394, 395, 399, 409, 419]


class Contrast(NamedTuple):
    top: int
    """The brightest level, of 255."""
    is_faint: bool
    had_16_bits: bool
    had_alpha: bool

    @classmethod
    def of(cls, image: Image.Image) -> "Contrast":
        counts = np.reshape(image.histogram(), (3, 256))
        # The darkest and brightest few may be dead or hot pixels.
        below = counts.cumsum(1) / (image.width * image.height)
        low, high = (below > _OUTLIERS).argmax(1), (below >= 1 - _OUTLIERS).argmax(1)
        return cls(
            top=int(np.flatnonzero(counts.any(0))[-1]),
            is_faint=bool((high - low).max() <= _FAINT_RANGE),
            had_16_bits=image.info.get(HAD_16_BITS, False),
            had_alpha=image.info.get(HAD_ALPHA, False),
        )


def doubt_images(name: str, images: ImageSet, size: int) -> None:
    """Warn of what a sample shows."""
    doubt_contrast(name, [Contrast.of(image) for image in sample(images)])
    doubt_size(images, size)


def doubt_contrast(name: str, seen: Sequence[Contrast]) -> None:
    wide = [image for image in seen if image.had_16_bits]
    faint = [image for image in seen if image.is_faint]
    if wide and (top := max(image.top for image in wide)) <= _TOP_OF_14_BITS:
        count = len(wide)
        cause = (
            f"They are 16-bit images that reach only level {top} of 255, so they seem to hold "
            f"{8 + top.bit_length()}-bit data. Give the true depth, as in "
            f"data.bit_depth={8 + top.bit_length()}."
        )
    elif count := sum(image.had_alpha for image in faint):
        cause = (
            "Their picture may be in the alpha channel, which is dropped. Give data.alpha=white, "
            "data.alpha=black or data.alpha=only."
        )
    elif (count := len(faint)) > _FAINT_SHARE * len(seen):
        cause = (
            "They may be blank, masks, or saved on the wrong scale. If they have 16 bits or "
            "transparency, check data.bit_depth and data.alpha."
        )
    else:
        return
    warn(
        f"Of {len(seen):,} {name} that were looked at, {count:,} reach the model with next to no "
        f"contrast. {cause}"
    )


def doubt_size(images: ImageSet, size: int) -> None:
    if (side := small_side(images)) not in (None, size):
        warn(
            f"The images are resampled from {side} to {size} pixels, which changes their "
            f"spectrum. With data.size={side} they stay as they are."
        )


def doubt_numbered_folders(images: ImageSet) -> None:
    """For a model that does not name its outputs. Its training may have sorted 10 before 2."""

    def is_class(folder: str) -> bool:
        inside = pc.match_substring_regex(images.ids, f"(^|/){folder}/").to_numpy(False)
        return inside.any() and (inside == (images.labels == images.labels[inside][0])).all()

    if all(map(str.isdigit, images.classes)) and is_class("2") and is_class("10"):
        warn(
            "A class folder's number is taken as the number of its output. If the model was "
            "trained with torchvision's ImageFolder, which sorts 10 before 2, give that order as "
            "data.class_map=FILE."
        )


def doubt_pretraining(images: ImageSet) -> None:
    """For a model that was trained on ImageNet: warn if it has seen these images."""
    named = pc.sum(pc.match_substring_regex(images.ids, _IMAGENET_TRAINING_NAME)).as_py()
    if sorted(np.bincount(images.labels)) == _IMAGENETTE_VAL_COUNTS:
        which = "These images are Imagenette's validation split, and most are"
    elif named:
        which = f"By their names, {named:,} of these {len(images):,} images are, as in Imagenette,"
    else:
        return
    warn(
        f"{which} ImageNet training images. A model pretrained on ImageNet has seen them, so its "
        "accuracy here is too high. Use ImageNet's own validation images."
    )


UNREAD = 0
"""The digest of an image that could not be read."""


def pixel_digest(image: Image.Image) -> int:
    """The same for the same pixels, whatever the file's name, format or metadata."""
    digest = hashlib.sha256(f"{image.size}".encode() + image.tobytes()).digest()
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
            also = " and two classes" * (len(classes) > 1)
            yield f"identical images are in two splits{also}: {quoted(ids)}."
        elif len(classes) > 1:
            yield f"identical images are in two classes: {quoted(ids)}."
