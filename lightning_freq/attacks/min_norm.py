"""The minimum-norm attack: how far each image is from being wrong, within a band."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.checks import audit
from lightning_freq.attacks.forward import for_searching, predict
from lightning_freq.attacks.losses import PROBES, is_wrong, lead, leads_of, margin, reach
from lightning_freq.attacks.masking import (
    can_check_gradient,
    check_gradient,
    past_rounding,
)
from lightning_freq.attacks.norms import NORMS, norm_name
from lightning_freq.attacks.projection import MAX_LEAK, long_step, make_feasible, towards_vertex
from lightning_freq.attacks.state import NEVER, AttackResult, State, Task, at_best, keep_best
from lightning_freq.attacks.thorough import Climb
from lightning_freq.errors import InputError
from lightning_freq.spectral import FULL, Band


@dataclass(frozen=True)
class Stage:
    steps: int
    rivals: int
    """The most rivals of one image to try, nearest first."""
    within: float
    """A rival is tried if its boundary seems at most this many times as far as the nearest."""


# Set on linear models, and on the public ResNet-2B and ResNet-20. Only L2 in the full band is
# easy enough for the short stages.
SHORT_STAGES = (Stage(4, 4, 1.6), Stage(18, 2, 1.05))
LONG_STAGES = (Stage(6, 5, 1.8), Stage(20, 3, 1.2), Stage(80, 2, 1.03))
_MOMENTUM = {"linf": 0.5, "l2": 0.0}
_STEP_IN_A_BAND, _ROUNDS = {"linf": 0.35, "l2": 1.0}, 12
# The rivals that get one gradient: those with the least gap, and those with the most reach.
_BY_GAP, _BY_REACH = 9, 24
# A fooled image must be wrong by this share of its largest logit, which rounding cannot undo.
_CLEARLY = 2e-5
# A change that falls short is enlarged by these factors. If that fails too, it is searched for anew
# in larger balls, each for so many rivals.
_SCALES = (1.001, 1.005, 1.02)
_LARGER_BALLS = ((1.05, 1), (1.25, 1), (2, 3), (8, 3), (math.inf, _BY_GAP))
_CLIMB_STEPS = 40
_BISECTIONS, _PRECISION = 14, 1e-3


@dataclass(frozen=True, kw_only=True)
class DistanceResult(AttackResult):
    distance: Tensor
    """The norm of each image's change: 0 if it was wrong already, ∞ if no change up to
    `largest_norm` fooled the model, and NaN if its gradient is masked."""
    gap: Tensor
    """The top logit less the second, on the clean image."""
    largest_norm: float


class Approach(Attack):
    """Raises one rival's lead as the thorough attack does, in a ball that follows the boundary.

    Before each step, the ball and the change in it are scaled to where the lead would be 0, if
    it grew in proportion to the change.
    """

    method = "min_norm"
    stays_in_band = True

    def objective(self, logits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        return lead(logits, labels, targets)

    def in_band(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        kept, masked = super().in_band(gradient)
        peak = gradient.abs().amax((1, 2, 3), keepdim=True)
        return kept * peak.nan_to_num(0, 0, 0), masked

    def is_feasible_iterate(self, k: int) -> bool:
        return k == self.steps or self.band == FULL

    def step(self, state: State, gradient: Tensor, k: int) -> State:
        clean, ball = state["clean"], self.ball
        direction = ball.rescaled(gradient / NORMS["linf"].size(gradient).clamp_min(1e-37))
        if k == 0:
            state = state | {"gap": -state["loss"], "momentum": torch.zeros_like(clean)}
            rate = (gradient * ball.steepest(direction)).sum((1, 2, 3))
            eps = _column(state["gap"] / rate).nan_to_num(0).clamp(1e-7, self.eps)
        else:
            state = self._kept_if_nearest(state) if self.is_feasible_iterate(k) else state
            scale = _column(1 / _progress(state["loss"], state["gap"]).clamp(0.5, 2))
            eps = (state["eps"] * scale).clamp(max=self.eps)
            state = state | {"x": torch.lerp(clean, state["x"], eps / state["eps"])}
        lower, upper = ball.bounds(clean, eps)
        momentum = direction.add_(state["momentum"], alpha=_MOMENTUM[self.norm])
        state = state | {"eps": eps, "lower": lower, "upper": upper, "momentum": momentum}
        share = 1 - k / self.steps
        if self.band == FULL:
            state = long_step(self, state, momentum, share)
        else:
            size = eps * share * _STEP_IN_A_BAND[self.norm]
            state = towards_vertex(self, state, ball.rescaled(momentum), size, _ROUNDS)
        return make_feasible(self, state) if k + 1 == self.steps else state

    def finish(self, state: State) -> State:
        return at_best(state | {"loss": self._nearness(state)})

    def _kept_if_nearest(self, state: State) -> State:
        return keep_best(state | {"loss": self._nearness(state)}) | {"loss": state["loss"]}

    def _nearness(self, state: State) -> Tensor:
        size = self.ball.size(state["x"] - state["clean"]).flatten()
        return -_estimate(size, _progress(state["loss"], state["gap"]))


def _column(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _progress(leads: Tensor, gaps: Tensor) -> Tensor:
    """The share of a gap that is closed."""
    return (1 + leads / gaps.clamp_min(1e-30)).nan_to_num(0).clamp_min(0)


def _estimate(size: Tensor, progress: Tensor) -> Tensor:
    """How far the boundary seems, from a change of this size. It errs on the far side."""
    return (size / progress ** torch.where(progress < 1, 1.25, 0.75)).nan_to_num(
        torch.inf, torch.inf
    )


class MinNormAttack(Attack):
    """Finds the smallest change in a band, and in the pixel range, that makes the model wrong.

    The share of images whose `distance` is above ε is the robust accuracy at ε, so one attack
    gives the whole curve. Each finite distance has an image that a pass in fp32 found wrong.

    Args:
        band: The frequencies that the change may have.
        norm: "linf" or "l2".
        seed: Seeds the probes that rank the classes, together with each image.
        eps: The largest norm to try. By default 0.5 in L∞, and the whole pixel range in L2.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 4))
        >>> images = torch.rand(2, 3, 8, 8)
        >>> result = MinNormAttack("lp3", norm="l2")(model, images, model(images).argmax(1))
        >>> torch.allclose(result.distance, (result.images - images).flatten(1).norm(dim=1))
        True
    """

    method = "min_norm"
    stays_in_band = True
    default_loss = "margin"

    def __init__(
        self,
        band: Band | str = "full",
        norm: str = "linf",
        seed: int = 0,
        *,
        eps: float | None = None,
    ) -> None:
        largest = NORMS[norm_name("norm", norm)].largest_eps if eps is None else eps
        super().__init__(band, float(largest), seed=seed, norm=norm)
        # Each stage has its own count of steps.
        vars(self).update(steps=0)

    def __str__(self) -> str:
        return f"{self.method} in {self.band}, {self.norm}"

    @property
    def needs_seeds(self) -> bool:
        return True

    def largest_norm(self, images: Tensor) -> float:
        return min(self.eps, math.sqrt(images[0].numel()))

    def unmeasured(self, result: AttackResult) -> Tensor:
        """Behind a masked gradient, the change that fooled an image is not the smallest."""
        return result.masked

    def solve(self, task: Task) -> DistanceResult:
        if task.targets is not None:
            raise InputError("the min_norm attack takes no targets: any wrong class will do.")
        logits = predict(task.model, task.clean)
        top = logits.topk(2).values
        wrong = is_wrong(logits, task.labels)
        result = DistanceResult(
            images=task.clean.clone(),
            logits=logits,
            fooled_step=torch.where(wrong, 0, NEVER),
            masked=torch.zeros_like(wrong),
            clean=task.clean,
            band=self.band,
            forward_passes=torch.ones_like(task.labels),
            backward_passes=torch.zeros_like(task.labels),
            distance=torch.where(wrong, 0, torch.inf).to(task.clean),
            gap=top[:, 0] - top[:, 1],
            largest_norm=self.largest_norm(task.clean),
        )
        rows = (~wrong).nonzero()[:, 0]
        for part in task.in_parts(len(rows)):
            own = rows[part]
            search = _Search(self, task.take(own, stop_when_fooled=False), logits[own])
            search.run()
            search.write_to(result, own)
        return result


class _Search:
    """The search on images that are right. Every choice rests on one image alone."""

    def __init__(self, attack: MinNormAttack, task: Task, logits: Tensor) -> None:
        self.attack = attack
        self.task = replace(task, model=past_rounding(task))
        self.limit = attack.largest_norm(task.clean)
        self.gaps = -leads_of(logits, task.labels)
        self.estimates = torch.full_like(logits, torch.inf)
        """N×classes: how far each rival's boundary seems."""
        self.nearest, self.nearest_estimate = task.clean.clone(), self.estimates[:, 0].clone()
        """The change that came nearest to a boundary. It need not have crossed it."""
        self.images, self.logits = task.clean.clone(), logits.clone()
        self.crossed = torch.zeros_like(task.labels, dtype=torch.bool)
        """Whether `images` holds a change that fools the model."""
        self.masked = ~self.crossed
        self.forward, self.backward = torch.zeros_like(task.labels), torch.zeros_like(task.labels)

    def run(self) -> None:
        task, band = self.task, self.attack.band
        chosen = _first(self.gaps, _BY_GAP)
        if self.gaps.shape[1] > _BY_GAP + 1:
            chosen |= _first(-reach(task, band, self.logits), _BY_REACH)
            self.forward += PROBES
        self._approach(chosen, 1, for_searching(task.model, task.clean.device))
        self.nearest_estimate.fill_(torch.inf)
        for stage in SHORT_STAGES if (band, self.attack.norm) == (FULL, "l2") else LONG_STAGES:
            ranking = self._ranking()
            is_near = ranking <= stage.within * ranking.amin(1, keepdim=True)
            self._approach(is_near & _first(ranking, stage.rivals), stage.steps, task.model)
        for scale in _SCALES:
            self._enlarge(scale)
        for scale, rivals in _LARGER_BALLS:
            self._climb(scale, rivals)
        self._bisect()
        if can_check_gradient(task.model, task.clean.device):
            check = check_gradient(task, band)
            self.masked |= check.hides
            self.forward += check.forward_passes
            self.backward += check.backward_passes

    def write_to(self, result: DistanceResult, rows: Tensor) -> None:
        distance = self._sizes(self.images).flatten().where(self.crossed, torch.inf)
        result.images[rows], result.logits[rows] = self.images, self.logits
        result.fooled_step[rows] = torch.where(self.crossed, 1, NEVER)
        result.distance[rows] = distance.where(~self.masked, torch.nan)
        result.masked[rows] = self.masked
        result.forward_passes[rows] += self.forward
        result.backward_passes[rows] += self.backward

    def _approach(self, chosen: Tensor, steps: int, model: nn.Module) -> None:
        approach = Approach(self.attack.band, self.limit, steps, norm=self.attack.norm)
        for rows, rivals, found in self._attacked(approach, chosen, model):
            size = approach.ball.size(found.images - found.clean).flatten()
            leads = lead(found.logits, self.task.labels[rows], rivals)
            estimates = _estimate(size, _progress(leads, self.gaps[rows, rivals]))
            self.estimates[rows, rivals] = estimates
            self.nearest_estimate.scatter_reduce_(0, rows, estimates, "amin")
            is_nearest = estimates == self.nearest_estimate[rows]
            self.nearest[rows[is_nearest]] = found.images[is_nearest]

    def _enlarge(self, scale: float) -> None:
        if not len(rows := (~self.crossed).nonzero()[:, 0]):
            return
        bounded = Approach(self.attack.band, self.limit, norm=self.attack.norm)
        clean = self.task.clean[rows]
        lower, upper = bounded.ball.bounds(clean, self._ball(scale)[rows])
        state = {"clean": clean, "lower": lower, "upper": upper, "masked": self.masked[rows]}
        state["x"] = bounded.clip(torch.lerp(clean, self.nearest[rows], scale), state)
        self._try(rows, make_feasible(bounded, state)["x"])

    def _climb(self, scale: float, rivals: int) -> None:
        climb = Climb(self.attack.band, self.limit, _CLIMB_STEPS, norm=self.attack.norm)
        places = self._ranking().argsort(dim=1, stable=True).argsort(1)
        # Where there is no gradient in the band, no search can move the image.
        has_moved = self._sizes(self.nearest).flatten() > 0
        for place in range(rivals):
            chosen = (places == place) & (has_moved & ~self.crossed)[:, None]
            for rows, _, found in self._attacked(climb, chosen, self.task.model, self._ball(scale)):
                self._try(rows, found.images)

    def _bisect(self) -> None:
        """Shrink each change while it fools the model. That keeps it in the band and the range."""
        clean, farthest = self.task.clean, self.images.clone()
        low = self.crossed.logical_not().to(clean)
        high = torch.ones_like(low)
        for attempt in range(_BISECTIONS):
            if not len(rows := (high - low > _PRECISION * high).nonzero()[:, 0]):
                break
            # The boundary is seldom far, so the first tries stay close to the far end.
            scale = torch.maximum((low + high) / 2, high * (1 - _PRECISION * 4**attempt))[rows]
            fools = self._try(rows, torch.lerp(clean[rows], farthest[rows], _column(scale)))
            high[rows[fools]], low[rows[~fools]] = scale[fools], scale[~fools]

    def _try(self, rows: Tensor, tried: Tensor) -> Tensor:
        """Keep the tries that are allowed and fool the model in fp32, and say which they are."""
        with torch.autocast(tried.device.type, enabled=False):
            logits = predict(self.task.model, tried)
        self.forward[rows] += 1
        report = audit(self.task.clean[rows], tried, self.attack.band)
        needed = _CLEARLY * logits.nan_to_num(0, 0, 0).abs().amax(1)
        fools = margin(logits, self.task.labels[rows]).nan_to_num(torch.inf) > needed
        fools &= (report.leak < MAX_LEAK) & (report.out_of_range == 0)
        self.images[rows[fools]], self.logits[rows[fools]] = tried[fools], logits[fools]
        self.crossed[rows[fools]] = True
        return fools

    def _attacked(
        self, attack: Attack, chosen: Tensor, model: nn.Module, eps: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor, AttackResult]]:
        """Run an attack on each image and rival that is `chosen`, a batch of them at a time."""
        all_rows, all_rivals = (chosen & self.gaps.isfinite()).nonzero().T
        for part in self.task.in_parts(len(all_rows)):
            rows, rivals = all_rows[part], all_rivals[part]
            own_eps = None if eps is None else eps[rows]
            found = attack.solve(self.task.take(rows, model=model, targets=rivals, eps=own_eps))
            self.forward.index_add_(0, rows, found.forward_passes)
            self.backward.index_add_(0, rows, found.backward_passes)
            self.masked.index_fill_(0, rows[~found.masked], False)
            yield rows, rivals, found

    def _ranking(self) -> Tensor:
        """The estimates or, where no rival has come any nearer, the gaps."""
        return self.estimates.where(self.estimates.isfinite().any(1, keepdim=True), self.gaps)

    def _ball(self, scale: float) -> Tensor:
        """A budget for each image, this many times the size of its nearest change."""
        return (scale * self._sizes(self.nearest)).nan_to_num(0).clamp(max=self.limit)

    def _sizes(self, images: Tensor) -> Tensor:
        return self.attack.ball.size(images - self.task.clean)


def _first(scores: Tensor, count: int) -> Tensor:
    """N×classes: whether each score is among its row's `count` lowest."""
    return scores.argsort(dim=1, stable=True).argsort(1) < count
