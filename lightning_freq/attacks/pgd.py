"""The paper's two attacks. In both, g_f = IFFT(FFT(g) ⊙ M) and α = ε/T by default."""

from torch import Tensor

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.state import State


def _alpha(attack: Attack) -> float:
    return attack.eps / attack.steps if attack.step_size is None else attack.step_size


class FPGD(Attack):
    """Equation 9: x ← clip(x + α·sign(g_f)). In L2, g_f / ‖g_f‖ takes the place of the sign.

    Stays within ε and the pixel range. The sign leaks about a fifth of the energy out of the band.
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
    """

    method = "fpgd_l"
    respects_eps = False
    stays_in_band = True
    has_fixed_step = True

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        moved = state["x"].add(self.ball.rescaled(gradient), alpha=_alpha(self))
        return state | {"x": self.ball.shrunk(moved, self.eps, state["clean"])}
