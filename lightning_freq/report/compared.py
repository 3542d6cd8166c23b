"""What `compare` returns: several runs as one result, with the report of their differences."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from lightning_freq.errors import InputError
from lightning_freq.report.comparison import comparison_table, on_the_same_data
from lightning_freq.report.page import Page
from lightning_freq.report.report import left_out, page_of_runs, side_by_side
from lightning_freq.report.result import Result
from lightning_freq.results.folders import is_run
from lightning_freq.results.run import stacked
from lightning_freq.store.records import Records
from lightning_freq.store.run_folder import RunFolder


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
