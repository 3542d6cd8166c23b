"""Attacks that use no gradient: ZOO and Square."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.projection import long_step, make_feasible
from lightning_freq.attacks.state import State, at_best, keep_best
from lightning_freq.errors import InputError
from lightning_freq.spectral import FULL, Band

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

    def start(self, state: State) -> State:
        return state | {"masked": torch.ones_like(state["masked"])}

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        state = _with_response(state) if k else state
        return self.next_query(keep_best(state) if self.is_feasible_iterate(k) else state, k)

    def finish(self, state: State) -> State:
        return at_best(_with_response(state))


def _with_response(state: State) -> State:
    """An image is masked until a query changes its loss. Hard labels give a search no lead."""
    return state | {"masked": state["masked"] & (state["loss"] == state["best_loss"])}


class FourierZOO(BlackBoxAttack):
    """Finite differences (Chen et al., 2017) along the band's own waves, lowest radius first.

    Like SimBA it tries one orthonormal direction at a time, in both senses. It keeps the size of
    each slope and not only its sign, so a sweep over the band recovers a linear model's whole
    gradient. After every few waves it steps along its estimate, and only these iterates
    count. A probe is as large as the budget, and so sees over rounding and ripples.
    """

    method = "zoo"

    def start(self, state: State) -> State:
        return super().start(state) | {"base": state["x"], "estimate": torch.zeros_like(state["x"])}

    def is_feasible_iterate(self, k: int) -> bool:
        return k % _QUERIES_PER_MOVE == 0 or k == self.steps

    def next_query(self, state: State, k: int) -> State:
        moves, place = divmod(k, _QUERIES_PER_MOVE)
        measured = moves * _WAVES_PER_MOVE + place // 2
        if place % 2:
            state = state | {"loss_ahead": state["loss"]}
        elif place:
            state = self._with_slope(state, _wave(self.band, measured - 1, state["x"]))
        if self.is_feasible_iterate(k + 1):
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


_FIRST_AREA = 0.8
# Out of 10,000 queries, those after which a square's area halves.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_FIRST_TILES = 5


class Square(BlackBoxAttack):
    """Random search: repaint one square of the best perturbation so far, and keep it if it gains.

    Squares and colours follow from the seed and the query's number alone. All images get the
    same, so an image's batch does not matter.
    """

    method = "square"

    def check_band(self) -> None:
        if self.band != FULL:
            raise InputError(
                f'the square attack got band "{self.band}", but a square holds every frequency. '
                "Use it with the band full, or use the method zoo, which stays in any band."
            )

    def next_query(self, state: State, k: int) -> State:
        random = np.random.default_rng((self.seed % 2**32, k))
        delta = state["best_x"] - state["clean"]
        if k == 0:
            first = _stripes if self.norm == "linf" else _tiles
            delta = self.eps * self.ball.steepest(first(random, delta))
            return state | {"x": self.clip(state["clean"] + delta, state)}
        area = _FIRST_AREA / 2 ** bisect_left(_HALVINGS, k * 10_000 / self.steps)
        height, width = delta.shape[-2:]
        side = min(round(math.sqrt(area * height * width)), height, width)
        repaint = _repaint if self.norm == "linf" else _move_energy
        repaint(random, delta, max(side, 1), self.eps)
        return state | {"x": self.clip(state["clean"] + delta, state)}


def _signs(random: np.random.Generator, count: int) -> list[int]:
    return (2 * random.integers(2, size=count) - 1).tolist()


def _window(random: np.random.Generator, delta: Tensor, side: int) -> Tensor:
    """A view of one square of every image."""
    top, left = (int(random.integers(extent - side + 1)) for extent in delta.shape[-2:])
    return delta[:, :, top : top + side, left : left + side]


def _stripes(random: np.random.Generator, like: Tensor) -> Tensor:
    channels, width = like.shape[1], like.shape[3]
    return like.new_tensor(_signs(random, channels * width)).view(-1, 1, width).expand_as(like)


def _repaint(random: np.random.Generator, delta: Tensor, side: int, eps: float) -> None:
    """L∞: each channel of a square becomes +ε or −ε."""
    window = _window(random, delta, side)
    for channel, sign in enumerate(_signs(random, delta.shape[1])):
        window[:, channel].fill_(sign * eps)


def _tiles(random: np.random.Generator, like: Tensor) -> Tensor:
    delta = torch.zeros_like(like)
    side = max(1, min(like.shape[-2:]) // _FIRST_TILES)
    for top in range(0, like.shape[2] - side + 1, side):
        for left in range(0, like.shape[3] - side + 1, side):
            delta[:, :, top : top + side, left : left + side] = _pattern(random, like, side)
    return delta


def _move_energy(random: np.random.Generator, delta: Tensor, side: int, eps: float) -> None:
    """L2: empty one square, and give its energy and any unspent budget to another."""
    taker, giver = _window(random, delta, side), _window(random, delta, side)
    shape = _unit(_pattern(random, delta, side) + _unit(taker))
    energy = delta.square().sum(dim=(2, 3), keepdim=True)
    unspent = (eps**2 - energy.sum(1, keepdim=True)).clamp_min(0) / delta.shape[1]
    taker.zero_()
    giver.zero_()
    freed = (energy - delta.square().sum(dim=(2, 3), keepdim=True)).clamp_min(0)
    taker.copy_(shape * (freed + unspent).sqrt())


def _unit(planes: Tensor) -> Tensor:
    return planes / torch.linalg.vector_norm(planes, dim=(-2, -1), keepdim=True).clamp_min(1e-12)


def _pattern(random: np.random.Generator, like: Tensor, side: int) -> Tensor:
    """C×side×side: two opposite peaks, side by side or one over the other, with random signs."""
    peaks = _peaks(side, like.dtype, like.device)
    peaks = peaks.T if random.integers(2) else peaks
    return torch.stack([sign * peaks for sign in _signs(random, like.shape[1])])


@lru_cache(maxsize=64)
def _peaks(side: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    def peak(rows: int) -> Tensor:
        down, across = ((torch.arange(n) - n // 2).abs() for n in (rows, side))
        rings = torch.maximum(down[:, None], across)
        heights = (1 / torch.arange(1, side // 2 + 2).square()).flip(0).cumsum(0).flip(0)
        return heights[rings]

    return _unit(torch.cat([peak(side // 2), -peak(side - side // 2)])).to(device, dtype)
