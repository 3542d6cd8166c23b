"""What an attack is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lightning_freq.attacks.checks import Audit, audit
from lightning_freq.spectral import Band, chunk_size

NEVER = -1


@dataclass(frozen=True)
class Task:
    """A model in eval mode and a checked batch, in fp32 or better and on one device."""

    model: nn.Module
    clean: Tensor
    labels: Tensor
    seeds: Sequence[int]
    """One for each image, or none if the attack draws nothing."""
    targets: Tensor | None = None
    stop_when_fooled: bool = False
    training: bool = False
    soft_labels: Tensor | None = None
    """N×classes probabilities, whose cross-entropy an attack in training ascends."""
    eps: Tensor | None = None
    """N×1×1×1: a budget for each image, in the place of the attack's."""

    def take(self, rows: Tensor, **changes: Any) -> "Task":
        """The task for some of its images. A row may be taken several times."""
        seeds = [self.seeds[row] for row in rows.tolist()]
        taken = replace(self, clean=self.clean[rows], labels=self.labels[rows], seeds=seeds)
        return replace(taken, **changes)

    def in_parts(self, count: int) -> list[slice]:
        """Slices of `count` tries, none larger than the batch that the caller found to fit."""
        size = min(len(self.clean), chunk_size(self.clean))
        return [slice(start, start + size) for start in range(0, count, size)]


@dataclass(frozen=True)
class AttackResult:
    images: Tensor
    """The images after all steps or, with `stop_when_fooled`, when they were first fooled."""
    logits: Tensor
    """The model's output on `images`."""
    fooled_step: Tensor
    """The first step with a wrong prediction: 0 if wrong when clean, and −1 if there is none."""
    masked: Tensor
    """Whether the attack had nothing to follow, such as a gradient that is zero or NaN."""
    clean: Tensor
    band: Band
    forward_passes: Tensor
    backward_passes: Tensor
    targets: Tensor | None = None
    """The classes that a targeted attack aimed for."""
    stage: Sequence[str] | None = None
    """The cascade's stage that fooled each image: "clean" if it needed none, "" if none did."""

    @property
    def robust(self) -> Tensor:
        """Whether each image was right when clean and at every iterate that counts, unmasked."""
        return (self.fooled_step == NEVER) & ~self.masked

    @property
    def passes(self) -> Tensor:
        """What each image cost: passes through the model, forwards and backwards together."""
        return self.forward_passes + self.backward_passes

    @cached_property
    def audit(self) -> Audit:
        return audit(self.clean, self.images, self.band)
