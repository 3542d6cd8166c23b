"""`evaluate(config)`: measure a model under each condition, continuing if it was interrupted."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from lightning_freq.attacks.forward import evaluating, predict
from lightning_freq.commands.eval_data import evaluation_data
from lightning_freq.commands.identity import RunIdentity, run_identity
from lightning_freq.commands.inputs import (
    load_model,
    prepare_model,
    stored_batches,
    unwrapped,
)
from lightning_freq.commands.lifecycle import (
    DEMO_NOTICE,
    claimed,
    conclude,
    default_out,
    describe_launch,
    tracked,
)
from lightning_freq.config import Config
from lightning_freq.data.batch_source import BatchSource
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.opening import data_name
from lightning_freq.data.transforms import CenterCrop, evaluation_crop
from lightning_freq.distributed import ranks, signals
from lightning_freq.distributed.launch import Cluster, launched
from lightning_freq.errors import InputError, capture_warnings, quoted, warn
from lightning_freq.evaluation.conditions import Condition, evaluation_conditions
from lightning_freq.evaluation.corruption_pairing import with_pairings
from lightning_freq.evaluation.measure import Measurement, measure
from lightning_freq.models.classifier import Classifier, ModelSpec, probe_images
from lightning_freq.report import pictures
from lightning_freq.report.result import Result
from lightning_freq.spectral import Band
from lightning_freq.store.identity import MEASURED, SAMPLES, digest
from lightning_freq.store.metrics import Logged
from lightning_freq.store.records import RecordInfo, StoredRecords
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.tracking.tracker import Tracker


def evaluate(config: Config, model: nn.Module | None = None) -> pd.DataFrame:
    """Measure a model under each condition, from wherever its folder left off, and write a report.

    Args:
        config: The settings, from `load_config`.
        model: Any module that gives logits, in the place of the one that `config` names. Unless it
            comes from `load_classifier`, `config` must declare its normalisation.

    Returns:
        The results, with a row for each condition.

    Example:
        >>> from lightning_freq import load_config
        >>> settings = "model.name=resnet18.a1_in1k", "data.path=val", "eval.bands=lp30,hp30"
        >>> evaluate(load_config(*settings))  # doctest: +SKIP
    """
    if config.trainer.precision == "16-mixed":
        raise InputError("trainer.precision=16-mixed loses small gradients. Use bf16-mixed.")
    with launched(config.trainer) as cluster:
        with capture_warnings() as warnings:
            given = ranks.on_every(
                lambda: load_model(config) if model is None else unwrapped(model)
            )
            classifier = ranks.on_every(lambda: prepare_model(config, cluster.device, given))
            spec, weights = classifier.spec, _fingerprint(given, classifier)
            data = ranks.on_every(lambda: evaluation_data(config, classifier))
        for message in warnings:
            warn(message)
        config = replace(
            data.config,
            band=spec.band,
            attack=config.attack.with_method().with_default_bands(spec.band),
        )
        source = stored_batches(config, spec, data.images, cluster.device, cluster.devices)
        band, settings = Band.parse(spec.band), (config.eval, config.attack, config.seed)
        conditions = ranks.on_every(
            lambda: evaluation_conditions(band, source.size, *settings, source.highest_radius)
        )
        # Before the folder is made, so that a stored set which does not line up leaves none.
        ranks.on_every(lambda: with_pairings(conditions, source, cluster.device))
        identity = ranks.on_every(lambda: _identity(config, spec, weights, data.images))
        config = replace(config, out=config.out or _default_out(config, spec, identity))
        identity, folder = replace(identity, config=config), RunFolder(str(config.out))
        with claimed(folder, identity):
            if ranks.on_first(lambda: _is_finished(folder, config)):
                ranks.say(f"{folder.path} is finished.")
            else:
                info = replace(data.info, warnings=warnings)
                _run(identity, cluster, classifier, source, conditions, info)
            return conclude(folder, config)


def _is_finished(folder: RunFolder, config: Config) -> bool:
    skipped = StoredRecords(folder.records).info.skipped if folder.finished else ()
    if skipped and not config.data.skip_damaged:
        raise InputError(
            f"{folder.path} left out damaged images: {quoted(skipped)}. Add data.skip_damaged=true "
            "to see its table, or mend them and give another out=FOLDER."
        )
    return folder.finished


def _identity(config: Config, spec: ModelSpec, weights: str, images: ImageSet) -> RunIdentity:
    crop = evaluation_crop(config.data, images, CenterCrop.of(spec))
    found = {
        "the crop": None if config.data.is_demo or crop == CenterCrop.of(spec) else str(crop),
        "model.name": spec.name,
        "weights": weights,
        "data.size": spec.size,
        "model.normalisation": None,
        "model.mean": list(spec.mean),
        "model.std": list(spec.std),
        "model.fill": spec.fill and list(spec.fill),
    }
    chosen = images.take(np.arange(len(images))[: config.eval.limit])
    return run_identity("eval", config, {MEASURED: chosen}, found)


def _default_out(config: Config, spec: ModelSpec, identity: RunIdentity) -> str:
    """Evaluations differ in many settings, so a digest of them all keeps their folders apart."""
    place = config.data.path and str(Path(config.data.path).expanduser().resolve())
    defaults = Config().flat()
    chosen = {key: value for key, value in identity.fixed.items() if value != defaults.get(key)}
    suffix = digest(chosen | {SAMPLES: place})[:6]
    return default_out("eval", data_name(config.data), spec.name, spec.band, suffix)


def _training_of(classifier: Classifier) -> tuple[str, int] | None:
    """The experiment and seed of a run's weights, by which their evaluations are pooled."""
    source = classifier.source
    folder = source and RunFolder.containing(source)
    if source and folder and source in folder.checkpoints.files and (run := folder.replicate):
        return f"{run.experiment} {source.name}", run.seed
    return None


def _fingerprint(given: nn.Module, classifier: Classifier) -> str:
    """Of the weights as they were given, since folding them rounds differently on each device."""
    hashed, spec = hashlib.sha256(), classifier.spec
    if not isinstance(given, Classifier):
        # Two modules with the same weights may differ in their code, or in a filter.
        with evaluating(classifier):
            spread, mean = torch.std_mean(
                predict(classifier, probe_images(classifier, spec.size, 1))
            )
        hashed.update(f"{classifier.backbone} {spread:.3g} {mean:.3g}".encode())
    elif spec.code or spec.args:
        hashed.update(f"{spec.code} {sorted(spec.args.items())}".encode())
    for tensor in filter(torch.is_tensor, given.state_dict().values()):
        hashed.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:10]


def _run(
    identity: RunIdentity,
    cluster: Cluster,
    classifier: Classifier,
    source: BatchSource,
    conditions: list[Condition],
    info: RecordInfo,
) -> None:
    config = identity.config
    folder, spec = RunFolder(str(config.out)), classifier.spec
    bf16 = config.trainer.precision == "bf16-mixed"
    launch = describe_launch(cluster, "bf16-mixed" if bf16 else "32-true")
    if config.data.is_demo:
        ranks.say(DEMO_NOTICE)
    ranks.say(
        f"Evaluating {spec.name} on {len(source):,} images of {info.data} under "
        f"{len(conditions):,} conditions, at {spec.size}×{spec.size} with mean {spec.mean} and "
        f"deviation {spec.std}."
    )
    training = ranks.on_first(lambda: _training_of(classifier))
    with signals.deferred(), tracked(folder, identity, launch, training=training) as tracker:
        measured = measure(
            classifier,
            source,
            conditions,
            info,
            seed=config.seed,
            run=folder.path.resolve().name,
            bf16=bf16,
            folder=folder,
            attacked=folder.attacked if config.attack.save else None,
        )
        ranks.on_first(lambda: _finish(folder, tracker, measured))


def _finish(folder: RunFolder, tracker: Tracker, measured: Measurement) -> None:
    records, picture = measured
    records.write(folder.records)
    folder.remove_parts()
    result = Result(records)
    result.write_tables(folder)
    logged = Logged(0, 0, result.metrics())
    folder.metrics.truncate(0)
    folder.metrics.append(logged)
    if picture is not None:
        pictures.save(picture, folder.examples)
    tracker.log_evaluation(logged, records, result.results, picture)
