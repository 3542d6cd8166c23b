"""`lightning-freq compare`: two runs, in pairs on the same images."""

from pathlib import Path

import pandas as pd

from lightning_freq.errors import InputError, warn
from lightning_freq.reporting.report import doubts, open_run
from lightning_freq.reporting.results import class_names, compare, paired_columns
from lightning_freq.reporting.run import Run
from lightning_freq.reporting.tables import formatted, with_interval
from lightning_freq.reporting.terminal import print_table


def print_comparison(first_path: Path, second_path: Path) -> None:
    first, second = _open(first_path), _open(second_path)
    _check_same_images(first, second)
    for doubt in doubts([first, second]):
        warn(doubt)
    table = compare(first.records, second.records)
    if first.info.band != second.info.band:
        own = paired_columns(*(run.under(run.info.band)["correct"] for run in (first, second)))
        row = {"band": f"{first.info.band} / {second.info.band}", "attack": "none", "eps": 0}
        table = pd.concat([pd.DataFrame([row | own]), table], ignore_index=True)
    table = table[table["attack"] != "sinusoid"]
    condition = table.reindex(columns=["band", "attack", "attack_band", "placement"]).fillna("")
    is_clean = table["attack"] == "none"
    print(f"First: {first_path}\nSecond: {second_path}")
    print_table(
        pd.DataFrame(
            {
                "band": condition["band"],
                "attack": condition["attack"],
                "attack band": condition["attack_band"],
                "placement": condition["placement"].mask(is_clean, ""),
                "ε·255": formatted(255 * table["eps"].mask(is_clean), "{:.3g}"),
                "images": table["images"],
                "first %": formatted(100 * table["first_top1"], "{:.1f}"),
                "second %": formatted(100 * table["second_top1"], "{:.1f}"),
                "second − first [95%]": with_interval(table, "change", "+"),
                "McNemar p": formatted(table["p_value"], "{:.2g}"),
            }
        )
    )


def _open(path: Path) -> Run:
    run = open_run(path.expanduser())
    if run is None:
        raise InputError(f"{path} holds no records. Give the folder of a run.")
    return run


def _check_same_images(first: Run, second: Run) -> None:
    ours, theirs = first.under(first.info.band), second.under(second.info.band)
    ours, theirs = ours.align(theirs, join="inner", axis=0)
    if not len(ours):
        raise InputError(
            f"{first.name} and {second.name} share no image. Evaluate both on one data.path."
        )
    if class_names(ours["label"], first.info) != class_names(theirs["label"], second.info):
        warn("The runs give some images different class names. Check that it is the same data.")
