"""Moves within the band, the budget and the pixel range at once.

That set has no closed-form projection, and rescaling fails on any saturated pixel.
"""

import torch
from torch import Tensor

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.norms import Size
from lightning_freq.attacks.state import State
from lightning_freq.spectral import FULL, keep_band, leak

MAX_LEAK = 1e-4

_ROUNDS_PER_STEP = 5
_ROUNDS_PER_CHECK = 5
_MAX_ROUNDS = 2000
_PENALTY = 2.0


def projected_step(attack: Attack, state: State, direction: Tensor, size: Size) -> State:
    """x + size·direction, brought near the set by a few rounds of ADMM.

    The result keeps the budget and the range, and leaks a little. The dual variable carries over
    to the next step.
    """
    clean = state["clean"]
    dual = state["dual"] if "dual" in state else torch.zeros_like(clean)
    lower, upper, delta = state["lower"] - clean, state["upper"] - clean, state["x"] - clean
    target, eps = delta + size * direction, attack.budget(state)
    for _ in range(_ROUNDS_PER_STEP):
        pulled = torch.lerp(delta - dual, target, 1 / (1 + _PENALTY))
        shifted = attack.ball.shrunk(keep_band(pulled, attack.band), eps).add_(dual)
        delta = torch.clamp(shifted, lower, upper)
        dual = shifted.sub_(delta)
    return state | {"x": attack.clip(clean + delta, state), "dual": dual}


def long_step(attack: Attack, state: State, gradient: Tensor, share: float) -> State:
    """A step towards the point of the set that gains most along an in-band gradient.

    `share` falls from 1 to 0 over an attack. The result keeps the budget and the range.
    """
    ball, size = attack.ball, 2 * attack.budget(state) * share
    if attack.band == FULL:
        moved = state["x"] + size * ball.steepest(gradient)
        return state | {"x": attack.clip(moved, state)}
    if attack.norm == "l2":
        return projected_step(attack, state, ball.rescaled(gradient), size)
    return towards_vertex(attack, state, ball.rescaled(gradient), size / 4)


def towards_vertex(
    attack: Attack, state: State, direction: Tensor, size: Size, rounds: int = _ROUNDS_PER_STEP
) -> State:
    """Rounds of ADMM that maximise direction · δ in the band, the budget and the range.

    Its dual grows with the step, so it is carried over in units of the step. The iterate then
    stays near the band, and `make_feasible` takes little of its gain away.
    """
    clean = state["clean"]
    dual = size * state["dual"] if "dual" in state else torch.zeros_like(clean)
    lower, upper, delta = state["lower"] - clean, state["upper"] - clean, state["x"] - clean
    step, eps = size * direction, attack.budget(state)
    for _ in range(rounds):
        in_band = keep_band((delta - dual).add_(step), attack.band)
        shifted = attack.ball.shrunk(in_band, eps).add_(dual)
        delta = torch.clamp(shifted, lower, upper)
        dual = shifted.sub_(delta)
    return state | {"x": attack.clip(clean + delta, state), "dual": (dual / size).nan_to_num_(0)}


def make_feasible(attack: Attack, state: State) -> State:
    """Douglas–Rachford splitting between band and box, until each image's leak is small enough."""
    if attack.band == FULL:
        return state
    result = state["clean"].clone()
    rows = torch.arange(len(result), device=result.device)
    clean, lower, upper, x = (state[key] for key in ("clean", "lower", "upper", "x"))
    z = x
    for _ in range(_MAX_ROUNDS // _ROUNDS_PER_CHECK):
        # The margin covers the rounding of whoever measures the leak again.
        done = leak(x - clean, attack.band) < 0.9 * MAX_LEAK
        result[rows[done]] = x[done]
        if done.all():
            break
        if done.any():
            rows, clean, lower, upper, x, z = (t[~done] for t in (rows, clean, lower, upper, x, z))
        for _ in range(_ROUNDS_PER_CHECK):
            z = keep_band(2 * x - z - clean, attack.band).add_(clean).add_(z).sub_(x)
            x = torch.clamp(z, lower, upper)
    else:
        # With nearly all its pixels saturated, an image may find no point. It stays unchanged.
        state = state | {"masked": state["masked"].index_fill(0, rows, True)}
    return state | {"x": attack.clip(result, state)}
