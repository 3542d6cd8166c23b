"""Figures that only the report of a single run has."""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections import listed_families
from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.classes import COLLAPSED, daggers
from lightning_freq.results.keys import CLEAN, describe, sorted_bands
from lightning_freq.results.run import Run
from lightning_freq.store.run_folder import RunFolder

_MAX_CLASS_COLUMNS = 40


def epoch_curves(run: Run) -> Iterator[Figure]:
    if run.results["epoch"].max() == 0 or run.epochs["epoch"].nunique() < 2:
        return
    table = run.epochs.assign(epoch=run.epochs["epoch"] + 1)
    own = table[(table["band"] == run.info.band) & table["family"].isin(listed_families(run))]
    names = describe(own, "attack", "attack_band", "eps")
    own = own.assign(input=names)[["epoch", "input", *TOP1]]
    own = own.sort_values("input", key=lambda name: name != "clean", kind="stable")
    yield Figure(
        "epochs",
        "Accuracy after each epoch",
        f"Validation top-1 on the training band, {run.info.band}: clean and under each attack.",
        own,
        charts.lines(own, "epoch", colour="input"),
    )
    clean = table[table["family"] == CLEAN].set_index("band")
    if len(bands := sorted_bands(clean.index)) > 1:
        clean = clean.loc[bands].reset_index()[["epoch", "band", *TOP1]]
        yield Figure(
            "bands-by-epoch",
            "Each band after each epoch",
            "Top-1 through each band as training goes on. A band lights up once the model can "
            "decide from it alone.",
            clean,
            charts.matrix(clean, "epoch", "band", labelled=clean["epoch"].max() <= 25),
        )


def training_loss(folder: RunFolder) -> Iterator[Figure]:
    rows = [
        (row.step, row.values["train/loss"])
        for row in folder.metrics.read()
        if "train/loss" in row.values
    ]
    if rows:
        table = pd.DataFrame(rows, columns=["step", "loss"])
        yield Figure(
            "loss",
            "Training loss",
            "Cross-entropy with label smoothing, averaged since the point before.",
            table,
            charts.lines(table, "step", "loss", points=len(table) < 40),
        )


def class_table(run: Run) -> Figure:
    table = run.per_class(CLEAN)
    counts = table[["correct", "images", "precision"]].to_numpy(dtype=float)
    cells = [
        f"{100 * k / n:.0f} ({k:.0f}/{n:.0f}) · {100 * precision:.0f}".replace("nan", "–") + dagger
        for (k, n, precision), dagger in zip(counts, daggers(table), strict=True)
    ]
    grid = table.assign(cell=cells).pivot(index=["label", "class"], columns="band", values="cell")
    bands = list(dict.fromkeys([run.info.band, *sorted_bands(grid)]))[:_MAX_CLASS_COLUMNS]
    return Figure(
        "classes",
        "Classes",
        "For each class and band: top-1 (recall) in per cent, the images right of those seen, and "
        "after the dot the precision, which is how often that answer was right. Under 20 images, "
        f"a figure says little. {COLLAPSED} Click a column to sort. classes.csv has every "
        "condition, with intervals and false-positive rates.",
        grid.reindex(columns=bands).fillna("").reset_index().rename(columns={"label": "output"}),
        numbers=table,
    )


def examples(runs: Sequence[Run]) -> Iterator[Figure]:
    for run in runs:
        if (picture := run.picture) is not None:
            caption = (
                f"What {run.name} is shown through a band, and what an attack adds to the image, "
                "each with its spectrum below it."
            )
            yield Figure("examples", "Examples", caption, picture=picture)
            return
