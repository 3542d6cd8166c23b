"""`analyze(model, data)`: one call from any model and any images to a result."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_freq.attacks import Attack
from lightning_freq.commands.eval_data import evaluation_data
from lightning_freq.commands.inputs import (
    PROCESS_BATCH,
    normalisation_of,
    prepare_model,
    stored_batches,
    unwrapped,
)
from lightning_freq.config import Config
from lightning_freq.data.batch_source import BatchSource
from lightning_freq.data.classes import as_wordnet_ids, readable
from lightning_freq.data.config import DataConfig
from lightning_freq.data.external.batches import PIXELS, check_inputs, to_pixels
from lightning_freq.data.external.dataloader import LoaderImages, survey
from lightning_freq.data.external.dataset import dataset_of, loader_outputs, reader_of
from lightning_freq.data.head import output_names
from lightning_freq.distributed import failures, ranks
from lightning_freq.errors import InputError, capture_warnings, nearest, quoted
from lightning_freq.evaluation.conditions import (
    Condition,
    default_bands,
    evaluation_conditions,
)
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.evaluation.measure import fit, measure, measuring
from lightning_freq.models.classifier import Classifier, device_of
from lightning_freq.models.config import ModelConfig
from lightning_freq.report.result import Result
from lightning_freq.spectral import Band, Fill
from lightning_freq.store.records import RecordInfo
from lightning_freq.store.run_folder import RunFolder

_FOR_ANY_DATA = ("batch_size", "workers", "seed", "class_order", "class_map", "first_label")

Attacks = str | Mapping[str, Any] | AttackConfig | Attack | Sequence[Attack]


def analyze(
    model: nn.Module,
    data: Any,
    bands: Band | str | Sequence[Band | str] | None = None,
    *,
    mean: Fill | None = None,
    std: Fill | None = None,
    normalisation: str | None = None,
    inputs: str | None = None,
    attack: Attacks | None = None,
    band: Band | str | None = None,
    fill: Fill | None = None,
    classes: Sequence[str] | None = None,
    device: torch.device | str | None = None,
    seed: int | None = None,
    out: str | PathLike[str] | None = None,
    **settings: Any,
) -> Result:
    """Measure a model's accuracy through each band, and under attack if asked.

    The model and all random state are left as they were.

    Args:
        model: Any module that gives logits. A classifier from `load_classifier` brings its own
            normalisation, classes, crop and training band.
        data: A path, a Dataset, a DataLoader or `(images, labels)`.
        bands: Names and ranges of bands. By default a sweep that suits the images.
        mean: The mean that the model's input is normalised with, on the scale of [0, 1].
        std: The deviation that goes with `mean`.
        normalisation: In the place of those: "none", "imagenet" or "published". With none of the
            three, floats in [0, 1] reach a bare module as they are, and other data is refused.
        inputs: Whether floats in `data` are "pixels" or "normalised". By default their range
            tells, and the call is refused where it does not.
        attack: A method's name, a dict of `attack.*` settings, or attack objects.
        band: The band that the model was trained on, which the others are compared with.
        fill: The grey that a high-passed image sits on. By default the model's mean.
        classes: The name of each of the model's outputs. Named classes of the data are matched
            to them.
        device: Where to measure a copy of the model. By default it is measured where it is.
        seed: Seeds the subsets and the attacks. By default 0, or the subsets of a run's training.
        out: A folder to save the result in. Without it, nothing is written.
        **settings: `eval.*` settings such as `limit`, and `data.*` settings such as `size`.

    Returns:
        The tables, charts and findings.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 4))
        >>> images = torch.rand(8, 3, 16, 16)
        >>> found = analyze(model, (images, model(images).argmax(1)), ["lp4", "hp4"])
        >>> found.clean["band"].tolist()
        ['full', 'lp4', 'hp4']
    """
    check_inputs(inputs)
    model = unwrapped(model)
    declared = ModelConfig.from_keywords(mean, std, normalisation, fill)
    if seed is not None:
        settings["seed"] = seed
    config = replace(_config(data, bands, attack, band, settings), model=declared)
    attacked = _folder_for_attacked(out) if config.attack.save else None
    # A tensor on a GPU also starts CUDA, which `seeded` can only seed afterwards.
    place = torch.empty(0, device=device or device_of(model)).device
    with ranks.alone(), failures.explained():
        with capture_warnings() as warnings, measuring(model, config.seed):
            if config.data.path is None:
                classifier, images, info = _given(model, data, config, place, inputs, classes)
            else:
                classifier, images, info = _stored(model, config, place, inputs, classes)
            conditions = _conditions(Band.parse(classifier.spec.band), images, config)
        info = replace(info, warnings=warnings)
        measured = measure(
            classifier, images, conditions, info, seed=config.seed, attacked=attacked
        )
    result = Result(*measured)
    if out is not None:
        result.save(fspath(out))
    return result


def _folder_for_attacked(out: str | PathLike[str] | None) -> Path:
    if out is None or (folder := RunFolder(fspath(out))).manifest.exists():
        raise InputError("saving attacked images needs a new folder. Give one as out=.")
    return folder.attacked


def _stored(
    model: nn.Module,
    config: Config,
    device: torch.device,
    inputs: str | None,
    classes: Sequence[str] | None,
) -> tuple[Classifier, BatchSource, RecordInfo]:
    """A folder or a file, read and cropped as `eval` does it."""
    if inputs not in (None, PIXELS):
        raise InputError(f'inputs="{inputs}" is for images in memory. Files must hold pixels.')
    classifier = prepare_model(config, device, model)
    _name_outputs(classifier, classes)
    config, images, info = evaluation_data(config, classifier)
    return classifier, stored_batches(config, classifier.spec, images, device), info


def _given(
    model: nn.Module,
    data: Any,
    config: Config,
    device: torch.device,
    inputs: str | None,
    classes: Sequence[str] | None,
) -> tuple[Classifier, BatchSource, RecordInfo]:
    """Arrays, a data set or a loader, at the size that they have."""
    normalisation = normalisation_of(model, config.model)
    reader = reader_of(data, config.data.batch_size or PROCESS_BATCH, config.data.workers or 0)
    images = survey(reader, config.data.seed)
    kind, are_floats = PIXELS, False
    if isinstance(images, LoaderImages):
        kind = images.values.kind(normalisation, inputs)
        are_floats = images.values.dtype.is_floating_point
    classifier = prepare_model(config, device, model, pixels=are_floats and kind == PIXELS)
    images = images.with_pixels(
        partial(to_pixels, kind=kind, normalisation=classifier.spec.normalisation)
    )
    images = fit(classifier, images.first(config.eval.limit))
    _name_outputs(classifier, classes)
    spec, dataset = classifier.spec, dataset_of(reader.loader)
    if outputs := loader_outputs(dataset, images.classes, spec.classes, spec.outputs, config.data):
        images = images.with_labels(outputs)
    names: Sequence[str] = output_names(spec.classes, spec.outputs, config.data) or ()
    if not names and not outputs:
        names = [str(name) for name in getattr(dataset, "classes", ())]
    source = type(data if dataset is None else dataset).__name__
    info = RecordInfo(
        model=spec.name,
        data="images in memory" if isinstance(data, list | tuple) else source,
        classes=readable(names) if len(names) == spec.outputs else (),
    )
    return classifier, images, info


def _name_outputs(classifier: Classifier, classes: Sequence[str] | None) -> None:
    if classes is None:
        return
    spec = classifier.spec
    if len(classes) != spec.outputs:
        raise InputError(f"classes has {len(classes)} names, and the model {spec.outputs} outputs.")
    classifier.spec = replace(spec, classes=tuple(as_wordnet_ids(list(map(str, classes)))))


def _config(data: Any, bands: Any, attack: Any, band: Any, settings: dict[str, Any]) -> Config:
    of_eval = _taken(settings, EvalConfig)
    of_data = _taken(settings, DataConfig)
    known = [field.name for kind in (EvalConfig, DataConfig) for field in fields(kind)]
    for name in settings.keys() - of_eval.keys() - of_data.keys():
        hint = nearest(name, [*known, "attack", "mean", "std", "normalisation"])
        if name in _taken(settings, AttackConfig):
            hint = f' It belongs to the attack: attack={{"{name}": …}}.'
        raise InputError(f'analyze has no setting "{name}".{hint}')
    if isinstance(data, str | PathLike):
        of_data["path"] = fspath(data)
    elif unused := [name for name in of_data if name not in _FOR_ANY_DATA]:
        raise InputError(
            f"{quoted(unused)} is for a folder or a file. "
            "Images in memory are measured as they are."
        )
    objects = [attack] if isinstance(attack, Attack) else attack
    if isinstance(objects, list | tuple) and all(isinstance(one, Attack) for one in objects):
        others = EvalConfig(perturbations=of_eval.get("perturbations")).perturbations or []
        of_eval["perturbations"], attack = [*objects, *others], None
    return Config(
        band=None if band is None else str(Band.parse(band)),
        seed=settings.get("seed", 0),
        data=DataConfig(given=frozenset(of_data), **of_data),
        eval=EvalConfig(bands=bands, **of_eval),
        attack=_attack_config(attack),
    )


def _taken(settings: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    return {field.name: settings[field.name] for field in fields(kind) if field.name in settings}


def _attack_config(attack: Any) -> AttackConfig:
    if attack is None or attack is False:
        return AttackConfig()
    if isinstance(attack, Mapping):
        known = [field.name for field in fields(AttackConfig)]
        for name in attack.keys() - set(known):
            raise InputError(f'an attack has no setting "{name}".{nearest(name, known)}')
        attack = AttackConfig(given=frozenset(attack), **attack)
    elif not isinstance(attack, AttackConfig):
        attack = AttackConfig(method=None if attack is True else attack)
    return attack.with_method(asked=True)


def _conditions(own: Band, images: BatchSource, config: Config) -> list[Condition]:
    """Bands that the user names are crossed with each perturbation. The default sweep is not."""
    size, radius = images.size, images.highest_radius
    attack = config.attack.with_default_bands(own)
    first, *others = evaluation_conditions(own, size, config.eval, attack, config.seed, radius)
    sweep = default_bands(size, radius) if config.eval.bands is None else []
    return [first, *(Condition(band) for band in sweep if band != own), *others]
