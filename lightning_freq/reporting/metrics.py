"""The named numbers of one evaluation, which go to metrics.csv and to W&B alike."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from lightning_freq.spectral import Band
from lightning_freq.store.records import Records

_RING = 15


def named_metrics(records: Records, results: pd.DataFrame) -> dict[str, float]:
    """`val/…` has the same meaning in every run, so that runs on different bands compare."""
    own = records.info.band
    roles = {own: "in", str(~Band.parse(own)): "out"}
    several_budgets = results.loc[results["steps"] > 0, "eps"].nunique() > 1
    metrics: dict[str, float] = {}
    for row in results[results["attack"] != "sinusoid"].to_dict("records"):
        if row["attack"] == "none":
            if row["band"] == own:
                metrics |= {"val/top1": row["top1"], "val/top5": row["top5"]}
                metrics["val/images"] = row["images"]
            metrics[f"band/{row['band']}"] = row["top1"]
            continue
        parts = ["attack", row["attack"], row["attack_band"]]
        parts += [f"on_{row['band']}"] * (row["band"] != own)
        parts += [row["placement"]] * (row["placement"] != "filter_first")
        parts += [f"eps_{row['eps'] * 255:.6g}"] * several_budgets
        metrics["/".join(parts)] = row["top1"]
        metrics["val/attacked_images"] = row["images"]
        if row["band"] == own and (role := roles.get(row["attack_band"])):
            name = f"val/attack_{role}"
            metrics[name] = min(row["top1"], metrics.get(name, 1))
    return {name: float(value) for name, value in (metrics | _gradient(records)).items()}


def gradient_spectra(records: Records) -> pd.DataFrame:
    """The mean share of the input gradient's energy at each radius, for each epoch."""
    table = records.table.select(["epoch", "gradient_spectrum"])
    frame = table.filter(pc.is_valid(table["gradient_spectrum"])).to_pandas()
    rows = []
    for epoch, spectra in frame.groupby("epoch")["gradient_spectrum"]:
        # An image with a zero gradient has no spectrum, and must not dilute the others'.
        energy = np.sum(spectra.tolist(), axis=0, dtype=float)
        if total := energy.sum():
            rows += [(epoch, radius, share) for radius, share in enumerate(energy / total)]
    return pd.DataFrame(rows, columns=["epoch", "radius", "share"])


def _gradient(records: Records) -> dict[str, float]:
    spectrum = gradient_spectra(records.last_epoch())
    if spectrum.empty:
        return {}
    rings = spectrum.groupby(spectrum["radius"] // _RING * _RING)["share"].sum()
    return {
        "gradient/mean_radius": ((spectrum["radius"] + 0.5) * spectrum["share"]).sum(),
        **{f"gradient/bp{low}-{low + _RING}": rings[low] for low in rings.index},
    }
