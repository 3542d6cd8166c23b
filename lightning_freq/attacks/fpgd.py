"""The paper's two attacks. In both, g_f = IFFT(FFT(g) ⊙ M) and α = ε/T by default."""

import torch
from torch import Tensor

from lightning_freq.attacks.loop import Attack, State


def clip(x: Tensor, state: State) -> Tensor:
    return torch.clamp(x, state["lower"], state["upper"])


def _alpha(attack: Attack) -> float:
    return attack.eps / attack.steps if attack.step_size is None else attack.step_size


class FPGD(Attack):
    """Equation 9: x ← clip(x + α·sign(g_f)).

    Stays within ε and the pixel range. The sign leaks about a fifth of the energy out of the band.
    """

    method = "fpgd"
    has_fixed_step = True

    def start(self, state: State) -> State:
        return state | {"x": clip(state["x"], state)}

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        return state | {"x": clip(state["x"].add(gradient.sign(), alpha=_alpha(self)), state)}


class FPGDL(Attack):
    """Equation 10: x ← x + α·g_f / mean|g_f|, with the mean taken for each image.

    Stays in the band. Nothing is clipped, so L∞ reaches about 10ε.
    """

    method = "fpgd_l"
    respects_eps = False
    has_fixed_step = True

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        size = gradient.abs().mean(dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)
        return state | {"x": state["x"].add(gradient / size, alpha=_alpha(self))}
