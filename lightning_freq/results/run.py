"""A run's tables, for one seed or pooled over several, and the runs below a folder."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import pandas as pd
import pyarrow as pa
from PIL import Image

from lightning_freq.errors import InputError, legible
from lightning_freq.results import aggregate
from lightning_freq.results.aggregate import per_class
from lightning_freq.results.keys import (
    ATTACK,
    ATTACKED,
    CLEAN,
    KEY,
    THREAT,
    WORST_CASE,
    Key,
    keys_of,
)
from lightning_freq.results.statistics import holm, paired
from lightning_freq.store.records import AnyRecords, RecordInfo, Records, StoredRecords
from lightning_freq.store.run_folder import RunFolder

_SEED_IN_NAME = re.compile(r"[-_/ ]?seed[-_=]?\d+")


@dataclass(frozen=True)
class _Seed:
    """What one seed measured."""

    records: AnyRecords
    picture: Image.Image | None
    folder: RunFolder | None

    @cached_property
    def summary(self) -> aggregate.Summary:
        return aggregate.Summary(self.records)


class Run:
    """The tables of one model's measurement. They describe the last epoch, and hold fractions.

    `pooled` joins the runs of several seeds. Its tables then hold means, intervals that cover
    images and seeds, a column `seeds`, and each seed's value in columns such as `top1_seed0`.

    Only small tables are kept. The records of a stored run are read again when they are needed,
    so a report's memory does not grow with its runs.
    """

    def __init__(
        self,
        records: AnyRecords,
        picture: Image.Image | None = None,
        *,
        name: str = "",
        folder: RunFolder | None = None,
    ) -> None:
        self._seeds = {0: _Seed(records, picture, folder)}
        self.name = legible(name or records.info.model or "result")

    @classmethod
    def open(cls, path: Path, name: str | None = None) -> Self | None:
        """A stored run as far as it has come, or None if it has no records yet."""
        folder = RunFolder(path)
        is_whole = folder.records.exists()
        records = StoredRecords(folder.records) if is_whole else folder.read_records()
        if records is None or not records.epochs:
            return None
        return cls(records, name=name or path.resolve().name, folder=folder)

    @cached_property
    def results(self) -> pd.DataFrame:
        """A row for each condition, as in results.csv."""
        table = self._mean(lambda seed: seed.summary.results, KEY)
        if len(self._seeds) == 1:
            return table
        keys = keys_of(table)
        changes = [aggregate.change_columns(self.correct, key, self.info.band) for key in keys]
        order = sorted(table.index, key=lambda row: keys[row].order())
        return table.assign(**pd.DataFrame(changes)).loc[order].reset_index(drop=True)

    @property
    def clean(self) -> pd.DataFrame:
        """The rows of `results` without a perturbation."""
        return self.of_family(CLEAN)

    @property
    def attacked(self) -> pd.DataFrame:
        """The rows of `results` for the attacks, their worst cases and their controls."""
        return self.of_family(*ATTACKED)

    @property
    def strongest(self) -> pd.DataFrame:
        """For each band and budget, the worst case of the attacks within ε, or the only one."""
        rows = self.of_family(ATTACK)
        rows = rows[rows["attack"].isin([WORST_CASE, *self.info.bounded])]
        worst_first = rows.sort_values("attack", key=lambda name: name != WORST_CASE)
        return worst_first.drop_duplicates(THREAT).sort_index()

    @cached_property
    def budgets(self) -> pd.DataFrame:
        """Top-1 against ε for each attack, as in budgets.csv."""
        table = self._mean(lambda seed: aggregate.budget_curve(seed.records), [*KEY, "budget"])
        return self._without_unmeasured(table)

    @cached_property
    def epochs(self) -> pd.DataFrame:
        """Top-1 under each condition after each epoch."""
        return self._mean(lambda seed: aggregate.by_epoch(seed.records), ["epoch", *KEY])

    @cached_property
    def gradients(self) -> pd.DataFrame:
        """The share of the input gradient's energy at each radius, after each epoch."""
        keys = ["epoch", "radius"]
        return self._mean(lambda seed: aggregate.gradient_spectra(seed.records), keys)

    @cached_property
    def stages(self) -> pd.DataFrame:
        """How many images each stage of the thorough attack fooled, and at what cost."""
        return self._seed_by_seed(lambda seed: aggregate.by_stage(seed.records))

    def of_family(self, *families: str) -> pd.DataFrame:
        """The rows of `results` in these families."""
        if families not in self._families:
            self._families[families] = self.results[self.results["family"].isin(families)]
        return self._families[families].copy()

    def per_class(self, *families: str) -> pd.DataFrame:
        """Recall and precision of each class. It is collapsed if it is under any seed."""
        table = self._mean(lambda seed: per_class(seed.records, families), [*KEY, "label"])
        return self._without_unmeasured(table)

    @property
    def info(self) -> RecordInfo:
        """What holds for all the records: the model, the data, the training band and more."""
        return self._first.records.info

    @property
    def folder(self) -> RunFolder | None:
        """Where the run is stored, if it is. Of several seeds, the first one's."""
        return self._first.folder

    @property
    def picture(self) -> Image.Image | None:
        """Example images, each above its spectrum."""
        if self.folder is not None and self.folder.examples.exists():
            with Image.open(self.folder.examples) as stored:
                return stored.copy()
        return self._first.picture

    @property
    def seeds(self) -> dict[int, Self]:
        """The run of each seed."""
        if len(self._seeds) == 1:
            return dict.fromkeys(self._seeds, self)
        return {number: self._of({number: seed}) for number, seed in self._seeds.items()}

    def named(self, name: str) -> Self:
        renamed = copy.copy(self)
        renamed.name = legible(name)
        return renamed

    @property
    def records(self) -> Records:
        """Every record of every epoch. `records.frame()` is a DataFrame."""
        if len(self._seeds) == 1:
            return self._first.records.read_all()
        tables = {number: seed.records.read_all().table for number, seed in self._seeds.items()}
        joined = Records.join(
            Records(table.append_column("seed", pa.repeat(number, len(table))))
            for number, table in tables.items()
        )
        return replace(joined, info=self.info)

    @property
    def record_columns(self) -> list[str]:
        return self._first.records.columns

    @property
    def labels(self) -> pd.Series:
        """Each image's class, indexed by image."""
        labels = pd.concat(seed.summary.labels for seed in self._seeds.values())
        return labels[~labels.index.duplicated()]

    def key(self, band: str, attack: str = "none", **more: Any) -> Key | None:
        """The first condition with these values in `results`, which has the least ε."""
        rows = self.results
        for column, value in {"band": band, "attack": attack, **more}.items():
            rows = rows[rows[column] == value]
        return next(iter(keys_of(rows[rows["eps"] == rows["eps"].min()])), None)

    def correct(self, key: Key | None) -> pd.DataFrame:
        """Images × seeds: 1 for right and 0 for wrong. It is empty if `key` was not measured."""
        if key in self._not_measured:
            key = None
        seen = {number: seed.summary.correct(key) for number, seed in self._seeds.items()}
        return pd.DataFrame(seen, dtype=float).dropna(axis=1, how="all")

    def per_image(self, key: Key, column: str) -> pd.DataFrame:
        """Images × seeds: any column of the records under one condition."""
        values = {n: run.select([column], **key._asdict())[column] for n, run in self.seeds.items()}
        return pd.DataFrame(values)

    def select(self, columns: Sequence[str], **wanted: Any) -> pd.DataFrame:
        """Some columns of the last epoch's measured records, and `correct`, indexed by image.

        With several seeds an image has a row for each, told apart by a column `seed`. Those rows
        are not independent, so take intervals from `correct` or `per_image`.
        """
        columns = list(dict.fromkeys(["image", "rank", *columns]))

        def read(seed: _Seed) -> pd.DataFrame:
            last = seed.records.epochs[-1:]
            return seed.records.select(columns, epoch=last, **wanted).to_pandas()

        frame = self._seed_by_seed(read).dropna(subset="rank")
        return frame.assign(correct=frame["rank"] == 1).set_index("image")

    @cached_property
    def _families(self) -> dict[tuple[str, ...], pd.DataFrame]:
        """The answers of `of_family`. A report asks often, and a copy is faster than a search."""
        return {}

    @property
    def _first(self) -> _Seed:
        return next(iter(self._seeds.values()))

    @property
    def _not_measured(self) -> set[Key]:
        return {key for seed in self._seeds.values() for key in seed.summary.not_measured}

    def _without_unmeasured(self, table: pd.DataFrame) -> pd.DataFrame:
        if len(self._seeds) == 1 or not (left_out := self._not_measured):
            return table
        return table.loc[[key not in left_out for key in keys_of(table)]]

    def _of(self, seeds: Mapping[int, _Seed]) -> Self:
        run = type(self)(self._first.records, name=self.name)
        run._seeds = dict(sorted(seeds.items()))
        return run

    def _seed_by_seed(self, table_of: Callable[[_Seed], pd.DataFrame]) -> pd.DataFrame:
        if len(self._seeds) == 1:
            return table_of(self._first)
        return _joined([table_of(seed).assign(seed=n) for n, seed in self._seeds.items()])

    def _mean(self, table_of: Callable[[_Seed], pd.DataFrame], keys: list[str]) -> pd.DataFrame:
        rows = self._seed_by_seed(table_of)
        return rows if len(self._seeds) == 1 else aggregate.mean_over_seeds(rows, keys)


AnyRun = TypeVar("AnyRun", bound=Run)
Pair = tuple[Mapping[str, Any], pd.DataFrame, pd.DataFrame]
"""The cells that name a row, and the two sets of outcomes that it compares."""


def pooled(runs: Mapping[int, AnyRun], name: str) -> AnyRun:
    """The runs of one experiment, each under its seed, as one run."""
    seeds = {number: run._first for number, run in runs.items()}
    return next(iter(runs.values()))._of(seeds).named(name)


def each_seed(runs: Sequence[AnyRun]) -> list[AnyRun]:
    """Every run of every seed, with the seed in its name where there are several."""
    return [
        one.named(f"{run.name}, seed {seed}") if len(run.seeds) > 1 else run
        for run in runs
        for seed, one in run.seeds.items()
    ]


def stacked(runs: Sequence[AnyRun], table: Callable[[AnyRun], pd.DataFrame]) -> pd.DataFrame:
    """Each run's table below the last, with its name in the first column."""
    joined = _joined([table(run).assign(run=run.name) for run in runs])
    return joined[["run", *joined.columns.drop("run")]]


def paired_table(
    runs: Sequence[AnyRun], pairs: Callable[[AnyRun], Iterable[Pair]], *, pool_seeds: bool = False
) -> pd.DataFrame:
    """A row for each pair of each run, with the paired test of its second side against its first.

    After `run` and the pair's own cells come `images`, `first_top1`, `second_top1`, `change` with
    its interval, `p_value`, and `p_holm`, which allows for the number of rows. A pair whose sides
    share no image is left out. With `pool_seeds`, the variance among seeds is pooled over a pair's
    first side and the second sides of all the pairs that have its cells.
    """
    everyone = [pair for run in runs for pair in pairs(run)] if pool_seeds else []
    rows = []
    for run in runs:
        for names, first, second in pairs(run):
            peers = [other for cells, _, other in everyone if cells == names]
            if pair := paired(first, second, peers=[first, *peers] if peers else ()):
                row = {"run": run.name, **names, "images": pair.images}
                row |= {"first_top1": pair.first, "second_top1": pair.second}
                rows.append(row | pair.change_columns())
    table = pd.DataFrame(rows)
    return table.assign(p_holm=holm(table["p_value"])) if rows else table


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.manifest.exists() or folder.records.exists()


def runs_below(path: Path, kind: type[AnyRun]) -> list[AnyRun]:
    """The runs with records in a folder and in the folders of that folder."""
    found = [inner for depth in ("*", "*/*") for inner in path.glob(f"{depth}/") if is_run(inner)]
    # lp8 before lp10.
    found.sort(key=lambda inner: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(inner)))
    runs = [run for inner in found if (run := kind.open(inner, str(inner.relative_to(path))))]
    if not runs:
        raise InputError(f"{path} is not a run or a study, and holds no run with records.")
    return runs


def with_seeds_pooled(runs: Sequence[AnyRun]) -> list[AnyRun]:
    groups: dict[object, list[tuple[int, AnyRun]]] = defaultdict(list)
    for place, run in enumerate(runs):
        experiment, seed = (run.folder and run.folder.replicate) or (place, 0)
        groups[experiment].append((seed, run))
    found: list[AnyRun] = []
    for group in groups.values():
        # Two runs of one seed are copies, or differ in something that their settings do not show.
        if len(dict(group)) < len(group) or len(group) == 1:
            found += [run for _, run in group]
        else:
            names = dict.fromkeys(_SEED_IN_NAME.sub("", run.name) or "runs" for _, run in group)
            found.append(pooled(dict(group), " + ".join(names)))
    return found
