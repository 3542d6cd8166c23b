"""A user's own array of gains, named by its content."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_freq.errors import InputError
from lightning_freq.spectral.band import FILE_ENDING, Band, SortKey, base, mirrored, squared_radius

NAME = r"array-[0-9a-f]{12}"
MAX_SIDE = 4096
_ROUNDING = 1e-6


# Bands travel as names, through settings and records. A name stands for one content, so an entry
# here never goes stale.
_gains_by_name: dict[str, Tensor] = {}
names_by_path: dict[str, str] = {}
"""What each of the user's files held when it was last read, by its path and layout as typed."""


@dataclass(frozen=True)
class ArrayMask(Band):
    """`array-3fa81c09be27`: H×W gains in [0, 1], in the layout of an unshifted FFT."""

    name: str

    @classmethod
    def of(cls, values: Any, origin: str = "the mask") -> "ArrayMask":
        """Check an array, and make it known to this process under its name."""
        gains = _symmetric(_as_gains(np.asarray(values), origin), origin)
        content = repr(tuple(gains.shape)).encode() + gains.numpy().astype("<f8").tobytes()
        name = f"array-{hashlib.sha256(content).hexdigest()[:12]}"
        _gains_by_name[name] = gains.bool() if gains.eq(gains.round()).all() else gains
        return cls(name)

    @classmethod
    def load(cls, path: Path) -> "ArrayMask":
        """A run's own copy."""
        return cls.of(_values(path), f'band "{path}"')

    @property
    def is_known(self) -> bool:
        return self.name in _gains_by_name

    @property
    def gains(self) -> Tensor:
        if not self.is_known:
            raise InputError(
                f'band "{self}" stands for an array that is not at hand. Give the path of its '
                f"file, which a run that used it holds as masks/{self}.npy."
            )
        return _gains_by_name[self.name]

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process needs the array as well as its name."""
        return ArrayMask.of, (self.gains.numpy(),)

    def mask(self, height: int, width: int) -> Tensor:
        if self.gains.shape != (height, width):
            rows, columns = self.gains.shape
            raise InputError(
                f'band "{self}" is an array of {rows}×{columns}, and the images are '
                f"{height}×{width}. An array is never resized: save one of the images' size."
            )
        return self.gains.clone()

    @property
    def mean_gain(self) -> float:
        return float(self.gains[0, 0])

    @property
    def sort_key(self) -> SortKey:
        return 5, int(self.name.removeprefix("array-"), 16)

    @property
    def is_projection(self) -> bool:
        return self.gains.dtype == torch.bool


base(f"({NAME})")(ArrayMask)


@base(rf"(?i)(.*{FILE_ENDING})")
def _from_file(typed: str) -> Band:
    """A file that the user names, and after it `_centred` or `_unshifted` for its layout."""
    path, _, layout = (typed, "", "") if typed.lower().endswith(".npy") else typed.rpartition("_")
    origin = f'band "{path}"'
    gains = _as_gains(_values(Path(path).expanduser()), origin)
    is_our_copy = re.fullmatch(NAME, Path(path).stem)
    if not layout and not is_our_copy and _looks_centred(gains):
        raise InputError(
            f"{origin} looks centred, and an array does not say where its DC is. Write one of "
            f"these in its place:\n  {path}_centred: DC is in the middle, as after np.fft.fftshift"
            f"\n  {path}_unshifted: DC is at [0, 0], as in np.fft.fft2"
        )
    mask = ArrayMask.of(
        torch.fft.ifftshift(gains) if layout.lower() == "centred" else gains, origin
    )
    names_by_path[typed] = mask.name
    return mask


def _values(path: Path) -> np.ndarray[Any, Any]:
    try:
        # Mapped, so that a huge file is refused by its shape before it is read.
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(
            f'band "{path}" cannot be read: {error.strerror}. Check the path, or give '
            "out=FOLDER to continue a run that holds a copy."
        ) from error
    except ValueError as error:
        raise InputError(f'band "{path}": expected numbers saved by np.save.') from error


def _looks_centred(gains: Tensor) -> bool:
    """Whether the array is built around its middle rather than around [0, 0]."""
    shifted = torch.fft.ifftshift(gains)
    if _is_symmetric(gains) != _is_symmetric(shifted):
        return _is_symmetric(shifted)
    # A small shape has its edges near its origin.
    ratio = float(_radius_of_edges(shifted) / _radius_of_edges(gains))
    if not 0.5 < ratio < 2:
        return ratio <= 0.5
    if _is_radial(gains) != _is_radial(shifted):
        return _is_radial(shifted)
    y, x = (side // 2 for side in gains.shape)
    return ratio < 0.75 or bool(gains[y, x] - gains[0, 0] - gains[y, 0] - gains[0, x] > 0.5)


def _is_symmetric(gains: Tensor) -> bool:
    return torch.allclose(gains, mirrored(gains), rtol=0, atol=_ROUNDING)


def _is_radial(gains: Tensor) -> bool:
    """Whether all the bins of one radius have one gain."""
    rings = squared_radius(*gains.shape)
    of_ring = gains.new_zeros(int(rings.max()) + 1).index_put_((rings,), gains)
    return torch.allclose(gains, of_ring[rings], rtol=0, atol=_ROUNDING)


def _radius_of_edges(gains: Tensor) -> Tensor:
    """The mean radius of the bins whose gain differs from their neighbours'."""
    edges = sum((gains - gains.roll(step, axis)).abs() for step in (1, -1) for axis in (0, 1))
    return (edges * squared_radius(*gains.shape).sqrt()).sum() / torch.as_tensor(edges).sum()


def _as_gains(values: np.ndarray[Any, Any], origin: str) -> Tensor:
    """An H×W array of numbers from 0 to 1, in float64."""
    if values.ndim != 2 or not 1 <= min(values.shape) <= max(values.shape) <= MAX_SIDE:
        raise InputError(
            f"{origin} has shape {values.shape}: expected H×W, with one gain for each bin and "
            f"sides of up to {MAX_SIDE:,}."
        )
    if values.dtype.kind not in "biuf":
        raise InputError(f"{origin} holds {values.dtype}: expected booleans or real gains.")
    gains = torch.from_numpy(np.array(values, dtype=np.float64, order="C"))
    if not ((gains >= -_ROUNDING) & (gains <= 1 + _ROUNDING)).all():
        raise InputError(
            f"{origin} holds values from {gains.min():g} to {gains.max():g}: expected gains from "
            "0 to 1."
        )
    return gains


def _symmetric(gains: Tensor, origin: str) -> Tensor:
    """The gains, with rounding errors in their range and symmetry mended."""
    if len(unequal := ((gains - mirrored(gains)).abs() > _ROUNDING).nonzero()):
        (row, column), (height, width) = unequal[0].tolist(), gains.shape
        raise InputError(
            f"{origin} is not Hermitian-symmetric, so it would make a real image complex: "
            f"[{row}, {column}] differs from its mirror [{-row % height}, {-column % width}]. "
            "Give each bin (ky, kx) the gain of (−ky, −kx), with DC at [0, 0] as in np.fft.fft2."
        )
    # abs() turns −0.0 into 0.0, which would otherwise give the same mask a second name.
    return ((gains + mirrored(gains)) / 2).clamp(0, 1).abs()
