"""The named numbers of one evaluation, which go to metrics.csv and to W&B alike."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lightning_freq.results.keys import ATTACK, ATTACKED, CLEAN, KNOWN_FAMILIES
from lightning_freq.results.shortcuts import shortcut_metrics
from lightning_freq.spectral import Band
from lightning_freq.store.records import AnyRecords

_RING = 15


def named_metrics(records: AnyRecords, results: pd.DataFrame) -> dict[str, float]:
    """`val/…` has the same meaning in every run, so that runs on different bands compare."""
    own = records.info.band
    roles = {own: "in", str(~Band.parse(own)): "out"}
    metrics: dict[str, float] = {}
    for row in results[results["family"] == CLEAN].to_dict("records"):
        if row["band"] == own:
            metrics |= {"val/top1": row["top1"], "val/top5": row["top5"]}
            metrics["val/images"] = row["images"]
        metrics[f"band/{row['band']}"] = row["top1"]
    attacked = results[results["family"].isin(ATTACKED)]
    for name, row in _named_rows(ATTACK, attacked, own):
        metrics |= {name: row["top1"], "val/attacked_images": row["images"]}
        if row["band"] == own and (role := roles.get(row["attack_band"])):
            lowest = f"val/attack_{role}"
            metrics[lowest] = min(row["top1"], metrics.get(lowest, 1))
    for family, rows in results[~results["family"].isin(KNOWN_FAMILIES)].groupby("family"):
        metrics |= {name: row["top1"] for name, row in _named_rows(str(family), rows, own)}
    metrics |= shortcut_metrics(records)
    return {name: float(value) for name, value in (metrics | _gradient(records)).items()}


def _named_rows(prefix: str, rows: pd.DataFrame, own: str) -> Iterator[tuple[str, dict[Any, Any]]]:
    """A name leaves out the parts of a condition that are the usual ones, or that never vary."""
    several_budgets = rows["eps"].nunique() > 1
    lengths = rows.groupby("attack")["steps"].nunique()
    for row in rows.to_dict("records"):
        parts = [prefix, row["attack"] * (row["attack"] != prefix), row["attack_band"]]
        parts += [f"on_{row['band']}"] * (row["band"] != own)
        parts += [row["placement"]] * (row["placement"] != "filter_first")
        parts += [row["norm"] * (row["norm"] != "linf"), row["variant"]]
        parts += [f"steps_{row['steps']}"] * int(lengths[row["attack"]] > 1)
        eps = row["eps"] * (255 if row["norm"] == "linf" else 1)
        parts += [f"eps_{eps:.6g}"] * several_budgets
        yield "/".join(filter(None, parts)), row


def gradient_spectra(records: AnyRecords) -> pd.DataFrame:
    """The mean share of the input gradient's energy at each radius, for each epoch."""
    rows = []
    for epoch in records.epochs:
        spectra = records.select(["gradient_spectrum"], epoch=epoch)["gradient_spectrum"]
        # An image with a zero gradient has no spectrum, and must not dilute the others'.
        energy = np.sum(spectra.drop_null().to_pylist(), axis=0, dtype=float)
        if total := energy.sum():
            rows += [(epoch, radius, share) for radius, share in enumerate(energy / total)]
    return pd.DataFrame(rows, columns=["epoch", "radius", "share"])


def _gradient(records: AnyRecords) -> dict[str, float]:
    spectrum = gradient_spectra(records)
    spectrum = spectrum[spectrum["epoch"].isin(records.epochs[-1:])]
    if spectrum.empty:
        return {}
    rings = spectrum.groupby(spectrum["radius"] // _RING * _RING)["share"].sum()
    return {
        "gradient/mean_radius": ((spectrum["radius"] + 0.5) * spectrum["share"]).sum(),
        **{f"gradient/bp{low}-{low + _RING}": rings[low] for low in rings.index},
    }
