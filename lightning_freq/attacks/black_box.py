"""Attacks that read only the model's output, so that no masking of the gradient can stop them."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache

import torch
from torch import Tensor

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.projection import long_step, make_feasible
from lightning_freq.attacks.state import State, at_best, keep_best
from lightning_freq.spectral import Band

DEFAULT_QUERIES = 5000

_WAVES_PER_MOVE = 16
_QUERIES_PER_MOVE = 2 * _WAVES_PER_MOVE + 1


class BlackBoxAttack(Attack, ABC):
    """Each step of the loop is one query. After the last it returns the best one that counted."""

    stays_in_band = True
    uses_gradient = False
    default_loss = "margin"

    def __init__(
        self,
        band: Band | str = "full",
        eps: float = 1 / 255,
        queries: int = DEFAULT_QUERIES,
        seed: int = 0,
        *,
        norm: str = "linf",
        loss: str | None = None,
        target: str | None = None,
    ) -> None:
        super().__init__(band, eps, queries, seed=seed, norm=norm, loss=loss, target=target)

    @abstractmethod
    def next_query(self, state: State, k: int) -> State:
        """The state with query k + 1 in `x`, from the `loss` at query k."""

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        return self.next_query(keep_best(state) if self.counts(k) else state, k)

    def finish(self, state: State) -> State:
        return at_best(state)


class FourierZOO(BlackBoxAttack):
    """Finite differences (Chen et al., 2017) along the band's own waves, lowest radius first.

    Like SimBA it tries one orthonormal direction at a time, in both senses. It keeps the size of
    each slope and not only its sign, so a sweep over the band recovers a linear model's whole
    gradient. After every few waves it steps along its estimate, and only these iterates
    count. A probe is as large as the budget, and so sees over rounding and ripples.
    """

    method = "zoo"

    def start(self, state: State) -> State:
        return state | {"base": state["x"], "estimate": torch.zeros_like(state["x"])}

    def counts(self, k: int) -> bool:
        return k % _QUERIES_PER_MOVE == 0 or k == self.steps

    def next_query(self, state: State, k: int) -> State:
        moves, place = divmod(k, _QUERIES_PER_MOVE)
        measured = moves * _WAVES_PER_MOVE + place // 2
        if place % 2:
            state = state | {"loss_ahead": state["loss"]}
        elif place:
            state = self._with_slope(state, _wave(self.band, measured - 1, state["x"]))
        if self.counts(k + 1):
            return self._moved(state, k)
        wave = _wave(self.band, measured, state["x"])
        probe = wave * (self.eps / self.ball.size(wave))
        return state | {"x": state["base"] - probe if place % 2 else state["base"] + probe}

    def _with_slope(self, state: State, wave: Tensor) -> State:
        """The estimate of the gradient, with its old part along this wave replaced."""
        rise = (state["loss_ahead"] - state["loss"]).nan_to_num(0, 0, 0)
        slope = rise[:, None, None, None] * self.ball.size(wave)
        old = (state["estimate"] * wave).sum(dim=(1, 2, 3), keepdim=True)
        return state | {"estimate": state["estimate"] + (slope - old) * wave}

    def _moved(self, state: State, k: int) -> State:
        share = 1 - (k - k % _QUERIES_PER_MOVE) / self.steps
        state = long_step(self, state | {"x": state["base"]}, state["estimate"], share)
        state = make_feasible(self, state)
        return state | {"base": state["x"]}


def _wave(band: Band, number: int, like: Tensor) -> Tensor:
    """1×C×H×W, of length 1: cos + sin of one bin in one channel. Together they span the band."""
    channels, height, width = like.shape[1:]
    bins = _bins(band, height, width)
    ky, kx = bins[number // channels % len(bins)]
    y, x = (torch.arange(n, device=like.device) for n in (height, width))
    turns = (ky * y[:, None] % height).to(like.dtype) / height + (kx * x % width) / width
    wave = torch.zeros_like(like[:1])
    wave[0, number % channels] = torch.sin(math.tau * turns + math.pi / 4)
    return wave * math.sqrt(2 / (height * width))


@lru_cache(maxsize=16)
def _bins(band: Band, height: int, width: int) -> list[list[int]]:
    bins = band.mask(height, width).nonzero()
    squared_radius = torch.minimum(bins, torch.tensor([height, width]) - bins).square().sum(1)
    return bins[squared_radius.argsort(stable=True)].tolist()
