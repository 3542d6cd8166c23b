"""The one attack loop. A method only says how it starts and how it steps."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_freq.attacks.checks import GradientGuard
from lightning_freq.attacks.forward import input_gradient, logits_of, predict
from lightning_freq.attacks.losses import is_wrong
from lightning_freq.attacks.noise import uniform_noise
from lightning_freq.attacks.result import NEVER, AttackResult, Task
from lightning_freq.spectral import chunk_size, keep_band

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


if TYPE_CHECKING:
    from lightning_freq.attacks.base import Attack


class Loop:
    """Unless it is to stop early, no step reads a value back from the device."""

    def __init__(self, attack: "Attack", task: Task) -> None:
        self.attack, self.task = attack, task
        self.guard = GradientGuard(attack.band, task.clean.device)
        self.finished: list[State] = []

    def run(self) -> AttackResult:
        attack, task = self.attack, self.task
        parts = [attack.start(self._first_state())]
        for k in range(attack.steps + 1):
            parts = [self._advance(part, k) for part in regroup(parts, chunk_size(task.clean))]
        self.guard.report()
        done = join(self.finished)
        done = select(done, done["index"].argsort())
        return AttackResult(
            images=done["x"],
            logits=done["logits"],
            fooled_step=done["fooled_step"],
            clean=task.clean,
            band=attack.band,
            forward_passes=done["steps"] + 1 + attack.random_start,
            backward_passes=done["steps"].clamp_min(0) * attack.uses_gradient,
            targets=task.targets,
        )

    def _first_state(self) -> State:
        attack, task, clean = self.attack, self.task, self.task.clean
        lower, upper = attack.ball.bounds(clean, attack.eps)
        state = {"clean": clean, "x": clean, "lower": lower, "upper": upper, "label": task.labels}
        state["index"] = torch.arange(len(clean), device=clean.device)
        state["fooled_step"] = torch.full_like(task.labels, NEVER)
        if task.targets is not None:
            state["target"] = task.targets
        if not attack.random_start:
            return state
        noise = keep_band(attack.eps * uniform_noise(clean, task.seeds), attack.band)
        state["noise"] = attack.ball.shrunk(noise, attack.eps)
        state["logits"] = predict(task.model, clean)
        state = _noted(state, is_wrong(state["logits"], state["label"]), 0)
        state = select(state, self._retire_fooled(state, steps=-1))
        state["x"] = state["clean"] + state.pop("noise")
        return state

    def _advance(self, state: State, k: int) -> State:
        """Evaluate iterate k, and return iterate k + 1 of the images that go on."""
        attack, last = self.attack, k == self.attack.steps
        differentiates = attack.uses_gradient and not last
        with torch.set_grad_enabled(differentiates):
            x = state["x"].detach().requires_grad_(differentiates)
            logits = logits_of(self.task.model, x)
            loss = self._loss(logits, state)
        state = state | {"logits": logits.detach().float(), "loss": loss.detach()}
        going = None
        is_clean = k == 0 and not attack.random_start
        if is_clean or attack.is_feasible_iterate(k):
            state = _noted(state, _succeeds(state, is_clean), max(k, int(attack.random_start)))
            going = self._retire_fooled(state, k)
        if last:
            state = attack.finish(select(state, going))
            # A targeted attack that ends on another wrong class has fooled the model all the same.
            self._retire(_noted(state, is_wrong(state["logits"], state["label"]), k), k)
        if last or (going is not None and not len(going)):
            return {"index": state["index"][:0]}
        if not differentiates:
            return attack.step(select(state, going), torch.empty(0), k)
        state = select(state | {"gradient": input_gradient(loss, x)}, going)
        return attack.step(state, self.guard.in_band(state.pop("gradient")), k)

    def _loss(self, logits: Tensor, state: State) -> Tensor:
        if self.task.training:
            return F.cross_entropy(logits.float(), state["label"], reduction="none")
        return self.attack.objective(logits, state["label"], state.get("target"))

    def _retire_fooled(self, state: State, steps: int) -> Tensor | None:
        """Returns the rows that go on, or None for all."""
        if not self.task.stop_when_fooled:
            return None
        fooled = state["fooled_step"] != NEVER
        if not fooled.any():
            return None
        self._retire(state, steps, fooled.nonzero()[:, 0])
        return (~fooled).nonzero()[:, 0]

    def _retire(self, state: State, steps: int, rows: Tensor | None = None) -> None:
        kept = select({key: state[key] for key in ("index", "x", "logits", "fooled_step")}, rows)
        self.finished.append(kept | {"steps": torch.full_like(kept["index"], steps)})


def _succeeds(state: State, is_clean: bool) -> Tensor:
    """On its way, a targeted attack settles for nothing but its target."""
    if "target" in state and not is_clean:
        return state["logits"].argmax(1) == state["target"]
    return is_wrong(state["logits"], state["label"])


def _noted(state: State, fooled: Tensor, k: int) -> State:
    earlier = state["fooled_step"]
    return state | {"fooled_step": earlier.masked_fill(fooled & (earlier == NEVER), k)}
