"""Loads a classifier from a name, a run or a file of weights, to measure or to train."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from torch import nn

from lightning_freq.errors import InputError, warn
from lightning_freq.models.classifier import (
    RECIPE_CROP_PCT,
    RECIPE_SIZE,
    Classifier,
    ModelSpec,
    check_runs_at,
)
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.normalisation import IMAGENET, ask_for_normalisation, per_channel
from lightning_freq.models.providers.base import Loader, Options, as_grey
from lightning_freq.models.providers.registry import loader_for
from lightning_freq.models.providers.timm import Timm, is_timm_name
from lightning_freq.models.user_code import as_untrusted, is_code
from lightning_freq.models.weight_files import read_weight_file
from lightning_freq.models.weights import choose_weights, fill, fitted, tensors_of, unwrapped
from lightning_freq.store.checkpoints import VERSION_KEY, Checkpoint
from lightning_freq.store.run_folder import RunFolder

_WEIGHT_SUFFIXES = (".ckpt", ".pt", ".pt2", ".pth", ".th", ".bin", ".safetensors", ".tar")


def load_classifier(
    source: str | PathLike[str],
    architecture: str | None = None,
    *,
    size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    normalisation: str | None = None,
    weights: str | None = None,
    args: Mapping[str, Any] | None = None,
) -> Classifier:
    """A classifier in eval mode that takes pixels in [0, 1]. It has no filter inside.

    `source` is the name of a pretrained model, a run folder, a checkpoint, or a weights file for
    the model named by `architecture`. Names and keywords are those of the `model` settings. The
    result's `spec` gives its size, crop, normalisation, classes and training band.
    """
    is_path = architecture or not isinstance(source, str)
    config = ModelConfig(
        name=architecture if is_path else fspath(source),
        checkpoint=fspath(source) if is_path else None,
        mean=per_channel("mean", mean),
        std=per_channel("std", std),
        normalisation=normalisation,
        weights=weights,
        args=dict(args or {}),
    )
    return load_configured(config, size)


def load_configured(
    config: ModelConfig, size: int | None, data_size: Callable[[], int] = lambda: RECIPE_SIZE
) -> Classifier:
    """`data_size` is asked where neither the user nor the model gives a size."""
    name, path = config.name, config.checkpoint
    if path is None and name is not None and _is_file_name(name):
        name, path = None, name
    file, content = None, None
    if path is not None:
        content = read_weight_file(file := weights_file(Path(path)))
        if isinstance(content, dict) and VERSION_KEY in content:
            if Path(path).expanduser().is_dir():
                _mention_unfinished(content, file)
            classifier = _from_own(content, replace(config, name=name), size, str(file))
            classifier.source = file.resolve()
            return classifier.eval()
    if name is None:
        raise InputError(
            f"{file} holds only weights. Name their architecture as model.name: a timm name, "
            "torchvision:NAME or FILE.py:FACTORY."
            if file
            else "no model: give model.name=resnet18.a1_in1k, or model.checkpoint=RUN_FOLDER."
        )
    loader = loader_for(name)
    size = size or (None if loader.knows_input else data_size())
    options = Options(size=size, args=config.args)
    if file is None:
        if config.weights:
            raise InputError("model.weights chooses within a file. Give model.checkpoint=FILE.")
        backbone = loader.build(replace(options, pretrained=True))
    else:
        backbone, options = fitted(loader, options, content, config.weights, str(file))
        if size not in (None, options.size):
            backbone = loader.resized(backbone, options := replace(options, size=size))
    spec = loader.spec(backbone, options)
    published = spec.normalisation if loader.knows_input else None
    normalisation = config.declared_normalisation(published if file is None else None, published)
    if normalisation is None:
        raise ask_for_normalisation(spec.name, published)
    spec = spec.with_input(normalisation, config.fill)
    classifier = loader.classifier(backbone, spec)
    classifier.source = file and file.resolve()
    classifier.trained_on_imagenet = file is None and _are_imagenets(spec.classes or ())
    return classifier.eval()


def _are_imagenets(classes: Sequence[str]) -> bool:
    """Whether these are the classes of ImageNet-1k, or of a larger ImageNet that contains it."""
    first_class = {"n01440764", "tench", "tench, Tinca tinca"}
    return len(classes) >= 1000 and not first_class.isdisjoint(classes)


def from_checkpoint(checkpoint: Checkpoint, source: str | nn.Module | None = None) -> Classifier:
    """`source` is the model's name as the user gave it, or a backbone to fill."""
    if not isinstance(source, nn.Module):
        return _from_own(checkpoint, ModelConfig(source), None, "the checkpoint")
    _fill_from(checkpoint, source, None, "the checkpoint", type(source).__name__)
    return Classifier(source, _stored_spec(checkpoint, "the checkpoint"))


def with_declared_input(spec: ModelSpec, config: ModelConfig) -> ModelSpec:
    """A spec that records its normalisation, with what the settings say in the place of that."""
    recorded = spec.normalisation
    return spec.with_input(
        config.declared_normalisation(recorded, recorded) or recorded, config.fill
    )


def weights_file(path: Path) -> Path:
    """The file itself, or a run folder's last checkpoint."""
    path = path.expanduser()
    return RunFolder(path).checkpoints.last if path.is_dir() else path


def _is_file_name(name: str) -> bool:
    if is_code(name) or name.startswith("transformers:"):
        return False
    return name.endswith(_WEIGHT_SUFFIXES) or Path(name).expanduser().exists()


def _from_own(
    checkpoint: Checkpoint, config: ModelConfig, size: int | None, file: str
) -> Classifier:
    stored = _stored_spec(checkpoint, file)
    loader = _loader_of(checkpoint, stored, config.name, file)
    options = Options(stored.outputs, stored.size, stored.grey, args=stored.args | config.args)
    backbone = loader.build(options)
    _fill_from(checkpoint, backbone, config.weights, file, loader.name)
    spec = replace(stored, args=dict(options.args), code=loader.digest())
    spec = with_declared_input(spec, config)
    if config.name is not None:
        spec = replace(spec, name=loader.short_name())
    if stored.code and (spec.code, _factory(spec)) != (stored.code, _factory(stored)):
        warn(f"{loader.name} is not the same code as {stored.name} was when {file} was trained.")
    if size and size != stored.size:
        resized = loader.resized(backbone, replace(options, size=size))
        if resized is not backbone:
            backbone, spec = resized, replace(spec, size=size)
    return loader.classifier(backbone, spec)


def _factory(spec: ModelSpec) -> str:
    return spec.name.rpartition(":")[2]


def _stored_spec(checkpoint: Checkpoint, file: str) -> ModelSpec:
    try:
        return ModelSpec(**checkpoint["model"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: it does not describe its model.") from error


def _loader_of(checkpoint: Checkpoint, stored: ModelSpec, named: str | None, file: str) -> Loader:
    """The user's word counts for code, and for a network that only its own script can build."""
    if is_code(stored.name):
        typed = checkpoint.get("config", {}).get("model", {}).get("name") or ""
        return loader_for(
            named or as_untrusted("model.name", typed if is_code(typed) else stored.name)
        )
    if named is not None and is_code(named):
        return loader_for(named)
    loader = loader_for(stored.name)
    if isinstance(loader, Timm) and not is_timm_name(stored.name):
        if named is None:
            raise InputError(
                f'{file} holds a "{stored.name}", which cannot be built from its name. Give '
                "model.name=FILE.py:FACTORY, or in Python a backbone to fill."
            )
        return loader_for(named)
    if named not in (None, stored.name):
        raise InputError(
            f'model.name is "{named}", but {file} holds "{stored.name}". Leave model.name out.'
        )
    return loader


def _fill_from(
    checkpoint: Checkpoint, backbone: nn.Module, wanted: str | None, file: str, name: str
) -> None:
    if wanted:
        weights = choose_weights(checkpoint, tensors_of(backbone), wanted, file)
    else:
        weights = {unwrapped(key): value for key, value in checkpoint["state_dict"].items()}
    fill(backbone, weights, f'{file} does not fit "{name}"')


def _mention_unfinished(checkpoint: Checkpoint, file: Path) -> None:
    if "config" in checkpoint and not checkpoint.get("finished"):
        done, epochs = checkpoint["epoch"], checkpoint["config"]["train"]["epochs"]
        if done < epochs:
            warn(f"{file} is from an unfinished run: {done} of {epochs} epochs.")


def classifier_to_train(
    config: ModelConfig, classes: Sequence[str], size: int, band: str
) -> Classifier:
    """New weights are drawn from torch's global generator, so seed that first."""
    start = load_configured(config, size) if config.checkpoint else None
    loader = loader_for(config.name or as_untrusted("model.name", start.spec.name if start else ""))
    if not loader.trainable:
        raise InputError(
            f'model "{loader.name}" is fixed in eval mode, so it cannot be trained. Give its code '
            "as model.name=FILE.py:FACTORY, and its weights as model.checkpoint."
        )
    if start is not None:
        backbone, spec = start.backbone, start.spec
        if spec.classes != tuple(classes):
            options = Options(len(classes), size, spec.grey, args=spec.args)
            backbone = loader.with_new_head(backbone, options)
    else:
        if config.pretrained and is_code(loader.name):
            raise InputError(
                f'model "{loader.name}" has no published weights. Give yours as model.checkpoint.'
            )
        options = Options(len(classes), size, pretrained=config.pretrained, args=config.args)
        backbone = loader.build(options)
        spec = loader.spec(backbone, options)
        if not config.pretrained:
            spec = spec.with_input(IMAGENET)
            spec = as_grey(spec) if spec.grey else spec
    spec = replace(
        spec,
        outputs=len(classes),
        classes=tuple(classes),
        size=size,
        crop_pct=RECIPE_CROP_PCT,
        interpolation="bilinear",
        squash=False,
        band=band,
    )
    if start is None:
        spec = with_declared_input(spec, config)
    classifier = loader.classifier(backbone, spec)
    if (outputs := check_runs_at(classifier, size)) != len(classes):
        raise InputError(
            f'model "{loader.name}" has {outputs:,} outputs, and the data has {len(classes):,} '
            "classes. Let the factory take num_classes, or set its own argument in model.args."
        )
    return classifier.eval()


def fingerprint(config: ModelConfig) -> dict[str, str]:
    """All about the named model that decides a training run, without running any of its code.

    No value changes when a file is moved, so its `model.name` takes the place of the setting's.
    A file of starting weights that is gone is left out: a run that has saved its own no longer
    needs it.
    """
    found = {}
    arguments = ", ".join(f"{key}={value!r}" for key, value in sorted(config.args.items()))
    if config.name is not None:
        loader = loader_for(config.name)
        found["model.name"] = loader.identity() + (arguments and f"({arguments})")
        if digest := loader.digest():
            found["the model's source code"] = digest
    elif arguments:
        found["model.name"] = f"({arguments})"
    if config.checkpoint and (file := weights_file(Path(config.checkpoint))).is_file():
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()[:10]
        found["starting weights"] = f"{digest} {config.weights or ''}".strip()
    return found
