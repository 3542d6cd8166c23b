"""Claims 2 and 3: which frequencies a standard model decides from."""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.paper.verdicts.claim import Claim
from lightning_freq.paper.verdicts.evidence import Evidence, not_measured
from lightning_freq.paper.verdicts.outcomes import (
    bins,
    mean,
    named,
    names,
    right_through,
    skill,
)
from lightning_freq.report.page import Figure
from lightning_freq.results.aggregate import clean_key
from lightning_freq.results.result import Result
from lightning_freq.spectral import Band
from lightning_freq.spectral.masks import RandomMask

_BASIS = Claim(
    "2",
    "Claim 2. Low frequencies are the basis of decisions",
    "Top-1 through the lowest bins, minus top-1 through all the others, and minus top-1 through "
    "random masks. Those have as many bins and keep the mean colour too, so only the place of "
    "the bins differs.",
)
_CONFLICTS = Claim(
    "3",
    "Claim 3. High frequencies win conflicts",
    "A hybrid has the low frequencies of one image and the high ones of another. It is a "
    "conflict if the model names each half's class when it sees that half alone. The value is "
    "the share of conflicts that the high half wins, minus the share that the low half wins, net "
    "of halves that were right by luck. A cut-off counts only if both halves beat their placebo, "
    "the same answers shuffled among the images.",
)
_WINS = "high half wins − low half wins"


def low_frequencies_are_the_basis(
    swept: Sequence[Result], controls: Sequence[Result]
) -> Iterator[Figure]:
    return _BASIS.figures(
        one for name in names(swept, controls) for one in _low_band(name, named(controls, name))
    )


def high_frequencies_win_conflicts(
    swept: Sequence[Result], controls: Sequence[Result], hybrids: Sequence[Result]
) -> Iterator[Figure]:
    return _CONFLICTS.figures(
        _conflicts(name, named(controls, name), named(hybrids, name))
        for name in names(swept, controls, hybrids)
    )


def _low_band(name: str, run: Result | None) -> Iterator[Evidence]:
    bands = [] if run is None else list(map(Band.parse, run.clean["band"]))
    masks = [band for band in bands if isinstance(band, RandomMask)]
    if run is None or not masks:
        yield not_measured(name, "low band − random masks", "`controls` runs")
        return
    for low in dict.fromkeys(mask.band for mask in masks):
        ours = right_through(run, str(low))
        shuffled = [right_through(run, str(mask)) for mask in masks if mask.band == low]
        rivals = {
            str(~low): (right_through(run, str(~low)), ~low),
            "random masks": (sum(shuffled[1:], shuffled[0]) / len(shuffled), low),
        }
        for rival, (theirs, as_large) in rivals.items():
            detail = (
                f"{mean(ours):.1%} from {bins(str(low), run):,} bins, "
                f"against {mean(theirs):.1%} from {bins(str(as_large), run):,}."
            )
            flaw = skill(run, run.info.band).flaw("The model")
            yield Evidence(name, f"{low} − {rival}", ours - theirs, detail=detail, flaw=flaw)


def _conflicts(name: str, halves: Result | None, hybrids: Result | None) -> Evidence:
    if halves is None or hybrids is None:
        return not_measured(name, _WINS, "`controls` and `hybrids` runs")
    cuts = hybrids.results.loc[hybrids.results["family"] == "hybrid", "attack_band"].unique()
    seeds, scores = [seed for seed in hybrids.seeds if seed in halves.seeds], {}
    for high in map(Band.parse, cuts):
        low_skill, high_skill = skill(halves, str(~high)), skill(halves, str(high))
        if low_skill.shows_the_class and high_skill.shows_the_class:
            wins = pd.DataFrame(
                {seed: _wins(hybrids.seeds[seed], halves.seeds[seed], high) for seed in seeds}
            )
            # A half that was right only by luck has nothing to set against the other, and loses.
            scores[f"{high.radius:g}"] = wins - (low_skill.luck - high_skill.luck)
    if not scores:
        flaw = (
            "At no cut-off do both halves show the class alone, so nothing conflicts. "
            "Try other study.radii, or more images."
        )
        return Evidence(name, _WINS, flaw=flaw)
    # An image is in conflict at several cut-offs, and must still count once.
    by_image = pd.concat(scores.values()).groupby(level=0).mean()
    return Evidence(name, _WINS, by_image, detail=f"Cut at radius {', '.join(scores)}.")


def _wins(hybrids: Result, halves: Result, high: Band) -> pd.Series:
    """For one seed: 1 where the high half wins, −1 where the low one does, NaN if no conflict."""
    columns = ["prediction", "other_label", "other_image"]
    records = hybrids.select(
        columns, family="hybrid", attack_band=str(high), band=hybrids.info.band
    )
    low_right, high_right = (halves.correct(clean_key(str(band))) for band in (~high, high))
    low_is_right = records.index.isin(low_right.index[low_right])
    high_is_right = records["other_image"].isin(high_right.index[high_right])
    high_wins = (records["prediction"] == records["other_label"]).astype(float)
    return (high_wins - records["correct"]).where(low_is_right & high_is_right)
