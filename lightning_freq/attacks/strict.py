"""An attack that is in band, within ε and within the pixel range, all at once."""

import torch
from torch import Tensor

from lightning_freq.attacks.fpgd import clip
from lightning_freq.attacks.loop import Attack, State
from lightning_freq.errors import warn
from lightning_freq.spectral import FULL, Band, keep_band, leak

MAX_LEAK = 1e-4

_ROUNDS_PER_STEP = 5
_ROUNDS_PER_CHECK = 5
_MAX_ROUNDS = 2000
_FIRST_STEP = 1.0
_PENALTY = 2.0
_MOMENTUM = 0.5


class StrictPGD(Attack):
    """Gradient ascent on the intersection of the band with the box of ε and the pixel range.

    That set has no closed-form projection, and rescaling fails on any saturated pixel. Each
    step therefore runs a few rounds of ADMM, whose dual variable carries over to the next.
    The last iterate is projected until it leaks under `MAX_LEAK`, and only it counts.
    """

    method = "strict"

    def start(self, state: State) -> State:
        zeros = torch.zeros_like(state["x"])
        return state | {"x": clip(state["x"], state), "dual": zeros, "momentum": zeros}

    def counts(self, k: int) -> bool:
        return k == self.steps or self.band == FULL

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        clean, dual = state["clean"], state["dual"]
        lower, upper, delta = state["lower"] - clean, state["upper"] - clean, state["x"] - clean
        momentum = _unit(_unit(gradient) + _MOMENTUM * state["momentum"])
        first_step = _FIRST_STEP * self.eps if self.step_size is None else self.step_size
        target = delta.add(momentum, alpha=first_step * (1 - k / self.steps))
        for _ in range(_ROUNDS_PER_STEP):
            pulled = torch.lerp(delta - dual, target, 1 / (1 + _PENALTY))
            shifted = keep_band(pulled, self.band).add_(dual)
            delta = torch.clamp(shifted, lower, upper)
            dual = shifted.sub_(delta)
        state = state | {"x": clip(clean + delta, state), "dual": dual, "momentum": momentum}
        return state | {"x": _make_feasible(state, self.band)} if k + 1 == self.steps else state


def _unit(x: Tensor) -> Tensor:
    return x / x.abs().mean(dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)


def _make_feasible(state: State, band: Band) -> Tensor:
    """Douglas–Rachford splitting between band and box, until each image's leak is small enough."""
    result = state["clean"].clone()
    rows = torch.arange(len(result), device=result.device)
    clean, lower, upper, x = (state[key] for key in ("clean", "lower", "upper", "x"))
    z = x
    for _ in range(_MAX_ROUNDS // _ROUNDS_PER_CHECK):
        # The margin covers the rounding of whoever measures the leak again.
        done = leak(x - clean, band) < 0.9 * MAX_LEAK
        result[rows[done]] = x[done]
        if done.all():
            return result
        if done.any():
            rows, clean, lower, upper, x, z = (t[~done] for t in (rows, clean, lower, upper, x, z))
        for _ in range(_ROUNDS_PER_CHECK):
            z = keep_band(2 * x - z - clean, band).add_(clean).add_(z).sub_(x)
            x = torch.clamp(z, lower, upper)
    warn(
        f'The strict attack found no perturbation in band "{band}" for some images, whose pixels '
        "are nearly all saturated. It left them unchanged, so they count as robust."
    )
    return result
