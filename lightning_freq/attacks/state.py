"""What an attack is given, carries from step to step, and returns: a row for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_freq.attacks.checks import Audit, audit
from lightning_freq.spectral import Band, chunk_size

NEVER = -1
State = dict[str, Tensor]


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


def where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(rows.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def keep_best(state: State, *more: str) -> State:
    """Remember the iterate with the highest loss so far, as `best_x`, `best_loss` and so on."""
    keys = ("x", "loss", "logits", *more)
    if "best_loss" not in state:
        return state | {f"best_{key}": state[key] for key in keys}
    better = state["loss"] > state["best_loss"]
    return state | {f"best_{key}": where(better, state[key], state[f"best_{key}"]) for key in keys}


def at_best(state: State) -> State:
    best = keep_best(state)
    return state | {"x": best["best_x"], "logits": best["best_logits"]}


def select(state: State, rows: Tensor | slice | None) -> State:
    return state if rows is None else {key: value[rows] for key, value in state.items()}


def join(parts: list[State]) -> State:
    if len(parts) == 1:
        return parts[0]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def regroup(parts: list[State], size: int) -> Iterator[State]:
    """Full chunks again, after fooled images have left gaps."""
    pending: list[State] = []
    room = size
    for part in parts:
        start, count = 0, len(part["index"])
        while start < count:
            taken = min(room, count - start)
            pending.append(part if taken == count else select(part, slice(start, start + taken)))
            start, room = start + taken, room - taken
            if room == 0:
                yield join(pending)
                pending, room = [], size
    if pending:
        yield join(pending)
