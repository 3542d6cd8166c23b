"""The stages of the thorough attack, and the images and classes that each one is spent on.

A *rival* is a wrong class, and its *lead* is z_rival − z_label, which is negative on a clean
image. Its *progress* is the share of that gap which the best attack so far has closed: at 1 the
model is fooled. Neither order nor progress changes when the logits are scaled or shifted.
"""

from dataclasses import dataclass

from torch import Tensor

from lightning_freq.attacks.losses import lead
from lightning_freq.attacks.projection import long_step, make_feasible
from lightning_freq.attacks.state import State, at_best, keep_best
from lightning_freq.attacks.strict import StrictPGD


@dataclass(frozen=True)
class GradientStage:
    name: str
    steps: int
    rivals: int
    """The most rivals of one image to try, closest first."""
    least_progress: float | None = None
    """Rivals with less progress than this are left out."""
    tries_closest: bool = False
    """Whether each image's closest rival is tried whatever its progress."""
    restarts: int = 0
    """The random starts for each rival, or 0 to start once from the clean image."""


@dataclass(frozen=True)
class QueryStage:
    queries: int
    least_share: float | None = None
    """It sees the images on which queries have made this share of the gradients' progress."""


# Set on the public ResNet-2B and no other model. There, a stage after the survey never raised an
# image's progress by a fifth. The thresholds allow far more, for models that are less linear.
FIRST_STAGE = GradientStage("runner_up", steps=5, rivals=1)
GRADIENT_STAGES = (
    GradientStage("survey", steps=4, rivals=9),
    GradientStage("refine", steps=20, rivals=9, least_progress=0.4, tries_closest=True),
    GradientStage("restarts", steps=40, rivals=3, least_progress=0.7, restarts=1),
    GradientStage("last_mile", steps=100, rivals=2, least_progress=0.9, restarts=3),
)
# A few queries get a small part of what a true gradient gets. Where they keep up, it is masked.
QUERY_STAGES = (QueryStage(33), QueryStage(330, least_share=0.5), QueryStage(5000, least_share=1.0))

_MOMENTUM = {"linf": 0.5, "l2": 0.0}


class Climb(StrictPGD):
    """Raises one rival's lead. It returns the best iterate that counts."""

    method = "thorough"

    def objective(self, logits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        return lead(logits, labels, targets)

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        state = keep_best(state) if self.counts(k) else state
        momentum = self.ball.rescaled(gradient).add_(state["momentum"], alpha=_MOMENTUM[self.norm])
        state = long_step(self, state | {"momentum": momentum}, momentum, 1 - k / self.steps)
        return make_feasible(self, state) if k + 1 == self.steps else state

    def finish(self, state: State) -> State:
        return at_best(state)
