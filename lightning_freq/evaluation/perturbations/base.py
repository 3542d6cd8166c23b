"""The interface of everything that changes an image before the network sees it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_type_hints

import numpy as np
from torch import Tensor

from lightning_freq.errors import InputError
from lightning_freq.evaluation.perturbation_input import PerturbationInput
from lightning_freq.parsing import convert
from lightning_freq.spectral import Band

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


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
