"""A result: the tables and charts of one run, from records in memory or in a folder."""

import copy
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
from PIL import Image

from lightning_freq.errors import InputError
from lightning_freq.results.aggregate import Outcomes, aggregate, budget_curve, by_epoch, by_stage
from lightning_freq.results.classes import per_class
from lightning_freq.results.keys import (
    ATTACK,
    ATTACKED,
    CLEAN,
    THREAT,
    WORST_CASE,
    Key,
    keys_of,
)
from lightning_freq.results.metrics import gradient_spectra
from lightning_freq.results.shortcuts import shortcut_rates
from lightning_freq.results.statistics import Correct
from lightning_freq.store.records import AnyRecords, RecordInfo, Records, StoredRecords
from lightning_freq.store.run_folder import RunFolder

if TYPE_CHECKING:
    from lightning_freq.report.page import Figure, Page


class Result:
    """What `analyze` and `load_run` return. Tables describe the last epoch, and hold fractions.

    Only small tables are kept. The records of a stored run are read again when they are needed,
    so a report's memory does not grow with its runs.
    """

    seed = 0
    """Which of an experiment's seeds this is, where a report pools them."""

    def __init__(
        self,
        records: AnyRecords,
        picture: Image.Image | None = None,
        *,
        name: str = "",
        folder: RunFolder | None = None,
    ) -> None:
        self.source, self._picture, self.folder = records, picture, folder
        self.name = name or records.info.model or "result"

    @property
    def results(self) -> pd.DataFrame:
        """A row for each condition, as in results.csv."""
        return self._aggregates[0]

    @property
    def classes(self) -> pd.DataFrame:
        """Recall, precision and collapse for each class and condition, as in classes.csv."""
        return per_class(self.source)

    @cached_property
    def budgets(self) -> pd.DataFrame:
        """Top-1 against ε for each attack, as in budgets.csv."""
        return budget_curve(self.source)

    @cached_property
    def epochs(self) -> pd.DataFrame:
        """Top-1 under each condition after each epoch."""
        return by_epoch(self.source)

    @cached_property
    def gradients(self) -> pd.DataFrame:
        """The share of the input gradient's energy at each radius, after each epoch."""
        return gradient_spectra(self.source)

    @cached_property
    def shortcuts(self) -> pd.DataFrame:
        """Each class's dominant-frequency map, with its rates and its verdict, if asked for."""
        return shortcut_rates(self.source)

    @cached_property
    def stages(self) -> pd.DataFrame:
        """How many images each stage of the thorough attack fooled, and at what cost."""
        return by_stage(self.source)

    @property
    def records(self) -> Records:
        """Every record of every epoch. `records.frame()` is a DataFrame."""
        return self.source.read_all()

    @property
    def info(self) -> RecordInfo:
        return self.source.info

    @property
    def picture(self) -> Image.Image | None:
        """Example images, each above its spectrum."""
        if self.folder is not None and self.folder.examples.exists():
            with Image.open(self.folder.examples) as stored:
                return stored.copy()
        return self._picture

    @property
    def charts(self) -> dict[str, "Figure"]:
        """The report's charts by name. Each shows itself in a notebook, and has `save`."""
        return {figure.name: figure for figure in self._page().figures if figure.chart is not None}

    def findings(self) -> list[str]:
        """What the numbers show, what to doubt and what to try next, in plain sentences."""
        from lightning_freq.report.report import run_findings

        return [str(finding) for finding in run_findings(self, self.classes)]

    def save(self, folder: Path | str) -> Path:
        """Store it as a run that `load_run`, `report` and `compare` open. Returns the folder."""
        from lightning_freq.report.saving import save_run

        return save_run(self, RunFolder(folder))

    def __repr__(self) -> str:
        from lightning_freq.report.tables import result_tables

        tables = (table.to_string(index=False) for table in result_tables(self.results))
        return "\n\n".join([f"Result of {self.name}", *tables])

    def _repr_html_(self) -> str:
        return self._page().for_notebook()

    def named(self, name: str) -> Self:
        renamed = copy.copy(self)
        renamed.name = name
        return renamed

    @property
    def seeds(self) -> dict[int, "Result"]:
        """The run of each seed. `seeds.Seeds` has several."""
        return {self.seed: self}

    @property
    def clean(self) -> pd.DataFrame:
        return self.results[self.results["family"] == CLEAN]

    @property
    def attacked(self) -> pd.DataFrame:
        """The attacks, their worst cases and their controls."""
        return self.results[self.results["family"].isin(ATTACKED)]

    @property
    def strongest(self) -> pd.DataFrame:
        """For each band and budget, the worst case of the attacks within ε, or the only one."""
        rows = self.results[self.results["family"] == ATTACK]
        rows = rows[rows["attack"].isin([WORST_CASE, *self.info.bounded])]
        worst_first = rows.sort_values("attack", key=lambda name: name != WORST_CASE)
        return worst_first.drop_duplicates(THREAT).sort_index()

    @property
    def labels(self) -> pd.Series:
        """Each image's class, indexed by image."""
        return self._aggregates[1].labels

    def key(self, band: str, attack: str = "none", **more: Any) -> Key | None:
        """The first condition with these values in `results`, which has the least ε."""
        return next(iter(keys_of(self._matching(band, attack, more))), None)

    def correct(self, key: Key | None) -> Correct:
        """Right or wrong for each image under one condition. It reads no file."""
        return self._aggregates[1].correct(key)

    def under(self, band: str, attack: str = "none", **more: Any) -> pd.DataFrame:
        """The last epoch's records with these values, indexed by image. Of several ε, the least."""
        least = self._matching(band, attack, more)["eps"].unique().tolist()
        columns = [name for name in self.source.columns if name != "gradient_spectrum"]
        return self.select(columns, **more | {"band": band, "attack": attack, "eps": least})

    def select(self, columns: list[str], **wanted: Any) -> pd.DataFrame:
        """Some columns of the last epoch's records, and `correct`, indexed by image."""
        columns = list(dict.fromkeys(["image", "rank", *columns]))
        frame = self.source.select(columns, epoch=self.source.epochs[-1:], **wanted).to_pandas()
        return frame.assign(correct=frame["rank"] == 1).set_index("image")

    def _matching(self, band: str, attack: str, more: dict[str, Any]) -> pd.DataFrame:
        rows = self.results
        for column, value in {"band": band, "attack": attack, **more}.items():
            rows = rows[rows[column] == value]
        return rows[rows["eps"] == rows["eps"].min()]

    @cached_property
    def _aggregates(self) -> tuple[pd.DataFrame, Outcomes]:
        return aggregate(self.source)

    def _page(self) -> "Page":
        # The report draws from this class, and so can only be imported once it exists.
        from lightning_freq.report.report import result_page

        return result_page(self)


def load_run(folder: str | os.PathLike[str]) -> Result:
    """The result in a run's folder, as far as the run has come. It needs no model and no data."""
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give the folder of a run.")
    if (result := open_run(path)) is None:
        inside = sorted(file.parent for file in path.glob("*/records.parquet"))
        example = f", such as {inside[0]}" if inside else ""
        raise InputError(f"{path} holds no records. Give the folder of a run{example}.")
    return result


def open_run(path: Path, name: str | None = None) -> Result | None:
    """A run as far as it has come, or None if it has no records yet."""
    folder = RunFolder(path)
    records = StoredRecords(folder.records) if folder.records.exists() else folder.read_records()
    if records is None or not records.epochs:
        return None
    return Result(records, name=name or path.resolve().name, folder=folder)
