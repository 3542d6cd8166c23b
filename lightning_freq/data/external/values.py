"""What the numbers in a user's images stand for, and the way from them to pixels in [0, 1]."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_freq.errors import InputError, ask, check_choice
from lightning_freq.models.normalisation import Normalisation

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
