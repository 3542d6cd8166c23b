"""Attacked images on disk: a folder for each condition, which `data.path` can read.

It holds `images.npy` (N×C×H×W float32), `labels.npy`, and `ids.csv` with each row's image.
"""

import hashlib
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.store.files import replacing
from lightning_freq.store.records import CONDITION
from lightning_freq.store.tables import write_csv

PIXELS = "attacked_pixels"
"""The column in which an attacked image comes from the evaluator. No file of records keeps it."""

_PARTS = ".parts"


def save_part(folder: Path, table: pa.Table, shape: tuple[int, int, int]) -> None:
    """Keep a batch's attacked images until `join_parts`. Call it before their records are saved."""
    table = table.filter(pc.is_valid(table[PIXELS]))
    pixels = pc.list_flatten(table[PIXELS]).to_numpy().reshape(-1, *shape)
    rows = table.select([*CONDITION, "image", "label"]).to_pandas()
    for key, own in rows.groupby(CONDITION, sort=False):
        ids = own["image"].to_numpy(str)
        name = hashlib.sha256(ids.tobytes()).hexdigest()[:16]
        place = folder / _PARTS / _folder_name(dict(zip(CONDITION, key, strict=True)))
        with replacing(place / f"{name}.npz", checked=True) as file:
            np.savez(file, images=pixels[own.index], labels=own["label"], ids=ids)


def join_parts(folder: Path) -> None:
    for place in sorted((folder / _PARTS).glob("*/")):
        # An image that was attacked again after an interruption is in two parts.
        rows = pd.concat(map(_rows_of, sorted(place.glob("*.npz")))).drop_duplicates("image")
        target = folder / place.name
        with replacing(target / "images.npy") as file:
            for number, (part, own) in enumerate(rows.groupby("part", sort=False)):
                images = np.load(str(part))["images"][own.index]
                if not number:
                    header = np.lib.format.header_data_from_array_1_0(images)
                    header["shape"] = (len(rows), *images.shape[1:])
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(images.tobytes())
        with replacing(target / "labels.npy") as file:
            np.save(file, rows["label"].to_numpy())
        write_csv(rows[["image", "label"]], target / "ids.csv")
    discard_parts(folder)


def discard_parts(folder: Path) -> None:
    shutil.rmtree(folder / _PARTS, ignore_errors=True)


def _rows_of(part: Path) -> pd.DataFrame:
    with np.load(part) as arrays:
        return pd.DataFrame({"image": arrays["ids"], "label": arrays["labels"], "part": str(part)})


def _folder_name(condition: dict[str, object]) -> str:
    name = "{attack}-{attack_band}-on-{band}-{placement}-{norm}{eps:.6g}-{steps}steps-{variant}"
    return re.sub(r"[^\w.-]+", "_", name.format_map(condition).removesuffix("-"))
