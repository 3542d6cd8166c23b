"""Upgrades what earlier releases stored, as it is read. No other file knows of an older format.

Where a default has changed, an old run gets the setting that does what its release did, so that
it goes on as it began. Nothing on the disk changes until the run itself writes again.
"""

import json
import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
import yaml

from lightning_freq.errors import InputError
from lightning_freq.parsing import ARGS, flatten, from_file, untyped
from lightning_freq.store.files import FORMAT_VERSION, read_json
from lightning_freq.store.identity import digest, replicate_of
from lightning_freq.store.paths import with_absolute_paths

Stored = dict[str, Any]

_OLD_DEFAULTS = {
    "data.subsets": "balanced",
    "data.padding": "black",
    "data.quantise": True,
    "model.edited_code": "accept",
    "eval.training_images": "by_split",
}
"""What formats 1 and 2 always did."""
_ADDED_IN_FORMAT_2 = {"data.augmentation": "auto", "data.seed": 0, "data.alpha": "drop"}
_READING = ("augmentation", "subsets", "quantise", "alpha", "bit_depth")
_LARGEST_SMALL_SIDE = 96
_WEIGHT_SUFFIXES = (".pt", ".pth", ".th", ".bin", ".safetensors", ".tar")
_OLD_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")


def upgrade_manifest(manifest: Stored, folder: Path) -> Stored:
    """run.json. Formats 1 and 2 kept a run's settings in config.yaml alone."""
    if manifest.get("format_version", FORMAT_VERSION) == FORMAT_VERSION:
        return manifest
    identity, launches = manifest["identity"], manifest["launches"]
    if not launches:
        return manifest | {"settings": {}}
    settings = _old_settings(manifest, folder)
    kept = _kept_settings(settings, identity, _first_format(manifest), folder)
    settings |= kept
    is_training = identity["command"] == "train"
    measuring = {key: settings[key] for key in settings if key.startswith(("eval.", "attack."))}
    return manifest | {
        "identity": identity | kept,
        "settings": settings,
        "given": list(kept),
        "content": {"place": settings.get("data.path")},
        "training": None if is_training else _training_of(settings, folder),
        "request": _old_request(folder),
        "launches": [launch | {"measuring": measuring, "callbacks": None} for launch in launches],
    }


def upgrade_study(manifest: Stored, folder: Path) -> Stored:
    """study.json. Its runs that have not begun get the old defaults too, to match the others."""
    if manifest.get("format_version", FORMAT_VERSION) == FORMAT_VERSION:
        return manifest
    begun = {run["name"]: read_json(folder / run["name"] / "run.json") for run in manifest["runs"]}
    begun = {name: one for name, one in begun.items() if one}
    first_format = min(map(_first_format, [manifest, *begun.values()]))
    size = next((one["identity"]["data.size"] for one in begun.values()), 0)
    runs = []
    for run in manifest["runs"]:
        typed = dict(argument.split("=", 1) for argument in run["arguments"])
        command = _command_of(run, manifest["runs"], begun)
        if run["name"] in begun:
            own = upgrade_manifest(begun[run["name"]], folder / run["name"])
            kept = {key: own["settings"][key] for key in own["given"]}
        elif run["model"]:
            # The rest comes from its training.
            kept = _OLD_DEFAULTS | {"attack.method": None}
        else:
            identity = {"command": command, "data.size": size}
            kept = _kept_settings(typed, identity, first_format, folder / run["name"])
        typed = {key: text for key, text in typed.items() if key not in kept or text != "auto"}
        request = digest([run["arguments"], run.get("sources")])
        runs.append(run | {"command": command, "settings": kept | typed, "request": request})
    return manifest | {"runs": runs, "kept": _OLD_DEFAULTS if begun else {}}


def upgrade_checkpoint(checkpoint: Stored, version: int, path: Path) -> Stored:
    if version == FORMAT_VERSION:
        return checkpoint
    if version == 1:
        checkpoint = _in_lightnings_names(checkpoint)
    checkpoint["is_best"] = path.name == "best.ckpt"
    spec = checkpoint["model"]
    if not any(spec["mean"]):
        spec["fill"] = spec["mean"]
    if reading := spec.get("reading"):
        data = checkpoint.get("config", {}).get("data", {})
        settings = {f"data.{key}": value for key, value in (data | reading).items()}
        kept = _kept_reading(settings, spec["size"], version)
        reading["crop_pct"] = data.get("crop_pct")
        reading |= {key: kept[f"data.{key}"] for key in _READING}
    return checkpoint


def upgrade_info(info: Stored, path: Path) -> Stored:
    """A file of records did not say how its pixels were made, but its run's settings do."""
    if info["format_version"] == FORMAT_VERSION:
        return info
    folder = path.parent.parent if path.parent.name == "parts" else path.parent
    manifest = upgrade_manifest(read_json(folder / "run.json"), folder)
    if not (settings := manifest.get("settings")):
        return info
    pixels = {
        "bit depth": str(settings.get("data.bit_depth") or 16),
        "alpha": settings["data.alpha"],
    }
    if resizing := "none" if info.get("synthetic") else _old_resizing(manifest, folder):
        pixels["resizing"] = resizing
    return info | {"pixels": pixels}


RECORD_COLUMNS_NEEDED = ("attack", "steps")
"""What `upgrade_records` derives the missing columns from."""


def upgrade_records(table: pa.Table) -> pa.Table:
    """Format 1 had L∞ attacks, their two controls and sinusoids, told apart by name alone."""
    if "family" in table.column_names:
        return table
    names = table["attack"]
    family = pc.if_else(pc.match_substring_regex(names, "^noise_like_|_8bit$"), "control", "attack")
    family = pc.if_else(pc.equal(names, "sinusoid"), "sinusoid", family)
    family = pc.if_else(pc.equal(names, "none"), "clean", family)
    return (
        table.append_column("norm", pc.if_else(pc.greater(table["steps"], 0), "linf", ""))
        .append_column("variant", pa.repeat("", len(table)))
        .append_column("family", family)
    )


def _first_format(manifest: Mapping[str, Any]) -> int:
    return int(manifest.get("first_format", manifest["format_version"]))


def _old_settings(manifest: Stored, folder: Path) -> Stored:
    """A user may have edited config.yaml, so what run.json says of a setting comes first."""
    identity, file = manifest["identity"], folder / "config.yaml"
    settings = _ADDED_IN_FORMAT_2 | {"model.name": identity["model.name"]}
    with suppress(OSError, InputError, yaml.YAMLError):
        # YAML would read the argument 1e-05 as text.
        arguments = {key: untyped(text) for key, text, _ in from_file(file) if key.startswith(ARGS)}
        settings |= dict(flatten(yaml.safe_load(file.read_bytes()))) | arguments
    for key, value in (identity | manifest["launches"][-1].get("measuring", {})).items():
        if ("." in key or key in ("band", "seed")) and key not in (
            "model.name",
            "model.checkpoint",
        ):
            settings[key] = value
    return settings


def _kept_settings(settings: Stored, identity: Stored, first_format: int, folder: Path) -> Stored:
    """The settings that make today's code do what the run's release did."""
    kept = _kept_reading(settings, identity["data.size"], first_format)
    # An attack setting without a method ran no attack in `eval`.
    kept["attack.method"] = settings.get("attack.method")
    if settings.get("data.min_crop_area") == 0.08:
        kept["data.min_crop_area"] = None
    if first_format == 1:
        kept["data.seed"] = int(settings.get("data.seed") or settings.get("seed", 0))
    path = with_absolute_paths(settings, folder, None).get("data.path")
    if path and Path(path).is_dir():
        kept |= _kept_layout(Path(path), settings, identity["command"], first_format)
    if mean := identity.get("model.mean"):
        # An evaluation's identity has the normalisation that was guessed for its model.
        kept |= {"model.mean": mean, "model.std": identity["model.std"]}
        is_from_python = not (settings.get("model.checkpoint") or settings.get("model.name"))
        if not any(mean):
            kept["model.fill"] = mean
        elif is_from_python and identity["model.std"] == [1, 1, 1]:
            # A bare module was given pixels, and its mean was only the fill.
            kept |= {"model.mean": [0.0], "model.std": [1.0], "model.fill": mean}
    elif _has_weight_file(settings) and not settings.get("model.mean"):
        is_own_code = ".py:" in str(settings.get("model.name"))
        kept["model.normalisation"] = "imagenet" if is_own_code else "published"
    return kept


def _has_weight_file(settings: Stored) -> bool:
    """As opposed to a run or its checkpoint, which record their normalisation and classes."""
    return Path(settings.get("model.checkpoint") or "").suffix in _WEIGHT_SUFFIXES


def _kept_reading(settings: Stored, size: int, first_format: int) -> Stored:
    """Only small images were spared resampling, and none in format 1. Nothing was asked."""
    augmentation = settings.get("data.augmentation", "auto")
    if augmentation == "auto" and (first_format == 1 or size > _LARGEST_SMALL_SIDE):
        augmentation = "resized_crop"
    return _OLD_DEFAULTS | {
        "data.augmentation": augmentation,
        "data.alpha": settings.get("data.alpha") or "drop",
        "data.bit_depth": settings.get("data.bit_depth") or 16,
    }


def _kept_layout(root: Path, settings: Stored, command: str, first_format: int) -> Stored:
    """How a folder's splits and numbered classes were read."""

    def splits_in(folder: Path) -> list[Path]:
        return [inner for inner in folder.glob("*/") if inner.name.lower() in _OLD_SPLITS]

    def has(*patterns: str) -> bool:
        return any(next(root.glob(pattern), None) for pattern in patterns)

    kept: Stored = {}
    if has("ILSVRC/", "*.parquet", "*/*.parquet") or not has("*/"):
        return kept
    if not settings.get("data.train_split") and not settings.get("data.val_split"):
        splits, folders = splits_in(root), list(root.glob("[!.]*/"))
        # CLASS/train and CLASS/test were merged, and format 1 knew only the usual names of splits.
        is_merged = len(folders) > 1 and all(map(splits_in, folders))
        if not splits and (is_merged or first_format == 1):
            kept["data.train_split"] = "."
        elif first_format == 1 and len(splits) == 1 and splits[0].name.lower() in _OLD_SPLITS[:2]:
            kept["data.train_split"] = splits[0].name
    is_unnamed = command == "eval" and _has_weight_file(settings)
    if is_unnamed and not settings.get("data.class_map") and has("10/", "*/10/"):
        kept["data.class_order"] = "numeric"
    return kept


def _command_of(run: Stored, runs: list[Stored], begun: Mapping[str, Stored]) -> str | None:
    """study.json did not hold a run's command. The other runs tell it, or else it is None."""
    for other in runs:
        if other["group"] == run["group"] and other["name"] in begun:
            return str(begun[other["name"]]["identity"]["command"])
    if any(other["model"] == run["name"] for other in runs):
        return "train"
    return "eval" if run["model"] else None


def _training_of(settings: Stored, folder: Path) -> tuple[str, int] | None:
    """The replicate that an evaluation's model is, by the path that the evaluation was given."""
    if not (given := with_absolute_paths(settings, folder, None).get("model.checkpoint")):
        return None
    file = Path(given).name if given.endswith(".ckpt") else "last.ckpt"
    run = Path(given).parent.parent if given.endswith(".ckpt") else Path(given)
    manifest = read_json(run / "run.json")
    if manifest.get("identity", {}).get("command") != "train":
        return None
    replicate = replicate_of(upgrade_manifest(manifest, run))
    return replicate and (f"{replicate.experiment} {file}", replicate.seed)


def _old_request(folder: Path) -> list[str | None] | None:
    """A study kept what each of its runs had accepted in a file of its own."""
    with suppress(OSError, ValueError, KeyError):
        receipt = json.loads((folder / "receipt.json").read_bytes())
        return [digest([receipt["arguments"], receipt.get("sources")]), receipt["model"]]
    return None


def _old_resizing(manifest: Stored, folder: Path) -> str | None:
    """From the crop that an evaluation recorded, or else from the model's own. None if unknown."""
    identity, settings = (
        manifest["identity"],
        with_absolute_paths(manifest["settings"], folder, None),
    )
    weights = folder if identity["command"] == "train" else settings.get("model.checkpoint")
    if crop := re.search(
        r"crop_pct=([\d.]+), interpolation='(\w+)'", str(identity.get("the crop"))
    ):
        share, interpolation = float(crop[1]), crop[2]
    elif weights is None:
        return f"as published for {identity['model.name']}"
    else:
        file = Path(weights, "checkpoints/last.ckpt") if Path(weights).is_dir() else weights
        try:
            spec = torch.load(file, "cpu", weights_only=True, mmap=True)["model"]
            share, interpolation = spec["crop_pct"], spec["interpolation"]
        except (OSError, RuntimeError, LookupError, TypeError, pickle.UnpicklingError):
            return None
    return "none" if share == 1 else f"{interpolation}, crop {share:.4g}"


def _in_lightnings_names(checkpoint: Stored) -> Stored:
    """Format 1 had its own names for what Lightning now saves."""
    optimizer, scaler = checkpoint.pop("optimizer"), checkpoint.pop("scaler")
    settings = checkpoint["config"]
    reading = {"seed": settings["seed"], "val_fraction": settings["data"]["val_fraction"]}
    return checkpoint | {
        "model": checkpoint["model"] | {"reading": reading},
        "pytorch-lightning_version": "2.6.0",
        "optimizer_states": [optimizer],
        # Format 1 holds the step and no schedule. BandModule sets its schedule from the step.
        "lr_schedulers": [],
        "callbacks": {},
        "finished": checkpoint["epoch"] == settings["train"]["epochs"],
        **({"MixedPrecision": scaler} if scaler else {}),
    }
