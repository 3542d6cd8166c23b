"""The images of an evaluation: a batch, their source, and the pairs that mixtures take.

The first two are protocols, so that checking a perturbation's settings does not load `data/`.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_freq.errors import InputError

_RANDOM_TRIES = 16


class Images(Protocol):
    """A batch of unfiltered N×C×H×W pixels in [0, 1]."""

    @property
    def pixels(self) -> Tensor: ...
    @property
    def labels(self) -> Tensor: ...
    @property
    def ids(self) -> Sequence[str]: ...
    @property
    def positions(self) -> Sequence[int]: ...
    @property
    def skipped(self) -> Sequence[str]: ...


class ImageSource(Protocol):
    """All the images of an evaluation, in an order of which every prefix is a fair subset."""

    def __len__(self) -> int: ...
    def batches(
        self, positions: Sequence[int], device: torch.device, *, workers: int | None = None
    ) -> Generator[Images, None, None]: ...


class Others(NamedTuple):
    pixels: Tensor
    labels: Tensor
    ids: Sequence[str]

    def columns(self) -> dict[str, Any]:
        """What a two-image record says of its second image."""
        return {"other_label": self.labels.int(), "other_image": list(self.ids)}


class _Image(NamedTuple):
    pixels: Tensor
    label: int
    id: str


class Pairs:
    """Gives each image another of a different class.

    All images stand in one seeded, random circle, and each takes the next of another class. So
    a pair depends on the images and the seed alone, and most images are the other one once.
    """

    def __init__(self, source: ImageSource, seed: int) -> None:
        self._source = source
        self._circle = np.random.default_rng(seed).permutation(len(source))
        self._places = self._circle.argsort()
        self._first_of_class: dict[int, _Image] = {}

    def others(self, images: Images) -> Others:
        labels, device = images.labels.tolist(), images.pixels.device
        found: dict[int, _Image] = {}
        for attempt in range(_RANDOM_TRIES):
            wanted = {
                row: self._candidate(position, attempt)
                for row, position in enumerate(images.positions)
                if row not in found
            }
            if not wanted:
                break
            loaded = dict(self._load(sorted(set(wanted.values())), device))
            for row, position in wanted.items():
                if position in loaded and loaded[position].label != labels[row]:
                    found[row] = loaded[position]
        chosen = [
            found.get(row) or self._first_other(label, device) for row, label in enumerate(labels)
        ]
        pixels, classes, ids = zip(*chosen, strict=True)
        return Others(torch.stack(pixels), images.labels.new_tensor(classes), ids)

    def _candidate(self, position: int, attempt: int) -> int:
        # A stream that gives more images than it did before numbers them past the end.
        place = self._places[position % len(self._circle)]
        return int(self._circle[(place + 1 + attempt) % len(self._circle)])

    def _first_other(self, label: int, device: torch.device) -> _Image:
        """The source's first image of another class, for where one class holds nearly all."""
        first = self._first_of_class
        if len(first) < 2:
            for _, image in self._load(range(len(self._source)), device):
                first.setdefault(image.label, image)
                if len(first) == 2:
                    break
            else:
                raise InputError(
                    "a perturbation that mixes two images needs images of two classes or more, and "
                    "these are all of one. Use more images, or leave it out of eval.perturbations."
                )
        return next(image for image in first.values() if image.label != label)

    def _load(self, positions: Sequence[int], device: torch.device) -> Iterator[tuple[int, _Image]]:
        """Each image with its position, without the damaged ones."""
        for batch in self._source.batches(positions, device, workers=0):
            images = map(_Image, batch.pixels, batch.labels.tolist(), batch.ids)
            yield from zip(batch.positions, images, strict=True)
