"""What a perturbation is given: a batch as one condition sees it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor, nn

from lightning_freq.attacks.checks import CheckedModel
from lightning_freq.attacks.forward import predict
from lightning_freq.attacks.noise import seeds_from_ids
from lightning_freq.evaluation.images import Images, Others
from lightning_freq.spectral import Band, BandFilter, Fill

T = TypeVar("T")


class BatchCache:
    """Unfiltered images, with the work that their conditions have in common."""

    def __init__(
        self,
        images: Images,
        checked: CheckedModel,
        fill: Fill,
        seed: int,
        find_others: Callable[[Images], Others],
    ) -> None:
        self.images, self.fill = images, fill
        self.model, self.is_random = checked.model, checked.is_random
        self.seeds = seeds_from_ids(images.ids, seed)
        self._find_others = find_others
        self._clean_logits: dict[Band, Tensor] = {}
        self._last_shared: tuple[object, Any] | None = None
        self.memos: dict[object, dict[object, Any]] = {}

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

    _cache: BatchCache
    count: int
    band: Band
    placement: str

    @cached_property
    def pixels(self) -> Tensor:
        """N×C×H×W on the scale of [0, 1]: the images to perturb. Do not change them in place."""
        return self._filtered_first(self._cache.images.pixels)

    @property
    def labels(self) -> Tensor:
        return self._cache.images.labels[: self.count]

    @property
    def ids(self) -> Sequence[str]:
        return self._cache.images.ids[: self.count]

    @property
    def positions(self) -> Sequence[int]:
        """Each image's place in the evaluation's order, rising."""
        return self._cache.images.positions[: self.count]

    @property
    def seeds(self) -> Sequence[int]:
        """One for each image, from its id and the run's seed. Draw all randomness from these."""
        return self._cache.seeds[: self.count]

    @property
    def model(self) -> nn.Module:
        """The model that an attacker knows: with the filter if the placement is `adaptive`."""
        return self._cache.through(self.band) if self.placement == "adaptive" else self._cache.model

    @property
    def is_random(self) -> bool:
        """Whether the model gives one image different outputs."""
        return self._cache.is_random

    @property
    def fill(self) -> Fill:
        """The grey that a high-passed image sits on."""
        return self._cache.fill

    @property
    def memo(self) -> dict[object, Any]:
        """Notes that last for this batch, for the conditions with this band and placement."""
        return self._cache.memos.setdefault((self.placement, self.band, self.count), {})

    def others(self) -> Others:
        """For each image another of a different class, filtered as `pixels` is."""
        pixels, labels, ids = self._cache.others
        return Others(self._filtered_first(pixels), labels[: self.count], ids[: self.count])

    def clean_logits(self) -> Tensor:
        """The answers through the input band, without any perturbation."""
        return self._cache.clean_logits(self.band, self.count)

    def logits(self, perturbed: Tensor) -> Tensor:
        """The answers to a perturbed copy of `pixels`."""
        if self.placement == "filter_first":
            return predict(self._cache.model, perturbed)
        return predict(self._cache.through(self.band), perturbed)

    def shared(self, key: object, compute: Callable[[], T]) -> T:
        """`compute()`, through a cache of one entry.

        Consecutive conditions with the same key, band and placement reuse the result, such as an
        attack and its 8-bit control.
        """
        band = None if self.placement == "filter_last" else self.band
        return self._cache.shared((key, self.placement, band, self.count), compute)

    def _filtered_first(self, pixels: Tensor) -> Tensor:
        if self.placement == "filter_first":
            return BandFilter(self.band, self._cache.fill)(pixels[: self.count])
        return pixels[: self.count]
