"""How far images are from failing in each band, beside random masks of as many bins."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure, Finding
from lightning_freq.report.sections.base import Section, named_rows
from lightning_freq.report.tables import for_reading, formatted
from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.distances import NAMES, by_band, curves, distances_of, ratios
from lightning_freq.results.keys import DISTANCE, NORMS, budget_text, describe, keys_of
from lightning_freq.results.run import Run, stacked
from lightning_freq.results.statistics import median


class Distances(Section):
    families = (DISTANCE,)
    order = 25
    listed = False

    def tables(self, runs: Sequence[Run]) -> Iterator[Figure]:
        if not len(rows := stacked(runs, by_band)):
            return
        per_level = np.where(rows["norm"] == "linf", 1 / 255, 1)
        columns = {
            "band": rows["band"],
            "attack band": rows["attack_band"],
            "placement": rows["placement"] if rows["placement"].nunique() > 1 else "",
            "norm": rows["norm"].map(NORMS),
            "bins": rows["bins"],
            "images": rows["images"],
            "not measured": formatted(rows["not_measured"].replace(0, None), "{:.0f}"),
            "not fooled": formatted(rows["not_fooled"].replace(0, None), "{:g}"),
            "median [95%]": _cells(rows, "median"),
            "if right when clean": _cells(rows, "median_if_right"),
            "gap": formatted(rows["gap"], "{:.3g}"),
            "closed per unit": formatted(rows["gap_closed_per_norm"] * per_level, "{:.3g}"),
            "note": rows["note"],
        }
        yield Figure(
            "distances",
            "Distance from failing",
            "An image's distance is the smallest change in the attack band that was found to fool "
            "the model. L∞ is in grey levels of 255. The median counts a wrong image as 0, and one "
            "that was not fooled as more than any other. A distance is a gap, between the top two "
            "logits, over how much of it each unit of norm closes; both are medians over the right "
            "images. A band that ends in _random has as many bins, in random places.",
            for_reading(rows, columns, runs),
            numbers=rows,
        )

    def figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        for norm, table in stacked(runs, curves).groupby("norm", sort=False):
            x, unit = ("budget", 255) if norm == "linf" else ("l2_budget", 1)
            panels = describe(table, without=["attack_band"])
            shown = table[["attack_band", *TOP1]].assign(
                **{x: unit * table["budget"]}, panel=panels
            )
            facet = "panel" if len(set(panels)) > 1 else None
            yield Figure(
                f"distance-curves-{norm}",
                f"Accuracy against ε in {NORMS[str(norm)]}, from distances",
                "The share of images whose distance is above ε, with its 95% interval. A stronger "
                "attack could only move a curve to the left.",
                shown,
                charts.lines(shown, x, colour="attack_band", facet=facet, log=[x], points=False),
            )

    def findings(self, run: Run) -> Iterator[Finding]:
        rows = by_band(run).assign(key=keys_of(run.of_family(DISTANCE)))
        rows = rows[rows["band"] == run.info.band]
        bands = rows[
            (rows["control_of"] == "") & np.isfinite(rows["median_if_right"].astype(float))
        ]
        if not len(bands):
            return
        # A band is part of the whole spectrum, so `full` is always the nearest.
        parts = bands[bands["attack_band"] != "full"]
        nearest = (parts if len(parts) else bands).sort_values("median_if_right").iloc[0]
        where = "all frequencies" if nearest["attack_band"] == "full" else nearest["attack_band"]
        size = budget_text(nearest["median_if_right"], nearest["norm"])
        text = (
            f"A change of {size} in {NORMS[nearest['norm']]}, in {where}, fools the model on half"
        )
        text += " of the images that it gets right."
        if len(parts) > 1:
            text += f" That is the least median among the {len(parts)} bands."
        alike = ["band", "placement", "norm"]
        controls = rows[(rows[alike] == nearest[alike]).all(axis=1)]
        for control in controls.loc[controls["control_of"] == nearest["attack_band"], "key"]:
            ratio = median(ratios(*(distances_of(run, key) for key in (nearest["key"], control))))
            if np.isfinite(ratio).all():
                text += " As many random bins take {:.2f} times as much [{:.2f}, {:.2f}].".format(
                    *ratio
                )
        yield Finding(text, "distances", DISTANCE)

    def metrics(self, run: Run) -> dict[str, float]:
        rows = run.of_family(DISTANCE).reset_index(drop=True).assign(attack=DISTANCE, norm="linf")
        medians, metrics = by_band(run), {}
        for place, (name, _) in enumerate(named_rows(DISTANCE, rows.assign(eps=0), run.info.band)):
            norm = medians["norm"][place]
            for column, prefix in (("median", DISTANCE), ("median_if_right", "distance_if_right")):
                if pd.notna(value := medians[column][place]):
                    metrics[f"{prefix}/{norm}{name.removeprefix(DISTANCE)}"] = value
        return metrics

    def files(self, run: Run) -> dict[str, pd.DataFrame]:
        shown = [*NAMES, "budget", *TOP1]
        return {"distances.csv": by_band(run), "distance_curves.csv": curves(run)[shown]}


def _cells(rows: pd.DataFrame, name: str) -> list[str]:
    cells = []
    for row in rows.to_dict("records"):
        unit = 255 if row["norm"] == "linf" else 1
        value, low, high = (
            f">{unit * row['largest_norm']:.3g}" if np.isinf(end) else f"{unit * end:.3g}"
            for end in (row[name], row[f"{name}_low"], row[f"{name}_high"])
        )
        cells.append("" if pd.isna(row[name]) else f"{value} [{low}, {high}]")
    return cells
