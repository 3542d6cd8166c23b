"""An attack that is in band, within ε and within the pixel range, all at once."""

import torch
from torch import Tensor

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.projection import make_feasible, projected_step
from lightning_freq.attacks.state import State
from lightning_freq.spectral import FULL

_MOMENTUM = 0.5


class StrictPGD(Attack):
    """Gradient ascent with momentum on the intersection of the band, the budget and the range.

    Its step shrinks evenly from ε. The last iterate is projected until it leaks under 1e-4 of
    its energy, and only it counts.
    """

    method = "strict"
    stays_in_band = True

    def start(self, state: State) -> State:
        return state | {"x": self.clip(state["x"], state), "momentum": torch.zeros_like(state["x"])}

    def counts(self, k: int) -> bool:
        return k == self.steps or self.band == FULL

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        rescaled = self.ball.rescaled
        momentum = rescaled(rescaled(gradient) + _MOMENTUM * state["momentum"])
        first_step = self.eps if self.step_size is None else self.step_size
        size = first_step * (1 - k / self.steps)
        state = projected_step(self, state | {"momentum": momentum}, momentum, size)
        return make_feasible(self, state) if k + 1 == self.steps else state
