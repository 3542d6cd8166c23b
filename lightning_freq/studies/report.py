"""A study's report: its page, and its summary in the terminal and in W&B."""

import io
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from lightning_freq.config import build
from lightning_freq.errors import InputError, quoted, warn
from lightning_freq.report.findings import run_warnings, what_intervals_cover
from lightning_freq.report.page import Figure, Finding, Page, to_png
from lightning_freq.report.report import folder_page, run_page, side_by_side, table_figures
from lightning_freq.report.sections.attacks import upper_bound
from lightning_freq.report.terminal import print_findings, print_table
from lightning_freq.results.run import Run, is_run, pooled
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.store.status import FINISHED
from lightning_freq.studies.definition import Study
from lightning_freq.studies.figures import COMPARE_TRAININGS, FIGURES, Groups
from lightning_freq.studies.manifest import read_manifest, state_of
from lightning_freq.tracking.tracker import Tracker

_SCREEN_DPI = 144


def study_page(path: Path) -> Page:
    manifest = read_manifest(path)
    groups, missing = _finished_runs(path, manifest)
    runs = [run for group in groups.values() for run in group]
    warnings = [f"No table covers these runs: {quoted(missing, 12)}."] if missing else []
    if not runs:
        return Page(manifest["title"], _facts(manifest, runs), warnings, [])
    figures = [figure for name in manifest["figures"] for figure in FIGURES[name](groups)]
    findings = _stated(figures)
    # A training that another run evaluates is shown through that run.
    evaluated = {planned["model"] for planned in manifest["runs"]}
    shown = {planned["group"] for planned in manifest["runs"] if planned["name"] not in evaluated}
    topics: set[str] = set()
    compare = not COMPARE_TRAININGS & set(manifest["figures"])
    for name, group in groups.items():
        if name in shown and group:
            details, found = _details(name, group, compare=compare)
            figures += details
            findings += [finding for finding in found if finding.topic not in topics]
            topics |= {finding.topic for finding in found}
    findings += upper_bound([run for name in groups if name in shown for run in groups[name]])
    return Page(
        manifest["title"], _facts(manifest, runs), warnings + run_warnings(runs), figures, findings
    )


def _stated(figures: list[Figure]) -> list[Finding]:
    """What the figures say themselves. What several seeds say alike is given once."""
    alike = defaultdict(list)
    for figure in figures:
        if figure.finding:
            seed = figure.title.removesuffix(")").partition(" (seed ")[2]
            alike[figure.finding].append((seed, figure.name))
    findings = []
    for text, found in alike.items():
        seeds = ", ".join(seed for seed, _ in found if seed)
        findings.append(Finding(f"{text} (Seed {seeds}.)" if seeds else text, found[0][1], text))
    return findings


def _finished_runs(path: Path, manifest: dict[str, Any]) -> tuple[Groups, list[str]]:
    """Each group's runs with their seeds pooled, and the names of those that cannot be shown."""
    by_item: dict[tuple[str, str], dict[int, Run]] = defaultdict(dict)
    missing = []
    for planned in manifest["runs"]:
        folder = path / planned["name"]
        state = state_of(folder, planned["request"], planned["model"])
        run = Run.open(folder) if state == FINISHED else None
        if run is None:
            missing.append(f"{planned['name']} ({state})")
        else:
            by_item[planned["group"], planned["item"] or planned["group"]][planned["seed"]] = run
    groups: Groups = defaultdict(list)
    for (group, item), seeds in by_item.items():
        groups[group].append(pooled(seeds, item))
    return groups, missing


def _details(group: str, runs: list[Run], *, compare: bool) -> tuple[list[Figure], list[Finding]]:
    """The full tables of a group's runs and their findings, under names that no other group has."""
    compared, findings = side_by_side(runs) if compare else ([], [])
    figures = [
        replace(figure, name=f"all-{group}-{figure.name}", title=f"{figure.title} ({group} runs)")
        for figure in (*table_figures(runs), *compared)
        if figure.chart is None
    ]
    return figures, [replace(one, figure=f"all-{group}-{one.figure}") for one in findings]


def _facts(manifest: dict[str, Any], runs: list[Run]) -> dict[str, str]:
    finished = sum(len(run.seeds) for run in runs)
    return {
        "Question": manifest["about"],
        "Data": ", ".join(dict.fromkeys(run.info.data for run in runs)),
        "Models": ", ".join(dict.fromkeys(run.info.model for run in runs)),
        "Image size": ", ".join(dict.fromkeys("{}×{}".format(*run.info.size) for run in runs)),
        "Runs": f"{finished} of {len(manifest['runs'])} finished",
        "Intervals": what_intervals_cover(runs),
    }


def redraw(path: Path, *, export: bool = False) -> Path:
    """Write the report of a run, a study or a folder of runs, from what it holds now."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run, a study or a folder of runs.")
    folder = RunFolder(path)
    if folder.is_study:
        page = study_page(path)
    elif is_run(path):
        page = run_page(path)
    else:
        page = folder_page(path)
    page.write(folder.report)
    if export:
        page.export(path / "export")
    return folder.report


def conclude_study(study: Study, *, with_wandb: bool) -> None:
    page, report = study_page(study.folder), RunFolder(study.folder).report
    page.write(report)
    for figure in page.figures:
        if figure.name.startswith(("claim", "summary")):
            print(figure.title)
            print_table(figure.table)
    print_findings(page.findings)
    for text in page.warnings:
        warn(text)
    config = build(study.settings).wandb
    if with_wandb and page.figures:
        tracker = Tracker(replace(config, group=config.group or study.folder.name), study.folder)
        run_id = read_manifest(study.folder)["id"]
        tracker.start(run_id, "summary", {"study": study.name}, tags=["summary"])
        tracker.log_summary(
            {figure.name: figure.table for figure in page.figures if len(figure.table)},
            (
                (figure.name, Image.open(io.BytesIO(to_png(figure.chart, _SCREEN_DPI))))
                for figure in page.figures
                if figure.chart is not None
            ),
        )
        tracker.finish()
    print(f"Report: {report}")
