"""Runs whose records are written directly, so that each statistic has a known answer."""

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_freq.report.result import Result
from lightning_freq.store.records import SCHEMA, RecordInfo, Records


def rows(right, band="full", attack="none", attack_band="", classes=10, **more):
    """Image i has class i % classes, and a wrong prediction is the next class."""
    right = np.asarray(right, dtype=bool)
    labels = np.arange(len(right)) % classes
    columns = {"run": "", "epoch": 0, "image": [f"{i:06}" for i in range(len(right))]}
    columns |= {"band": band, "attack": attack, "attack_band": attack_band}
    columns |= {"placement": "filter_first", "eps": 0.0, "steps": 0}
    columns |= {"norm": "", "variant": "", "family": "clean"}
    if attack != "none":
        columns |= {"eps": 1 / 255, "steps": 2, "norm": "linf", "family": "attack"}
    columns |= {"label": labels, "prediction": (labels + ~right) % classes, "rank": 2 - right}
    return pd.DataFrame(dict.fromkeys(SCHEMA.names) | columns | more)


def first(count, of=200):
    return np.arange(of) < count


def run(*parts, name="model", **info):
    frame = pd.concat(parts)
    table = pa.Table.from_pandas(frame, SCHEMA, preserve_index=False)
    for column in frame.columns.drop(SCHEMA.names):
        table = table.append_column(column, pa.array(frame[column], from_pandas=True))
    info = {"classes": [f"class {i}" for i in range(10)]} | info
    return Result(Records(table, RecordInfo(**info)), name=name)
