"""Rates through each class's dominant-frequency map, beside their controls, and the verdict."""

from typing import Any

import pandas as pd

from lightning_freq.results.classes import class_names
from lightning_freq.results.keys import CLEAN, SHORTCUTS
from lightning_freq.results.statistics import exact_interval
from lightning_freq.store.records import AnyRecords

SHORTCUT, COLLAPSE, NONE, CANNOT_TELL = "shortcut", "collapse", "none", "cannot tell"
CONTROLS = {"unfiltered": "unfiltered", "random": "random masks", "others": "other classes' maps"}
HIGH_TPR = 0.5
_COLUMNS = ["image", "band", "attack", "attack_band", "variant", "label", "prediction"]


def shortcut_rates(records: AnyRecords) -> pd.DataFrame:
    """A row for each map of the last epoch, with fractions of the images that no search saw.

    `tpr` is the share of the class's images that get its label through its map, and `fpr` that
    of the other images. `tpr_random` and so on are the same under each of `CONTROLS`.
    """
    epoch = records.epochs[-1:]
    tested = records.select(_COLUMNS, epoch=epoch, family=SHORTCUTS).to_pandas()
    rows = []
    requests = tested["variant"].str.replace(r":\d+$", "", regex=True)
    for (band, request), frame in tested.groupby(["band", requests], sort=False):
        clean = records.select(_COLUMNS, epoch=epoch, family=CLEAN, band=band).to_pandas()
        maps = frame[frame["attack"] == "map"]
        unfiltered = _Answers(clean[clean["image"].isin(maps["image"].unique())])
        random, all_maps = _Answers(frame[frame["attack"] != "map"]), _Answers(maps)
        classes = maps["label"].nunique()
        for variant, own in maps.groupby("variant"):
            label, answers = int(str(variant).rpartition(":")[2]), _Answers(own)
            row = {"band": band, "percent": float(str(request).partition(":")[0]), "label": label}
            row |= {"class": class_names([label], records.info)[0]}
            row |= {"map": own["attack_band"].iloc[0], "variant": variant}
            counts = answers.counts(label)
            row |= {"images": counts["tpr"][1], "other_images": counts["fpr"][1]}
            for rate, (hits, images) in counts.items():
                pooled_hits, pooled = all_maps.counts(label)[rate]
                for name, (k, n) in {
                    rate: (hits, images),
                    f"{rate}_unfiltered": unfiltered.counts(label)[rate],
                    f"{rate}_random": random.counts(label)[rate],
                    f"{rate}_others": (pooled_hits - hits, pooled - images),
                }.items():
                    row |= _rate(name, k, n, images)
            rows.append(row | {"verdict": _verdict(row, 1 / classes)})
    table = pd.DataFrame(rows)
    return table.sort_values(["percent", "label"], ignore_index=True) if rows else table


def shortcut_table(rates: pd.DataFrame) -> pd.DataFrame:
    """The rates, formatted for reading."""

    def percents(pattern: str, *columns: str) -> list[str]:
        cells = (pattern.format(*row) for row in 100 * rates[list(columns)].to_numpy())
        return [cell.replace("nan", "–") for cell in cells]

    table = rates[["band"] * (rates["band"].nunique() > 1) + ["class", "verdict", "images"]].copy()
    table.insert(0, "map %", rates["percent"].map("{:g}".format))
    for rate in ("tpr", "fpr"):
        interval = percents("{:.1f} [{:.1f}, {:.1f}]", rate, f"{rate}_low", f"{rate}_high")
        table[f"{rate.upper()} %"] = interval
    for control, words in CONTROLS.items():
        table[words] = percents("{:.0f} / {:.0f}", f"tpr_{control}", f"fpr_{control}")
    return table.assign(map=rates["map"])


def shortcut_metrics(records: AnyRecords) -> dict[str, float]:
    """For each size of map, the number of shortcuts and the mean rates over the classes."""
    metrics = {}
    rates = shortcut_rates(records)
    for (band, percent), table in rates.groupby(["band", "percent"]) if len(rates) else ():
        name = f"{SHORTCUTS}/{percent:g}" + f"/on_{band}" * (band != records.info.band)
        metrics[f"{name}/found"] = float((table["verdict"] == SHORTCUT).sum())
        for rate in ("tpr", "fpr", "tpr_random", "fpr_random"):
            metrics[f"{name}/{rate}"] = table[rate].mean()
    return metrics


class _Answers:
    """How often each label was the truth, the answer, and both."""

    def __init__(self, frame: pd.DataFrame) -> None:
        labels, predictions = frame["label"], frame["prediction"]
        self._total = len(frame)
        self._tallies = [
            column.value_counts() for column in (labels, predictions, labels[labels == predictions])
        ]

    def counts(self, label: int) -> dict[str, tuple[int, int]]:
        own, answered, right = (int(tally.get(label, 0)) for tally in self._tallies)
        return {"tpr": (right, own), "fpr": (answered - right, self._total - own)}


def _rate(name: str, hits: int, trials: int, images: int) -> dict[str, float]:
    """A control may show each image through many masks, which makes it no more images."""
    if not trials:
        return {name: float("nan"), f"{name}_low": 0.0, f"{name}_high": 1.0}
    low, high = exact_interval(hits * images / trials, images)
    return {name: hits / trials, f"{name}_low": float(low), f"{name}_high": float(high)}


def _verdict(row: dict[str, Any], chance: float) -> str:
    """A shortcut's map gives its class to most of its own images, and to many others too."""
    if row["tpr_high"] < HIGH_TPR or row["fpr_high"] < chance:
        return NONE
    bar = max(chance, *(row[f"fpr_{control}_high"] for control in CONTROLS))
    if row["tpr_low"] >= HIGH_TPR and row["fpr_low"] > bar:
        return SHORTCUT
    controls = [row[f"fpr_{control}"] for control in CONTROLS]
    is_matched = any(control >= row["fpr"] for control in controls)
    return COLLAPSE if row["fpr_low"] > chance and is_matched else CANNOT_TELL
