"""`analyze(model, data)`: one call from any model and any images to a result."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from os import PathLike, fspath
from typing import Any

import torch
from torch import nn

from lightning_freq.attacks import Attack
from lightning_freq.commands.analyze_inputs import Subject, given_images, stored_images
from lightning_freq.config import Config
from lightning_freq.data.config import DataConfig
from lightning_freq.data.external.dataloader import seeded
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError, capture_warnings, nearest, quoted, warn
from lightning_freq.evaluation.checks import with_chance_warning
from lightning_freq.evaluation.conditions import (
    Condition,
    Size,
    default_bands,
    evaluation_conditions,
)
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.results.result import Result
from lightning_freq.spectral import Band, BandFilter, Fill
from lightning_freq.store.records import RecordInfo
from lightning_freq.training.measurement import draw_examples
from lightning_freq.training.pixel_model import Normalisation, usual_fill

_CAUSES_OF_GUESSING = (
    "its weights, its mean and std, and that a label is the number of its class's output"
)
_FOR_ANY_DATA = ("batch_size", "workers")

Attacks = str | Mapping[str, Any] | AttackConfig | Attack | Sequence[Attack]


def analyze(
    model: nn.Module,
    data: Any,
    bands: Band | str | Sequence[Band | str] | None = None,
    *,
    mean: Fill | None = None,
    std: Fill | None = None,
    attack: Attacks | None = None,
    band: Band | str | None = None,
    fill: Fill | None = None,
    classes: Sequence[str] | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    **settings: Any,
) -> Result:
    """A model's accuracy through each of `bands`, by default a sweep that suits the images.

    `data` is a folder, a Dataset, a DataLoader or `(images, labels)`. The model gets its images
    normalised with `mean` and `std`, or as pixels in [0, 1] without them. A classifier from
    `load_classifier` brings its own normalisation, classes, crop and training `band`.

    `attack` is a method's name, a dict of `attack.*` settings, or attack objects. Further
    keywords are `eval.*` settings such as `limit` and `perturbations`, and `data.*` settings such
    as `size` and `batch_size`. `classes` names the model's outputs in tables.

    Nothing is written unless `out` names a folder. The model and all random state are left as
    they were.
    """
    config = _config(data, bands, attack, band, seed, settings)
    normalisation = Normalisation.of(mean, std)
    with (
        ranks.alone(),
        seeded(seed),
        torch.inference_mode(False),
        torch.compiler.set_stance("force_eager"),
    ):
        with capture_warnings() as doubts:
            subject = Subject.of(model, config, normalisation, device)
            is_stored = isinstance(data, str | PathLike)
            material = (
                stored_images(subject, config) if is_stored else given_images(subject, data, config)
            )
            images = material.images
            own = Band.parse(subject.spec.band if subject.spec else band or "full")
            conditions = _conditions(own, images.size, config)
        outputs = subject.outputs(images.sample.pixels) if images.sample.ids else None
        if classes is not None and outputs not in (None, len(classes)):
            raise InputError(f"classes has {len(classes)} names, and the model {outputs} outputs.")
        if fill is None:
            fill = usual_fill(subject.normalisation, images.channels)
        info = RecordInfo(
            model=subject.name,
            data=material.name,
            band=str(own),
            classes=list(map(str, material.classes if classes is None else classes)),
            warnings=doubts,
        )
        evaluator = Evaluator(subject.model, conditions, fill, seed)
        records = images.measure(evaluator, config.eval.limit, info, subject.device)
        with capture_warnings():
            examples = images.examples(subject.device)
            picture = draw_examples(subject.model, examples, BandFilter(own, fill), conditions)
    if outputs is not None:
        records = with_chance_warning(records, outputs, _CAUSES_OF_GUESSING)
    result = Result(records, picture)
    for doubt in result.info.warnings:
        warn(doubt)
    if out is not None:
        result.save(fspath(out))
    return result


def _config(
    data: Any, bands: Any, attack: Any, band: Any, seed: int, settings: dict[str, Any]
) -> Config:
    of_eval = _taken(settings, EvalConfig)
    of_data = _taken(settings, DataConfig)
    known = [field.name for kind in (EvalConfig, DataConfig) for field in fields(kind)]
    for name in settings.keys() - of_eval.keys() - of_data.keys():
        hint = nearest(name, [*known, "attack", "mean", "std"])
        if name in _taken(settings, AttackConfig):
            hint = f' It belongs to the attack: attack={{"{name}": …}}.'
        raise InputError(f'analyze has no setting "{name}".{hint}')
    if isinstance(data, str | PathLike):
        of_data["path"] = fspath(data)
    elif unused := [name for name in of_data if name not in _FOR_ANY_DATA]:
        raise InputError(
            f"{quoted(unused)} is for a folder or a file. Images in memory are measured as they are."
        )
    objects = [attack] if isinstance(attack, Attack) else attack
    if isinstance(objects, list | tuple) and all(isinstance(one, Attack) for one in objects):
        others = EvalConfig(perturbations=of_eval.get("perturbations")).perturbations or []
        of_eval["perturbations"], attack = [*objects, *others], None
    return Config(
        band=None if band is None else str(Band.parse(band)),
        seed=seed,
        data=DataConfig(seed=seed, **of_data),
        eval=EvalConfig(bands=bands, **of_eval),
        attack=_attack_config(attack),
    )


def _taken(settings: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    return {field.name: settings[field.name] for field in fields(kind) if field.name in settings}


def _attack_config(attack: Any) -> AttackConfig:
    """Settings that name no method ask for the default one."""
    if attack is None or attack is False:
        return AttackConfig()
    if isinstance(attack, Mapping):
        known = [field.name for field in fields(AttackConfig)]
        for name in attack.keys() - set(known):
            raise InputError(f'an attack has no setting "{name}".{nearest(name, known)}')
        attack = AttackConfig(**attack)
    elif not isinstance(attack, AttackConfig):
        attack = AttackConfig(method=None if attack is True else attack)
    return replace(attack, method=attack.method or ["fpgd"])


def _conditions(own: Band, size: Size, config: Config) -> list[Condition]:
    """Bands that the user names are crossed with each perturbation. The default sweep is not."""
    conditions = evaluation_conditions(own, size, config.eval, config.attack, config.seed)
    sweep = default_bands(size) if config.eval.bands is None else []
    return [conditions[0], *(Condition(band) for band in sweep if band != own), *conditions[1:]]
