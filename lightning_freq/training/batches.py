"""Reads the `(images, labels)` that a user's own loader gives a `BandModule`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_freq.data.external.batches import NORMALISED, ValueRange, check_inputs
from lightning_freq.errors import InputError
from lightning_freq.fp32 import disable_tf32
from lightning_freq.models.classifier import (
    NO_NORMALISATION,
    Classifier,
    Normalisation,
    ask_for_normalisation,
    fit_to,
    with_channels,
)


class LoaderBatches:
    """Turns a loader's images into pixels, and refuses those whose meaning is unknown.

    Args:
        inputs: "pixels" or "normalised", where the user has said which.
        knows_normalisation: Whether the network's normalisation was given or recorded.
    """

    def __init__(self, inputs: str | None, *, knows_normalisation: bool) -> None:
        check_inputs(inputs)
        if inputs == NORMALISED and not knows_normalisation:
            raise InputError('inputs="normalised" needs the mean and std that they were given.')
        self.inputs, self._knows_normalisation = inputs, knows_normalisation
        self.reset()

    def reset(self) -> None:
        """Forget the batches so far, since another loader may follow."""
        self._channels: dict[int, int] = {}
        """For each number of channels that images came with, the number that the network takes."""
        self._ends: Tensor | None = None
        """The least and the greatest value since the last check."""

    def pixels(self, batch: Any, classifier: Classifier) -> Tensor:
        """N×C×H×W pixels. Only the first call waits for the device, so call `check` later."""
        images = batch if isinstance(batch, Tensor) else _pair(batch)[0]
        pixels = self.to_pixels(images, classifier)
        if self.inputs is None and images.is_floating_point():
            ends = torch.stack(pixels.detach().aminmax())
            seen = ends if self._ends is None else torch.cat([ends, self._ends])
            self._ends = torch.stack(seen.aminmax())
        own = pixels.shape[1]
        if own not in self._channels:
            self.check(classifier.spec.normalisation)
            with disable_tf32():
                self._channels[own] = fit_to(classifier, pixels[:2])
        return with_channels(pixels, max(own, self._channels[own]))

    def to_pixels(self, images: Any, classifier: Classifier) -> Tensor:
        if not isinstance(images, Tensor):
            raise InputError(
                f"the loader's images are a {type(images).__name__}: expected a tensor."
            )
        if images.ndim != 4 or not (images.is_floating_point() or images.dtype == torch.uint8):
            raise InputError(
                f"the loader's images are {images.dtype} of shape {tuple(images.shape)}: expected "
                "N×C×H×W, as floats in [0, 1] or as uint8."
            )
        if images.is_floating_point():
            is_normalised = self.inputs == NORMALISED
            return classifier.spec.normalisation.undo(images) if is_normalised else images
        if self.inputs == NORMALISED:
            raise InputError('inputs="normalised", but the images are uint8. Leave inputs out.')
        if not self._knows_normalisation:
            raise ask_for_normalisation(classifier.spec.name)
        return images / 255

    def check(self, normalisation: Normalisation) -> None:
        """Refuse the floats since the last check, unless all of them were within [0, 1]."""
        ends, self._ends = self._ends, None
        if ends is None:
            return
        values = ValueRange.of(ends[:, None, None, None])
        if values.fits_levels:
            raise InputError(
                f"the loader's images are floats up to {values.ends.max():.3g}: expected pixels "
                "in [0, 1]. Divide them by 255."
            )
        try:
            values.kind(None)
        except InputError:
            if not values.ends.isfinite().all():
                raise
            raise values.unknown(
                None if normalisation == NO_NORMALISATION else normalisation
            ) from None


def labels_of(batch: Any) -> Tensor:
    """N class numbers, or N×classes probabilities."""
    labels = _pair(batch)[1]
    if labels.ndim == 2 and labels.shape[1] > 1:
        return labels.float()
    return labels.flatten().long()


def _pair(batch: Any) -> Any:
    if isinstance(batch, Mapping | Tensor):
        raise InputError(f"the loader gives a {type(batch).__name__}: expected (pixels, labels).")
    return batch
