"""The runs of one experiment under several seeds, as one result."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd

from lightning_freq.errors import quoted
from lightning_freq.report.page import Figure
from lightning_freq.results.aggregate import change_columns, reference_of
from lightning_freq.results.keys import KEY, Key, keys_of
from lightning_freq.results.result import Result
from lightning_freq.results.statistics import seed_interval
from lightning_freq.store.records import AnyRecords, RecordInfo

_LARGEST = ("linf", "max_leak", "out_of_range", "skipped", "collapsed", "epoch")


class Seeds(Result):
    """Its tables hold means, intervals that cover images and seeds, and a column `seeds`.

    `correct` has a column for each seed, and `proportion` and `paired` take that as it is. Records
    are not pooled, since an image would then count once for each seed: take those from `seeds`.
    """

    def __init__(self, runs: Mapping[int, Result], name: str) -> None:
        self._runs = dict(sorted(runs.items()))
        self._first = next(iter(self._runs.values()))
        self.name, self.folder, self._picture = name, self._first.folder, None

    @property
    def seeds(self) -> dict[int, Result]:
        return {seed: run.named(self.name) for seed, run in self._runs.items()}

    @property
    def source(self) -> AnyRecords:  # type: ignore[override]
        raise TypeError(f"{self.name} has several seeds. Draw from its records with seed_by_seed.")

    @property
    def info(self) -> RecordInfo:
        return self._first.info

    @cached_property
    def results(self) -> pd.DataFrame:
        table = self._mean(lambda run: run.results, KEY)
        keys = keys_of(table)
        changes = pd.DataFrame(
            change_columns(self.correct(reference_of(key, self.info.band)), self.correct(key))
            for key in keys
        )
        order = sorted(table.index, key=lambda row: keys[row].order())
        return table.assign(**changes).loc[order].reset_index(drop=True)

    @property
    def classes(self) -> pd.DataFrame:
        """A class is collapsed if it is under any seed."""
        return self._mean(lambda run: run.classes, [*KEY, "label"])

    @cached_property
    def budgets(self) -> pd.DataFrame:
        return self._mean(lambda run: run.budgets, [*KEY, "budget"])

    @cached_property
    def epochs(self) -> pd.DataFrame:
        return self._mean(lambda run: run.epochs, ["epoch", *KEY])

    @cached_property
    def gradients(self) -> pd.DataFrame:
        return self._mean(lambda run: run.gradients, ["epoch", "radius"])

    @property
    def labels(self) -> pd.Series:
        labels = pd.concat(run.labels for run in self._runs.values())
        return labels[~labels.index.duplicated()]

    def correct(self, key: Key | None) -> pd.DataFrame:
        seen = {seed: run.correct(key).astype(float) for seed, run in self._runs.items()}
        return pd.DataFrame(seen).dropna(axis=1, how="all")

    def _mean(self, table_of: Callable[[Result], pd.DataFrame], keys: list[str]) -> pd.DataFrame:
        tables = [table_of(run) for run in self._runs.values()]
        rows = pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
        if not len(rows):
            return rows
        how = dict.fromkeys(rows, "first") | dict.fromkeys(rows.select_dtypes("number"), "mean")
        how |= dict.fromkeys(_LARGEST, "max") | {"images": "min"}
        groups = rows.groupby(keys, sort=False)
        table = groups.agg({name: how[name] for name in rows.columns.drop(keys)})
        table["seeds"] = groups.size()
        for name in {"top1", "top5"} & {*rows}:
            spread = table[name], groups[name].std(), table["seeds"], table["images"]
            ends = seed_interval(*(column.to_numpy(float) for column in spread))
            table[f"{name}_low"], table[f"{name}_high"] = ends
        return table.reset_index()[[*rows, "seeds"]]


def pooled(runs: Mapping[int, Result], name: str) -> Result:
    """The runs of some seeds as one result, which is the run itself if there is only one."""
    if len(runs) > 1:
        return Seeds(runs, name)
    ((seed, run),) = runs.items()
    alone = run.named(name)
    alone.seed = seed
    return alone


def each_seed(runs: Sequence[Result]) -> list[Result]:
    """Every run of every seed, with the seed in its name where there are several."""
    return [
        one.named(f"{run.name}, seed {seed}") if len(run.seeds) > 1 else run
        for run in runs
        for seed, one in run.seeds.items()
    ]


def seed_by_seed(
    draw: Callable[[Sequence[Result]], Iterable[Figure]], runs: Sequence[Result]
) -> Iterator[Figure]:
    """The figures of a function that knows nothing of seeds, once for each seed."""
    by_seed = defaultdict(list)
    for run in runs:
        for seed, one in run.seeds.items():
            by_seed[seed].append(one)
    for seed, ones in sorted(by_seed.items()):
        for figure in draw(ones):
            name, title = f"{figure.name}-seed{seed}", f"{figure.title} (seed {seed})"
            yield replace(figure, name=name, title=title) if len(by_seed) > 1 else figure


def what_intervals_cover(runs: Sequence[Result]) -> str:
    alone = list(dict.fromkeys(run.name for run in runs if len(run.seeds) == 1))
    counts = sorted({len(run.seeds) for run in runs} - {1})
    if not counts:
        return "95%, over the choice of images. With one seed, they do not cover training."
    text = f"95%, over images and seeds, around the mean of {' or '.join(map(str, counts))} seeds."
    return text + f" With one seed, those of {quoted(alone)} cover only images." * bool(alone)
