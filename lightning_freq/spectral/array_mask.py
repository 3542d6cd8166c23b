"""A user's own array of gains, named by its content."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_freq.errors import InputError, warn
from lightning_freq.spectral.band import Band, SortKey, mirrored

NAME = r"array-[0-9a-f]{12}"
MAX_SIDE = 4096
_ROUNDING = 1e-6
_LAYOUT = "DC belongs at [0, 0], as in np.fft.fft2; apply np.fft.ifftshift to a centred mask."

# Bands travel as names, through settings and records. A name stands for one content, so an entry
# here never goes stale.
_gains_by_name: dict[str, Tensor] = {}
names_by_path: dict[str, str] = {}
"""What each of the user's files held when it was last read, by its path as typed."""


@dataclass(frozen=True)
class ArrayMask(Band):
    """`array-3fa81c09be27`: H×W gains in [0, 1], in the layout of an unshifted FFT."""

    name: str

    @classmethod
    def of(cls, values: Any, origin: str = "the mask") -> "ArrayMask":
        """Check an array, and make it known to this process under its name."""
        gains = _checked(np.asarray(values), origin)
        content = repr(tuple(gains.shape)).encode() + gains.numpy().astype("<f8").tobytes()
        name = f"array-{hashlib.sha256(content).hexdigest()[:12]}"
        _gains_by_name[name] = gains.bool() if gains.eq(gains.round()).all() else gains
        return cls(name)

    @classmethod
    def read(cls, path: str) -> "ArrayMask":
        """A file that the user names."""
        mask = cls.load(Path(path).expanduser())
        names_by_path[path] = mask.name
        # Centred or not, an array of even size is symmetric, so only its look can tell.
        gains, (y, x) = mask.gains.double(), (side // 2 for side in mask.gains.shape)
        if gains[y, x] == 1 and gains[0, 0] + gains[y, 0] + gains[0, x] < 0.5:
            warn(f'band "{path}" keeps the highest frequency and looks centred. {_LAYOUT}')
        return mask

    @classmethod
    def load(cls, path: Path) -> "ArrayMask":
        try:
            # Mapped, so that a huge file is refused by its shape before it is read.
            values = np.lib.format.open_memmap(path, mode="r")
        except OSError as error:
            raise InputError(
                f'band "{path}" cannot be read: {error.strerror}. Check the path, or give '
                "out=FOLDER to continue a run that holds a copy."
            ) from error
        except ValueError as error:
            raise InputError(f'band "{path}": expected numbers saved by np.save.') from error
        return cls.of(values, f'band "{path}"')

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


def _checked(values: np.ndarray[Any, Any], origin: str) -> Tensor:
    """The gains in float64, with rounding errors in their range and symmetry mended."""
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
    if len(unequal := ((gains - mirrored(gains)).abs() > _ROUNDING).nonzero()):
        (row, column), (height, width) = unequal[0].tolist(), gains.shape
        raise InputError(
            f"{origin} is not Hermitian-symmetric, so it would make a real image complex: "
            f"[{row}, {column}] differs from its mirror [{-row % height}, {-column % width}]. "
            f"Give each bin (ky, kx) the gain of (−ky, −kx). {_LAYOUT}"
        )
    # abs() turns −0.0 into 0.0, which would otherwise give the same mask a second name.
    return ((gains + mirrored(gains)) / 2).clamp(0, 1).abs()
