"""Claim 1: what a model can learn from one ring, beside what it learns from everything."""

import math
from collections.abc import Iterator, Sequence

import torch

from lightning_freq.paper.verdicts.claim import Claim
from lightning_freq.paper.verdicts.evidence import Evidence
from lightning_freq.paper.verdicts.outcomes import mean, right_through, skill
from lightning_freq.paper.verdicts.thresholds import (
    MANY_CLASSES,
    MIN_SHARE,
    STRONG_BASELINE,
    STRONG_BASELINE_OF_MANY,
)
from lightning_freq.report.page import Figure
from lightning_freq.results.result import Result
from lightning_freq.spectral import Band
from lightning_freq.spectral.masks import EqualRing, Ring

_CLAIM = Claim(
    "1",
    "Claim 1. Every band carries similar information",
    "A model retrained on one ring, beside the standard one, trained on everything. A lead is "
    "top-1 minus the share of the largest class. Support takes a strong standard model, and rings "
    "that cover every radius up to the end of the axes. In the paper, on ImageNet, every ring of "
    "width 15 in [0, 120] gives over 50%, against about 73%.",
)


def every_band_is_informative(runs: Sequence[Result]) -> Iterator[Figure]:
    standard = next((run for run in runs if run.info.band == "full"), None)
    if standard is None:
        return iter(())
    rings = [run for run in runs if is_ring(run)]
    flaw = skill(standard, "full").flaw("The standard model")
    flattery = " ".join(filter(None, [_weak_baseline(standard), _gaps(rings, standard.info.size)]))
    return _CLAIM.figures(_share_of_the_lead(run, standard, flaw, flattery) for run in rings)


def is_ring(run: Result) -> bool:
    """Whether it was trained on a ring. One that holds only corners is no part of the claim."""
    band = Band.parse(run.info.band)
    is_round = isinstance(band, EqualRing) or (isinstance(band, Ring) and band.kind == "bp")
    return is_round and band.overlaps(_disc(run.info.size), *run.info.size)


def _disc(size: tuple[int, int]) -> Band:
    return Ring("lp", high=min(size) / 2)


def _share_of_the_lead(run: Result, standard: Result, flaw: str, flattery: str) -> Evidence:
    ours, theirs = right_through(run, run.info.band), right_through(standard, "full")
    ours, theirs = ours + 0 * theirs, theirs + 0 * ours
    chance = standard.labels.value_counts(normalize=True).max()
    lead = mean(theirs) - chance
    if not lead > 0:
        flaw, lead = flaw or "The standard model has no lead on chance.", math.nan
    # A ratio is above its threshold just when this difference is, and its mean is the ratio.
    surplus = (ours - chance) - MIN_SHARE * (theirs - chance)
    return Evidence(
        run.name,
        "its lead, as a share of the standard model's",
        MIN_SHARE + surplus / lead,
        MIN_SHARE,
        detail=f"{mean(ours):.1%} against {mean(theirs):.1%}.",
        flaw=flaw,
        flattery=flattery,
        is_about_training=True,
        ceiling=math.inf,
    )


def _weak_baseline(standard: Result) -> str:
    has_many = standard.labels.nunique() >= MANY_CLASSES
    needed = STRONG_BASELINE_OF_MANY if has_many else STRONG_BASELINE
    if mean(right_through(standard, "full")) >= needed:
        return ""
    return f"Under a standard model below {needed:.0%}, all bands may look alike."


def _gaps(rings: Sequence[Result], size: tuple[int, int]) -> str:
    disc = _disc(size).mask(*size)
    covered = torch.zeros_like(disc)
    for run in rings:
        covered |= Band.parse(run.info.band).mask(*size)
    if not (missing := int((disc & ~covered).sum())):
        return ""
    return f"No ring holds {missing:,} of the {int(disc.sum()):,} bins within the axes' reach."
