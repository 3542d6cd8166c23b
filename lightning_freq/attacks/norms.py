"""The norms in which a budget ε is given. Tensors are N×C×H×W, and sizes belong to each image."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lightning_freq.errors import check_choice, check_range

EPS_HINT = " Pixels are in [0, 1], so 8 grey levels are 8/255."
_TINY = 1e-30

Size = float | Tensor
"""One size for all images, or N×1×1×1."""


class Norm(ABC):
    largest_eps: float
    hint = ""

    def check(self, prefix: str, eps: float, step_size: float | None = None) -> None:
        check_range(f"{prefix}eps", eps, 0, self.largest_eps, self.hint)
        check_range(f"{prefix}step_size", step_size, 0, round(2 * self.largest_eps), self.hint)

    def bounds(self, clean: Tensor, eps: Size) -> tuple[Tensor, Tensor]:
        """In either norm no pixel moves further than ε. It also stays within
        [min(0, x₀), max(1, x₀)], which is wider than [0, 1] if x₀ is a filtered image."""
        return (
            torch.maximum(clean - eps, clean.clamp(max=0)),
            torch.minimum(clean + eps, clean.clamp(min=1)),
        )

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor:
        """N×1×1×1."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of size 1 that gains most along the gradient."""

    @abstractmethod
    def rescaled(self, gradient: Tensor) -> Tensor:
        """A multiple of the gradient, and so in its band, on the scale of `steepest`."""

    @abstractmethod
    def shrunk(self, x: Tensor, eps: Size, centre: Tensor | None = None) -> Tensor:
        """Project x onto the ε-ball around `centre`, which keeps x − centre in its band.

        For L∞ this does nothing, since `bounds` already enforces ε.
        """


class LInf(Norm):
    largest_eps, hint = 0.5, EPS_HINT

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(dim=(1, 2, 3), keepdim=True)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def rescaled(self, gradient: Tensor) -> Tensor:
        return gradient / gradient.abs().mean(dim=(1, 2, 3), keepdim=True).clamp_min(_TINY)

    def shrunk(self, x: Tensor, eps: Size, centre: Tensor | None = None) -> Tensor:
        return x


class L2(Norm):
    largest_eps = 1000

    def size(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=(1, 2, 3), keepdim=True)

    def steepest(self, gradient: Tensor) -> Tensor:
        return self.rescaled(gradient)

    def rescaled(self, gradient: Tensor) -> Tensor:
        return gradient / self.size(gradient).clamp_min(_TINY)

    def shrunk(self, x: Tensor, eps: Size, centre: Tensor | None = None) -> Tensor:
        if centre is not None:
            return centre + self.shrunk(x - centre, eps)
        return x * (eps / self.size(x).clamp_min(_TINY)).clamp(max=1)


NORMS: dict[str, Norm] = {"linf": LInf(), "l2": L2()}


def norm_name(key: str, given: str) -> str:
    """The name that records use, for one typed in any letter case."""
    name = str(given).lower()
    check_choice(key, name, NORMS)
    return name
