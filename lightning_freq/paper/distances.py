"""Compares two sides by their images' distances from failing, which need no choice of ε."""

from dataclasses import replace

from lightning_freq.paper.claims import CONTROLLED, UNCONTROLLED, Row
from lightning_freq.paper.equal_accuracy import Side
from lightning_freq.paper.outcomes import only_guesses
from lightning_freq.results.distances import distances_of, ratios
from lightning_freq.results.keys import NORMS

BY_DISTANCE = (
    "A ratio of distances is the median over the images that both sides get right, and above 1 "
    "the first-named side is further from failing. A distance grows with the clean gap between "
    "the top two logits, so that ratio is given beside it."
)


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
