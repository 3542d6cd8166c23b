"""What a perturbation is given: a batch as one condition sees it."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lightning_freq.attacks.forward import predict
from lightning_freq.attacks.noise import seeds_from_ids
from lightning_freq.errors import InputError
from lightning_freq.spectral import Band, BandFilter, Fill

_RANDOM_TRIES, _FIRST_IMAGES = 16, 64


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
    """All the images of an evaluation, in an order whose every prefix is class-balanced."""

    def __len__(self) -> int: ...
    def batches(
        self, positions: Sequence[int], device: torch.device, *, workers: int | None = None
    ) -> Iterable[Images]: ...


class Others(NamedTuple):
    pixels: Tensor
    labels: Tensor
    ids: Sequence[str]

    def columns(self) -> dict[str, Any]:
        """What a two-image record says of its second image."""
        return {"other_label": self.labels.int(), "other_image": list(self.ids)}


class Pairs:
    """Gives each image another of a different class.

    All images stand in one seeded, random circle, and each takes the next of another class. So
    a pair depends on the images and the seed alone, and most images are the other one once.
    """

    def __init__(self, source: ImageSource, seed: int) -> None:
        self._source = source
        self._circle = np.random.default_rng(seed).permutation(len(source))
        self._places = self._circle.argsort()

    def others(self, images: Images) -> Others:
        labels = images.labels.tolist()
        found: dict[int, tuple[Tensor, int, str]] = {}
        for attempt in range(_RANDOM_TRIES + min(_FIRST_IMAGES, len(self._circle))):
            wanted = {
                row: self._candidate(position, attempt)
                for row, position in enumerate(images.positions)
                if row not in found
            }
            loaded = self._load(sorted(set(wanted.values())), images.pixels.device)
            for row, position in wanted.items():
                if position in loaded and loaded[position][1] != labels[row]:
                    found[row] = loaded[position]
            if len(found) == len(labels):
                pixels, classes, ids = zip(*(found[row] for row in sorted(found)), strict=True)
                return Others(torch.stack(pixels), images.labels.new_tensor(classes), ids)
        raise InputError(
            "a perturbation that mixes two images needs images of two classes or more, and "
            "these are all of one. Use more images, or leave it out of eval.perturbations."
        )

    def _candidate(self, position: int, attempt: int) -> int:
        # Where one class holds nearly all images, the others are at the start of the order.
        if attempt >= _RANDOM_TRIES:
            return attempt - _RANDOM_TRIES
        # A stream that gives more images than it did before numbers them past the end.
        place = self._places[position % len(self._circle)]
        return int(self._circle[(place + 1 + attempt) % len(self._circle)])

    def _load(
        self, positions: Sequence[int], device: torch.device
    ) -> dict[int, tuple[Tensor, int, str]]:
        """Pixels, label and id by position, without the damaged images."""
        return {
            position: (pixels, label, name)
            for batch in self._source.batches(positions, device, workers=0)
            for position, pixels, label, name in zip(
                batch.positions, batch.pixels, batch.labels.tolist(), batch.ids, strict=True
            )
        }


T = TypeVar("T")


class Batch:
    """Unfiltered images, with the work that their conditions have in common."""

    def __init__(
        self,
        images: Images,
        model: nn.Module,
        fill: Fill,
        seed: int,
        find_others: Callable[[Images], Others],
    ) -> None:
        self.images, self.model, self.fill = images, model, fill
        self.seeds = seeds_from_ids(images.ids, seed)
        self._find_others = find_others
        self._clean_logits: dict[Band, Tensor] = {}
        self._last_shared: tuple[object, Any] | None = None

    def count(self, limit: int | None) -> int:
        """How many of these images are among the first `limit` of the evaluation."""
        positions = self.images.positions
        return len(positions) if limit is None else bisect_left(positions, limit)

    def through(self, band: Band) -> nn.Module:
        return nn.Sequential(BandFilter(band, self.fill), self.model)

    def clean_logits(self, band: Band, count: int) -> Tensor:
        if len(self._clean_logits.get(band, ())) < count:
            self._clean_logits[band] = predict(self.through(band), self.images.pixels[:count])
        return self._clean_logits[band][:count]

    def shared(self, key: object, compute: Callable[[], T]) -> T:
        if self._last_shared is None or self._last_shared[0] != key:
            self._last_shared = key, compute()
        return self._last_shared[1]

    @cached_property
    def others(self) -> Others:
        return self._find_others(self.images)


@dataclass(frozen=True)
class PerturbationInput:
    """The first `count` images of a batch, with the input band's filter in its place."""

    _batch: Batch
    count: int
    band: Band
    placement: str

    @cached_property
    def pixels(self) -> Tensor:
        """N×C×H×W on the scale of [0, 1]: the images to perturb. Do not change them in place."""
        return self._filtered_first(self._batch.images.pixels)

    @property
    def labels(self) -> Tensor:
        return self._batch.images.labels[: self.count]

    @property
    def seeds(self) -> Sequence[int]:
        """One for each image, from its id and the run's seed. Draw all randomness from these."""
        return self._batch.seeds[: self.count]

    @property
    def model(self) -> nn.Module:
        """The model that an attacker knows: with the filter if the placement is `adaptive`."""
        return self._batch.through(self.band) if self.placement == "adaptive" else self._batch.model

    def others(self) -> Others:
        """For each image another of a different class, filtered as `pixels` is."""
        pixels, labels, ids = self._batch.others
        return Others(self._filtered_first(pixels), labels[: self.count], ids[: self.count])

    def clean_logits(self) -> Tensor:
        """The answers through the input band, without any perturbation."""
        return self._batch.clean_logits(self.band, self.count)

    def logits(self, perturbed: Tensor) -> Tensor:
        """The answers to a perturbed copy of `pixels`."""
        if self.placement == "filter_first":
            return predict(self._batch.model, perturbed)
        return predict(self._batch.through(self.band), perturbed)

    def shared(self, key: object, compute: Callable[[], T]) -> T:
        """`compute()`, once for neighbouring conditions with this key, pixels and model."""
        band = None if self.placement == "filter_last" else self.band
        return self._batch.shared((key, self.placement, band, self.count), compute)

    def _filtered_first(self, pixels: Tensor) -> Tensor:
        if self.placement == "filter_first":
            return BandFilter(self.band, self._batch.fill)(pixels[: self.count])
        return pixels[: self.count]
