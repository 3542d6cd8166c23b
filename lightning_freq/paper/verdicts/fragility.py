"""Which of two things an attack breaks sooner: claim 4, the rings, and retrained models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from lightning_freq.paper.verdicts.claim import Claim
from lightning_freq.paper.verdicts.evidence import Evidence, not_measured
from lightning_freq.paper.verdicts.outcomes import mean, named, names, right, right_through, skill
from lightning_freq.paper.verdicts.thresholds import FLOOR
from lightning_freq.report.page import Figure
from lightning_freq.results.keys import budget_name, keys_of, sorted_bands
from lightning_freq.results.result import Result
from lightning_freq.spectral import Band
from lightning_freq.spectral.masks import EqualRing, RandomMask

_BUDGET = (
    "The value is the difference in the share that survives, at the budget where the two sides "
    "together are nearest to one half."
)
_LOW_FEATURES = Claim(
    "4",
    "Claim 4. Low-frequency features are more robust",
    "The model with and without a low-pass filter, on images that are right both ways. Each is "
    "attacked by an attacker who knows the filter: once within the same L∞, and once with the "
    f"same energy (L2), none of which the filter then discards. {_BUDGET}",
)
_RINGS = Claim(
    "rings",
    "F-PGD-L harms more in the lowest ring than elsewhere",
    "The rings and the random mask hold equally many bins. As in the paper, only images that the "
    f"model gets right from their low frequencies count. {_BUDGET}",
)
_RETRAINED = Claim(
    "retrained",
    "A model retrained on a band is less robust in it than the standard one",
    "Both models are attacked inside the band. Only images that both get right count, so a gap "
    f"in clean accuracy plays no part. {_BUDGET}",
)


class _Budget(NamedTuple):
    attack: str
    eps: float
    norm: str


_Survival = dict[_Budget, pd.DataFrame]


def low_frequencies_are_more_robust(
    views: Sequence[Result], adaptive: Sequence[Result], energy: Sequence[Result]
) -> Iterator[Figure]:
    controls = {"adaptive": ("same L∞", adaptive), "energy": ("same energy", energy)}
    return _LOW_FEATURES.figures(
        one
        for name in names(views, adaptive, energy)
        for group, (matched, runs) in controls.items()
        for one in _filtered_against_unfiltered(name, named(runs, name), matched, group)
    )


def the_lowest_ring_harms_most(
    attacked: Sequence[Result], rings: Sequence[Result], adaptive: Sequence[Result]
) -> Iterator[Figure]:
    return _RINGS.figures(
        one
        for name in names(attacked, rings)
        for one in _against_the_lowest_ring(name, named(rings, name), named(adaptive, name))
    )


def retrained_models_are_less_robust(
    attacked: Sequence[Result], budgets: Sequence[Result]
) -> Iterator[Figure]:
    standard = next((run for run in budgets if run.info.band == "full"), None)
    retrained = [run for run in (*attacked, *budgets) if run.info.band != "full"]
    return _RETRAINED.figures(
        _against_the_standard(name, named(budgets, name), standard) for name in names(retrained)
    )


def _filtered_against_unfiltered(
    name: str, run: Result | None, matched: str, group: str
) -> Iterator[Evidence]:
    if run is None or not (bands := _low_bands(run)):
        yield not_measured(name, f"filtered − unfiltered, {matched}", f"`{group}` runs")
        return
    for low in bands:
        sturdy, frail = (
            _survival(run, run.strongest, b, "full", "adaptive") for b in (low, "full")
        )
        both = right_through(run, low) * right_through(run, "full")
        evidence = _contest(name, f"{low} − unfiltered, {matched}", sturdy, frail, both)
        # A model that sees nothing cannot be moved, and keeps whichever class it always names.
        yield replace(evidence, flaw=skill(run, low).flaw(low) or evidence.flaw)


def _against_the_lowest_ring(
    name: str, run: Result | None, filtered: Result | None
) -> Iterator[Evidence]:
    attacks = None if run is None else run.attacked[run.attacked["attack"] == "fpgd_l"]
    bands = [] if attacks is None else sorted_bands(attacks["attack_band"])
    lowest, *others = bands or [""]
    if run is None or attacks is None or filtered is None or not (others and _low_bands(filtered)):
        yield not_measured(name, "rings of equally many bins", "`rings` and `adaptive` runs")
        return
    low = _low_bands(filtered)[0]
    both = right_through(filtered, low) * right_through(run, "full")
    flaw = skill(filtered, low).flaw(low)
    if not _are_all_equal_rings(bands):
        flaw = "study.rings must hold all rings of equally many bins, such as ring1:8of8."
    frail = _survival(run, attacks, "full", lowest, "filter_first")
    for other in others:
        sturdy = _survival(run, attacks, "full", other, "filter_first")
        evidence = _contest(name, f"attacked in {other} − in {lowest}", sturdy, frail, both)
        yield replace(evidence, flaw=flaw or evidence.flaw)


def _are_all_equal_rings(listed: Sequence[str]) -> bool:
    bands = list(map(Band.parse, listed))
    if not isinstance(lowest := bands[0], EqualRing):
        return False
    rings = {EqualRing(place, lowest.parts) for place in range(1, lowest.parts + 1)}
    shuffled = {band for band in bands if isinstance(band, RandomMask) and band.band in rings}
    return set(bands) - shuffled == rings


def _against_the_standard(name: str, run: Result | None, standard: Result | None) -> Evidence:
    comparison = "standard − retrained"
    if run is None or standard is None:
        return not_measured(name, comparison, "`budgets` runs, with that of `full`")
    band = run.info.band
    sturdy, frail = (
        _survival(one, one.strongest, one.info.band, band, "filter_first")
        for one in (standard, run)
    )
    both = right_through(standard, "full") * right_through(run, band)
    evidence = _contest(name, comparison, sturdy, frail, both)
    flaw = skill(standard, "full").flaw("The standard model") or skill(run, band).flaw("The model")
    return replace(evidence, flaw=flaw or evidence.flaw, is_about_training=True)


def _low_bands(run: Result) -> list[str]:
    return [band for band in run.clean["band"] if band not in ("full", run.info.band)]


def _survival(
    run: Result, rows: pd.DataFrame, band: str, attack_band: str, placement: str
) -> _Survival:
    return {
        _Budget(key.attack, key.eps, key.norm): right(run, key)
        for key in keys_of(rows)
        if (key.band, key.attack_band, key.placement) == (band, attack_band, placement)
    }


def _contest(
    subject: str, comparison: str, sturdy: _Survival, frail: _Survival, both_right: pd.DataFrame
) -> Evidence:
    """The choice of budget treats both sides alike, so it favours neither."""
    pairs = {}
    for budget in (budget for budget in sturdy if budget in frail):
        attacked = (sturdy[budget] + frail[budget]).dropna(how="all")
        counts = attacked.notna() & (both_right.reindex_like(attacked) == 1)
        pairs[budget] = [
            side[budget].reindex_like(counts).where(counts) for side in (sturdy, frail)
        ]
    if not pairs:
        flaw = "The two sides were not measured under the same attack."
        return Evidence(subject, comparison, flaw=flaw)
    survival = {budget: mean(first + second) / 2 for budget, (first, second) in pairs.items()}
    budget = min(survival, key=lambda one: abs(survival[one] - 0.5))
    first, second = pairs[budget]
    if first.isna().all(axis=None):
        return Evidence(subject, comparison, first)
    flaw = ""
    if not FLOOR <= survival[budget] <= 1 - FLOOR:
        fate, remedy = ("falls", "smaller") if survival[budget] < FLOOR else ("survives", "larger")
        flaw = f"Nearly every image {fate} on both sides. Add a {remedy} attack.eps."
    detail = (
        f"{mean(first):.1%} against {mean(second):.1%} survive {budget.attack} at "
        f"{budget_name(budget.eps, budget.norm)}."
    )
    return Evidence(subject, comparison, first - second, detail=detail, flaw=flaw)
