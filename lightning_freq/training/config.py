"""The `train.*` settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_freq.attacks import METHODS, ROLES
from lightning_freq.attacks.norms import EPS_HINT
from lightning_freq.effects import NoEffect
from lightning_freq.errors import InputError, check_choice, check_range
from lightning_freq.parsing import as_list
from lightning_freq.spectral import Band, parse_bands, without_files


@dataclass(frozen=True)
class AdversarialConfig:
    method: str = "none"
    """Train on inputs attacked with `fpgd`, `fpgd_l`, `strict` or `apgd`."""
    band: str = "in"
    """The attack band: a name, `in` or `out`."""
    eps: float = 1 / 255
    """The L∞ budget."""
    steps: int = 3
    """Gradient steps. Each costs about two thirds of a training step."""
    step_size: float | None = None
    """By default ε divided by the steps."""
    random_start: bool = False
    """Start from in-band noise."""

    def __post_init__(self) -> None:
        check_choice("train.adversarial.method", self.method, (*METHODS, "none"))
        if self.band.lower() not in ROLES:
            object.__setattr__(self, "band", without_files(self.band))
            Band.parse(self.band)
        check_range("train.adversarial.eps", self.eps, 0, 0.5, EPS_HINT)
        check_range("train.adversarial.steps", self.steps, 1, 1000)
        check_range("train.adversarial.step_size", self.step_size, 0, 1, EPS_HINT)

    @property
    def objective(self) -> str | None:
        """These settings as a value of `train.objective`."""
        if self.method == "none":
            return None
        step_size = "null" if self.step_size is None else self.step_size
        arguments = self.band, self.eps, self.steps, self.method, step_size, self.random_start
        return ":".join(map(str, ["adversarial", *arguments]))


@dataclass(frozen=True)
class TrainConfig:
    """The defaults are the MobileNetV1 recipe that the paper's first author has published."""

    epochs: int = 100
    """Passes over the training images."""
    optimizer: str = "sgd"
    """`sgd`, `adamw` or `muon`. Muon learns most in few epochs. It takes AdamW's rates and decay,
    and leaves biases and normalisation layers to AdamW."""
    lr: float | None = None
    """The peak rate for a batch of 512: by default 0.2 for SGD and 0.001 for AdamW. It scales
    with the batch size for SGD, and with its square root for AdamW."""
    momentum: float = 0.9
    """The momentum of SGD and Muon, or AdamW's β₁."""
    weight_decay: float | None = None
    """By default 0.0001 for SGD and 0.05 for AdamW. Biases and normalisation layers get none."""
    warmup_epochs: float = 5
    """A linear warm-up before the cosine decay, capped at a tenth of the run."""
    label_smoothing: float = 0.1
    """For the training loss only: attacks use none."""
    limit: int | None = None
    """Train on a seeded subset of this many images, in proportion to the classes."""
    augment: list[str] = field(default_factory=list)
    """[Augmentations](ideas.md), in order and before the band filter, as in
    `mixup:0.2,apr,my.py:Mix`."""
    objective: str | None = None
    """[What training minimises](ideas.md), such as `paired` or `my.py:Loss`. By default the
    cross-entropy."""
    random_bands: list[str] = field(default_factory=list)
    """Band augmentation: each training image gets one of these bands or ranges, at random."""
    adversarial: AdversarialConfig = field(default_factory=AdversarialConfig)
    checkpoint_steps: NoEffect[int] = 1000
    """Save after this many optimiser steps, and always at the end of an epoch."""
    checkpoint_minutes: NoEffect[float] = 10
    """Save when this long has passed since the last save."""
    ema_decay: float | None = None
    """Keep an exponential moving average of the weights, such as 0.999. It is updated after each
    step, and it is what is measured and saved."""

    def __post_init__(self) -> None:
        check_choice("train.optimizer", self.optimizer, ("sgd", "adamw", "muon"))
        check_range("train.epochs", self.epochs, 1, 100_000)
        check_range("train.lr", self.lr, 0, 1000)
        check_range("train.momentum", self.momentum, 0, 0.9999)
        check_range("train.weight_decay", self.weight_decay, 0, 10)
        check_range("train.warmup_epochs", self.warmup_epochs, 0, 10_000)
        check_range("train.label_smoothing", self.label_smoothing, 0, 0.99)
        check_range("train.limit", self.limit, 2, 1_000_000_000)
        check_range("train.checkpoint_steps", self.checkpoint_steps, 1, 1_000_000_000)
        check_range("train.checkpoint_minutes", self.checkpoint_minutes, 0, 100_000)
        check_range("train.ema_decay", self.ema_decay, 0, 0.999999)
        parse_bands(self.random_bands)
        if not isinstance(self.random_bands, str):
            object.__setattr__(self, "random_bands", list(map(without_files, self.random_bands)))
        if self.augment or self.objective is not None:
            self._check_ideas()

    def _check_ideas(self) -> None:
        # It loads Lightning, which other settings do not need.
        from lightning_freq.training.ideas import AUGMENTATION, OBJECTIVE, checked_name

        augment = [checked_name(name, AUGMENTATION) for name in as_list(self.augment)]
        object.__setattr__(self, "augment", augment)
        if self.objective is not None:
            object.__setattr__(self, "objective", checked_name(self.objective, OBJECTIVE))


# The settings that a `BandModule` takes. The others are for its Trainer and its data.
_RECIPE = (
    *("optimizer", "lr", "momentum", "weight_decay", "warmup_epochs", "label_smoothing"),
    *("ema_decay", "adversarial", "augment", "objective"),
)


def recipe_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in _RECIPE if name in settings}


def one_objective(objective: Any, adversarial: AdversarialConfig) -> Any:
    """The objective that was given, or else the one that `train.adversarial` describes."""
    if objective is not None and adversarial.objective:
        raise InputError(
            "train.adversarial is itself an objective, so it cannot go with train.objective. "
            "Leave one of them out."
        )
    return adversarial.objective if objective is None else objective


def recipe_from(keywords: Mapping[str, Any]) -> TrainConfig:
    for name in keywords:
        check_choice("keyword", name, _RECIPE)
    adversarial = keywords.get("adversarial") or {}
    if isinstance(adversarial, Mapping):
        adversarial = AdversarialConfig(**adversarial)
    return TrainConfig(**{**keywords, "adversarial": adversarial})
