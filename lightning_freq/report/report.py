"""The report of one run, and of any number of runs side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from lightning_freq.report.advice import next_step, run_warnings, upper_bound
from lightning_freq.report.findings import collapse_findings, comparison_findings, findings
from lightning_freq.report.page import Figure, Finding, Page
from lightning_freq.report.sections import figures, training
from lightning_freq.report.sections.comparison import (
    compare,
    comparison_figures,
    shared_images,
    standard_first,
)
from lightning_freq.report.sections.mixtures import two_image_figures
from lightning_freq.report.sections.shortcuts import shortcut_figures
from lightning_freq.report.tables import attack_table, band_table, stage_table
from lightning_freq.results.folders import runs_below, with_seeds_pooled
from lightning_freq.results.keys import ATTACKED, CLEAN
from lightning_freq.results.result import Result, open_run
from lightning_freq.results.seeds import each_seed, seed_by_seed, what_intervals_cover
from lightning_freq.store.run_folder import RunFolder

_RUNS_WITH_FINDINGS = 2


def run_page(path: Path) -> Page:
    run = open_run(path)
    if run is None:
        notice = "This run has no records yet. They come at the end of its first epoch."
        return Page(
            path.resolve().name, {}, [notice], list(training.training_loss(RunFolder(path)))
        )
    return result_page(run)


def result_page(run: Result) -> Page:
    info, classes = run.info, run.classes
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
        *figures.attack_matrices([run]),
        *training.epoch_curves(run),
        *(training.training_loss(run.folder) if run.folder else ()),
        *figures.examples([run]),
        training.class_table(run, classes),
    ]
    facts = {name: value for name, value in facts.items() if value}
    return Page(run.name, facts, run_warnings([run]), shown, run_findings(run, classes))


def run_findings(run: Result, classes: pd.DataFrame) -> list[Finding]:
    return [*findings(run), *collapse_findings(run, classes), *upper_bound([run]), *next_step(run)]


def folder_page(path: Path) -> Page:
    """The runs in a folder and in the folders below it, side by side."""
    runs = standard_first(with_seeds_pooled(runs_below(path)))
    # A folder may hold runs on other data, whose images only happen to have the same ids.
    others = [run for run in runs if not shared_images(runs[0], run)[1]]
    alike = [run for run in runs if run not in others]
    compared, found = side_by_side(alike) if len(alike) > 1 or not others else ([], [])
    return page_of_runs(path.resolve().name, runs, compared, found)


def page_of_runs(
    title: str, runs: Sequence[Result], compared: Sequence[Figure], found: Sequence[Finding]
) -> Page:
    facts = {
        "Runs": str(sum(len(run.seeds) for run in runs)),
        "Data": ", ".join(dict.fromkeys(run.info.data for run in runs)),
        "Intervals": what_intervals_cover(runs),
    }
    facts = {name: value for name, value in facts.items() if value}
    return Page(
        title, facts, run_warnings(runs), [*compared, *overview(runs)], [*found, *upper_bound(runs)]
    )


def side_by_side(runs: Sequence[Result]) -> tuple[list[Figure], list[Finding]]:
    """Each run against the first, and then what a few standard models show on their own."""
    if len(runs) == 1:
        return [], findings(runs[0])
    table = compare(runs)
    found = [*comparison_findings(table, one_seed=any(len(run.seeds) == 1 for run in runs))]
    standard = [run for run in runs if run.info.band == "full"]
    for run in standard if len(standard) <= _RUNS_WITH_FINDINGS else standard[:1]:
        for one in findings(run):
            text = f'Run "{run.name}": {one.text[0].lower()}{one.text[1:]}'
            if one.topic in ("needs", "attack"):
                found.append(replace(one, text=text, topic=f"{run.name} {one.topic}"))
    return list(comparison_figures(runs, table)), found


def overview(runs: Sequence[Result]) -> Iterator[Figure]:
    yield from table_figures(runs)
    yield from figures.radius_curves(runs)
    yield from figures.other_bands(runs)
    yield from figures.budget_curves(runs)
    yield from figures.other_perturbations(runs)
    yield from seed_by_seed(shortcut_figures, runs)
    if mixed := [run for run in each_seed(runs) if "other_label" in run.source.columns]:
        yield from two_image_figures(mixed)
    yield from figures.gradient_curves(runs)
    yield from figures.heat_maps(runs)


def table_figures(runs: Sequence[Result]) -> Iterator[Figure]:
    results = figures.stacked(runs, lambda run: run.results)
    results = results.drop(columns=["run"] * (len(runs) == 1))
    yield Figure(
        "bands",
        "Accuracy through each band",
        "The model sees one band of each image. A band holds a share of the spectrum's bins, and "
        "of the images' energy. The change from the band that the model was trained on is in "
        "points, paired on the same images.",
        band_table(results),
        numbers=results[results["family"] == CLEAN],
    )
    if len(attacked := results[results["family"].isin(ATTACKED)]):
        yield Figure(
            "attacks",
            "Accuracy under attack",
            "An image counts only if it is right when clean and under the attack, except that "
            "filter_last, 8bit and noise rows are the plain accuracy after all steps. A stronger "
            "attack could only lower a figure, so each is an upper bound. L∞ is the largest change "
            "of a pixel, and the leak is the mean share of the perturbation's energy outside the "
            "attack band.",
            attack_table(attacked),
            numbers=attacked,
        )
    members = each_seed(runs)
    stages = figures.stacked(members, lambda run: run.stages)
    if len(stages):
        yield Figure(
            "stages",
            "Stages of the thorough attack",
            "Each stage attacks the images that are left, and a row counts those that it fooled. "
            "Their cost is in passes through the model, forwards and backwards, over all stages. "
            "If the last stages still fool many images, a longer attack would fool more.",
            stage_table(stages.drop(columns=["run"] * (len(members) == 1))),
            numbers=stages,
        )
