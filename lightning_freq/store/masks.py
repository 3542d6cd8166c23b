"""Array masks on disk. A run names them by content, and keeps a copy of each under `masks/`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_freq.errors import InputError
from lightning_freq.parsing import Setting
from lightning_freq.spectral.array_mask import NAME, ArrayMask, names_by_path
from lightning_freq.spectral.band import FILE_ENDING, without_files
from lightning_freq.store.files import read_json, replacing, write_json

_FOLDER, _ORIGINS = "masks", "origins.json"


def arrays_in(text: str) -> dict[str, Tensor]:
    """The gains of each array mask that a text names, as far as this process knows them."""
    masks = map(ArrayMask, sorted(set(re.findall(NAME, text))))
    return {mask.name: mask.gains for mask in masks if mask.is_known}


def save_masks(folder: Path, text: str) -> None:
    """Copy the array masks that a text names into a run's folder, and note where they were."""
    arrays = arrays_in(text)
    for name, gains in arrays.items():
        if not (path := folder / _FOLDER / f"{name}.npy").exists():
            with replacing(path) as file:
                np.save(file, gains.numpy())
    if origins := {path: name for path, name in names_by_path.items() if name in arrays}:
        write_json(folder / _FOLDER / _ORIGINS, {"files": _origins(folder) | origins})


def recall_masks(folder: Path) -> None:
    """Make the array masks of a run's folder known to this process."""
    for path in (folder / _FOLDER).glob("array-*.npy"):
        if not ArrayMask(path.stem).is_known:
            ArrayMask.load(path)


def pinned(settings: Sequence[Setting]) -> list[Setting]:
    """The settings with each mask's name in the place of its file, which may change or go.

    The copies in `out`, in the study above it and beside a settings file are recalled. Where a
    file has gone, `out`'s copy of it stands in.
    """
    outs = [Path(str(value)).expanduser() for key, value, _ in settings if key == "out"][-1:]
    outs = [folder for out in outs for folder in (out.parent, out)]
    for folder in {*outs, *(Path(origin).parent for _, _, origin in settings if origin)}:
        recall_masks(folder)
    stored = {path: name for out in outs for path, name in _origins(out).items()}

    def name_of(match: re.Match[str]) -> str:
        if match[0] in stored and not Path(match[0]).expanduser().exists():
            return stored[match[0]]
        # The setting's own check reports a bad file, and says where it was named.
        with suppress(InputError):
            return without_files(match[0])
        return match[0]

    def pin(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [pin(key, item) for item in value]
        if not isinstance(value, str) or not re.search("band|perturbations", key):
            return value
        ends = ",:" if key.endswith("perturbations") else ","
        return re.sub(rf"(?i)[^{ends}\[\s][^{ends}]*{FILE_ENDING}", name_of, value)

    return [setting._replace(value=pin(setting.key, setting.value)) for setting in settings]


def _origins(folder: Path) -> dict[str, str]:
    return dict(read_json(folder / _FOLDER / _ORIGINS).get("files", {}))
