"""Claim 3: which half decides when an image's low and high frequencies name different classes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_freq.paper.claims import (
    CONTROLLED,
    PAPERS,
    PLACEBO,
    UNCONTROLLED,
    Row,
    claim,
    clean_column,
    named,
    names,
    only_guesses,
    papers_low_band,
    right_through,
)
from lightning_freq.report.page import Figure
from lightning_freq.results.keys import CLEAN, sorted_bands
from lightning_freq.results.run import Run
from lightning_freq.results.statistics import Estimate
from lightning_freq.spectral import Band

_BLANK = "lp1"
_LEAD = "the high half's wins − the low half's"
_CROSSING = "the radius at which the winner changes"


def draw(swept: Sequence[Run], controls: Sequence[Run], hybrids: Sequence[Run]) -> Iterator[Figure]:
    rows = [_changed_predictions(run, PAPERS, papers_low_band(run)) for run in swept]
    rows += [_changed_predictions(run, PLACEBO, _BLANK) for run in controls]
    for name in names(swept, controls, hybrids):
        rows += _conflicts(name, named(controls, name), named(hybrids, name))
    return claim(
        "3",
        "Claim 3. High frequencies win conflicts",
        "The paper looks at the images whose prediction a low-pass filter changes. That never asks "
        f"what the high frequencies say, so the placebo {_BLANK}, a blank image, scores too. A "
        "hybrid has the low frequencies of one image and the high ones of another, and is a "
        "conflict if the model names each half's class from that half alone. A half may be right "
        "by luck, so the controlled rows take out the lucky halves, which fare as the wrong ones "
        "do. The winner depends on the cut-off, so cut-offs are never pooled.",
        rows,
        [*swept, *controls, *hybrids],
    )


def _changed_predictions(run: Run, kind: str, band: str) -> Row:
    row = Row(run.name, kind, "unfiltered − filtered top-1, where the prediction changes", band)
    if not {band, "full"} <= set(run.clean["band"]):
        return row.withheld(f"Not measured. It takes {band} and full among the bands.")
    filtered, full = (clean_column(run, name, "prediction") for name in (band, "full"))
    differs = (filtered - full).abs() > 0
    return row.difference(*(right_through(run, name).where(differs) for name in (band, "full")))


def _conflicts(name: str, halves: Run | None, hybrids: Run | None) -> list[Row]:
    if halves is None or hybrids is None:
        return [Row(name, CONTROLLED, _CROSSING).lacking("hybrids" if halves else "controls")]
    cuts = hybrids.results.loc[hybrids.results["family"] == "hybrid", "attack_band"]
    rows, leads = [], {}
    for high in map(Band.parse, sorted_bands(cuts)):
        controlled, *counted = _at_cut_off(halves, hybrids, high)
        rows += [controlled, *counted]
        if controlled.is_measured:
            leads[high.radius] = controlled.estimate
    return [_crossing(hybrids, leads), *rows]


def _at_cut_off(halves: Run, hybrids: Run, high: Band) -> list[Row]:
    row = Row(halves.name, CONTROLLED, _LEAD, f"radius {high.radius:g}")
    if not {str(~high), str(high)} <= set(halves.clean["band"]):
        return [row.lacking("controls")]
    if reason := only_guesses(halves, str(~high)) or only_guesses(halves, str(high)):
        return [row.withheld(reason)]
    seeds = [seed for seed in hybrids.seeds if seed in halves.seeds]
    if not seeds:
        return [row.lacking("controls")]
    pairs = {seed: _contests(halves.seeds[seed], hybrids.seeds[seed], high) for seed in seeds}
    low_wins, high_wins, is_conflict, weight = (
        pd.DataFrame({seed: pair[column].astype(float) for seed, pair in pairs.items()})
        for column in ("low_wins", "high_wins", "is_conflict", "weight")
    )
    counted = replace(row, kind=UNCONTROLLED).difference(
        low_wins.where(is_conflict == 1), high_wins.where(is_conflict == 1)
    )
    if halves.labels.nunique() < 3:
        reason = "With two classes, a wrong half agrees with the other, and shows nothing of luck."
        return [row.withheld(reason), counted]
    net = row.ratio(weight * (high_wins - low_wins), weight)
    if net.is_measured:
        net = replace(net, estimate=Estimate(*np.clip(net.estimate, -1, 1)), unit="points")
    return [net, counted]


def _contests(halves: Run, hybrids: Run, high: Band) -> pd.DataFrame:
    """For each hybrid of one seed, whose answer it follows, and its weight net of luck.

    A right half weighs 1. A wrong half was a guess, and weighs minus the odds that such a guess is
    right. In a weighted mean the wrong guesses then cancel the lucky ones.
    """
    low_half, high_half = (
        halves.select(["prediction"], band=str(band), family=CLEAN)["prediction"]
        for band in (~high, high)
    )
    mixed = hybrids.select(
        ["label", "prediction", "other_label", "other_image"],
        family="hybrid",
        attack_band=str(high),
        band=hybrids.info.band,
    )
    mixed = mixed.assign(low=low_half, high=mixed["other_image"].map(high_half)).dropna()
    shares = halves.labels.value_counts(normalize=True)

    def weight(answer: str, label: str, other_label: str) -> pd.Series:
        # The two halves never have one class, so a lucky guess is never the other's.
        guessed, taken = (mixed[name].map(shares).fillna(0) for name in (answer, other_label))
        odds = guessed / (1 - guessed - taken).clip(lower=1e-9)
        return (-odds).where(mixed[answer] != mixed[label], 1.0)

    weights = weight("low", "label", "other_label") * weight("high", "other_label", "label")
    names_the_other = (mixed["low"] == mixed["other_label"]) | (mixed["high"] == mixed["label"])
    return pd.DataFrame(
        {
            "low_wins": mixed["prediction"] == mixed["low"],
            "high_wins": mixed["prediction"] == mixed["high"],
            "is_conflict": (mixed["low"] == mixed["label"])
            & (mixed["high"] == mixed["other_label"]),
            "weight": weights.where(~names_the_other & (mixed["low"] != mixed["high"]), 0.0),
        }
    )


def _crossing(run: Run, leads: dict[float, Estimate]) -> Row:
    """Where the high half's lead falls through 0, and where the ends of its interval do."""
    row = Row(run.name, CONTROLLED, _CROSSING)
    if not leads:
        return row.withheld("No cut-off has an estimate. Try other study.radii, or more images.")
    radii = sorted(leads)
    values, lows, highs = np.transpose([leads[radius] for radius in radii])
    found = _falls_through_zero(radii, values)
    if not found:
        return row.withheld(
            f"From radius {radii[0]:g} to {radii[-1]:g}, the lead never passes from the high half "
            "to the low one. Try other study.radii."
        )
    # An end that the cut-offs do not bracket may lie anywhere out to the end of the spectrum.
    low = _falls_through_zero(radii, lows)[0] if lows[0] > 0 else 0.0
    high = math.hypot(*run.info.size) / 2
    if highs[-1] <= 0:
        high = _falls_through_zero(radii, highs)[-1]
    note = "Below it the high half wins more conflicts, and above it the low half."
    return replace(row, estimate=Estimate(found[0], low, high), unit="cycles", note=note)


def _falls_through_zero(radii: Sequence[float], values: np.ndarray) -> list[float]:
    """The radii at which the straight lines between the values fall to 0."""
    return [
        float(np.interp(0, [values[i + 1], values[i]], [radii[i + 1], radii[i]]))
        for i in range(len(radii) - 1)
        if values[i] > 0 >= values[i + 1]
    ]
