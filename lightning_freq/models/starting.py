"""The classifier that a training run starts from."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lightning_freq.errors import InputError
from lightning_freq.models.classifier import Classifier, check_runs_at
from lightning_freq.models.config import ModelConfig, as_hearsay, is_code
from lightning_freq.models.load import load_configured, weights_file
from lightning_freq.models.providers.base import (
    IMAGENET_STD,
    RECIPE_RESIZE,
    RECIPE_SIZE,
    Options,
    as_grey,
)
from lightning_freq.models.providers.registry import loader_for
from lightning_freq.spectral import IMAGENET_MEAN


def classifier_to_train(
    config: ModelConfig, classes: Sequence[str], size: int, band: str
) -> Classifier:
    """New weights are drawn from torch's global generator, so seed that first."""
    start = load_configured(config, size) if config.checkpoint else None
    loader = loader_for(config.name or as_hearsay(start.spec.name if start else ""))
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
            spec = replace(spec, mean=IMAGENET_MEAN, std=IMAGENET_STD)
            spec = as_grey(spec) if spec.grey else spec
    spec = replace(
        spec,
        outputs=len(classes),
        classes=tuple(classes),
        size=size,
        crop_pct=RECIPE_SIZE / RECIPE_RESIZE,
        interpolation="bilinear",
        squash=False,
        band=band,
        **config.normalisation(),
    )
    classifier = loader.classifier(backbone, spec)
    if (outputs := check_runs_at(classifier, size)) != len(classes):
        raise InputError(
            f'model "{loader.name}" has {outputs:,} outputs, and the data has {len(classes):,} '
            "classes. Let the factory take num_classes, or set its own argument in model.args."
        )
    return classifier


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
