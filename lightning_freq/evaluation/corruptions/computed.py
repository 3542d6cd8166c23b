"""Corruptions with ImageNet-C's constants, from the optional package `imagecorruptions`."""

# The package draws from NumPy's global generator.
# ruff: noqa: NPY002

import zlib
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from lightning_freq.errors import InputError
from lightning_freq.evaluation.corruptions.base import Corruption
from lightning_freq.evaluation.perturbations import PerturbationInput

_LEAST_SIDE = 32
# These two draw from generators of their own.
_TAKE_A_SEED = ("impulse_noise", "glass_blur")


@dataclass(frozen=True)
class ComputedCorruption(Corruption):
    def check(self, height: int, width: int) -> None:
        if min(height, width) < _LEAST_SIDE:
            raise InputError(
                f"eval.corruptions={self.name} needs images of at least {_LEAST_SIDE} pixels a "
                f"side, and these are {height}×{width}. Use larger ones, or a stored set."
            )
        _library()

    def origin(self) -> dict[str, Any]:
        return {"corruption_set": "computed", "corruption_digest": "", "is_imagenet_c": False}

    def levels(self, batch: PerturbationInput) -> np.ndarray:
        clean = (255 * batch.pixels).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
        images = clean.expand(-1, -1, -1, 3).contiguous().cpu().numpy()
        state = np.random.get_state()
        try:
            return np.stack(list(map(self._corrupted, images, batch.seeds)))
        finally:
            np.random.set_state(state)

    def _corrupted(self, image: np.ndarray, image_seed: int) -> np.ndarray:
        seed = zlib.crc32(self.key.encode(), image_seed)
        np.random.seed(seed)
        more = {"seed": seed} if self.name in _TAKE_A_SEED else {}
        try:
            with np.errstate(invalid="raise" if self.name == "spatter" else "ignore"):
                return _library().corrupt(image, self.severity, self.name, **more)
        except FloatingPointError:
            # Where no drop falls on a small image, the package divides 0 by 0 and gives black.
            return image


def _library() -> ModuleType:
    try:
        return import_module("imagecorruptions")
    except ImportError as error:
        raise InputError(
            f"computing corruptions needs an optional package ({error}). Install it with "
            '`pip install ".[corruptions]"` in the lightning_freq checkout, or give a stored set '
            "as eval.corruptions=FOLDER."
        ) from error
