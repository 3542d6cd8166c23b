"""The interface of everything that changes an image before the network sees it."""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, get_type_hints

import numpy as np
from torch import Tensor, nn

from lightning_freq.attacks.checks import CheckedModel
from lightning_freq.attacks.forward import predict
from lightning_freq.attacks.noise import seeds_from_ids
from lightning_freq.errors import InputError
from lightning_freq.evaluation.images import Images, Others
from lightning_freq.parsing import convert
from lightning_freq.spectral import Band, BandFilter, Fill

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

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


@dataclass(frozen=True)
class Perturbed:
    """What a perturbation's `apply` returns.

    Args:
        pixels: N×C×H×W, in the place of `PerturbationInput.pixels`.
        columns: Further record columns, each a tensor or a list with one value for each image.
        logits: What the network answers to these pixels, if that is known already.

    Example:
        >>> import torch
        >>> darker = torch.rand(4, 3, 8, 8) / 2
        >>> list(Perturbed(darker, {"brightness": darker.mean((1, 2, 3))}).columns)
        ['brightness']
    """

    pixels: Tensor
    columns: Mapping[str, Any] = field(default_factory=dict)
    logits: Tensor | None = None


class Perturbation(ABC):
    """Anything that changes an image before the network sees it.

    Subclass it as a frozen dataclass, name its `family`, and write `apply`. The fields are its
    settings. Its text is the family and then each field, as in `hybrid:30`. Give objects of it to
    `analyze` or `BandEvaluation` as `perturbations`.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Darken(Perturbation):
        ...     factor: float
        ...     family = "darken"
        ...
        ...     def apply(self, batch):
        ...         return Perturbed(batch.pixels * self.factor)
        >>> Darken(0.5).key
        'darken:0.5'
    """

    family: ClassVar[str]

    @abstractmethod
    def apply(self, batch: PerturbationInput) -> Perturbed:
        """Perturb a batch. An image's result must not depend on the others in its batch.

        Args:
            batch: The `pixels` through the input band, with their `labels`, a seed for each in
                `seeds`, and the `model`.
        """

    @property
    def key(self) -> str:
        """A text that differs whenever the result can. Runs are told apart by it."""
        return ":".join([self.family, *map(_text, vars(self).values())])

    def columns(self) -> dict[str, Any]:
        """How records name it: any of the columns of a condition, and `family`."""
        variant = self.key.removeprefix(self.family).removeprefix(":")
        return {"attack": self.family, "variant": variant}

    def check(self, height: int, width: int) -> None:
        """Refuse, before anything is measured, an image size at which it means nothing."""
        for value in vars(self).values():
            if isinstance(value, Band):
                value.check(height, width)

    @classmethod
    def parse(cls, settings: Sequence[str]) -> Self:
        """From the parts of its text that follow the family."""
        own: type[DataclassInstance] = cls  # type: ignore[assignment]
        names, kinds = [setting.name for setting in fields(own)], get_type_hints(cls)
        if len(settings) != len(names):
            raise InputError(f"expected {':'.join([cls.family, *map(str.upper, names)])}.")
        return cls(*map(_value, names, settings, [kinds[name] for name in names]))


def sizes(change: Tensor) -> dict[str, Tensor]:
    """The columns `linf` and `l2`. By default they measure all that a perturbation changed."""
    return {"linf": change.flatten(1).abs().amax(1), "l2": change.flatten(1).norm(dim=1)}


def _value(name: str, text: str, kind: Any) -> Any:
    if kind in (Band, Band | str):
        return Band.parse(text)
    try:
        return convert(text, kind)
    except ValueError as error:
        raise InputError(f'{name} "{text}": {error}.') from error


def _text(value: Any) -> str:
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    if isinstance(value, str | int | Band | np.generic | None):
        return str(value)
    if isinstance(value, tuple | list):
        return f"({' '.join(map(_text, value))})"
    if isinstance(value, Tensor | np.ndarray):
        array = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value
        return hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()[:12]
    raise InputError(
        f"a perturbation holds a {type(value).__name__}, which has no lasting name. "
        "Give its class a `key` property that differs whenever its result can."
    )
