"""What all attacks share: their settings, their checks and the hooks that the loop calls."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from lightning_freq.attacks.checks import check_labels, check_model, check_pixels
from lightning_freq.attacks.forward import evaluating, predict
from lightning_freq.attacks.losses import (
    LOSSES,
    TARGET_RULES,
    check_targets,
    choose_targets,
    loss_name,
)
from lightning_freq.attacks.noise import seeds_from_pixels
from lightning_freq.attacks.norms import NORMS, Norm, norm_name
from lightning_freq.attacks.result import AttackResult, Task
from lightning_freq.attacks.state import Loop, State
from lightning_freq.errors import InputError, check_choice, check_range
from lightning_freq.fp32 import disable_tf32
from lightning_freq.spectral import Band

MAX_STEPS, MAX_QUERIES = 10_000, 1_000_000


@dataclass(frozen=True, init=False)
class Attack:
    """Ascends a loss along the part of each image's gradient that lies in `band`.

    `eps` is the budget in `norm`, "linf" or "l2". `loss` is "ce", "margin" or "dlr". `target`
    makes the attack aim for the "likeliest", the "least_likely" or a "random" wrong class.
    A method of your own is a subclass with a name in `method`, and a `step`.
    """

    band: Band
    eps: float
    steps: int
    step_size: float | None
    random_start: bool
    seed: int
    norm: str
    loss: str
    target: str | None

    method: ClassVar[str]
    respects_eps: ClassVar[bool] = True
    """Whether its results keep both the budget and the pixel range."""
    stays_in_band: ClassVar[bool] = False
    has_fixed_step: ClassVar[bool] = False
    uses_gradient: ClassVar[bool] = True
    default_loss: ClassVar[str] = "ce"

    def __init__(
        self,
        band: Band | str = "full",
        eps: float = 1 / 255,
        steps: int = 10,
        step_size: float | None = None,
        random_start: bool = False,
        seed: int = 0,
        *,
        norm: str = "linf",
        loss: str | None = None,
        target: str | None = None,
    ) -> None:
        band, norm = Band.parse(band), norm_name("norm", norm)
        NORMS[norm].check("", eps, step_size)
        key, most = ("steps", MAX_STEPS) if self.uses_gradient else ("queries", MAX_QUERIES)
        check_range(key, steps, 1, most)
        if steps != int(steps):
            raise InputError(f"{key}={steps}: expected a whole number.")
        if target is not None:
            check_choice("target", str(target), TARGET_RULES)
        vars(self).update(
            band=band,
            eps=eps,
            steps=int(steps),
            step_size=step_size,
            random_start=random_start,
            seed=seed,
            norm=norm,
            loss=loss_name("loss", loss or self.default_loss),
            target=target,
        )
        self.check_band()

    def check_band(self) -> None:
        """Refuse a band in which the method cannot keep its promises."""
        self.band.require_mask("an attack")
        if self.stays_in_band:
            self.band.require_projection(f"the {self.method} attack, which stays in its band,")

    def __str__(self) -> str:
        budget = f"eps {self.eps * 255:.3g}/255" if self.norm == "linf" else f"L2 {self.eps:.3g}"
        return f"{self.method} in {self.band}, {budget} {self.variant}".rstrip()

    @property
    def variant(self) -> str:
        """The loss and the target, where they are not the method's own."""
        loss = [f"loss={self.loss}"] * (self.loss != self.default_loss)
        return " ".join(loss + [f"target={self.target}"] * (self.target is not None))

    @property
    def traces_curve(self) -> bool:
        """Whether iterate k is the whole attack at budget kε/T."""
        is_plain = self.step_size is None and not self.random_start and self.target is None
        return self.has_fixed_step and is_plain

    @property
    def ball(self) -> Norm:
        return NORMS[self.norm]

    @property
    def needs_seeds(self) -> bool:
        return self.random_start or self.target == "random"

    def clip(self, x: Tensor, state: State) -> Tensor:
        """x, brought within the budget and the pixel range."""
        within_eps = self.ball.shrunk(x, self.eps, state["clean"])
        return torch.clamp(within_eps, state["lower"], state["upper"])

    def objective(self, logits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        return LOSSES[self.loss](logits, labels, targets)

    def start(self, state: State) -> State:
        """Add the method's own fields to `clean`, `x` and the bounds `lower` and `upper`."""
        return state

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        """The state at iterate k + 1, from the in-band gradient, `loss` and `logits` at k."""
        raise NotImplementedError(f"{type(self).__name__} defines no step.")

    def is_feasible_iterate(self, k: int) -> bool:
        """Whether iterate k meets the method's guarantees."""
        return True

    def finish(self, state: State) -> State:
        """The state whose `x` and `logits` are returned after the last step."""
        return state

    def solve(self, task: Task) -> AttackResult:
        return Loop(self, task).run()

    def __call__(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        *,
        stop_when_fooled: bool = False,
        targets: Tensor | None = None,
    ) -> AttackResult:
        """Attack N×C×H×W pixels. The model, its mode and the tensors are left as they were.

        `targets` names a class to aim for in each image, in the place of the rule `target`.
        """
        check_pixels(images)
        self.band.check(*images.shape[-2:])
        with evaluating(model), disable_tf32():
            outputs = check_model(model, images)
        check_labels(labels, len(images), outputs)
        if targets is not None:
            check_targets(targets, labels, outputs)
        return self.run(model, images, labels, stop_when_fooled=stop_when_fooled, targets=targets)

    def run(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        *,
        stop_when_fooled: bool = False,
        seeds: Sequence[int] | None = None,
        targets: Tensor | None = None,
        training: bool = False,
    ) -> AttackResult:
        """The attack itself, for callers that have checked the model and the input.

        With `training` its images are to be trained on. It then keeps the trainer's arithmetic,
        and ascends the plain cross-entropy, as adversarial training does everywhere.
        """
        arithmetic = nullcontext() if training else disable_tf32()
        with evaluating(model), arithmetic, torch.inference_mode(False), torch.no_grad():
            # Half-precision pixels would lose a small step entirely.
            clean = images.to(torch.promote_types(images.dtype, torch.float32), copy=True)
            labels = labels.to(clean.device, torch.long, copy=True)
            if not seeds:
                seeds = seeds_from_pixels(clean, self.seed) if self.needs_seeds else ()
            if targets is not None:
                targets = targets.to(labels, copy=True)
            elif self.target is not None:
                targets = choose_targets(self.target, predict(model, clean), labels, seeds)
            return self.solve(
                Task(model, clean, labels, seeds, targets, stop_when_fooled, training)
            )
