"""Whose class the model names when it is shown a mixture of two images."""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.base import Section
from lightning_freq.report.tables import with_interval
from lightning_freq.results.run import Run, each_seed, stacked
from lightning_freq.results.statistics import exact_interval
from lightning_freq.spectral import Band

_KEYS = ["band", "attack", "attack_band", "variant"]
_ANSWERS = {"own": "A's class", "other": "B's class", "neither": "neither"}
_HYBRID_ANSWERS = {"own": "low frequencies (A)", "other": "high frequencies (B)"}


class Mixtures(Section):
    families = ("hybrid", "phase")
    order = 70

    def figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        yield from super().figures(runs)
        # A user's own perturbation may mix two images too.
        if mixed := [run for run in each_seed(runs) if "other_label" in run.record_columns]:
            yield from two_image_figures(mixed)


def answer_counts(run: Run) -> pd.DataFrame:
    """For each two-image condition, the answers that name A (`own`), B (`other`) or `neither`."""
    frame = run.select([*_KEYS, "label", "other_label", "prediction"])
    frame = frame.dropna(subset="other_label").reset_index()
    own, other = (frame["prediction"] == frame[name] for name in ("label", "other_label"))
    answers = frame[_KEYS].assign(images=1, own=own, other=other, neither=~own & ~other)
    return answers.groupby(_KEYS, sort=False).sum().reset_index()


def two_image_figures(runs: Sequence[Run]) -> Iterator[Figure]:
    """Of runs whose records have the column `other_label`."""
    counts = stacked(runs, answer_counts)
    if not len(counts):
        return
    shown = counts[["run", "band", "attack", "attack_band", "images"]]
    for answer, title in _ANSWERS.items():
        shown = shown.assign(**{title: counts[answer]})
        shown[f"{title} % [95%]"] = with_interval(_shares(counts, answer), "share")
    if len(runs) == 1:
        shown = shown.drop(columns="run")
    yield Figure(
        "two-images",
        "Mixtures of two images",
        "Each image A is mixed with an image B of another class, and the answers are counted. A "
        "hybrid takes the named band from B and the rest from A. A phase image has A's phase and "
        "B's amplitude.",
        shown.rename(columns={"attack": "mixture", "attack_band": "band from B"}),
        numbers=counts,
    )
    hybrids = counts[counts["attack"] == "hybrid"]
    if hybrids["attack_band"].nunique() > 1:
        yield _hybrid_curves(hybrids)


def _hybrid_curves(counts: pd.DataFrame) -> Figure:
    counts = counts.assign(
        radius=[Band.parse(name).radius for name in counts["attack_band"]],
        panel=counts["run"] + " through " + counts["band"],
    )
    table = pd.concat(
        _shares(counts, answer).assign(follows=title)
        for answer, title in (_ANSWERS | _HYBRID_ANSWERS).items()
    )[["panel", "radius", "follows", "images", "share", "share_low", "share_high"]]
    facet = "panel" if table["panel"].nunique() > 1 else None
    return Figure(
        "hybrids",
        "Which half of a hybrid decides",
        "The model sees A below the radius and B from it on. Where the two curves cross, it "
        "follows the low and the high frequencies equally often. Shading is the 95% interval.",
        table,
        charts.lines(table, "radius", "share", colour="follows", facet=facet),
    )


def _shares(counts: pd.DataFrame, answer: str) -> pd.DataFrame:
    hits, images = counts[answer].to_numpy(int), counts["images"].to_numpy(int)
    low, high = exact_interval(hits, images)
    return counts.assign(share=hits / images, share_low=low, share_high=high)
