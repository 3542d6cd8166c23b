"""The Fourier heat map: the error rate under each single sinusoid."""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.base import Section
from lightning_freq.results.run import Run


class HeatMap(Section):
    """It has a condition for each of hundreds of frequencies, so only the picture shows them."""

    families = ("sinusoid",)
    order = 90
    listed = False

    def tables(self, runs: Sequence[Run]) -> Iterator[Figure]:
        return iter(())

    def metrics(self, run: Run) -> dict[str, float]:
        return {}

    def figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        waves = self.rows(runs)
        if not len(waves):
            return
        half = waves["attack_band"].str.extract(r"k\((?P<ky>-?\d+),(?P<kx>-?\d+)\)").astype(int)
        half = half.assign(run=waves["run"], images=waves["images"], error=1 - waves["top1"])
        table = pd.concat([half, half.assign(ky=-half["ky"], kx=-half["kx"])])
        table = table.drop_duplicates(["run", "ky", "kx"]).sort_values(["ky", "kx"], kind="stable")
        yield Figure(
            "heat-map",
            "Fourier heat map",
            f"The error rate when one sinusoid of L2 norm {waves['l2'].max():.3g} and random sign "
            "is added to the input, after any filter of the model's own (Yin et al., 2019). Low "
            "frequencies are at the centre, and bright cells are those that break the model.",
            table,
            charts.matrix(table, "kx", "ky", "error", facet="run", labelled=False),
        )
