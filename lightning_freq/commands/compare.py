"""`compare`: runs against the first of them, in pairs on the same images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from lightning_freq.errors import InputError, warn
from lightning_freq.report.comparison import comparison_table, on_the_same_data, standard_first
from lightning_freq.report.findings import what_intervals_cover
from lightning_freq.report.page import Page
from lightning_freq.report.report import left_out, page_of_runs, side_by_side
from lightning_freq.report.result import Result, load_run
from lightning_freq.report.terminal import print_findings, print_table
from lightning_freq.results.run import is_run, pooled, runs_below, stacked, with_seeds_pooled
from lightning_freq.store.records import Records
from lightning_freq.store.run_folder import RunFolder

Given = Result | str | os.PathLike[str]
_MAX_ROWS = 60


def _of_each_run(table: str) -> Any:
    return property(lambda self: stacked(self.runs, lambda run: getattr(run, table)))


class Comparison(Result):
    """Each table holds all the runs' rows, after a column `run`.

    Attributes:
        runs: The results that are compared. The first is the reference.
        differences: Each later run minus the first, under each condition that the two share.
    """

    results = _of_each_run("results")
    classes = _of_each_run("classes")
    budgets = _of_each_run("budgets")
    stages = _of_each_run("stages")
    shortcuts = _of_each_run("shortcuts")
    corruptions = _of_each_run("corruptions")
    distances = _of_each_run("distances")
    layers = _of_each_run("layers")
    epochs = _of_each_run("epochs")
    gradients = _of_each_run("gradients")

    def __init__(self, runs: Sequence[Result]) -> None:
        self.runs, reasons = on_the_same_data(runs)
        if len(self.runs) < 2:
            raise InputError(f"{' '.join(reasons)} Evaluate the runs on one data.path.")
        self.name, self._seeds = f"Compared with {runs[0].name}", runs[0]._seeds
        figures, findings = side_by_side(self.runs)
        table = next((figure.numbers for figure in figures if figure.name == "comparison"), None)
        if table is None:
            raise InputError("the runs share no condition. Evaluate them with the same settings.")
        self.differences: pd.DataFrame = table
        self._page = page_of_runs(self.name, self.runs, figures, findings, left_out(reasons))

    @property
    def records(self) -> Records:
        """Every record of every run, with its label as `run`."""
        tables = {run.name: run.records.table.drop_columns("run") for run in self.runs}
        joined = Records.join(
            Records(table.append_column("run", pa.repeat(name, len(table))))
            for name, table in tables.items()
        )
        return replace(joined, info=self.info)

    def page(self) -> Page:
        return self._page

    def findings(self) -> list[str]:
        return [finding.text for finding in self._page.findings]

    def metrics(self) -> dict[str, float]:
        """Each run's named numbers, after its label."""
        return {f"{run.name}/{k}": v for run in self.runs for k, v in run.metrics().items()}

    def save(self, folder: Path | str) -> Path:
        """Write report.html, and each chart and table under `export/`."""
        target = RunFolder(folder)
        if is_run(target.path) or target.is_study:
            raise InputError(f"{folder} holds a run or a study with a report. Give another folder.")
        self._page.write(target.report)
        self._page.export(target.path / "export")
        return target.path

    def _terminal_tables(self) -> list[pd.DataFrame]:
        return [comparison_table(self.differences)]


def compare(runs: Mapping[str, Given | Sequence[Given]] | Sequence[Given]) -> Comparison:
    """Set runs against the first, and say in which bands, corruptions and classes they differ.

    Args:
        runs: Results or run folders, under your own labels. Under one label may also stand the
            seeds of one experiment, as a list or as the folder that holds them. Without labels,
            in a list, each goes by its own name.

    Returns:
        A result whose tables have a column `run` with the labels. Its `differences` are the paired
        tests, and `save(folder)` writes its report.

    Example:
        >>> from lightning_freq import analyze
        >>> labels = torch.arange(40) % 2
        >>> images = torch.eye(3)[labels].view(40, 3, 1, 1).repeat(1, 1, 8, 8)  # red and green
        >>> colour = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        >>> found = analyze(colour, (images, labels), bands=["full", "lp2"])
        >>> compare({"baseline": found, "mine": found}).findings()[1]
        'No band tells a run from baseline. That does not make them equal.'
    """
    if isinstance(runs, Mapping):
        found = [_experiment(given).named(str(label)) for label, given in runs.items()]
    else:
        found = _opened(runs if isinstance(runs, list | tuple) else [runs])  # type: ignore[list-item]
    if len(found) < 2:
        raise InputError("there is only one run. Give two or more, or a folder that holds them.")
    comparison = Comparison(found)
    for warning in comparison.page().warnings:
        warn(warning)
    return comparison


def print_comparison(*paths: Path, out: Path | None = None) -> None:
    """Each path is a run or a folder of runs. `out` gets the report, and its tables as files."""
    comparison = compare(paths)
    if out is not None:
        comparison.save(out)
    runs, table = comparison.runs, comparison.differences
    print(f"First: {runs[0].name}")
    if len(runs) == 2:
        print(f"Second: {runs[1].name}")
    if len(runs) > 2 and len(table) > _MAX_ROWS:
        print(f"Each on its own band. The report of --out FOLDER has all {len(table):,} rows.")
        table = table[table["on_own_bands"]]
    print_table(comparison_table(table))
    print(f"Intervals: {what_intervals_cover(runs)}")
    print_findings(comparison.findings())
    if out is not None:
        print(f"Report: {out / 'report.html'}")


def _experiment(given: Given | Sequence[Given]) -> Result:
    """What stands under one label: a run, or the runs of several seeds."""
    if isinstance(given, list | tuple):
        seeds = [_experiment(one) for one in given]
        stored = [one.folder and one.folder.replicate for one in seeds]
        if not seeds or any(len(one.seeds) > 1 for one in seeds):
            raise InputError("a list under one label must hold one run for each seed.")
        # Results in memory do not know their seeds, so their places in the list pair them.
        numbers = [replicate[1] for replicate in stored if replicate]
        if len(set(numbers)) < len(seeds):
            numbers = list(range(len(seeds)))
        return pooled(dict(zip(numbers, seeds, strict=True)), seeds[0].name)
    found = with_seeds_pooled(_runs_in(given))  # type: ignore[arg-type]
    if len(found) > 1:
        raise InputError(
            f"{given} holds {len(found)} experiments, and a label stands for one. Give each a "
            "label of its own."
        )
    return found[0]


def _opened(listed: Sequence[Given]) -> list[Result]:
    runs = [run for given in listed for run in _runs_in(given, with_path=len(listed) > 1)]
    names = [run.name for run in runs]
    runs = [
        run.named(f"{run.name} ({place})") if names.count(run.name) > 1 else run
        for place, run in enumerate(runs, 1)
    ]
    # Where all are seeds of one experiment, it is the seeds that are to be compared.
    experiments = with_seeds_pooled(runs)
    return experiments if len(experiments) > 1 else runs


def _runs_in(given: Given, *, with_path: bool = False) -> list[Result]:
    if isinstance(given, Comparison) or not isinstance(given, Result | str | os.PathLike):
        raise InputError(f"got a {type(given).__name__}: expected one run's result, or a folder.")
    if isinstance(given, Result):
        return [given]
    path = Path(given).expanduser()
    if not path.is_dir() or is_run(path):
        return [load_run(path).named(str(path))]
    below = standard_first(runs_below(path, Result))
    return [run.named(str(path / run.name)) for run in below] if with_path else below
