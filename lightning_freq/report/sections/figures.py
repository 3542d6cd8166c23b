"""Figures that take any number of runs: one in a run's report, and several in a study's."""

import re
from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.tables import family_table, other_families
from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.keys import NORMS, SINUSOID, UNCHANGED, describe, sorted_bands
from lightning_freq.results.result import Result
from lightning_freq.spectral import Band

STAR_NOTE = f"A star marks a cell that is {UNCHANGED}: the filter removes the attack's band."


def stacked(runs: Sequence[Result], table: Callable[[Result], pd.DataFrame]) -> pd.DataFrame:
    """Each run's table below the last, with its name in the first column."""
    parts = [table(run).assign(run=run.name) for run in runs]
    joined = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    return joined[["run", *joined.columns.drop("run")]]


def filtered_accuracy(runs: Sequence[Result]) -> pd.DataFrame:
    """Clean accuracy through each band that lies on an axis of radii, with its curve's name."""
    table = stacked(runs, lambda run: run.clean[["band", "bins_kept", *TOP1]])
    bands = [Band.parse(name) for name in table["band"]]
    table = table.assign(filter=[b.series for b in bands], radius=[b.radius for b in bands])
    return table.dropna(subset="filter")


def other_bands(runs: Sequence[Result]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: run.clean[["band", "bins_kept", *TOP1]])
    table = table[~table["band"].isin(filtered_accuracy(runs)["band"])]
    if (table["band"] != "full").any():
        yield Figure(
            "masks",
            "Accuracy through other masks",
            "Top-1 through the bands that no single radius describes. Bars are 95% intervals.",
            table,
            _by_run(table, "band"),
        )


def radius_curves(runs: Sequence[Result]) -> Iterator[Figure]:
    table = filtered_accuracy(runs)
    if len(table) > 1:
        colour, facet = ("run", "filter") if len(runs) > 1 else ("filter", None)
        if len(runs) > charts.MAX_COLOURS:
            colour, facet = "filter", "run"
        yield Figure(
            "radius",
            "Accuracy against radius",
            "Top-1 when the model sees only the frequencies below the radius (low-pass), only "
            "those above it (high-pass), or a ring around it (band-pass). Shading is the 95% "
            "interval.",
            table,
            charts.lines(table, "radius", colour=colour, facet=facet),
        )


def budget_curves(runs: Sequence[Result]) -> Iterator[Figure]:
    """A figure for each norm, since their budgets share no axis."""
    for norm, table in stacked(runs, lambda run: run.budgets).groupby("norm", sort=False):
        table = table.sort_values(["band", "attack_band"], key=_band_places, kind="stable")
        panels = describe(table, "attack", without=["attack_band", "eps"])
        in_grey_levels = norm == "linf"
        x = "budget" if in_grey_levels else f"{norm}_budget"
        budgets = table.pop("budget") * (255 if in_grey_levels else 1)
        table = table.assign(**{x: budgets, "panel": panels})
        table = table.drop_duplicates(["panel", "attack_band", x])
        allowed = "a pixel by ε" if in_grey_levels else f"an image by ε in {NORMS.get(str(norm))}"
        caption = (
            f"The share of images still right when an attack in each band may change {allowed}. "
            "Only the marked budgets were measured, and a line stays level until the next one. "
            "A stronger attack could only lower a curve."
        )
        if "fpgd_l" in {*table["attack"]}:
            caption += " For fpgd_l, ε is the mean change and not a bound."
        yield Figure(
            "budget" if in_grey_levels else f"budget-{norm}",
            "Accuracy against ε" + f" in {NORMS.get(str(norm))}" * (not in_grey_levels),
            caption,
            table.drop(columns=["eps", "steps", "family"]),
            charts.lines(
                table[["panel", "attack_band", x, *TOP1]],
                x,
                colour="attack_band",
                facet="panel",
                # Between two measured budgets, only the lower one's accuracy is a bound.
                steps=True,
            ),
        )


def other_perturbations(runs: Sequence[Result]) -> Iterator[Figure]:
    """A table and a chart for each family that this package knows nothing about."""
    for family, rows in other_families(stacked(runs, lambda run: run.results)):
        name, title = re.sub(r"\W+", "-", family), f"Accuracy under {family}"
        yield Figure(
            f"{name}-table",
            title,
            "The change is from the same images without the perturbation, in points.",
            family_table(rows.drop(columns=["run"] * (len(runs) == 1))),
            numbers=rows,
        )
        conditions = describe(rows, without=["run"])
        table = rows[["run", *TOP1]].assign(condition=[text or family for text in conditions])
        chart = _by_run(table, "condition")
        caption = "Bars are 95% intervals."
        yield Figure(f"{name}-chart", f"{title}, as a chart", caption, table, chart)


def attack_matrices(runs: Sequence[Result]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: run.attacked)
    if table["band"].nunique() < 2:
        return
    table["panel"] = describe(table, "attack", "placement", without=["band", "attack_band"])
    clean = table.drop_duplicates(["panel", "band"]).assign(attack_band="no attack", note="")
    table = pd.concat([clean.assign(top1=clean["reference_top1"]), table])
    table = table[["panel", "band", "attack_band", "images", "top1", "note"]]
    yield Figure(
        "attack-matrix",
        "Attack band × input band",
        f"Top-1 in per cent. A row is where the attack acts, and a column is what the model is "
        f"shown. {STAR_NOTE}",
        table,
        charts.matrix(table, "band", "attack_band", facet="panel"),
    )


def gradient_curves(runs: Sequence[Result]) -> Iterator[Figure]:
    """Several runs at their last epoch, or one run at up to four epochs."""
    table = stacked(runs, lambda run: run.gradients)
    if not len(table):
        return
    colour, last = "run", table.groupby("run")["epoch"].transform("max")
    if len(runs) == 1 and last.max() > 0:
        epochs = {int(last.max()) * third // 3 for third in range(4)}
        colour, table = "epoch", table[table["epoch"].isin(epochs)]
        table = table.assign(epoch=[f"after {epoch + 1}" for epoch in table["epoch"]])
    else:
        table = table[table["epoch"] == last].drop(columns="epoch")
    yield Figure(
        "gradient",
        "Spectrum of the input gradient",
        "Where the loss is most sensitive to a small change of the input: the share of the "
        "gradient's energy in each ring of width 1. Outer rings hold more bins. It is taken "
        "after any filter of the model's own.",
        table,
        charts.lines(table, "radius", "share", colour=colour, points=False)
        if len(runs) <= charts.MAX_COLOURS
        else charts.lines(table, "radius", "share", facet="run", points=False),
    )


def heat_maps(runs: Sequence[Result]) -> Iterator[Figure]:
    waves = stacked(runs, lambda run: run.results[run.results["family"] == SINUSOID])
    if not len(waves):
        return
    half = waves["attack_band"].str.extract(r"k\((?P<ky>-?\d+),(?P<kx>-?\d+)\)").astype(int)
    half = half.assign(run=waves["run"], images=waves["images"], error=1 - waves["top1"])
    table = pd.concat([half, half.assign(ky=-half["ky"], kx=-half["kx"])])
    table = table.drop_duplicates(["run", "ky", "kx"]).sort_values(["ky", "kx"], kind="stable")
    yield Figure(
        "heat-map",
        "Fourier heat map",
        f"The error rate when one sinusoid of L2 norm {waves['l2'].max():.3g} and random sign is "
        "added to the input, after any filter of the model's own (Yin et al., 2019). Low "
        "frequencies are at the centre, and bright cells are those that break the model.",
        table,
        charts.matrix(table, "kx", "ky", "error", facet="run", labelled=False),
    )


def _band_places(names: pd.Series) -> pd.Series:
    return names.map(sorted_bands(names).index)


def _by_run(table: pd.DataFrame, x: str) -> charts.Chart:
    runs = table["run"].nunique()
    if runs > charts.MAX_COLOURS:
        return charts.matrix(table, x, "run")
    return charts.dots(table, x, colour="run" if runs > 1 else None)


def examples(runs: Sequence[Result]) -> Iterator[Figure]:
    for run in runs:
        if (picture := run.picture) is not None:
            caption = (
                f"What {run.name} is shown through a band, and what an attack adds to the image, "
                "each with its spectrum below it."
            )
            yield Figure("examples", "Examples", caption, picture=picture)
            return
