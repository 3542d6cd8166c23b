"""The page of one run, and of any number of runs side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.comparison import (
    band_differences,
    band_shift,
    class_shift,
    comparison_figures,
    comparison_findings,
    corruption_shift,
    on_the_same_data,
    paired_conditions,
    pixel_findings,
    standard_first,
)
from lightning_freq.report.findings import (
    accuracy_finding,
    beats_guessing,
    lead_over_guessing,
    run_warnings,
    what_intervals_cover,
)
from lightning_freq.report.page import Figure, Finding, Page
from lightning_freq.report.sections import listed_families, sections_for
from lightning_freq.report.sections.attacks import upper_bound
from lightning_freq.results.aggregate import COLLAPSED, TOP1, daggers
from lightning_freq.results.keys import CLEAN, describe, sorted_bands
from lightning_freq.results.run import Run, runs_below, with_seeds_pooled
from lightning_freq.store.run_folder import RunFolder

_RUNS_WITH_FINDINGS = 2
_MAX_CLASS_COLUMNS = 40


def run_page(path: Path) -> Page:
    run = Run.open(path)
    if run is None:
        notice = "This run has no records yet. They come at the end of its first epoch."
        return Page(path.resolve().name, {}, [notice], list(training_loss(RunFolder(path))))
    return result_page(run)


def result_page(run: Run) -> Page:
    info = run.info
    facts = {"Model": info.model, "Data": info.data, "Training band": info.band}
    facts["Image size"] = "{}×{}".format(*info.size)
    if launches := run.folder and run.folder.read_manifest().get("launches"):
        last = launches[-1]
        count = last["nodes"] * last["devices"]
        facts["Hardware"] = f"{count} × {last['hardware']}, {last['precision']}"
        facts["Versions"] = ", ".join(f"{name} {v}" for name, v in last["versions"].items())
        facts["Commit"] = last["commit"]
    facts["Intervals"] = what_intervals_cover([run])
    shown = [
        *overview([run]),
        *epoch_curves(run),
        *(training_loss(run.folder) if run.folder else ()),
        *examples([run]),
        class_table(run),
    ]
    return Page(run.name, facts, run_warnings([run]), shown, run_findings(run))


def run_findings(run: Run) -> list[Finding]:
    return [*_findings(run), *upper_bound([run])]


def _findings(run: Run) -> Iterator[Finding]:
    if (lead := lead_over_guessing(run)) is None:
        return
    yield accuracy_finding(run, lead)
    if beats_guessing(lead):
        for section in sections_for([run]):
            yield from section.findings(run)


def folder_page(path: Path) -> Page:
    """The runs in a folder and in the folders below it, side by side."""
    runs = standard_first(with_seeds_pooled(runs_below(path, Run)))
    # A folder may hold runs on other data, whose images only happen to have the same ids.
    alike, reasons = on_the_same_data(runs)
    compared, found = side_by_side(alike) if len(alike) > 1 or not reasons else ([], [])
    return page_of_runs(path.resolve().name, runs, compared, found, left_out(reasons))


def left_out(reasons: Sequence[str]) -> list[str]:
    return [f"{reason} It is left out of the comparison." for reason in reasons]


def page_of_runs(
    title: str,
    runs: Sequence[Run],
    compared: Sequence[Figure],
    found: Sequence[Finding],
    warnings: Sequence[str],
) -> Page:
    facts = {
        "Runs": str(sum(len(run.seeds) for run in runs)),
        "Data": ", ".join(dict.fromkeys(run.info.data for run in runs)),
        "Intervals": what_intervals_cover(runs),
    }
    return Page(
        title,
        facts,
        [*warnings, *run_warnings(runs)],
        [*compared, *overview(runs)],
        [*found, *upper_bound(runs)],
    )


def side_by_side(runs: Sequence[Run]) -> tuple[list[Figure], list[Finding]]:
    """Each run against the first, and then what a few standard models show on their own."""
    if len(runs) == 1:
        return [], list(_findings(runs[0]))
    table = paired_conditions(runs)
    figures, found = list(comparison_figures(runs, table)), []
    if len(table):
        one_seed = any(len(run.seeds) == 1 for run in runs)
        overall = list(comparison_findings(table, one_seed=one_seed))
        class_figures, of_classes = class_shift(runs)
        figures = [*band_differences(runs, table), *figures, *class_figures]
        found = [*overall[:1], *band_shift(runs, table), *corruption_shift(runs)]
        found += [*of_classes, *overall[1:]]
    found += pixel_findings(runs)
    for section in sections_for(runs):
        figures += section.comparison_figures(runs)
        found += section.comparison_findings(runs)
    standard = [run for run in runs if run.info.band == "full"]
    for run in standard if len(standard) <= _RUNS_WITH_FINDINGS else standard[:1]:
        for one in _findings(run):
            text = f'Run "{run.name}": {one.text[0].lower()}{one.text[1:]}'
            if one.topic in ("needs", "attack"):
                found.append(replace(one, text=text, topic=f"{run.name} {one.topic}"))
    return figures, found


def overview(runs: Sequence[Run]) -> Iterator[Figure]:
    """Every section's tables and figures."""
    for section in sections_for(runs):
        yield from section.tables(runs)
        yield from section.figures(runs)


def table_figures(runs: Sequence[Run]) -> Iterator[Figure]:
    for section in sections_for(runs):
        yield from section.tables(runs)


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
