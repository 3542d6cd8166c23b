"""What `analyze` and `load_run` return: a run's tables, with its report on top."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from lightning_freq.errors import InputError
from lightning_freq.report import pictures
from lightning_freq.report.findings import UNFINISHED, image_notes, is_unfinished
from lightning_freq.report.page import Figure, Page
from lightning_freq.report.report import result_page, run_findings, run_page
from lightning_freq.report.sections import listed_families, sections_for
from lightning_freq.report.sections.layers import layer_changes
from lightning_freq.report.sections.shortcuts import shortcut_rates
from lightning_freq.report.terminal import print_table
from lightning_freq.results.corruptions import by_corruption
from lightning_freq.results.distances import by_band
from lightning_freq.results.run import Run
from lightning_freq.store.records import Records
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.store.tables import write_csv


class Result(Run):
    """The tables, charts and findings of one model's measurement.

    `analyze` and `load_run` return one. Its tables are DataFrames that describe the last epoch and
    hold fractions. In a notebook it shows its findings and charts.

    Args:
        records: A row for each image under each condition, in memory or in a file.
        picture: Example images for the report.
        name: What tables and charts call it. The default is the model's name.
        folder: The run's folder, if it is stored.

    Attributes:
        results: A row for each condition, as in results.csv.
        clean: The rows of `results` without a perturbation.
        attacked: Its rows for attacks, their worst cases and their controls.
        classes: Recall, precision and collapse for each class and condition.
        budgets: Top-1 against ε for each attack.
        stages: How many images each stage of the thorough attack fooled.
        shortcuts: Each class's dominant-frequency map and its verdict, if they were searched for.
        corruptions: Top-1 for each corruption and severity, if they were measured.
        distances: The median distance from failing in each attack band, if it was measured.
        layers: How much each layer changes without each band, if that was measured.
        epochs: Top-1 under each condition after each epoch.
        gradients: The spectrum of the input gradient after each epoch.
        records: Every record. `records.frame()` is a DataFrame.
        charts: The report's charts by name.

    Example:
        >>> import torch
        >>> from lightning_freq import analyze
        >>> labels = torch.arange(20) % 2
        >>> images = torch.eye(3)[labels].view(20, 3, 1, 1).repeat(1, 1, 8, 8)  # red and green
        >>> colour = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        >>> found = analyze(colour, (images, labels), bands=["full", "lp2"])
        >>> found.clean.set_index("band")["top1"].to_dict()
        {'full': 1.0, 'lp2': 1.0}
        >>> found.findings()[0]
        'The model is right on 100.0% of 20 images. Always naming the commonest class gives 50.0%.'
    """

    @property
    def classes(self) -> pd.DataFrame:
        """Recall, precision and collapse for each class and condition, as in classes.csv."""
        return self.per_class(*listed_families(self))

    @cached_property
    def shortcuts(self) -> pd.DataFrame:
        """Each class's dominant-frequency map, with its rates and its verdict, if asked for."""
        if len(self.seeds) == 1:
            return shortcut_rates(self)
        tables = [shortcut_rates(run).assign(seed=seed) for seed, run in self.seeds.items()]
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def corruptions(self) -> pd.DataFrame:
        """Top-1 for each corruption and severity, as in corruptions.csv, if asked for."""
        return by_corruption(self)

    @cached_property
    def distances(self) -> pd.DataFrame:
        """The median distance in each attack band, as in distances.csv, if asked for."""
        return by_band(self)

    @cached_property
    def layers(self) -> pd.DataFrame:
        """Each layer's change without each band, as in layers.csv, if asked for."""
        return layer_changes(self)

    @property
    def charts(self) -> dict[str, Figure]:
        """The report's charts by name. Each shows itself in a notebook, and has `save`."""
        figures = self.page().figures
        return {figure.name: figure for figure in figures if figure.chart is not None}

    def page(self) -> Page:
        """The report: its findings, warnings and figures."""
        return result_page(self)

    def findings(self) -> list[str]:
        """What the numbers show, in the plain sentences with which the report opens."""
        return [finding.text for finding in run_findings(self)]

    def metrics(self) -> dict[str, float]:
        """The named numbers that go to W&B and to metrics.csv."""
        found = [section.metrics(self) for section in sections_for([self])]
        return {name: float(value) for metrics in found for name, value in metrics.items()}

    def print_tables(self) -> None:
        """Print the tables with which a command ends."""
        for table in self._terminal_tables():
            print_table(table)
        for note in image_notes(self.info):
            print(note)

    def write_tables(self, folder: RunFolder) -> None:
        """Write results.csv, classes.csv and each section's own CSV files.

        Args:
            folder: The folder of the run that this is the result of.
        """
        files = {"results.csv": self.results, "classes.csv": self.classes}
        for section in sections_for([self]):
            files |= {name: table for name, table in section.files(self).items() if len(table)}
        for name, table in files.items():
            write_csv(table, folder.path / name)

    def save(self, folder: Path | str) -> Path:
        """Store it as a run that `load_run`, `report` and `compare` open.

        Args:
            folder: A folder without a run. A file of yours that is in the way is moved aside.

        Returns:
            The folder.
        """
        if len(self.seeds) > 1:
            raise InputError(f"{self.name} has several seeds. Save each one of its `seeds`.")
        target, records = RunFolder(folder), self.records
        if is_unfinished(self):
            info = replace(records.info, warnings=[*records.info.warnings, UNFINISHED])
            records = replace(records, info=info)
        if not _holds(target, records):
            with target.saving():
                records.write(target.records)
                self.write_tables(target)
                if (picture := self.picture) is not None:
                    pictures.save(picture, target.examples)
            run_page(target.path).write(target.report)
        return target.path

    def __repr__(self) -> str:
        tables = (table.to_string(index=False) for table in self._terminal_tables())
        return "\n\n".join([f"Result of {self.name}", *tables, *image_notes(self.info)])

    def _repr_html_(self) -> str:
        return self.page().for_notebook()

    def _terminal_tables(self) -> list[pd.DataFrame]:
        tables = [table for section in sections_for([self]) for table in section.terminal(self)]
        return [table for table in tables if len(table)]


def load_run(folder: str | os.PathLike[str]) -> Result:
    """Open the result in a run's folder, as far as the run has come. It needs no model or data.

    Args:
        folder: The folder of a training, of an evaluation, or of a saved result.

    Returns:
        The run's tables, charts and findings.

    Raises:
        InputError: If the folder holds no records, or they are damaged.

    Example:
        >>> import torch
        >>> from lightning_freq import analyze, load_run
        >>> labels = torch.arange(20) % 2
        >>> images = torch.eye(3)[labels].view(20, 3, 1, 1).repeat(1, 1, 8, 8)  # red and green
        >>> colour = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        >>> folder = analyze(colour, (images, labels), bands=["full"]).save("runs/colour")
        >>> load_run(folder).results["top1"].tolist()
        [1.0]
    """
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give the folder of a run.")
    if (result := Result.open(path)) is None:
        inside = sorted(file.parent for file in path.glob("*/records.parquet"))
        example = f", such as {inside[0]}" if inside else ""
        raise InputError(f"{path} holds no records. Give the folder of a run{example}.")
    return result


def _holds(folder: RunFolder, records: Records) -> bool:
    """A notebook's cell is often run twice."""
    if not (folder.records.exists() and folder.finished):
        return False
    stored = Records.read(folder.records)
    is_same_run = (stored.info.model, stored.info.data) == (records.info.model, records.info.data)
    return is_same_run and stored.frame().equals(records.frame())
