"""From evidence to verdicts: the rule that every claim is judged by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from lightning_freq.paper.verdicts.effect import Effect
from lightning_freq.paper.verdicts.thresholds import (
    ERROR_RATE,
    MIN_DIFFERENCE,
    MIN_IMAGES,
    MIN_SEEDS,
)
from lightning_freq.results.statistics import holm

SUPPORTS, CONTRADICTS, CANNOT_TELL = "supports", "contradicts", "cannot tell"


@dataclass(frozen=True, eq=False)
class Evidence:
    """One comparison. The claim says that its mean score lies above the threshold."""

    subject: str
    comparison: str
    scores: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each image that was measured and a column for each seed. NaN is left out."""
    threshold: float = MIN_DIFFERENCE
    detail: str = ""
    flaw: str = ""
    """Why no number of images would make it a fair test."""
    flattery: str = ""
    """Why it favours the claim, so that it can only contradict it."""
    is_about_training: bool = False
    ceiling: float = 1.0

    @cached_property
    def effect(self) -> Effect:
        return Effect.of(self.scores, self.threshold)

    @property
    def obstacle(self) -> str:
        """Why it is not tested at all."""
        if self.flaw:
            return self.flaw
        if self.is_about_training and self.effect.seeds < MIN_SEEDS:
            return "One seed does not show how much trainings differ. Add study.seeds=0,1,2."
        if (images := self.effect.images) < MIN_IMAGES:
            needed = _rounded_up(MIN_IMAGES * len(self.scores) / max(images, 1))
            return (
                f"Only {images} of {len(self.scores):,} images qualify, and a test takes "
                f"{MIN_IMAGES}. Measure {max(needed, MIN_IMAGES):,} or more."
            )
        return ""


def not_measured(subject: str, comparison: str, runs: str) -> Evidence:
    flaw = f"Its control was not measured. That takes the study's {runs}."
    return Evidence(subject, comparison, flaw=flaw)


class Judgement(NamedTuple):
    evidence: Evidence
    verdict: str
    p_value: float
    """After Holm's correction."""
    reason: str
    """Why it cannot tell, and what would."""


def judge(family: Sequence[Evidence]) -> list[Judgement]:
    """Each comparison's verdict, with Holm's correction over all that can be tested."""
    tested = [one for one in family if not one.obstacle]
    p_values = dict(zip(tested, holm([one.effect.p_value for one in tested]), strict=True))
    return [
        _judged(one, p_values[one], ERROR_RATE / len(tested))
        if one in p_values
        else Judgement(one, CANNOT_TELL, math.nan, one.obstacle)
        for one in family
    ]


def overall(judgements: Sequence[Judgement]) -> str:
    """A claim falls with any of its comparisons, and stands only with all of them."""
    verdicts = {one.verdict for one in judgements}
    return next(word for word in (CONTRADICTS, CANNOT_TELL, SUPPORTS) if word in verdicts)


def _judged(evidence: Evidence, p_value: float, strictest_alpha: float) -> Judgement:
    is_above = evidence.effect.excess > 0
    if is_above and evidence.flattery:
        return Judgement(evidence, CANNOT_TELL, p_value, evidence.flattery)
    if p_value < ERROR_RATE:
        return Judgement(evidence, SUPPORTS if is_above else CONTRADICTS, p_value, "")
    return Judgement(evidence, CANNOT_TELL, p_value, _what_would_tell(evidence, strictest_alpha))


def _what_would_tell(evidence: Evidence, alpha: float) -> str:
    effect = evidence.effect
    if (enough := effect.enough(alpha)) is None:
        return "It is too near the threshold, or too variable, for more images or seeds to tell."
    images, seeds = enough
    needs = []
    if images > effect.images:
        needs.append(f"{_rounded_up(images * len(evidence.scores) / effect.images):,} images")
    if seeds > effect.seeds:
        needs.append(f"{seeds} seeds")
    return f"About {' and '.join(needs)} would tell."


def _rounded_up(count: float) -> int:
    """To two figures, since it is only a forecast."""
    unit = 10 ** max(0, len(str(int(count))) - 2)
    return int(math.ceil(count / unit) * unit)
