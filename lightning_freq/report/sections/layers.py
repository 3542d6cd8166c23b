"""Inside the network: each stage's spectrum, and how much of it each band of the input makes."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.base import Section
from lightning_freq.report.tables import per_cent
from lightning_freq.results.keys import sorted_bands
from lightning_freq.results.run import Run, each_seed, stacked
from lightning_freq.results.statistics import ALPHA

_FAMILY = "layers"


class Layers(Section):
    families = (_FAMILY,)
    order = 80
    listed = False

    def tables(self, runs: Sequence[Run]) -> Iterator[Figure]:
        return iter(())

    def figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        members = each_seed(runs)
        facet = "run" if len(members) > 1 else None
        if len(changes := stacked(members, layer_changes)):
            yield Figure(
                "layers",
                "What each band adds to each stage",
                "How much a stage's output changes when one band is taken from the input, in per "
                "cent of its length, as a mean over images. A band that fades down the rows is one "
                "that the network filters out.",
                changes,
                charts.matrix(changes, "removed_band", "layer", "relative_change", facet=facet),
            )
        if len(spectra := stacked(members, layer_spectra)):
            # The mean of a feature map would dwarf the rest, and a logarithmic axis has no 0.
            shown = spectra[(spectra["radius"] > 0) & (spectra["share"] > 0)]
            axes = ["radius", "share"]
            yield Figure(
                "layer-spectra",
                "Spectrum of each stage's features",
                "The share of the features' energy in each ring of width 1 (after Park and Kim, "
                "2022). A stage's curve ends at the corner of its own grid. A transformer's tokens "
                "are laid on the grid of their patches.",
                spectra,
                charts.lines(shown, *axes, colour="layer", facet=facet, log=axes, points=False),
            )

    def terminal(self, run: Run) -> list[pd.DataFrame]:
        if not len(rows := layer_changes(run)):
            return []
        cells = rows.assign(cell=per_cent(rows["relative_change"]))
        grid = cells.pivot(index="layer", columns="removed_band", values="cell")
        grid = grid.loc[rows["layer"].unique(), rows["removed_band"].unique()]
        return [grid.rename_axis(index="change % without", columns=None).reset_index()]

    def metrics(self, run: Run) -> dict[str, float]:
        rows = layer_changes(run).to_dict("records")
        return {f"layers/{r['layer']}/{r['removed_band']}": r["relative_change"] for r in rows}

    def files(self, run: Run) -> dict[str, pd.DataFrame]:
        return {"layers.csv": layer_changes(run), "layer_spectra.csv": layer_spectra(run)}


def layer_changes(run: Run) -> pd.DataFrame:
    """A row for each layer and band, with Student's interval of the mean over images."""
    name, found = "relative_change", []
    if "layer_change" in run.record_columns:
        records = run.select(["attack_band", "layers", "layer_change"], attack="without")
        for band in sorted_bands(records["attack_band"]):
            own = records[records["attack_band"] == band]
            table = pd.DataFrame(own["layer_change"].tolist(), own.index, own["layers"].iloc[0])
            # Several seeds see the same images.
            for layer, values in table.groupby(level=0).mean().items():
                mean, count = values.mean(), values.count()
                margin = stats.t.isf(ALPHA / 2, count - 1) * values.sem()
                found.append((layer, band, count, mean, mean - margin, mean + margin))
    columns = ["layer", "removed_band", "images", name, f"{name}_low", f"{name}_high"]
    return pd.DataFrame(found, columns=columns)


def layer_spectra(run: Run) -> pd.DataFrame:
    """A row for each layer and radius, with the mean share of the layer's energy."""
    found = []
    if "layer_spectra" in run.record_columns:
        records = run.select(["layers", "layer_spectra"], attack="features").dropna()
        for place, layer in enumerate(records["layers"].iloc[0] if len(records) else ()):
            shares = np.mean([spectra[place] for spectra in records["layer_spectra"]], axis=0)
            found += [(layer, radius, share) for radius, share in enumerate(shares)]
    return pd.DataFrame(found, columns=["layer", "radius", "share"])
