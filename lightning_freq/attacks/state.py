"""The state of an attack: named tensors, each with one row for each image."""

from collections.abc import Iterator

import torch
from torch import Tensor

State = dict[str, Tensor]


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
