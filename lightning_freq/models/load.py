"""Loads a classifier from a name, a run or a file of weights, to measure or to train."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from torch import nn

from lightning_freq.errors import InputError, ask, warn
from lightning_freq.models.classifier import (
    IMAGENET,
    RECIPE_CROP_PCT,
    RECIPE_SIZE,
    Classifier,
    ModelSpec,
    Normalisation,
    ask_for_normalisation,
    count_outputs,
    per_channel,
    probe_images,
)
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.providers.base import Loader, Options, as_grey
from lightning_freq.models.providers.registry import loader_for
from lightning_freq.models.providers.timm import Timm, is_timm_name
from lightning_freq.models.user_code import as_untrusted, is_code
from lightning_freq.models.weights import (
    choose_weights,
    fitted,
    load_weights,
    read_weight_file,
    recorded_normalisation,
    tensors_of,
    unwrapped,
)
from lightning_freq.store.checkpoints import VERSION_KEY, Checkpoint
from lightning_freq.store.run_folder import RunFolder

_WEIGHT_SUFFIXES = (".ckpt", ".pt", ".pt2", ".pth", ".th", ".bin", ".safetensors", ".tar")


def load_classifier(
    source: str | PathLike[str],
    architecture: str | None = None,
    *,
    size: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    normalisation: str | None = None,
    fill: float | Sequence[float] | None = None,
    weights: str | None = None,
    args: Mapping[str, Any] | None = None,
    edited_code: str = "refuse",
) -> Classifier:
    """Load a classifier: a module in eval mode that takes pixels in [0, 1], with no filter inside.

    Published weights and our own runs record their normalisation. Anything else needs `mean` and
    `std`, or `normalisation`.

    Args:
        source: The name of a model, a run folder, a checkpoint, or a file of weights.
        architecture: The model that a file's weights are for: a timm name, `torchvision:NAME`,
            `transformers:NAME` or `FILE.py:FACTORY`. A run needs it only if that is your own code.
        size: The side of the input in pixels. By default the model's own, or else 224.
        mean: What the network's training subtracted from pixels in [0, 1]: one value, or one for
            each channel.
        std: What it then divided them by.
        normalisation: In the place of those two: "none", "imagenet", or "published" for that of
            the architecture's published weights.
        fill: The grey that a high-passed image sits on. By default the mean.
        weights: The key of the weights to take, where the file holds several sets.
        args: Keyword arguments for whatever builds the architecture.
        edited_code: "accept" loads a run into code that was edited after the training.

    Returns:
        The classifier. Its `backbone` is the network, and its `spec` gives the size, crop,
        normalisation, classes and training band.

    Example:
        >>> import timm, torch
        >>> torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "mine.pth")
        >>> classifier = load_classifier("mine.pth", "test_resnet", size=32, mean=0.5, std=0.25)
        >>> classifier(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 3])
    """
    is_path = architecture or not isinstance(source, str)
    config = ModelConfig(
        name=architecture if is_path else fspath(source),
        checkpoint=fspath(source) if is_path else None,
        mean=per_channel("mean", mean),
        std=per_channel("std", std),
        normalisation=normalisation,
        fill=per_channel("fill", fill),
        weights=weights,
        args=dict(args or {}),
        edited_code=edited_code,
    )
    return load_configured(config, size)


def load_configured(
    config: ModelConfig, size: int | None, data_size: Callable[[], int] = lambda: RECIPE_SIZE
) -> Classifier:
    """`data_size` is asked where neither the user nor the model gives a size."""
    if config.checkpoint is None and config.name is not None and _is_file_name(config.name):
        config = replace(config, name=None, checkpoint=config.name)
    if config.checkpoint is None:
        return _from_name(config, size, data_size).eval()
    file = weights_file(Path(config.checkpoint))
    content = read_weight_file(file)
    if isinstance(content, dict) and VERSION_KEY in content:
        if Path(config.checkpoint).expanduser().is_dir():
            _warn_if_unfinished(content, file)
        classifier = _from_own(content, config, size, str(file))
    else:
        classifier = _from_weights(content, config, size, data_size, str(file))
    classifier.source = file.resolve()
    return classifier.eval()


def _from_name(config: ModelConfig, size: int | None, data_size: Callable[[], int]) -> Classifier:
    """Published weights, an exported program, or the network that a user's factory returns."""
    if config.name is None:
        raise InputError(
            "no model: give model.name=resnet18.a1_in1k, or model.checkpoint=RUN_FOLDER."
        )
    if config.weights:
        raise InputError("model.weights chooses within a file. Give model.checkpoint=FILE.")
    loader = loader_for(config.name)
    if size is None and not loader.knows_input:
        size = data_size()
    options = Options(size=size, pretrained=True, args=config.args)
    backbone = loader.build(options)
    spec = loader.spec(backbone, options, as_published=True)
    published = loader.published_normalisation(spec)
    classifier = loader.classifier(backbone, _with_known_input(spec, config, published, published))
    classifier.trained_on_imagenet = _are_imagenets(spec.classes or ())
    return classifier


def _from_weights(
    content: Any, config: ModelConfig, size: int | None, data_size: Callable[[], int], file: str
) -> Classifier:
    """A file that another training script wrote."""
    if config.name is None:
        raise InputError(
            f"{file} holds only weights. Name their architecture as model.name: a timm name, "
            "torchvision:NAME or FILE.py:FACTORY."
        )
    loader = loader_for(config.name)
    if size is None and not loader.knows_input:
        size = data_size()
    options = Options(size=size, args=config.args)
    backbone, options = fitted(loader, options, content, config.weights, file)
    if size not in (None, options.size):
        options = replace(options, size=size)
        backbone = loader.resized(backbone, options)
    spec = loader.spec(backbone, options, as_published=config.normalisation == "published")
    if _are_imagenets(spec.classes or ()):
        # These are the classes of the published weights. The file only has as many outputs.
        spec = replace(spec, classes=None)
    recorded, published = recorded_normalisation(content), loader.published_normalisation(spec)
    return loader.classifier(backbone, _with_known_input(spec, config, recorded, published))


def _with_known_input(
    spec: ModelSpec,
    config: ModelConfig,
    recorded: Normalisation | None,
    published: Normalisation | None,
) -> ModelSpec:
    """The spec with the declared normalisation, or else the recorded one. Otherwise, ask."""
    normalisation = config.declared_normalisation(recorded, published)
    if normalisation is None:
        raise ask_for_normalisation(spec.name, published)
    return spec.with_input(normalisation, config.fill)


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
    """A spec that records its normalisation, with what the settings say in the place of that.

    The weights came with the recorded one, so `published` keeps it.
    """
    return _with_known_input(spec, config, spec.normalisation, spec.normalisation)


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
    if stored.code and config.edited_code == "refuse":
        _check_same_code(loader, stored, file)
    backbone = loader.build(options)
    _fill_from(checkpoint, backbone, config.weights, file, loader.name)
    spec = replace(stored, args=dict(options.args), code=loader.digest())
    spec = with_declared_input(spec, config)
    if config.name is not None:
        spec = replace(spec, name=loader.short_name())
    if size and size != stored.size:
        resized = loader.resized(backbone, replace(options, size=size))
        if resized is not backbone:
            backbone, spec = resized, replace(spec, size=size)
    return loader.classifier(backbone, spec)


def _check_same_code(loader: Loader, stored: ModelSpec, file: str) -> None:
    same_factory = loader.identity() == stored.name.partition(".py:")[2]
    if loader.digest() != stored.code or not same_factory:
        raise ask(
            f"{loader.name}, with the local modules that it imports, is not the same code as "
            f"{stored.name} was when {file} was trained, so it may compute something else from "
            "these weights. Name the code as it was, if you have it.",
            {"model.edited_code=accept": "measure the code as it is now"},
        )


def _stored_spec(checkpoint: Checkpoint, file: str) -> ModelSpec:
    try:
        return ModelSpec(**checkpoint["model"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: it does not describe its model.") from error


def _loader_of(checkpoint: Checkpoint, stored: ModelSpec, named: str | None, file: str) -> Loader:
    """The stored name's loader, except that the user must name code, and may name it for any."""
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
    load_weights(backbone, weights, f'{file} does not fit "{name}"')


def _warn_if_unfinished(checkpoint: Checkpoint, file: Path) -> None:
    if "config" in checkpoint and not checkpoint.get("finished"):
        done, epochs = checkpoint["epoch"], checkpoint["config"]["train"]["epochs"]
        if done < epochs:
            warn(f"{file} is from an unfinished run: {done} of {epochs} epochs.")


def classifier_to_train(
    config: ModelConfig, classes: Sequence[str], size: int, band: str
) -> Classifier:
    """The classifier that a training starts from. Seed torch's global generator first."""
    start = load_configured(config, size) if config.checkpoint else None
    loader = loader_for(config.name or as_untrusted("model.name", start.spec.name if start else ""))
    if not loader.trainable:
        raise InputError(
            f'model "{loader.name}" is fixed in eval mode, so it cannot be trained. Give its code '
            "as model.name=FILE.py:FACTORY, and its weights as model.checkpoint."
        )
    if start is not None:
        backbone, spec = start.backbone, start.spec
        # A file does not name its outputs, but a head of ImageNet's size is the best start there.
        fits_imagenet = (
            not spec.classes and spec.outputs == len(classes) and _are_imagenets(classes)
        )
        if spec.classes != tuple(classes) and not fits_imagenet:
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
        published = loader.published_normalisation(spec)
        usual = as_grey(spec.with_input(IMAGENET)).normalisation if spec.grey else IMAGENET
        spec = _with_known_input(spec, config, published if config.pretrained else usual, published)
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
    classifier = loader.classifier(backbone, spec)
    outputs = count_outputs(classifier, probe_images(classifier, size), f"data.size={size}")
    if outputs != len(classes):
        raise InputError(
            f'model "{loader.name}" has {outputs:,} outputs, and the data has {len(classes):,} '
            "classes. Let the factory take num_classes, or set its own argument in model.args."
        )
    return classifier.eval()


def fingerprint(config: ModelConfig) -> dict[str, str]:
    """What decides a training run about its model, found without running any of its code.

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
