"""`evaluate(config)`: measure a model under each condition, continuing if it was interrupted."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from lightning_freq.attacks.forward import evaluating, predict
from lightning_freq.commands.eval_data import HOW_TO_READ, labelled_images
from lightning_freq.commands.format_1 import EVAL_KEYS, with_old_seed
from lightning_freq.commands.identity import MEASURING, Origin, settings_of
from lightning_freq.commands.inputs import (
    crop_for,
    load_model,
    prepare_model,
    stored_batches,
    stored_info,
    unwrapped,
)
from lightning_freq.commands.lifecycle import (
    DEMO_NOTICE,
    claimed,
    conclude,
    describe_launch,
    folder_name,
    say,
    tracked,
)
from lightning_freq.config import Config
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.opening import data_name
from lightning_freq.data.transforms import evaluation_crop
from lightning_freq.distributed import ranks, signals
from lightning_freq.distributed.launch import Cluster, launched
from lightning_freq.errors import InputError, capture_warnings, quoted, warn
from lightning_freq.evaluation.conditions import Condition, evaluation_conditions
from lightning_freq.evaluation.measure import Measurement, measure
from lightning_freq.models.classifier import Classifier, ModelSpec, probe_images
from lightning_freq.report import pictures
from lightning_freq.report.tables import write_results
from lightning_freq.results.aggregate import summarise
from lightning_freq.results.metrics import named_metrics
from lightning_freq.spectral import Band
from lightning_freq.store.identity import CHECKSUMS, MEASURED
from lightning_freq.store.metrics import Logged
from lightning_freq.store.records import StoredRecords
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.tracking.tracker import Tracker


def evaluate(config: Config, model: nn.Module | None = None) -> pd.DataFrame:
    """Evaluate the configured model, or any `model` that gives logits. Returns the results."""
    if config.trainer.precision == "16-mixed":
        raise InputError("trainer.precision=16-mixed loses small gradients. Use bf16-mixed.")
    with launched(config.trainer) as cluster:
        if config.out and ranks.on_first(lambda: RunFolder(str(config.out)).began_in_format_1):
            config = with_old_seed(config)
        with capture_warnings() as warnings:
            given = ranks.on_every(
                lambda: load_model(config) if model is None else unwrapped(model)
            )
            classifier = ranks.on_every(lambda: prepare_model(config, cluster.device, given))
            spec, weights = classifier.spec, _fingerprint(given, classifier)
            config, images = ranks.on_every(lambda: labelled_images(config, spec))
        for message in warnings:
            warn(message)
        config = replace(config, band=spec.band, attack=config.attack.with_method())
        size = (spec.size, spec.size)
        conditions = ranks.on_every(
            lambda: evaluation_conditions(
                Band.parse(spec.band), size, config.eval, config.attack, config.seed
            )
        )
        chosen = images.take(np.arange(len(images))[: config.eval.limit])
        identity = _identity(config, spec, weights, chosen)
        config = replace(config, out=config.out or _default_out(config, spec, identity))
        folder = RunFolder(str(config.out))
        with claimed(folder, Origin(identity, {MEASURED: chosen})):
            if ranks.on_first(lambda: _is_finished(folder, config)):
                say(f"{folder.path} is finished.")
            else:
                _run(config, cluster, classifier, images, conditions, identity, warnings)
            return conclude(folder, config)


def _is_finished(folder: RunFolder, config: Config) -> bool:
    skipped = StoredRecords(folder.records).info.skipped if folder.finished else ()
    if skipped and not config.data.skip_damaged:
        raise InputError(
            f"{folder.path} left out damaged images: {quoted(skipped)}. Add data.skip_damaged=true "
            "to see its table, or mend them and give another out=FOLDER."
        )
    return folder.finished


def _identity(config: Config, spec: ModelSpec, weights: str, images: ImageSet) -> dict[str, Any]:
    """All that decides the records."""
    crop = evaluation_crop(config.data, images, crop_for(spec))
    return {
        "command": "eval",
        **settings_of(config, "band", "seed", *MEASURING, "trainer.precision"),
        **settings_of(config, "data.seed", *HOW_TO_READ),
        "the crop": None if config.data.is_demo or crop == crop_for(spec) else str(crop),
        "model.name": spec.name,
        "weights": weights,
        "data.size": spec.size,
        "model.mean": list(spec.mean),
        "model.std": list(spec.std),
        "data": images.fingerprint(),
        CHECKSUMS: images.checksums(),
    }


def _default_out(config: Config, spec: ModelSpec, identity: dict[str, Any]) -> str:
    """Evaluations differ in many settings, so a digest of them all keeps their folders apart."""
    place = config.data.path and str(Path(config.data.path).expanduser().resolve())
    defaults = Config().flat()
    named = {k: v for k, v in identity.items() if k in EVAL_KEYS or v != defaults.get(k)}
    digest = hashlib.sha256(json.dumps(named | {CHECKSUMS: place}).encode()).hexdigest()[:6]
    return "runs/" + folder_name("eval", data_name(config.data), spec.name, spec.band, digest)


def _fingerprint(given: nn.Module, classifier: Classifier) -> str:
    """Of the weights as they were given, since folding them rounds differently on each device."""
    digest, spec = hashlib.sha256(), classifier.spec
    if not isinstance(given, Classifier):
        # Two modules with the same weights may differ in their code, or in a filter.
        with evaluating(classifier):
            spread, mean = torch.std_mean(
                predict(classifier, probe_images(classifier, spec.size, 1))
            )
        digest.update(f"{classifier.backbone} {spread:.3g} {mean:.3g}".encode())
    elif spec.code or spec.args:
        digest.update(f"{spec.code} {sorted(spec.args.items())}".encode())
    for tensor in filter(torch.is_tensor, given.state_dict().values()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:10]


def _run(
    config: Config,
    cluster: Cluster,
    classifier: Classifier,
    images: ImageSet,
    conditions: list[Condition],
    identity: dict[str, Any],
    warnings: list[str],
) -> None:
    folder, spec = RunFolder(str(config.out)), classifier.spec
    bf16 = config.trainer.precision == "bf16-mixed"
    launch = describe_launch(cluster, "bf16-mixed" if bf16 else "32-true")
    info = stored_info(config, spec, images, warnings)
    source = stored_batches(config, spec, images, cluster.device, cluster.devices)
    if config.data.is_demo:
        say(DEMO_NOTICE)
    say(
        f"Evaluating {spec.name} on {len(source):,} images of {info.data} under "
        f"{len(conditions):,} conditions, at {spec.size}×{spec.size} with mean {spec.mean} and "
        f"deviation {spec.std}."
    )
    with signals.deferred(), tracked(folder, config, identity, launch) as tracker:
        measured = measure(
            classifier,
            source,
            conditions,
            info,
            seed=config.seed,
            run=folder.path.resolve().name,
            bf16=bf16,
            folder=folder,
        )
        ranks.on_first(lambda: _finish(folder, tracker, measured))


def _finish(folder: RunFolder, tracker: Tracker, measured: Measurement) -> None:
    records, picture = measured
    records.write(folder.records)
    folder.remove_parts()
    results = summarise(records)
    write_results(folder, records, results)
    logged = Logged(0, 0, named_metrics(records, results))
    folder.metrics.truncate(0)
    folder.metrics.append(logged)
    if picture is not None:
        pictures.save(picture, folder.examples)
    tracker.log_evaluation(logged, records, results, picture)
