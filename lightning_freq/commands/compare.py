"""`lightning-freq compare`: runs against the first of them, in pairs on the same images."""

from collections.abc import Sequence
from pathlib import Path

from lightning_freq.errors import InputError, warn
from lightning_freq.report.comparison import (
    comparison_table,
    on_the_same_data,
    standard_first,
)
from lightning_freq.report.findings import run_warnings, what_intervals_cover
from lightning_freq.report.report import left_out, page_of_runs, side_by_side
from lightning_freq.report.result import load_run
from lightning_freq.report.terminal import print_findings, print_table
from lightning_freq.results.folders import is_run, runs_below, with_seeds_pooled
from lightning_freq.results.run import Run
from lightning_freq.store.run_folder import RunFolder

_MAX_ROWS = 60


def print_comparison(*paths: Path, out: Path | None = None) -> None:
    """Each path is a run or a folder of runs. `out` gets the report, and its tables as files."""
    folder = RunFolder(out) if out is not None else None
    if folder and (is_run(folder.path) or folder.is_study):
        raise InputError(f"{out} holds a run or a study with a report. Give another --out.")
    runs, reasons = on_the_same_data(_open([path.expanduser() for path in paths]))
    if len(runs) < 2:
        raise InputError(f"{' '.join(reasons)} Evaluate the runs on one data.path.")
    for warning in left_out(reasons) + run_warnings(runs):
        warn(warning)
    figures, findings = side_by_side(runs)
    print(f"First: {runs[0].name}")
    if len(runs) == 2:
        print(f"Second: {runs[1].name}")
    table = next((figure.numbers for figure in figures if figure.name == "comparison"), None)
    if table is None:
        raise InputError("the runs share no condition. Evaluate them with the same settings.")
    if len(runs) > 2 and len(table) > _MAX_ROWS:
        print(f"Each on its own band. The report of --out FOLDER has all {len(table):,} rows.")
        table = table[table["on_own_bands"]]
    print_table(comparison_table(table))
    print(f"Intervals: {what_intervals_cover(runs)}")
    shown = {figure.name for figure in figures}
    print_findings(finding for finding in findings if finding.figure in shown)
    if folder:
        title = f"Compared with {runs[0].name}"
        page = page_of_runs(title, runs, figures, findings, left_out(reasons))
        page.write(folder.report)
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
