"""Finds the runs below a folder, and those among them that differ only in their seed."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_freq.errors import InputError
from lightning_freq.results.result import Result, open_run
from lightning_freq.results.seeds import pooled
from lightning_freq.store.run_folder import RunFolder

_SEED_IN_NAME = re.compile(r"[-_/ ]?seed[-_=]?\d+")


def is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.manifest.exists() or folder.records.exists()


def runs_below(path: Path) -> list[Result]:
    """The runs with records in a folder and in the folders of that folder."""
    found = [inner for depth in ("*", "*/*") for inner in path.glob(f"{depth}/") if is_run(inner)]
    # lp8 before lp10.
    found.sort(key=lambda inner: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(inner)))
    runs = [run for inner in found if (run := open_run(inner, str(inner.relative_to(path))))]
    if not runs:
        raise InputError(f"{path} is not a run or a study, and holds no run with records.")
    return runs


def with_seeds_pooled(runs: Sequence[Result]) -> list[Result]:
    groups: dict[object, list[tuple[int, Result]]] = defaultdict(list)
    for place, run in enumerate(runs):
        recipe, seed = _recipe_and_seed(run.folder) if run.folder else (None, 0)
        groups[recipe or place].append((seed, run))
    found: list[Result] = []
    for group in groups.values():
        # Two runs of one seed are copies, or differ in something that their settings do not show.
        if len(dict(group)) < len(group) or len(group) == 1:
            found += [run for _, run in group]
        else:
            names = dict.fromkeys(_SEED_IN_NAME.sub("", run.name) or "runs" for _, run in group)
            found.append(pooled(dict(group), " + ".join(names)))
    return found


def stored_settings(folder: RunFolder) -> dict[str, Any]:
    """What config.yaml holds, or nothing for a run that no command made."""
    try:
        settings = yaml.safe_load(folder.config.read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return settings if isinstance(settings, dict) else {}


def command_of(folder: RunFolder) -> str:
    return str(folder.read_manifest().get("identity", {}).get("command", ""))


def _recipe_and_seed(folder: RunFolder) -> tuple[str | None, int]:
    """All that made a finished run but its seed. An evaluation has the seed of its model's run."""
    settings, command = stored_settings(folder), command_of(folder)
    if not settings or not folder.finished:
        return None, 0
    seed, model = settings.get("seed", 0), settings.get("model", {})
    if command != "train":
        checkpoint = Path(model.get("checkpoint") or folder.path).expanduser()
        is_file = checkpoint.suffix == ".ckpt"
        training = RunFolder(checkpoint.parent.parent if is_file else checkpoint)
        recipe, seed = _recipe_and_seed(training) if command_of(training) == "train" else (None, 0)
        if recipe is None:
            return None, 0
        model = model | {"checkpoint": [recipe, checkpoint.name * is_file]}
    decisive = settings | {
        **dict.fromkeys(("seed", "out", "wandb")),
        "model": model,
        "data": settings.get("data", {}) | {"workers": None},
        "images": folder.read_manifest()["identity"].get("data"),
    }
    return json.dumps(decisive, sort_keys=True, default=str), seed
