"""Compares two classifiers under attack: at equal clean accuracy, or by distances from failing.

The less accurate of two classifiers lies nearer its boundary, even on the images that both get
right, so an attack that takes as much from both breaks it more often. The more accurate one is
therefore handicapped: its answer counts only while its margin is above a cut-off, which is set so
that both get equally many clean images right. The scale of either's logits plays no part.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_freq.paper.claims import (
    CONTROLLED,
    PLACEBO,
    UNCONTROLLED,
    Row,
    clean_column,
    has_column,
    mean,
    only_guesses,
    right_through,
)
from lightning_freq.results.distances import distances_of, ratios
from lightning_freq.results.keys import ATTACK, NORMS, THREAT, Key, budget_name, keys_of
from lightning_freq.results.run import Run

AT_EQUAL_ACCURACY = (
    "The less accurate side lies nearer its boundary, which alone makes it easier to break. So the "
    "other side counts as right only while its margin is above a cut-off, set to make the two "
    "equally accurate on clean images. The placebo is the difference that the cut-off alone makes. "
    "The budget is the one at which the two sides together lose nearest to half of their images."
)
BY_DISTANCE = (
    "A ratio of distances is the median over the images that both sides get right, and above 1 "
    "the first-named side is further from failing. A distance grows with the clean gap between "
    "the top two logits, so that ratio is given beside it."
)


class Side(NamedTuple):
    """A model that sees one band, under the attacks of every budget in another."""

    run: Run
    band: str
    attack_band: str
    placement: str

    def attacks(self) -> dict[tuple[float, str], Key]:
        """The strongest attack for each ε and norm."""
        keys = keys_of(self.run.strongest.dropna(subset="top1"))
        return {
            (key.eps, key.norm): key
            for key in keys
            if (key.band, key.attack_band, key.placement) == self[1:]
        }


class Scores(NamedTuple):
    """One side's outcomes or margins, on clean images and under one attack."""

    clean: pd.DataFrame
    attacked: pd.DataFrame


def compared(row: Row, first: Side, second: Side) -> tuple[list[Row], Key | None]:
    """Rows for the second side's top-1 under attack minus the first's, and the attack they take."""
    ours, theirs = first.attacks(), second.attacks()
    budgets = [budget for budget in ours if budget in theirs]
    if not budgets:
        return [row.withheld("No attack gave a figure for both sides.")], None
    if reason := only_guesses(first.run, first.band) or only_guesses(second.run, second.band):
        return [row.withheld(reason)], None
    has_margins = has_column(first.run, "margin") and has_column(second.run, "margin")
    plain, matched = {}, {}
    for budget in budgets:
        sides = (first, ours[budget]), (second, theirs[budget])
        plain[budget] = _on_shared_images(*(_outcomes(*side) for side in sides))
        matched[budget] = plain[budget]
        if has_margins:
            matched[budget] = _handicapped(*_on_shared_images(*(_margins(*side) for side in sides)))
    budget = min(budgets, key=lambda one: abs(_survival(*matched[one]) - 0.5))
    attack, survival = ours[budget], _survival(*matched[budget])
    if math.isclose(survival, 0, abs_tol=1e-9):
        return [row.withheld("Every image falls on both sides. Add a smaller attack.eps.")], None
    if math.isclose(survival, 1):
        return [row.withheld("Every image survives on both sides. Add a larger attack.eps.")], None
    (before, after), (first_matched, second_matched) = plain[budget], matched[budget]
    levels = (
        f"Under {attack.attack} at {budget_name(*budget)}, {mean(after.attacked):.1%} against "
        f"{mean(before.attacked):.1%}. Clean, {mean(after.clean):.1%} against "
        f"{mean(before.clean):.1%}."
    )
    uncontrolled = replace(row, kind=UNCONTROLLED).difference(before.attacked, after.attacked)
    if not has_margins:
        missing = row.withheld("These records hold no margins. Run the study in a new folder.")
        return [missing, uncontrolled.noting(levels)], attack
    controlled = row.difference(first_matched.attacked, second_matched.attacked)
    placebo = replace(row, kind=PLACEBO).difference(
        before.attacked - first_matched.attacked, after.attacked - second_matched.attacked
    )
    equal = f"At {mean(first_matched.clean):.1%} clean on both sides, and {budget_name(*budget)}."
    return [controlled.noting(equal), uncontrolled.noting(levels), placebo], attack


def _outcomes(side: Side, key: Key) -> Scores:
    return Scores(right_through(side.run, side.band), side.run.correct(key))


def _margins(side: Side, key: Key) -> Scores:
    def least(run: Run) -> pd.Series:
        threat = {name: getattr(key, name) for name in THREAT}
        records = run.select(["margin"], family=ATTACK, attack=list(run.info.bounded), **threat)
        # An output with NaN counts as wrong.
        return records["margin"].fillna(-np.inf).groupby(level=0).min()

    clean = clean_column(side.run, side.band, "margin").fillna(-np.inf)
    # A seed whose gradients were masked has margins, and no outcomes.
    measured = side.run.correct(key).columns
    return Scores(clean, pd.DataFrame({seed: least(side.run.seeds[seed]) for seed in measured}))


def _on_shared_images(first: Scores, second: Scores) -> tuple[Scores, Scores]:
    """With only the seeds that both sides have, and the images that both attacked under each."""
    seeds = first.attacked.columns.intersection(second.attacked.columns)
    images = (first.attacked[seeds].dropna().index).intersection(
        second.attacked[seeds].dropna().index
    )
    ours, theirs = (Scores(*(part.loc[images, seeds] for part in side)) for side in (first, second))
    return ours, theirs


def _handicapped(first: Scores, second: Scores) -> tuple[Scores, Scores]:
    """From both sides' margins, their outcomes with equally many clean images right."""
    counts = np.minimum((first.clean > 0).sum(), (second.clean > 0).sum())
    ours, theirs = (_cut_off(side.clean, counts) for side in (first, second))
    ours_right, theirs_right = (first.clean > ours) * 1.0, (second.clean > theirs) * 1.0
    # The cut-off comes from these very images, and its error moves accuracy under attack too. This
    # term has a mean of 0, and brings that error into the interval (the delta method).
    surplus = ours_right - theirs_right
    return (
        Scores(ours_right, _above(first, ours) - _slope(first, ours, counts) * surplus),
        Scores(theirs_right, _above(second, theirs) + _slope(second, theirs, counts) * surplus),
    )


def _cut_off(margins: pd.DataFrame, counts: pd.Series) -> pd.Series:
    """For each seed, the least cut-off of 0 or more that leaves its count of margins above it."""
    ranks = margins.rank(method="first", ascending=False)
    return margins.where(ranks > counts).max().fillna(0).clip(lower=0)


def _above(margins: Scores, cut_off: pd.Series) -> pd.DataFrame:
    return ((margins.clean > cut_off) & (margins.attacked > cut_off)) * 1.0


def _slope(margins: Scores, cut_off: pd.Series, counts: pd.Series) -> pd.Series:
    """The attacked images that a higher cut-off costs for each clean one, or 0 with no handicap."""
    window = np.sqrt(counts)
    lower, higher = (_cut_off(margins.clean, counts + sign * window) for sign in (1, -1))
    attacked = _above(margins, lower).sum() - _above(margins, higher).sum()
    clean = (margins.clean > lower).sum() - (margins.clean > higher).sum()
    return (attacked / clean.clip(lower=1)).where(cut_off > 0, 0.0)


def _survival(first: Scores, second: Scores) -> float:
    """The share of both sides' right answers that the attack leaves."""
    clean = mean(first.clean + second.clean)
    return mean(first.attacked + second.attacked) / clean if clean else 0.0


def by_distance(row: Row, first: Side, second: Side) -> list[Row]:
    """A row for the second side's distance over the first's, if both were measured."""
    keys = [
        side.run.key(side.band, "min_norm", attack_band=side.attack_band, placement=side.placement)
        for side in (first, second)
    ]
    ours, theirs = keys
    if ours is None or theirs is None:
        return []
    is_one_input = first.run is second.run and first.band == second.band
    row = replace(
        row,
        kind=CONTROLLED if is_one_input else UNCONTROLLED,
        statistic=f"{row.statistic}, as a ratio of distances in {NORMS[ours.norm]}",
    )
    if reason := only_guesses(first.run, first.band) or only_guesses(second.run, second.band):
        return [row.withheld(reason)]
    found = ratios(distances_of(first.run, ours), distances_of(second.run, theirs))
    if found.empty or is_one_input:
        return [row.median_ratio(found)]
    gaps = second.run.per_image(theirs, "gap") / first.run.per_image(ours, "gap")
    gap = gaps.where(found.notna()).stack().median()
    return [row.median_ratio(found).noting(f"The clean gap is {gap:.2f} times as large.")]
