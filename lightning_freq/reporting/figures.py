"""Figures that take any number of runs: one in a run's report, and several in a study's."""

from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from lightning_freq.reporting import charts
from lightning_freq.reporting.metrics import gradient_spectra
from lightning_freq.reporting.page import Figure
from lightning_freq.reporting.results import UNCHANGED, budget_curve
from lightning_freq.reporting.run import Run
from lightning_freq.spectral import Band

TOP1 = ["images", "top1", "top1_low", "top1_high"]
KINDS = {"lp": "low-pass", "hp": "high-pass", "bp": "band-pass", "bs": "band-stop"}
STAR_NOTE = f"A star marks a cell that is {UNCHANGED}: the filter removes the attack's band."


def stacked(runs: Sequence[Run], table: Callable[[Run], pd.DataFrame]) -> pd.DataFrame:
    """Each run's table below the last, with its name in the first column."""
    parts = [table(run).assign(run=run.name) for run in runs]
    joined = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    return joined[["run", *joined.columns.drop("run")]]


def filtered_accuracy(runs: Sequence[Run]) -> pd.DataFrame:
    """Clean accuracy through each band other than `full`, with its kind and radius."""
    table = stacked(runs, lambda run: run.clean[["band", "bins_kept", *TOP1]])
    table = table[table["band"] != "full"]
    bands = [Band.parse(name) for name in table["band"]]
    return table.assign(filter=[KINDS[b.kind] for b in bands], radius=[b.radius for b in bands])


def radius_curves(runs: Sequence[Run]) -> Iterator[Figure]:
    table = filtered_accuracy(runs)
    if len(table) > 1:
        colour, facet = ("run", "filter") if len(runs) > 1 else ("filter", None)
        yield Figure(
            "radius",
            "Accuracy against radius",
            "Top-1 when the model sees only the frequencies below the radius (low-pass), only "
            "those above it (high-pass), or a ring around it (band-pass). Shading is the 95% "
            "interval.",
            table,
            charts.lines(table, "radius", colour=colour, facet=facet),
        )


def budget_curves(runs: Sequence[Run]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: budget_curve(run.records))
    if len(table):
        table = table.assign(budget=255 * table["budget"], panel=_panels(table, "attack"))
        table = table.drop_duplicates(["panel", "attack_band", "budget"])
        yield Figure(
            "budget",
            "Accuracy against ε",
            "The share of images still right when an attack in each band may change a pixel by ε. "
            "A stronger attack could only lower a curve. For fpgd_l, ε is the mean change and "
            "not a bound.",
            table.drop(columns=["eps", "steps"]),
            charts.lines(
                table[["panel", "attack_band", "budget", *TOP1]],
                "budget",
                colour="attack_band",
                facet="panel",
                # Between two measured budgets, only the lower one's accuracy is a bound.
                steps=True,
            ),
        )


def attack_matrices(runs: Sequence[Run]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: run.attacked)
    if table["band"].nunique() < 2:
        return
    table["eps"] = [f"ε = {255 * eps:.3g}/255" for eps in table["eps"]]
    table["panel"] = _panels(table.drop(columns="band"), "attack", "placement")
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


def gradient_curves(runs: Sequence[Run]) -> Iterator[Figure]:
    """Several runs at their last epoch, or one run at up to four epochs."""
    table = stacked(runs, lambda run: gradient_spectra(run.records))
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
        charts.lines(table, "radius", "share", colour=colour, points=False),
    )


def heat_maps(runs: Sequence[Run]) -> Iterator[Figure]:
    waves = stacked(runs, lambda run: run.results[run.results["attack"] == "sinusoid"])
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


def examples(runs: Sequence[Run]) -> Iterator[Figure]:
    if run := next((run for run in runs if run.folder.examples.exists()), None):
        yield Figure(
            "examples",
            "Examples",
            f"What {run.name} is shown, with each image's spectrum below it.",
            picture=run.folder.examples,
        )


def _panels(table: pd.DataFrame, *always: str) -> pd.Series:
    """A title for each row's panel, from those parts of its condition that vary."""
    parts = [
        "on " + table[name] if name == "band" else table[name]
        for name in ("run", "attack", "band", "placement", "eps")
        if name in table
        and not pd.api.types.is_numeric_dtype(table[name])
        and (name in always or table[name].nunique() > 1)
    ]
    return parts[0].str.cat(parts[1:], sep=", ") if len(parts) > 1 else parts[0]
