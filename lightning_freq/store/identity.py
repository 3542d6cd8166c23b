"""What a result was made from, as it is stored with its run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_freq.errors import InputError
from lightning_freq.store.files import FORMAT_VERSION, replacing

CHECKSUMS = "checksums of some images"
TRAINED_ON, MEASURED, HELD_OUT = "training", "validation", "held out"
"""The roles of a run's images. Those held out were drawn from the folder of the training images."""


def differences(
    stored: Mapping[str, Any], asked: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[str]:
    """`defaults` stand for the settings that a run from an earlier release does not have."""
    return [
        f"{key} was {_show(before)} and is now {_show(value)}"
        for key, value in json.loads(json.dumps(asked)).items()
        if key != CHECKSUMS and (before := stored.get(key, defaults.get(key))) != value
    ]


def write_images(images: pd.DataFrame, path: Path) -> None:
    """Rows of `image`, `role` and `checksum`, which is null where the content is not followed."""
    images.attrs = {"lightning_freq": {"format_version": FORMAT_VERSION}}
    with replacing(path) as file:
        images.astype({"checksum": "Int64"}).to_parquet(file, index=False)


def read_images(path: Path) -> pd.DataFrame | None:
    """None for a run of format 1, which has no such list."""
    if not path.exists():
        return None
    try:
        return pd.read_parquet(path, columns=["image", "role", "checksum"])
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged. Restore it, or give another out=FOLDER.") from error


def _show(value: Any) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= 200 else text[:200] + "…"
