"""What a section of a report provides, and the general section that any family gets."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure, Finding
from lightning_freq.report.tables import (
    accuracy_columns,
    for_reading,
    formatted,
    per_cent,
    with_interval,
)
from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.keys import (
    describe,
)
from lightning_freq.results.run import AnyRun, Run, stacked


class Section:
    """All that is shown of one family of conditions, in the report and everywhere else.

    Without a subclass, a family gets a table, a chart and a metric for each condition. A subclass
    sets `families` and overrides what it does better. Every method is called for every run, so it
    gives nothing for a run without its rows.
    """

    families: Sequence[str] = ()
    """The values of the records' column `family` that this section shows."""
    order = 50
    """Sections come in rising order. The bands have 10, and the attacks 20."""
    listed = True
    """False keeps its conditions out of classes.csv, comparisons and the curves over epochs."""

    def __init__(self, *families: str) -> None:
        self.families = families or self.families

    def rows(self, runs: Sequence[Run]) -> pd.DataFrame:
        """This section's rows of the runs' results, after a column `run`."""
        return stacked(runs, lambda run: run.of_family(*self.families))

    def tables(self, runs: Sequence[Run]) -> Iterator[Figure]:
        """The tables that open the section. A study's page has them too."""
        for family, rows in self.rows(runs).groupby("family", sort=False):
            yield Figure(
                f"{_slug(family)}-table",
                f"Accuracy under {family}",
                "The change is from the same images without the perturbation, in points.",
                for_reading(rows, _general_columns(rows), runs),
                numbers=rows,
            )

    def figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        """The charts and whatever else follows the tables. The runs may be on different data."""
        for family, rows in self.rows(runs).groupby("family", sort=False):
            names = [text or family for text in describe(rows, without=["run"])]
            table = rows[["run", *TOP1]].assign(condition=names)
            yield Figure(
                f"{_slug(family)}-chart",
                f"Accuracy under {family}, as a chart",
                "Bars are 95% intervals.",
                table,
                accuracy_chart(table, "condition"),
            )

    def findings(self, run: Run) -> Iterator[Finding]:
        """Sentences for the top of the report, asked for only if the model beats guessing."""
        return iter(())

    def comparison_figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        """Figures that pair two or more runs with the first of them, all on the same data."""
        return iter(())

    def comparison_findings(self, runs: Sequence[Run]) -> Iterator[Finding]:
        """Sentences that set two or more runs against the first of them."""
        return iter(())

    def terminal(self, run: Run) -> list[pd.DataFrame]:
        """The tables that a command prints at its end."""
        return [figure.table for figure in self.tables([run])]

    def metrics(self, run: Run) -> dict[str, float]:
        """Named numbers for W&B and metrics.csv."""
        return {
            name: row["top1"]
            for family in self.families
            for name, row in named_rows(family, run.of_family(family), run.info.band)
        }

    def files(self, run: Run) -> dict[str, pd.DataFrame]:
        """Tables for the run's folder, by the name of their CSV file. Empty ones are left out."""
        return {}


def named_rows(prefix: str, rows: pd.DataFrame, own: str) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Each row after its metric's name, which leaves out the parts that are usual or never vary."""
    several_budgets = rows["eps"].nunique() > 1
    lengths = rows.groupby("attack")["steps"].nunique()
    for row in rows.to_dict("records"):
        eps = 255 * row["eps"] if row["norm"] == "linf" else row["eps"]
        parts = [
            prefix,
            row["attack"] if row["attack"] != prefix else "",
            row["attack_band"],
            f"on_{row['band']}" if row["band"] != own else "",
            row["placement"] if row["placement"] != "filter_first" else "",
            row["norm"] if row["norm"] != "linf" else "",
            row["variant"],
            f"steps_{row['steps']}" if lengths[row["attack"]] > 1 else "",
            f"eps_{eps:.6g}" if several_budgets else "",
        ]
        yield "/".join(filter(None, parts)), row


def accuracy_chart(table: pd.DataFrame, x: str) -> charts.Chart:
    """Top-1 for each value of `x`, in a colour for each run or, for many runs, as a grid."""
    runs = table["run"].nunique()
    if runs > charts.MAX_COLOURS:
        return charts.matrix(table, x, "run")
    return charts.dots(table, x, colour="run" if runs > 1 else None)


def seed_by_seed(
    draw: Callable[[Sequence[AnyRun]], Iterable[Figure]], runs: Sequence[AnyRun]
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


def _slug(family: object) -> str:
    return re.sub(r"\W+", "-", str(family))


def _general_columns(rows: pd.DataFrame) -> dict[str, Any]:
    return {
        "band": rows["band"],
        "perturbation": rows["attack"],
        "its band": rows["attack_band"],
        "strength": formatted(rows["eps"].where(rows["eps"] != 0), "{:.3g}"),
        "variant": rows["variant"],
        "placement": rows["placement"] if rows["placement"].nunique() > 1 else "",
        "images": rows["images"],
        "clean %": per_cent(rows["reference_top1"]),
        **accuracy_columns(rows),
        "change": with_interval(rows, "change", "+"),
    }
