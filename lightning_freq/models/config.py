"""The `model` settings."""

from dataclasses import dataclass, field
from typing import Any, Self

from lightning_freq.effects import ByContent, NoEffect, TrainingOnly
from lightning_freq.errors import InputError, check_choice, check_range
from lightning_freq.models.classifier import IMAGENET, NO_NORMALISATION, Normalisation, per_channel

_NORMALISATIONS = ("none", "imagenet", "published")


@dataclass(frozen=True)
class ModelConfig:
    name: ByContent[str | None] = None
    """A timm name, `mobilenetv1_NNN`, `sprintnet_WIDTH`, `sprintnet_patch4_WIDTH`,
    `torchvision:NAME`, `transformers:NAME_OR_FOLDER`, your own `FILE.py:FACTORY`, or in `eval`
    `exported:FILE`. By default `mobilenetv1_100` in `train`."""
    checkpoint: ByContent[str | None] = None
    """A run folder, a checkpoint, or a weights file for the architecture `model.name`.
    `train` starts from these weights."""
    pretrained: TrainingOnly[bool] = False
    """Start `train` from the published weights of `model.name`. `eval` always uses them."""
    mean: list[float] | None = None
    """The normalisation mean of each channel, or one for all, on the scale of [0, 1]. Published
    weights and our own runs record theirs. Training from random weights takes ImageNet's."""
    std: list[float] | None = None
    """The normalisation deviation of each channel, or one for all."""
    weights: ByContent[str | None] = None
    """Which weights to take where `model.checkpoint` holds several, by their key in the file,
    such as `state_dict` or `state_dict_ema`."""
    args: ByContent[dict[str, Any]] = field(default_factory=dict)
    """A keyword argument for your factory, or for timm's or torchvision's."""
    normalisation: str | None = None
    """In the place of `mean` and `std`: `none` for a network that takes pixels in [0, 1],
    `imagenet`, or `published` for that of the architecture's published weights. A weight file, your
    own code and an exported program need one or the other."""
    fill: list[float] | None = None
    """The grey that a high-passed image sits on. By default the model's mean. Where that is 0, it
    is ImageNet's mean, or 0.5 for grey images."""
    edited_code: NoEffect[str] = "refuse"
    """`accept` loads a run's weights into your code although that was edited after the training."""

    def __post_init__(self) -> None:
        hint = " Pixels are in [0, 1]. Divide them by 255."
        for name, low, high in (("mean", 0, 1), ("std", 0.001, 2), ("fill", 0, 1)):
            values = per_channel(f"model.{name}", getattr(self, name))
            object.__setattr__(self, name, values or None)
            for value in values or ():
                check_range(f"model.{name}", value, low, high, hint if value > high else "")
        check_choice("model.edited_code", self.edited_code, ("refuse", "accept"))
        if self.normalisation is not None:
            check_choice("model.normalisation", self.normalisation, _NORMALISATIONS)
            if self.mean or self.std:
                raise InputError("give model.normalisation, or model.mean and model.std, not both.")

    @classmethod
    def from_keywords(
        cls, mean: Any, std: Any, normalisation: str | None, fill: Any = None, **settings: Any
    ) -> Self:
        """From a Python call, where the values may also be numbers, arrays or tensors."""
        return cls(
            mean=per_channel("mean", mean),
            std=per_channel("std", std),
            normalisation=normalisation,
            fill=per_channel("fill", fill),
            **settings,
        )

    def declared_normalisation(
        self, recorded: Normalisation | None = None, published: Normalisation | None = None
    ) -> Normalisation | None:
        """What these settings say, or else what is `recorded` with the weights, or else None."""
        if self.normalisation == "published":
            if published is None:
                raise InputError(
                    "model.normalisation=published, but none is published for this architecture. "
                    "Give none, imagenet, or model.mean and model.std."
                )
            return published
        if self.normalisation is not None:
            return NO_NORMALISATION if self.normalisation == "none" else IMAGENET
        if recorded is not None:
            return Normalisation(tuple(self.mean or recorded.mean), tuple(self.std or recorded.std))
        if self.mean and self.std:
            return Normalisation(tuple(self.mean), tuple(self.std))
        if self.mean or self.std:
            raise InputError("model.mean and model.std go together: give both, or neither.")
        return None
