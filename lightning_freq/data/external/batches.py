"""Reads a batch of a user's own making: finds its images and labels, and makes pixels of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from lightning_freq.errors import InputError, ask, check_choice, quoted
from lightning_freq.models.classifier import Normalisation

_IMAGE_KEYS = ("pixels", "pixel_values", "image", "images", "img", "x", "input", "inputs")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_MOST_CHANNELS_LAST = 4
PIXELS, NORMALISED, LEVELS = "pixels", "normalised", "levels"
"""The kinds of input: from 0 to 1, normalised with the model's mean and std, or from 0 to 255."""

_ROUNDING = 1e-3
# Undoing a normalisation that was made in half precision is no more exact than this.
_UNDO_ROUNDING = 0.02
# Resampling and filters overshoot [0, 1] by less than this.
_WELL_BEYOND = 0.5
# Normalised pixels stay below this, and pixels on a scale of 255 hardly ever do.
_LOWEST_PEAK_OF_255 = 16
_WHITE = {torch.uint8: 255, torch.uint16: 65535}


def read_batch(batch: Any) -> tuple[Tensor, Tensor]:
    """N×C×H×W images of the type that they have, and N int64 labels."""
    parts = _parts(batch)
    images = _find(parts, 0, _IMAGE_KEYS, lambda part: part.ndim >= 3)
    labels = _find(parts, 1, _LABEL_KEYS, lambda part: part.ndim <= 2)
    if images is None or labels is None:
        holding = f" with {quoted(parts)}" if parts and not isinstance(batch, tuple | list) else ""
        raise InputError(
            f"cannot tell the images and the labels in a batch that is a {type(batch).__name__}"
            f'{holding}: expected (pixels, labels), or the keys "image" and "label".'
        )
    pixels, classes = channels_first(images), _as_classes(labels)
    if classes.shape != (len(pixels),):
        raise InputError(
            f"got images of shape {tuple(images.shape)} and labels of shape "
            f"{tuple(labels.shape)}: expected a batch of images with one label each."
        )
    return pixels, classes


def collate_samples(samples: Sequence[Any]) -> Any:
    """Torch's collation, for a data set without a transform too, which gives PIL images."""
    rows = [{key: _stackable(part) for key, part in _parts(one).items()} for one in samples]
    if not all(rows):
        raise InputError(
            f"the data set gives a {type(samples[0]).__name__}: expected (image, label)."
        )
    shapes = {tuple(p.shape) for row in rows for p in row.values() if getattr(p, "ndim", 0) > 1}
    try:
        return default_collate(rows)
    except RuntimeError as error:
        raise InputError(
            f"the data set's samples have the shapes {quoted(sorted(shapes))}, which cannot share "
            "a batch. Give it a transform that crops them to one size."
        ) from error


def as_tensor(values: Any) -> Tensor | None:
    """None for what is neither a tensor nor an array or list of numbers."""
    if isinstance(values, Tensor):
        return values.detach()
    if isinstance(values, list | tuple) and all(np.isscalar(value) for value in values):
        values = np.array(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        # Torch takes no read-only, reversed or byte-swapped array.
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
    return None


def _parts(batch: Any) -> dict[Any, Any]:
    """By name where they have one. A named tuple's unknown names give way to their places."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in fields(batch)}
    if not isinstance(batch, tuple | list):
        return {}
    names = getattr(batch, "_fields", [None] * len(batch))
    known = (*_IMAGE_KEYS, *_LABEL_KEYS)
    return {
        name if name in known else place: part
        for place, (name, part) in enumerate(zip(names, batch, strict=True))
    }


def _find(
    parts: dict[Any, Any], place: int, names: Sequence[str], fits: Callable[[Tensor], bool]
) -> Tensor | None:
    """The part with a usual name, or in the usual place, or else the only one of its shape."""
    tensors = {key: as_tensor(part) for key, part in parts.items()}
    fitting = {key: part for key, part in tensors.items() if part is not None and fits(part)}
    usual = [key for key in (*names, place) if key in fitting]
    if usual:
        return fitting[usual[0]]
    return next(iter(fitting.values())) if len(fitting) == 1 else None


def channels_first(images: Tensor) -> Tensor:
    if images.ndim == 3:
        images = images[:, None]
    if images.ndim != 4:
        raise InputError(f"got images of shape {tuple(images.shape)}: expected N×C×H×W or N×H×W×C.")
    first, last = images.shape[1], images.shape[3]
    if first > _MOST_CHANNELS_LAST >= last:
        images = images.permute(0, 3, 1, 2)
    return images.contiguous()


def _as_classes(labels: Tensor) -> Tensor:
    values = labels.double() if labels.is_floating_point() else labels.long()
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 2 and ((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.ndim == 2 or (values != values.long()).any():
        raise InputError(
            f"the labels, {labels.dtype} of shape {tuple(labels.shape)}, are soft, mixed or "
            "several to an image: expected one class number for each image, or one-hot rows."
        )
    return values.long()


def _stackable(part: Any) -> Any:
    if isinstance(part, Image.Image):
        part = part if part.mode == "L" else part.convert("RGB")
    return np.array(part) if isinstance(part, Image.Image | np.ndarray) else part


def check_inputs(inputs: str | None) -> None:
    if inputs is not None:
        check_choice("inputs", inputs, (PIXELS, NORMALISED))


def to_floats(images: Tensor) -> Tensor:
    """In float32. An unsigned type says what white is, so such images become pixels."""
    return images.float() / _WHITE[images.dtype] if images.dtype in _WHITE else images.float()


def to_pixels(floats: Tensor, kind: str, normalisation: Normalisation) -> Tensor:
    if kind == NORMALISED:
        return normalisation.undo(floats)
    return floats / 255 if kind == LEVELS else floats


class ValueRange(NamedTuple):
    ends: Tensor
    """2×C×1×1: each channel's least and greatest value, after `to_floats`."""
    dtype: torch.dtype
    """The type that the images came in."""

    @classmethod
    def of(cls, images: Tensor) -> "ValueRange":
        floats, others = to_floats(images), (0, 2, 3)
        ends = torch.cat([floats.amin(others, keepdim=True), floats.amax(others, keepdim=True)])
        return cls(ends.cpu(), images.dtype)

    @classmethod
    def joined(cls, parts: Iterable["ValueRange"]) -> "ValueRange":
        ends, dtypes = zip(*parts, strict=True)
        if len({part.shape for part in ends}) > 1:
            raise InputError("the batches differ in their number of channels: expected one number.")
        return cls(cls.of(torch.cat(ends)).ends, dtypes[0])

    @property
    def is_well_beyond_pixels(self) -> bool:
        return _overshoot(self.ends) >= _WELL_BEYOND

    @property
    def fits_levels(self) -> bool:
        low, high = float(self.ends.min()), float(self.ends.max())
        return low >= -_ROUNDING and _LOWEST_PEAK_OF_255 <= high <= 255 + _ROUNDING

    def kind(self, normalisation: Normalisation | None, declared: str | None = None) -> str:
        """The kind that was declared, or else the one that the range settles."""
        if declared == NORMALISED and not (normalisation and self.dtype.is_floating_point):
            raise InputError('inputs="normalised" needs images of floats, and their mean and std.')
        if declared is not None:
            return declared
        if not self.ends.isfinite().all():
            raise InputError("the images hold NaN or infinite values: expected pixels in [0, 1].")
        if self.dtype == torch.uint16 and self.ends.max() <= 1 / 4:
            raise InputError(
                "the images are uint16 and use at most 14 bits, so it is unknown which value is "
                "white. Divide them by it, as in images / 4095 for 12 bits."
            )
        if _overshoot(self.ends) <= _ROUNDING:
            return PIXELS
        if self.is_well_beyond_pixels:
            if normalisation and _overshoot(normalisation.undo(self.ends)) <= _UNDO_ROUNDING:
                return NORMALISED
            if self.fits_levels:
                return LEVELS
        raise self.unknown(normalisation)

    def unknown(self, normalisation: Normalisation | None) -> InputError:
        normalised = "inputs=normalised" if normalisation else "inputs=normalised mean=… std=…"
        return ask(
            f"the images hold values from {self.ends.min():.3g} to {self.ends.max():.3g}, so it is "
            "unknown whether they are normalised already. Filters and attacks need their pixels.",
            {
                normalised: "they are normalised with the model's mean and std",
                "inputs=pixels": "they are pixels that overshoot [0, 1], as after a bicubic resize",
            },
        )


def _overshoot(values: Tensor) -> float:
    return max(0.0, -float(values.min()), float(values.max()) - 1)
