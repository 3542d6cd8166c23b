"""The base of all attacks, and the one loop that calls its hooks."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_freq.attacks.checks import (
    DRAWS,
    MASKED,
    EOTModel,
    check_labels,
    check_model,
    check_pixels,
    gradient_in_band,
    hides_the_figure,
)
from lightning_freq.attacks.forward import evaluating, input_gradient, logits_of, predict
from lightning_freq.attacks.losses import (
    LOSSES,
    TARGET_RULES,
    check_targets,
    choose_targets,
    is_wrong,
    loss_name,
)
from lightning_freq.attacks.noise import seeds_from_pixels, uniform_noise
from lightning_freq.attacks.norms import NORMS, Norm, Size, norm_name
from lightning_freq.attacks.state import NEVER, AttackResult, State, Task, join, regroup, select
from lightning_freq.errors import InputError, check_choice, check_range, warn
from lightning_freq.fp32 import disable_tf32
from lightning_freq.spectral import Band, chunk_size, keep_band

MAX_STEPS, MAX_QUERIES = 10_000, 1_000_000


@dataclass(frozen=True, init=False)
class Attack:
    """Ascends a loss along the part of each image's gradient that lies in `band`.

    This is the base of the attacks. A method of your own is a subclass with a name in `method`,
    and a `step`.

    Args:
        band: The frequencies that the perturbation follows.
        eps: The budget in `norm`, on the pixel scale of [0, 1].
        steps: The number of gradient steps.
        step_size: The size of a step. By default the method's own.
        random_start: Whether to start from noise in the band.
        seed: Seeds the random start and a random target, together with each image.
        norm: "linf" or "l2".
        loss: "ce", "margin" or "dlr". By default "ce".
        target: Aim for the "likeliest", the "least_likely" or a "random" wrong class. By default
            any wrong class will do.

    Example:
        >>> class Halving(Attack):
        ...     method = "halving"
        ...
        ...     def step(self, state, gradient, k):
        ...         moved = state["x"] + self.eps / 2**k * gradient.sign()
        ...         return state | {"x": self.clip(moved, state)}
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 4))
        >>> images = torch.rand(2, 3, 8, 8)
        >>> Halving("lp3", 2 / 255)(model, images, model(images).argmax(1)).images.shape
        torch.Size([2, 3, 8, 8])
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
        parts = []
        if self.loss != self.default_loss:
            parts.append(f"loss={self.loss}")
        if self.target is not None:
            parts.append(f"target={self.target}")
        return " ".join(parts)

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

    def budget(self, state: State) -> Size:
        """ε, or each image's own as N×1×1×1 where the state holds one."""
        return state.get("eps", self.eps)

    def in_band(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """What `step` is given of a gradient, and whether each image's gradient is masked."""
        return gradient_in_band(gradient, self.band)

    def clip(self, x: Tensor, state: State) -> Tensor:
        """x, brought within the budget and the pixel range."""
        within_eps = self.ball.shrunk(x, self.budget(state), state["clean"])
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

        Args:
            model: Any module from pixels to logits. Probabilities are taken as their logarithm,
                and a random model as the mean of several passes.
            images: Pixels in [0, 1], or filtered ones.
            labels: Each image's class.
            stop_when_fooled: Whether to leave an image as it is once it is fooled.
            targets: A class to aim for in each image, in the place of the rule `target`.

        Raises:
            InputError: If the model's gradients are masked, so that the images that are still
                right say nothing of its robustness.
        """
        check_pixels(images)
        self.band.check(*images.shape[-2:])
        with evaluating(model), disable_tf32():
            checked = check_model(model, images)
        check_labels(labels, len(images), checked.outputs)
        if targets is not None:
            check_targets(targets, labels, checked.outputs)
        result = self.run(
            checked.model,
            images,
            labels,
            stop_when_fooled=stop_when_fooled,
            targets=targets,
            is_random=checked.is_random,
        )
        self._check_masking(result)
        return result

    def unmeasured(self, result: AttackResult) -> Tensor:
        """The images of which the result says nothing, since the attack was masked on them."""
        return result.masked & (result.fooled_step == NEVER)

    def _check_masking(self, result: AttackResult) -> None:
        attacked, unmeasured = result.fooled_step != 0, int(self.unmeasured(result).sum())
        masked, count = int((result.masked & attacked).sum()), int(attacked.sum())
        if (unmeasured or result.robust.any()) and hides_the_figure(masked, count):
            raise InputError(
                f"{self} cannot measure this model: it was masked on {masked:,} of {count:,} "
                f"images. {MASKED}"
            )
        if unmeasured:
            warn(
                f"{self} was masked on {unmeasured:,} of {count:,} images. They are marked in "
                "`masked`, and do not count as robust."
            )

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
        is_random: bool = False,
    ) -> AttackResult:
        """The attack itself, for callers that have checked the model and the input.

        With `training` its images are to be trained on. It then keeps the trainer's arithmetic,
        and ascends the plain cross-entropy, as adversarial training does everywhere. Its labels
        may then be N×classes probabilities. With `is_random` it attacks the mean of several passes.
        """
        arithmetic = nullcontext() if training else disable_tf32()
        with evaluating(model), arithmetic, torch.inference_mode(False), torch.no_grad():
            # Half-precision pixels would lose a small step entirely.
            clean = images.to(torch.promote_types(images.dtype, torch.float32), copy=True)
            soft_labels = None
            if training and labels.ndim == 2:
                soft_labels, labels = labels.to(clean.device, torch.float32), labels.argmax(1)
            labels = labels.to(clean.device, torch.long, copy=True)
            model = EOTModel(model) if is_random else model
            if not seeds:
                seeds = seeds_from_pixels(clean, self.seed) if self.needs_seeds else ()
            if targets is not None:
                targets = targets.to(labels, copy=True)
            elif self.target is not None:
                targets = choose_targets(self.target, predict(model, clean), labels, seeds)
            task = Task(
                model, clean, labels, seeds, targets, stop_when_fooled, training, soft_labels
            )
            result = self.solve(task)
        if not is_random:
            return result
        # The backward pass of the mean makes forward passes of its own.
        return replace(
            result,
            forward_passes=DRAWS * result.passes,
            backward_passes=DRAWS * result.backward_passes,
        )


class Loop:
    """One run of an attack. Unless it is to stop early, no step waits for the device."""

    def __init__(self, attack: Attack, task: Task) -> None:
        self.attack, self.task = attack, task
        self.finished: list[State] = []

    def run(self) -> AttackResult:
        attack, task = self.attack, self.task
        parts = [attack.start(self._first_state())]
        for k in range(attack.steps + 1):
            parts = [self._advance(part, k) for part in regroup(parts, chunk_size(task.clean))]
        done = join(self.finished)
        done = select(done, done["index"].argsort())
        return AttackResult(
            images=done["x"],
            logits=done["logits"],
            fooled_step=done["fooled_step"],
            # An image that the attack has fooled needed no further gradient.
            masked=done["masked"] & (done["fooled_step"] <= 0) & (attack.eps > 0),
            clean=task.clean,
            band=attack.band,
            forward_passes=done["steps"] + 1 + attack.random_start,
            backward_passes=done["steps"].clamp_min(0) * attack.uses_gradient,
            targets=task.targets,
        )

    def _first_state(self) -> State:
        attack, task, clean = self.attack, self.task, self.task.clean
        lower, upper = attack.ball.bounds(clean, attack.eps if task.eps is None else task.eps)
        state = {"clean": clean, "x": clean, "lower": lower, "upper": upper, "label": task.labels}
        state["index"] = torch.arange(len(clean), device=clean.device)
        state["fooled_step"] = torch.full_like(task.labels, NEVER)
        state["masked"] = torch.zeros_like(task.labels, dtype=torch.bool)
        if task.eps is not None:
            state["eps"] = task.eps
        if task.soft_labels is not None:
            state["soft_label"] = task.soft_labels
        if task.targets is not None:
            state["target"] = task.targets
        if not attack.random_start:
            return state
        noise = keep_band(attack.eps * uniform_noise(clean, task.seeds), attack.band)
        state["noise"] = attack.ball.shrunk(noise, attack.eps)
        state["logits"] = predict(task.model, clean)
        state = _noted(state, is_wrong(state["logits"], state["label"]), 0)
        state = select(state, self._retire_fooled(state, steps=-1))
        state["x"] = state["clean"] + state.pop("noise")
        return state

    def _advance(self, state: State, k: int) -> State:
        """Evaluate iterate k, and return iterate k + 1 of the images that go on."""
        attack, last = self.attack, k == self.attack.steps
        differentiates = attack.uses_gradient and not last
        with torch.set_grad_enabled(differentiates):
            x = state["x"].detach().requires_grad_(differentiates)
            logits = logits_of(self.task.model, x)
            loss = self._loss(logits, state)
        state = state | {"logits": logits.detach().float(), "loss": loss.detach()}
        going = None
        is_clean = k == 0 and not attack.random_start
        if is_clean or attack.is_feasible_iterate(k):
            state = _noted(state, _succeeds(state, is_clean), max(k, int(attack.random_start)))
            going = self._retire_fooled(state, k)
        if last:
            state = attack.finish(select(state, going))
            # A targeted attack that ends on another wrong class has fooled the model all the same.
            self._retire(_noted(state, is_wrong(state["logits"], state["label"]), k), k)
        if last or (going is not None and not len(going)):
            return {"index": state["index"][:0]}
        if not differentiates:
            return attack.step(select(state, going), torch.empty(0), k)
        state = select(state | {"gradient": input_gradient(loss, x)}, going)
        gradient, masked = attack.in_band(state.pop("gradient"))
        return attack.step(state | {"masked": state["masked"] | masked}, gradient, k)

    def _loss(self, logits: Tensor, state: State) -> Tensor:
        if self.task.training:
            labels = state.get("soft_label", state["label"])
            return F.cross_entropy(logits.float(), labels, reduction="none")
        return self.attack.objective(logits, state["label"], state.get("target"))

    def _retire_fooled(self, state: State, steps: int) -> Tensor | None:
        """Returns the rows that go on, or None for all."""
        if not self.task.stop_when_fooled:
            return None
        fooled = state["fooled_step"] != NEVER
        if not fooled.any():
            return None
        self._retire(state, steps, fooled.nonzero()[:, 0])
        return (~fooled).nonzero()[:, 0]

    def _retire(self, state: State, steps: int, rows: Tensor | None = None) -> None:
        keys = "index", "x", "logits", "fooled_step", "masked"
        kept = select({key: state[key] for key in keys}, rows)
        self.finished.append(kept | {"steps": torch.full_like(kept["index"], steps)})


def _succeeds(state: State, is_clean: bool) -> Tensor:
    """On its way, a targeted attack settles for nothing but its target."""
    if "target" in state and not is_clean:
        return state["logits"].argmax(1) == state["target"]
    return is_wrong(state["logits"], state["label"])


def _noted(state: State, fooled: Tensor, k: int) -> State:
    earlier = state["fooled_step"]
    return state | {"fooled_step": earlier.masked_fill(fooled & (earlier == NEVER), k)}
