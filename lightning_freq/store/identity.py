"""What a run was made from, as it is stored: its identity in run.json, and its list of images."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lightning_freq.store.files import FORMAT_VERSION, DamagedFile, replacing

SAMPLES = "checksums of some images"
"""The key of a few checksums, which stand in for the list of images where that is missing."""
TRAINED_ON, MEASURED, HELD_OUT = "training", "validation", "held out"
"""The roles of a run's images. Those held out were drawn from the folder of the training images."""


class Replicate(NamedTuple):
    """Runs with one `experiment` differ only in their `seed`."""

    experiment: str
    seed: int


def differences(
    stored: Mapping[str, Any], asked: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[str]:
    """`defaults` stand for settings that were added after the run began."""
    return [
        f"{key} was {_show(before)} and is now {_show(value)}"
        for key, value in json.loads(json.dumps(asked)).items()
        if key != SAMPLES and (before := stored.get(key, defaults.get(key))) != value
    ]


def replicate_of(manifest: Mapping[str, Any]) -> Replicate | None:
    """An evaluation has the seed of its model's training. An unfinished run is no replicate."""
    if not manifest.get("finished") or not manifest["launches"]:
        return None
    identity, content = dict(manifest["identity"]), dict(manifest["content"])
    seed = identity.pop("seed")
    if identity["command"] == "train":
        if identity["train.limit"]:
            # The seed draws these images.
            identity |= dict.fromkeys(("training data", SAMPLES))
            content.pop(TRAINED_ON, None)
        identity["measuring"] = manifest["launches"][-1]["measuring"]
        identity["callbacks"] = sorted({str(one["callbacks"]) for one in manifest["launches"]})
    elif manifest["training"]:
        identity["weights"], seed = manifest["training"]
    else:
        return None
    return Replicate(digest([identity, content]), seed)


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def write_images(images: pd.DataFrame, path: Path) -> None:
    """Rows of `image`, `role` and `checksum`, which is null for an image that was damaged."""
    images.attrs = {"lightning_freq": {"format_version": FORMAT_VERSION}}
    with replacing(path) as file:
        images.astype({"checksum": "Int64"}).to_parquet(file, index=False)


def read_images(path: Path) -> pd.DataFrame | None:
    if not path.exists():
        return None
    try:
        with path.open("rb") as file:
            return pd.read_parquet(file, columns=["image", "role", "checksum"])
    except ValueError as error:
        raise DamagedFile(f"{path} is damaged. Restore it, or give another out=FOLDER.") from error


def _show(value: Any) -> str:
    text = "unset" if value in (None, []) else str(value)
    return text if len(text) <= 200 else text[:200] + "…"
