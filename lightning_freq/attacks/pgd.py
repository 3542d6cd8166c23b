"""The gradient attacks: the paper's F-PGD and F-PGD-L, the strict attack, and APGD."""

from functools import cache

import torch
from torch import Tensor

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.projection import make_feasible, projected_step
from lightning_freq.attacks.state import State, at_best, keep_best, where
from lightning_freq.spectral import FULL


def _alpha(attack: Attack) -> float:
    return attack.eps / attack.steps if attack.step_size is None else attack.step_size


class FPGD(Attack):
    """Equation 9: x ← clip(x + α·sign(g_f)). In L2, g_f / ‖g_f‖ takes the place of the sign.

    Stays within ε and the pixel range. The sign leaks about a fifth of the energy out of the band.

    Args:
        band: The frequencies of the gradient that it follows.
        eps: The budget ε in `norm`, on the pixel scale of [0, 1].
        steps: The number of gradient steps, T.
        step_size: α. By default ε/T.
        random_start: Whether to start from noise in the band.
        seed: Seeds the random start and a random target, together with each image.
        norm: "linf" or "l2".
        loss: "ce", "margin" or "dlr". By default "ce".
        target: Aim for the "likeliest", the "least_likely" or a "random" wrong class.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 4))
        >>> images = torch.rand(2, 3, 8, 8)
        >>> result = FPGD("lp3", eps=2 / 255)(model, images, model(images).argmax(1))
        >>> bool(result.audit.linf.max() < 2.001 / 255)
        True
    """

    method = "fpgd"
    has_fixed_step = True

    def start(self, state: State) -> State:
        return state | {"x": self.clip(state["x"], state)}

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        moved = state["x"].add(self.ball.steepest(gradient), alpha=_alpha(self))
        return state | {"x": self.clip(moved, state)}


class FPGDL(Attack):
    """Equation 10: x ← x + α·g_f / mean|g_f|, with the mean taken for each image.

    Stays in the band. Nothing is clipped, so L∞ reaches about 10ε. In L2 it divides by ‖g_f‖ and
    keeps the budget, though not the pixel range.

    Args:
        band: The frequencies of the gradient that it follows.
        eps: The budget ε in `norm`, on the pixel scale of [0, 1].
        steps: The number of gradient steps, T.
        step_size: α. By default ε/T.
        random_start: Whether to start from noise in the band.
        seed: Seeds the random start and a random target, together with each image.
        norm: "linf" or "l2".
        loss: "ce", "margin" or "dlr". By default "ce".
        target: Aim for the "likeliest", the "least_likely" or a "random" wrong class.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 4))
        >>> images = torch.rand(2, 3, 8, 8)
        >>> result = FPGDL("lp3", eps=2 / 255)(model, images, model(images).argmax(1))
        >>> bool(result.audit.leak.max() < 1e-4)
        True
    """

    method = "fpgd_l"
    respects_eps = False
    stays_in_band = True
    has_fixed_step = True

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        moved = state["x"].add(self.ball.rescaled(gradient), alpha=_alpha(self))
        return state | {"x": self.ball.shrunk(moved, self.eps, state["clean"])}


_MOMENTUM = 0.5


class StrictPGD(Attack):
    """Gradient ascent with momentum on the intersection of the band, the budget and the range.

    Its step shrinks evenly from ε. The last iterate is projected until it leaks under 1e-4 of
    its energy, and only it counts.

    Args:
        band: The frequencies of the gradient that it follows.
        eps: The budget ε in `norm`, on the pixel scale of [0, 1].
        steps: The number of gradient steps, T.
        step_size: The first step. By default ε.
        random_start: Whether to start from noise in the band.
        seed: Seeds the random start and a random target, together with each image.
        norm: "linf" or "l2".
        loss: "ce", "margin" or "dlr". By default "ce".
        target: Aim for the "likeliest", the "least_likely" or a "random" wrong class.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 4))
        >>> images = torch.rand(2, 3, 8, 8)
        >>> result = StrictPGD("hp2", eps=0.5, norm="l2")(model, images, model(images).argmax(1))
        >>> bool(result.audit.leak.max() < 1e-4 and result.audit.l2.max() < 0.501)
        True
    """

    method = "strict"
    stays_in_band = True

    def start(self, state: State) -> State:
        return state | {"x": self.clip(state["x"], state), "momentum": torch.zeros_like(state["x"])}

    def is_feasible_iterate(self, k: int) -> bool:
        return k == self.steps or self.band == FULL

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        rescaled = self.ball.rescaled
        momentum = rescaled(rescaled(gradient) + _MOMENTUM * state["momentum"])
        first_step = self.eps if self.step_size is None else self.step_size
        size = first_step * (1 - k / self.steps)
        state = projected_step(self, state | {"momentum": momentum}, momentum, size)
        return make_feasible(self, state) if k + 1 == self.steps else state


_NEW_STEP_WEIGHT = 0.75
_SHARE_OF_RISES = 0.75


class APGD(Attack):
    """Steps with momentum, from a size of 2ε that halves whenever an image's loss stalls.

    Stays within ε and the pixel range, and leaks out of the band as F-PGD does.
    After all steps it returns the iterate with the highest loss.

    Args:
        band: The frequencies of the gradient that it follows.
        eps: The budget ε in `norm`, on the pixel scale of [0, 1].
        steps: The number of gradient steps, T.
        step_size: The first step. By default 2ε.
        random_start: Whether to start from noise in the band.
        seed: Seeds the random start and a random target, together with each image.
        norm: "linf" or "l2".
        loss: "ce", "margin" or "dlr". By default "ce".
        target: Aim for the "likeliest", the "least_likely" or a "random" wrong class.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 4))
        >>> images = torch.rand(2, 3, 8, 8)
        >>> result = APGD(eps=0.2, target="likeliest")(model, images, model(images).argmax(1))
        >>> result.targets.shape == (2,)
        True
    """

    method = "apgd"

    def start(self, state: State) -> State:
        x = self.clip(state["x"], state)
        lowest = x.new_full((len(x),), -torch.inf)
        first_step = 2 * self.eps if self.step_size is None else self.step_size
        return state | {
            "x": x,
            "previous_x": x,
            "step_size": torch.full_like(lowest, first_step),
            "rises": torch.zeros_like(lowest),
            "just_halved": torch.ones_like(lowest, dtype=torch.bool),
            "reviewed_loss": lowest,
        }

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        state = keep_best(state | {"direction": self.ball.steepest(gradient)}, "direction")
        if k > 0:
            state["rises"] = state["rises"] + (state["loss"] > state["previous_loss"])
        if window := _reviews(self.steps).get(k):
            state = _review(state, window)
        x = state["x"]
        target = self.clip(x + state["step_size"][:, None, None, None] * state["direction"], state)
        weight = _NEW_STEP_WEIGHT if k else 1.0
        moved = x + weight * (target - x) + (1 - weight) * (x - state["previous_x"])
        return state | {
            "x": self.clip(moved, state),
            "previous_x": x,
            "previous_loss": state["loss"],
        }

    def finish(self, state: State) -> State:
        return at_best(state)


def _review(state: State, window: int) -> State:
    """Halve the step and go back to the best iterate, for images that made too little progress."""
    oscillates = state["rises"] <= _SHARE_OF_RISES * window
    stalls = ~state["just_halved"] & (state["best_loss"] <= state["reviewed_loss"])
    halve = oscillates | stalls
    return state | {
        "x": where(halve, state["best_x"], state["x"]),
        "direction": where(halve, state["best_direction"], state["direction"]),
        "step_size": where(halve, state["step_size"] / 2, state["step_size"]),
        "rises": torch.zeros_like(state["rises"]),
        "just_halved": halve,
        "reviewed_loss": state["best_loss"],
    }


@cache
def _reviews(steps: int) -> dict[int, int]:
    """The iterates at which progress is reviewed, each with the steps since the last review."""
    window, shortest, shrink = (max(int(share * steps), 1) for share in (0.22, 0.06, 0.03))
    reviews, k = {}, window
    while k < steps:
        reviews[k] = window
        window = max(window - shrink, shortest)
        k += window
    return reviews
