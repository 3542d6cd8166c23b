"""Where runs differ most from the first: in which bands, corruptions and classes.

The largest of many differences is too large by luck. So every test and interval here is corrected
for all the comparisons that could have been named, and equal models get a sentence that claims a
difference at most one time in twenty.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure, Finding
from lightning_freq.report.sections.corruptions import corruption_gains
from lightning_freq.report.tables import paired_cells
from lightning_freq.results.aggregate import clean_key
from lightning_freq.results.classes import class_names
from lightning_freq.results.corruptions import image_accuracy
from lightning_freq.results.keys import CLEAN
from lightning_freq.results.run import Pair, Run, paired_table
from lightning_freq.results.statistics import ALPHA, paired

SHARE_OF_ALPHA = ALPHA / 3
"""The chance of a false finding is split among conditions, corruptions and classes."""

_CLASSES_TESTED = 10


def band_differences(runs: Sequence[Run], conditions: pd.DataFrame) -> Iterator[Figure]:
    """`conditions` is the table of `paired_conditions`."""
    rows = conditions[conditions["family"] == CLEAN]
    if rows["band"].nunique() < 2 or len(runs) - 1 > charts.MAX_COLOURS:
        return
    table = rows[["run", "band", "images", "change", "change_low", "change_high"]]
    others = f'"{runs[1].name}"' if len(runs) == 2 else "each run"
    yield Figure(
        "band-differences",
        "Difference by band",
        f'Top-1 of {others} minus that of "{runs[0].name}", in points, on the same images. Bars '
        "are 95% intervals, each for its own band, so one that just clears zero may be chance.",
        table,
        charts.dots(table, "band", "change", colour="run" if len(runs) > 2 else None),
    )


def band_shift(runs: Sequence[Run], conditions: pd.DataFrame) -> Iterator[Finding]:
    rows = conditions[(conditions["family"] == CLEAN) & ~conditions["on_own_bands"]]
    if not len(rows):
        return
    rows = rows.assign(place="through " + rows["band"])
    found = _largest(runs, rows, len(conditions), lambda run, row: run.correct(clean_key(row.band)))
    text = f"The runs differ most {found}"
    if not found:
        text = f"No band tells a run from {runs[0].name}. That does not make them equal."
    yield Finding(text, "comparison", "band shift")


def corruption_shift(runs: Sequence[Run]) -> Iterator[Finding]:
    if not len(rows := corruption_gains(runs)):
        return
    rows = rows.assign(place="under " + rows["corruption"])
    if found := _largest(
        runs, rows, len(rows), lambda run, row: image_accuracy(run, row.corruption)
    ):
        text = f"Among corruptions they differ most {found}"
        yield Finding(text, "corruptions-gain", "corruption shift")


def class_shift(runs: Sequence[Run]) -> tuple[list[Figure], list[Finding]]:
    """Each model on its own band. There is a table only where there is a finding."""
    first, labels = runs[0], runs[0].labels
    tests = labels.nunique() * (len(runs) - 1)

    def of_class(run: Run, label: int) -> pd.DataFrame:
        right = run.correct(clean_key(run.info.band))
        return right[labels.reindex(right.index) == label]

    def pairs(run: Run) -> Iterator[Pair]:
        for label in _likeliest_classes(first, run):
            yield {"label": label}, of_class(first, label), of_class(run, label)

    if not len(rows := paired_table(runs[1:], pairs)):
        return [], []
    rows.insert(2, "class", class_names(rows["label"], first.info))
    rows["p_holm"] = np.minimum(1, tests * rows["p_value"])
    placed = rows.assign(place='on "' + rows["class"] + '"')
    if not (found := _largest(runs, placed, tests, lambda run, row: of_class(run, row.label))):
        return [], []
    cells = {"run": rows["run"], "class": rows["class"], **paired_cells(rows)}
    figure = Figure(
        "class-differences",
        "The classes that differ most",
        f'Top-1 of each class on clean images. The first run is "{first.name}". Each interval is '
        f"for its own row, and the last column allows for all {tests:,} comparisons.",
        pd.DataFrame(cells).rename(columns={"run": "second", "Holm p": "Bonferroni p"}),
        numbers=rows.rename(columns={"p_holm": "p_bonferroni"}),
    )
    return [figure], [
        Finding(f"Among classes they differ most {found}", figure.name, "class shift")
    ]


def _likeliest_classes(first: Run, second: Run) -> list[int]:
    """By McNemar's statistic, which spares a thousand exact tests."""
    before, after = (run.correct(clean_key(run.info.band)).mean(axis=1) for run in (first, second))
    change = (after - before).dropna()
    labels = first.labels.reindex(change.index)
    scores = change.groupby(labels).sum() ** 2 / (change**2).groupby(labels).sum()
    return scores.dropna().nlargest(_CLASSES_TESTED).index.tolist()


def _largest(
    runs: Sequence[Run],
    rows: pd.DataFrame,
    tests: int,
    outcomes: Callable[[Run, Any], pd.DataFrame],
) -> str:
    """The largest gain and the largest loss beyond chance, as the end of a sentence, or nothing.

    `rows` is from `paired_table`, with a `place` that names each. Bonferroni's method makes the
    intervals hold for all the `tests` at once, and so also for the one that is picked.
    """
    alpha, by_name = SHARE_OF_ALPHA / tests, {run.name: run for run in runs[1:]}
    clear = rows[rows["p_value"] < alpha].sort_values("change", key=abs, ascending=False)
    parts = []
    for row in clear.groupby(np.sign(clear["change"])).head(1).itertuples():
        run = by_name[str(row.run)]
        pair = paired(outcomes(runs[0], row), outcomes(run, row), 1 - alpha)
        if pair and pair.change.low * pair.change.high > 0:
            low, size, high = sorted(abs(100 * end) for end in pair.change)
            parts.append(
                f"{row.place}, where {run.name} is {size:.1f} [{low:.1f}, {high:.1f}] points "
                f"{'above' if pair.change.value > 0 else 'below'} {runs[0].name}"
            )
    choice = f" The brackets allow for the choice among {tests:,} comparisons." if tests > 1 else ""
    return f"{', and '.join(parts)}.{choice}" if parts else ""
