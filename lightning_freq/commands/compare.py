"""`lightning-freq compare`: runs against the first of them, in pairs on the same images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lightning_freq.errors import InputError, warn
from lightning_freq.report.comparison import (
    comparison_table,
    shared_images,
    standard_first,
)
from lightning_freq.report.findings import run_warnings, what_intervals_cover
from lightning_freq.report.report import page_of_runs, side_by_side
from lightning_freq.report.result import load_run
from lightning_freq.report.terminal import print_findings, print_table
from lightning_freq.results.folders import is_run, runs_below, with_seeds_pooled
from lightning_freq.results.run import Run
from lightning_freq.store.run_folder import RunFolder

_MAX_ROWS = 60


def print_comparison(*paths: Path, out: Path | None = None) -> None:
    """Each path is a run or a folder of runs. `out` gets the report, and its tables as files."""
    runs = _open([path.expanduser() for path in paths])
    runs, warnings = _on_the_same_images(runs)
    for doubt in warnings + run_warnings(runs):
        warn(doubt)
    figures, findings = side_by_side(runs)
    print(f"First: {runs[0].name}")
    if len(runs) == 2:
        print(f"Second: {runs[1].name}")
    table = next((figure.numbers for figure in figures if figure.numbers is not None), None)
    if table is None:
        raise InputError("the runs share no condition. Evaluate them with the same settings.")
    if len(runs) > 2 and len(table) > _MAX_ROWS:
        print(f"Each on its own band. The report of --out FOLDER has all {len(table):,} rows.")
        table = table[table["on_own_bands"]]
    print_table(comparison_table(table))
    print(f"Intervals: {what_intervals_cover(runs)}")
    print_findings(finding for finding in findings if finding.figure == "comparison")
    if out is not None:
        folder = RunFolder(out)
        if is_run(folder.path) or (folder.path / "study.json").exists():
            raise InputError(f"{out} holds a run or a study with a report. Give another --out.")
        page = page_of_runs(f"Compared with {runs[0].name}", runs, figures, findings)
        replace(page, warnings=[*warnings, *page.warnings]).write(folder.report)
        page.export(folder.path / "export")
        print(f"Report: {folder.report}")


def _open(paths: Sequence[Path]) -> list[Run]:
    runs: list[Run] = []
    for path in paths:
        if path.is_dir() and not is_run(path):
            below = standard_first(runs_below(path))
            runs += [run.named(str(path / run.name)) for run in below] if paths[1:] else below
        else:
            runs.append(load_run(path).named(str(path)))
    if len(runs) < 2:
        raise InputError("there is only one run. Give two or more, or a folder that holds them.")
    # Where all are seeds of one experiment, it is the seeds that are to be compared.
    experiments = with_seeds_pooled(runs)
    return experiments if len(experiments) > 1 else runs


def _on_the_same_images(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    first, kept, warnings = runs[0], [runs[0]], []
    for run in runs[1:]:
        count, agree = shared_images(first, run)
        kept += [run] * bool(count)
        if not count:
            warnings.append(f"{run.name} shares no image with {first.name}, and is left out.")
        elif not agree:
            warnings.append(
                f"{first.name} and {run.name} give some images different class names. "
                "Check that it is the same data."
            )
    if len(kept) < 2:
        other = runs[1].name if len(runs) == 2 else "the other runs"
        raise InputError(
            f"{first.name} and {other} share no image. Evaluate them on one data.path."
        )
    return kept, warnings
