"""Claim 2 and the paper's Figures 5, 6 and 7: standard models through growing bands."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pandas as pd

from lightning_freq.paper import conflicts
from lightning_freq.paper.claims import (
    CONTROLLED,
    MIN_CLASS_IMAGES,
    PAPERS,
    Row,
    bins,
    claim,
    data_beside_the_papers,
    mean,
    named,
    names,
    papers_low_band,
    right_through,
)
from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.bands import filtered_accuracy, radius_curves
from lightning_freq.report.sections.base import seed_by_seed
from lightning_freq.report.sections.mixtures import two_image_figures
from lightning_freq.report.tables import accuracy_grid, per_cent, with_interval
from lightning_freq.results.aggregate import COLLAPSED, class_names, daggers
from lightning_freq.results.keys import CLEAN
from lightning_freq.results.run import Run, stacked
from lightning_freq.spectral import Band
from lightning_freq.spectral.masks import RandomMask

BIASED_ABOVE = 0.7
_DONORS = 5
_TOO_FEW = f"No class has the {MIN_CLASS_IMAGES} images that this needs."


def draw(groups: Mapping[str, Sequence[Run]]) -> Iterator[Figure]:
    runs, controls, hybrids = (groups.get(name, ()) for name in ("sweep", "controls", "hybrids"))
    if runs:
        yield _summary(runs)
        yield from radius_curves(runs)
        yield from _against_share(runs)
    yield from _claim_2(runs, controls)
    yield from conflicts.draw(runs, controls, hybrids)
    yield from seed_by_seed(two_image_figures, hybrids)
    if runs:
        yield from _class_figures(runs)


def _claim_2(swept: Sequence[Run], controls: Sequence[Run]) -> Iterator[Figure]:
    rows = [
        Row(run.name, PAPERS, "top-1 through the lowest band", "lp10", "4.6 (MobileNetV1)").top1(
            right_through(run, "lp10")
        )
        for run in swept
        if "lp10" in set(run.clean["band"])
    ]
    for name in names(swept, controls):
        rows += _low_band(name, named(swept, name), named(controls, name))
    return claim(
        "2",
        "Claim 2. Low frequencies are the basis of decisions",
        "The paper sets a low-pass filter against a high-pass one, which differ in their number of "
        "bins and in the mean colour. A random mask has as many bins as the low band and keeps the "
        "mean colour too, so only the place of the bins differs.",
        rows,
        [*swept, *controls],
    )


def _low_band(name: str, swept: Run | None, controls: Run | None) -> Iterator[Row]:
    statistic = "top-1 through the low band − through random masks"
    bands = [] if controls is None else map(Band.parse, controls.clean["band"])
    masks = [band for band in bands if isinstance(band, RandomMask)]
    if controls is None or not masks:
        if swept is not None:
            yield _against_its_complement(swept, Band.parse(papers_low_band(swept)))
        yield Row(name, CONTROLLED, statistic).lacking("controls")
        return
    for low in dict.fromkeys(mask.band for mask in masks):
        yield _against_its_complement(controls, low)
        ours = right_through(controls, str(low))
        each = [right_through(controls, str(mask)) for mask in masks if mask.band == low]
        theirs, size = sum(each[1:], each[0]) / len(each), bins(str(low), controls)
        note = f"{mean(ours):.1%} against {mean(theirs):.1%}, from {size:,} bins."
        yield Row(name, CONTROLLED, statistic, str(low), note=note).difference(theirs, ours)


def _against_its_complement(run: Run, low: Band) -> Row:
    ours, theirs = right_through(run, str(low)), right_through(run, str(~low))
    row = Row(run.name, PAPERS, "top-1 through the low band − through the rest", str(low))
    if ours.empty or theirs.empty:
        return row.withheld(f"Not measured. It takes {low} and {~low} among the bands.")
    return row.difference(theirs, ours).noting(f"{mean(ours):.1%} against {mean(theirs):.1%}.")


def _summary(runs: Sequence[Run]) -> Figure:
    table = stacked(runs, lambda run: run.clean)
    return Figure(
        "summary",
        "Top-1 through each band",
        f"In per cent with the 95% interval, on {table['images'].min():,} images. In the paper, "
        "MobileNetV1 has about 73% unfiltered and 4.6% through lp10. "
        f"{data_beside_the_papers(runs)}",
        accuracy_grid(table, "band", "run"),
        numbers=table,
    )


def _against_share(runs: Sequence[Run]) -> Iterator[Figure]:
    if len(table := filtered_accuracy(runs)):
        yield Figure(
            "share",
            "Accuracy against the share of bins kept",
            "The same results by how much of the spectrum the model sees. If only the amount "
            "mattered, and not which frequencies, the curves would coincide.",
            table,
            charts.lines(table, "bins_kept", colour="filter", facet="run", log=["bins_kept"]),
        )


def _class_figures(runs: Sequence[Run]) -> Iterator[Figure]:
    table = stacked(runs, _low_pass_classes)
    if not len(table):
        yield Figure("classes", "Classes", _TOO_FEW)
        return
    full = table[table["band"] == "full"].set_index(["run", "label"])["top1"].rename("full")
    low = table[table["band"] != "full"].join(full, on=["run", "label"])
    low_bands = {run.name: papers_low_band(run) for run in runs}
    measured = low[low["band"] == low["run"].map(low_bands)]
    biased = measured[measured["top1"] > BIASED_ABOVE].sort_values("top1", ascending=False)
    genuine = biased[~biased["collapsed"]]
    counts = [
        f"{(genuine['run'] == name).sum()} of {len(group)} for {name} in {low_bands[str(name)]}"
        for name, group in measured.groupby("run", sort=False)
    ]
    yield Figure(
        "biased-classes",
        "Low-frequency-biased classes",
        f"Classes above {BIASED_ABOVE:.0%}: {', '.join(counts)}. The paper "
        "finds 115 of ImageNet's 1,000 for MobileNetV3-Large. Collapsed classes are listed, and "
        f"not counted. {COLLAPSED}",
        _class_rows(biased),
        numbers=biased,
    )
    best = low.sort_values("top1", ascending=False, kind="stable").drop_duplicates(["run", "label"])
    losing = best[best["top1"] > best["full"]]
    losing = losing.loc[(losing["full"] - losing["top1"]).sort_values(kind="stable").index]
    yield Figure(
        "losing-classes",
        "Classes that lose accuracy as frequencies are added",
        f"Classes whose best low-pass band beats the unfiltered image: {len(losing)}. Taking the "
        "best of several bands finds small gains by chance, so trust a row only if its interval "
        f"lies above the unfiltered figure. {COLLAPSED}",
        _class_rows(losing),
        numbers=losing,
    )
    yield from seed_by_seed(partial(_moving_predictions, labels=set(table["label"])), runs)


def _low_pass_classes(run: Run) -> pd.DataFrame:
    table = run.per_class(CLEAN)
    return table[table["band"].isin(_low_pass_bands(run)) & (table["images"] >= MIN_CLASS_IMAGES)]


def _low_pass_bands(run: Run) -> list[str]:
    return [name for name in run.clean["band"] if Band.parse(name).kind in ("lp", "full")]


def _class_rows(table: pd.DataFrame) -> pd.DataFrame:
    marked = [name + dagger for name, dagger in zip(table["class"], daggers(table), strict=True)]
    return table[["run", "class", "images", "band"]].assign(
        **{
            "class": marked,
            "top-1 % [95%]": with_interval(table, "top1"),
            "precision %": per_cent(table["precision"]),
            "false positives %": per_cent(table["false_positive_rate"], "{:.2f}"),
            "unfiltered %": per_cent(table["full"]),
        }
    )


def _moving_predictions(runs: Sequence[Run], labels: set[int]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: _flow(run, labels))
    if len(table):
        groups = table.drop_duplicates("classes")
        donors = ". ".join(groups["classes"] + " takes from " + groups["taken_from"])
        yield Figure(
            "moving-predictions",
            "How predictions move as the radius grows",
            "For each model, the class that most often stands in for the right one under a "
            f"low-pass filter, and the images of up to {_DONORS} classes that it takes from. The "
            "last point is the unfiltered image. In the paper, on ImageNet, the spiders 72 to 77 "
            f"all start as class 73. {donors}.",
            table,
            charts.lines(table, "radius", "share", colour="predicted", facet="classes"),
        )


def _flow(run: Run, labels: set[int]) -> pd.DataFrame:
    records = run.select(["band", "label", "prediction"], family=CLEAN, band=_low_pass_bands(run))
    records = records[records["label"].isin(labels)]
    corner = (run.info.size[0] ** 2 + run.info.size[1] ** 2) ** 0.5 / 2
    radii = {name: min(Band.parse(name).high, corner) for name in records["band"].unique()}
    records = records.assign(radius=records["band"].map(radii))
    full = records[records["band"] == "full"]
    mended = records[~records["correct"] & records.index.isin(full.index[full["correct"]])]
    # Under the narrowest bands every class falls to the same few, similar or not.
    wide = mended[mended["radius"] >= Band.parse(papers_low_band(run)).high]
    mended = wide if len(wide) else mended
    if not len(mended):
        return pd.DataFrame()
    attractor = mended["prediction"].mode().iloc[0]
    donors = mended.loc[mended["prediction"] == attractor, "label"].value_counts().index[:_DONORS]
    group = records[records["label"].isin(donors)]
    name, *donor_names = class_names([attractor, *donors], run.info)
    shares = pd.DataFrame(
        {
            "the right class": group["correct"],
            "the stand-in": group["prediction"] == attractor,
            "another class": ~group["correct"] & (group["prediction"] != attractor),
        }
    ).groupby(group["radius"].round(1).to_numpy())
    table = shares.mean().rename_axis("radius").reset_index()
    table = table.melt("radius", var_name="predicted", value_name="share")
    return table.assign(classes=f"{run.name}: {name}", taken_from=", ".join(donor_names))
