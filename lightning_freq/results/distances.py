"""Each image's distance from failing: its median, and the curve of accuracy against ε.

A distance is 0 for an image that is wrong already, and ∞ for one that no change fooled.
"""

import numpy as np
import pandas as pd

from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.keys import DISTANCE, KEY, Key, keys_of
from lightning_freq.results.run import Run
from lightning_freq.results.statistics import median, proportion
from lightning_freq.spectral import Band
from lightning_freq.spectral.masks import RandomMask

NAMES = ["band", "attack_band", "placement", "norm"]
_CURVE_POINTS = 41
_COLUMNS = [
    *(*NAMES, "control_of", "bins", "images", "wrong", "not_fooled", "largest_norm"),
    *("median", "median_low", "median_high"),
    *("median_if_right", "median_if_right_low", "median_if_right_high"),
    *("gap", "gap_closed_per_norm", "not_measured", "note"),
]


def distances_of(run: Run, key: Key) -> pd.DataFrame:
    """Images × seeds. It is empty where the condition was not measured."""
    return run.per_image(key, "distance") if len(run.correct(key)) else pd.DataFrame()


def by_band(run: Run) -> pd.DataFrame:
    """A row for each attack band. `gap` and `gap_closed_per_norm` are medians over right images."""
    rows, found = run.of_family(DISTANCE), []
    for key, row in zip(keys_of(rows), rows.to_dict("records"), strict=True):
        band, distances = Band.parse(key.attack_band), distances_of(run, key)
        row["control_of"] = str(band.band) if isinstance(band, RandomMask) else ""
        row["bins"] = round(band.bins(*run.info.size))
        if len(distances):
            right = distances.where(distances > 0)
            gaps = run.per_image(key, "gap").where(distances > 0)
            row |= median(distances).columns("median") | median(right).columns("median_if_right")
            row["wrong"] = (distances == 0).sum().mean()
            row["not_fooled"] = np.isinf(distances).sum().mean()
            row["largest_norm"] = run.per_image(key, "largest_norm").max(axis=None)
            row["gap"] = gaps.stack().median()
            row["gap_closed_per_norm"] = (gaps / right).stack().median()
        found.append(row)
    return pd.DataFrame(found, columns=_COLUMNS)


def curves(run: Run) -> pd.DataFrame:
    """Top-1 against ε: the share of distances above each of some budgets, which span them."""
    rows = []
    for key in keys_of(run.of_family(DISTANCE)):
        distances = distances_of(run, key)
        values = distances.to_numpy(float).ravel()
        if not len(values := values[(values > 0) & np.isfinite(values)]):
            continue
        for budget in np.unique(np.quantile(values, np.linspace(0, 1, _CURVE_POINTS))):
            standing = proportion((distances > budget).where(distances.notna()))
            row = {"budget": budget, "images": len(distances), **standing.columns("top1")}
            rows.append(key._asdict() | row)
    return pd.DataFrame(rows, columns=[*KEY, "budget", *TOP1])


def ratios(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Second over first, on the images that are right on both sides. Two ∞ count as equal."""
    first, second = first.align(second, join="inner")
    ratio = (second / first).mask(np.isinf(first) & np.isinf(second), 1.0)
    return ratio.where((first > 0) & (second > 0)).dropna(how="all")
