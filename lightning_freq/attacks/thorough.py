"""The thorough attack: a cascade that takes the worst case for each image.

A rival's *progress* is the share of its gap (see `losses.py`) which the best attack so far has
closed: at 1 the model is fooled. Neither order nor progress changes when the logits are scaled or
shifted.
"""

import zlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.black_box import BlackBoxAttack, FourierZOO, Square
from lightning_freq.attacks.checks import EOTModel, audit
from lightning_freq.attacks.forward import for_searching, predict
from lightning_freq.attacks.losses import PROBES, is_wrong, lead, leads_of, margin, reach
from lightning_freq.attacks.masking import (
    can_check_gradient,
    check_gradient,
    past_rounding,
)
from lightning_freq.attacks.pgd import StrictPGD
from lightning_freq.attacks.projection import MAX_LEAK, long_step, make_feasible
from lightning_freq.attacks.state import NEVER, AttackResult, State, Task, at_best, keep_best
from lightning_freq.errors import InputError
from lightning_freq.spectral import FULL, Band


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
SURVEY = GradientStage("survey", steps=4, rivals=9)
WIDEN = GradientStage("widen", steps=2, rivals=64, least_progress=0.55)
"""For the other rivals of a model with many classes, by the progress that `reach` expects."""

LONG_STAGES = (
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
        state = keep_best(state) if self.is_feasible_iterate(k) else state
        momentum = self.ball.rescaled(gradient).add_(state["momentum"], alpha=_MOMENTUM[self.norm])
        state = long_step(self, state | {"momentum": momentum}, momentum, 1 - k / self.steps)
        return make_feasible(self, state) if k + 1 == self.steps else state

    def finish(self, state: State) -> State:
        return at_best(state)


# Progress that rounding could explain, and a lead in progress that chance could not.
_NO_PROGRESS, _CLEAR_LEAD = 1e-3, 0.1


class ThoroughAttack(Attack):
    """Cheap stages first, each on the images that are left, and black-box stages last.

    Its images are in the band, the budget and the pixel range at once. Each image leaves with the
    first stage that fools it, and `fooled_step` counts stages. A robust image comes back as close
    to fooled as any stage got it.

    Args:
        band: The frequencies that the perturbation may have.
        eps: The budget in `norm`, on the pixel scale of [0, 1].
        norm: "linf" or "l2".
        seed: Seeds the restarts and the black-box stages, together with each image.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 4))
        >>> images = torch.rand(2, 3, 8, 8)
        >>> result = ThoroughAttack("lp3", eps=0.5)(model, images, model(images).argmax(1))
        >>> bool(result.robust.sum() == result.stage.count(""))
        True
    """

    method = "thorough"
    stays_in_band = True
    default_loss = "margin"

    def __init__(
        self, band: Band | str = "full", eps: float = 1 / 255, norm: str = "linf", seed: int = 0
    ) -> None:
        super().__init__(band, eps, seed=seed, norm=norm)
        # Each stage has its own count of steps.
        vars(self).update(steps=0)

    @property
    def needs_seeds(self) -> bool:
        return True

    def solve(self, task: Task) -> AttackResult:
        if task.targets is not None:
            raise InputError(
                "the thorough attack takes no targets: it tries the wrong classes itself. "
                "To aim for one class, use APGD or StrictPGD."
            )
        cascade = _Cascade(self, task)
        if self.eps > 0:
            cascade.climb(FIRST_STAGE)
            cascade.run_strict()
            cascade.climb(SURVEY)
            cascade.widen()
            for stage in LONG_STAGES:
                cascade.climb(stage)
            cascade.check_gradients()
            cascade.search_without_gradients()
        return cascade.result()


class _Cascade:
    """What is known of each image. Every choice rests on that image alone, never on its batch."""

    def __init__(self, attack: ThoroughAttack, task: Task) -> None:
        self.attack, self.clean, self.labels = attack, task.clean, task.labels
        self.model, self.is_random = task.model, isinstance(task.model, EOTModel)
        self.task = replace(task, model=past_rounding(task))
        self.images, self.logits = task.clean.clone(), predict(self.model, task.clean)
        self.gaps = -leads_of(self.logits, self.labels)
        self.clean_logits, self.leads = self.logits.clone(), -self.gaps
        self.tried = torch.zeros_like(self.gaps, dtype=torch.bool)
        self.fooled_step = torch.where(is_wrong(self.logits, self.labels), 0, NEVER)
        # An image is masked until a gradient stage works on it, and again if queries do better.
        self.masked = self._standing() & (attack.eps > 0)
        self.hides = torch.zeros_like(self.masked)
        """Whether the gradient lacks a part of the model."""
        self.stages = ["clean"]
        self.forward, self.backward = torch.ones_like(self.labels), torch.zeros_like(self.labels)

    def climb(self, stage: GradientStage, expected: Tensor | None = None) -> None:
        """Rivals are ranked by their `expected` progress, or else by what they have made."""
        if expected is None:
            expected = self.leads if stage.least_progress is None else self._progress(self.leads)
        # A class whose logit the model fixes at −∞ is no rival.
        expected = expected.masked_fill(~self.leads.isfinite(), -torch.inf)
        closest = expected.argsort(dim=1, descending=True, stable=True)[:, : stage.rivals]
        expected = expected.gather(1, closest)
        chosen = self._standing()[:, None] & expected.isfinite()
        if stage.least_progress is not None:
            hopeful = expected >= stage.least_progress
            hopeful[:, 0] |= stage.tries_closest
            chosen &= hopeful
        rows, places = chosen.nonzero().T.repeat_interleave(max(stage.restarts, 1), 1).contiguous()
        band, eps, norm = self.attack.band, self.attack.eps, self.attack.norm
        climb = Climb(band, eps, stage.steps, random_start=stage.restarts > 0, norm=norm)
        model = self.task.model
        if stage not in LONG_STAGES:
            model = for_searching(model, self.clean.device)
        self.tried[rows, closest[rows, places]] = True
        self._run(stage.name, climb, model, rows, closest[rows, places])

    def widen(self) -> None:
        """Try the rivals whose gradient in the band makes up for a larger gap."""
        rows = self._standing().nonzero()[:, 0]
        if self.gaps.shape[1] <= SURVEY.rivals + 1 or not len(rows):
            return
        task = self.task.take(rows, model=self.model)
        reaches = reach(task, self.attack.band, self.clean_logits[rows])
        self.forward[rows] += PROBES
        # The rivals that were surveyed tell how much progress a given reach makes.
        tried, expected = self.tried[rows], torch.full_like(self.leads, -torch.inf)
        progress = self._progress(self.leads)[rows]
        factor = (progress * tried).sum(1, True) / (reaches * tried).sum(1, True)
        expected[rows] = (factor * reaches).nan_to_num(0).masked_fill(tried, -torch.inf)
        self.climb(WIDEN, expected)

    def check_gradients(self) -> None:
        rows = self._standing().nonzero()[:, 0]
        if can_check_gradient(self.model, self.clean.device):
            for part in self.task.in_parts(len(rows)):
                own = rows[part]
                check = check_gradient(self.task.take(own), self.attack.band)
                self.hides[own] = check.hides
                self.forward[own] += check.forward_passes
                self.backward[own] += check.backward_passes

    def run_strict(self) -> None:
        """With its defaults, so that the cascade is never the weaker of the two."""
        strict = StrictPGD(self.attack.band, self.attack.eps, norm=self.attack.norm)
        self._run("strict", strict, self.model, self._standing().nonzero()[:, 0])

    def search_without_gradients(self) -> None:
        if self.is_random:
            # A search that keeps whichever query looks best would only collect lucky draws.
            return
        by_gradients = self._progress(self.leads).amax(1)
        self.leads = -self.gaps
        for stage in QUERY_STAGES:
            for search in self._searches(stage):
                chosen = self._standing()
                if stage.least_share is not None:
                    by_queries = self._progress(self.leads).amax(1)
                    # Where nothing has moved, a short search is still worth it, but no long one.
                    slack = _NO_PROGRESS if stage is QUERY_STAGES[-1] else -_NO_PROGRESS
                    chosen &= by_queries >= stage.least_share * by_gradients + slack
                self._run(search.method, search, self.model, chosen.nonzero()[:, 0])
        by_queries = self._progress(self.leads).amax(1).clamp(max=1)
        self.masked |= by_queries > by_gradients + _CLEAR_LEAD

    def result(self) -> AttackResult:
        return AttackResult(
            images=self.images,
            logits=self.logits,
            fooled_step=self.fooled_step,
            masked=self.masked | self.hides,
            clean=self.clean,
            band=self.attack.band,
            forward_passes=self.forward,
            backward_passes=self.backward,
            stage=["" if k == NEVER else self.stages[k] for k in self.fooled_step.tolist()],
        )

    def _searches(self, stage: QueryStage) -> list[Attack]:
        attack = self.attack
        methods: list[type[BlackBoxAttack]] = [FourierZOO]
        if attack.band == FULL:
            methods = [Square, FourierZOO] if stage is QUERY_STAGES[-1] else [Square]
        return [
            method(attack.band, attack.eps, stage.queries, attack.seed, norm=attack.norm)
            for method in methods
        ]

    def _standing(self) -> Tensor:
        return self.fooled_step == NEVER

    def _progress(self, leads: Tensor) -> Tensor:
        """N×classes. The label's own column, and any class that the model rules out, hold 0."""
        return (1 + leads / self.gaps.clamp_min(1e-30)).nan_to_num(0)

    def _run(
        self, name: str, stage: Attack, model: nn.Module, rows: Tensor, rivals: Tensor | None = None
    ) -> None:
        """Attack the images at `rows`. These are sorted, and repeat for each rival and restart."""
        self.stages.append(name)
        tries = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        seeds = [
            zlib.crc32(f"{self.task.seeds[row]} {name} {number}".encode())
            for row, number in zip(rows.tolist(), tries.tolist(), strict=True)
        ]
        for part in self.task.in_parts(len(rows)):
            task = self.task.take(
                rows[part],
                model=model,
                seeds=seeds[part],
                targets=None if rivals is None else rivals[part],
                # A climb is short, and by going on it leaves no image on the very boundary.
                stop_when_fooled=rivals is None and not self.is_random,
            )
            found = stage.solve(task)
            if model not in (self.model, self.task.model):
                found = replace(found, logits=predict(self.model, found.images))
                found.forward_passes.add_(1)
            self._note(rows[part], found)
            if stage.uses_gradient:
                self.masked.index_fill_(0, rows[part][~found.masked], False)
        self._confirm(rows.unique())

    def _note(self, rows: Tensor, found: AttackResult) -> None:
        """Keep each image's strongest try, if an audit finds that it kept all three promises."""
        self.forward.index_add_(0, rows, found.forward_passes)
        self.backward.index_add_(0, rows, found.backward_passes)
        labels, report = self.labels[rows], audit(found.clean, found.images, self.attack.band)
        # Adding δ to a pixel and taking the pixel away again rounds δ.
        within_eps = getattr(report, self.attack.norm) <= self.attack.eps * (1 + 1e-4) + 1e-7
        allowed = within_eps & (report.leak < MAX_LEAK) & (report.out_of_range == 0)
        leads = leads_of(found.logits, labels).masked_fill(~allowed[:, None], -torch.inf)
        self.leads = self.leads.scatter_reduce(0, rows[:, None].expand_as(leads), leads, "amax")
        strength = _strength(found.logits, labels).masked_fill(~allowed, -torch.inf)
        order = strength.argsort(descending=True, stable=True)
        order = order[rows[order].argsort(stable=True)]
        best = order[torch.searchsorted(rows, rows.unique())]
        best = best[strength[best] > _strength(self.logits, self.labels)[rows[best]]]
        self.images[rows[best]], self.logits[rows[best]] = found.images[best], found.logits[best]

    def _confirm(self, rows: Tensor) -> None:
        """An image counts as fooled only if a forward pass of its own agrees."""
        rows = rows[is_wrong(self.logits[rows], self.labels[rows])]
        if len(rows):
            self.logits[rows] = predict(self.model, self.images[rows])
            self.forward[rows] += 1
            confirmed = rows[is_wrong(self.logits[rows], self.labels[rows])]
            self.fooled_step[confirmed] = len(self.stages) - 1


def _strength(logits: Tensor, labels: Tensor) -> Tensor:
    """The margin. An output with NaN counts as wrong, here as in every other result."""
    return margin(logits, labels).nan_to_num(torch.inf)
