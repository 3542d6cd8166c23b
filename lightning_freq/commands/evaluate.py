"""`evaluate(config)`: measure a model under each condition, continuing if it was interrupted."""

import hashlib
import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image
from torch import nn

from lightning_freq.attacks.forward import evaluating
from lightning_freq.commands.eval_data import HOW_TO_READ, labelled_images
from lightning_freq.commands.eval_model import crop_for, prepare_model
from lightning_freq.commands.eval_records import Parts, finish, saved_images
from lightning_freq.commands.format_1 import EVAL_KEYS, with_old_seed
from lightning_freq.commands.identity import MEASURING, Origin, settings_of
from lightning_freq.commands.lifecycle import (
    DEMO_NOTICE,
    claimed,
    conclude,
    describe_launch,
    folder_name,
    say,
    tracked,
)
from lightning_freq.commands.show import draw_conditions
from lightning_freq.config import Config
from lightning_freq.data.batches import CroppedImages, EvaluationImages, default_workers
from lightning_freq.data.classes import readable
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.opening import data_name
from lightning_freq.data.transforms import evaluation_crop
from lightning_freq.distributed import ranks, signals
from lightning_freq.distributed.launch import Cluster, launched
from lightning_freq.errors import InputError, capture_warnings, quoted, warn
from lightning_freq.evaluation.conditions import attacks_in, evaluation_conditions
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.measure import measure, own_share
from lightning_freq.evaluation.perturbations import parse
from lightning_freq.models.classifier import ModelSpec
from lightning_freq.report.terminal import Progress
from lightning_freq.spectral import Band
from lightning_freq.store.identity import CHECKSUMS, MEASURED
from lightning_freq.store.records import RecordInfo, StoredRecords
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.loader_wait import LoaderWait

_PROCESS_BATCH = 64
_EXAMPLE_TILES = 12


def evaluate(config: Config, model: nn.Module | None = None) -> pd.DataFrame:
    """Evaluate the configured model, or any pixels-to-logits `model`. Returns the results."""
    if config.trainer.precision == "16-mixed":
        raise InputError("trainer.precision=16-mixed loses small gradients. Use bf16-mixed.")
    with launched(config.trainer) as cluster:
        if config.out and ranks.on_first(lambda: RunFolder(str(config.out)).began_in_format_1):
            config = with_old_seed(config)
        with capture_warnings() as doubts:
            model, spec, weights = ranks.on_every(
                lambda: prepare_model(config, cluster.device, model)
            )
            config, images = ranks.on_every(lambda: labelled_images(config, spec))
        for doubt in doubts:
            warn(doubt)
        config = replace(config, band=spec.band)
        size = (spec.size, spec.size)
        conditions = ranks.on_every(
            lambda: evaluation_conditions(
                Band.parse(spec.band), size, config.eval, config.attack, config.seed
            )
        )
        identity = _identity(config, spec, weights, images)
        config = replace(config, out=config.out or _default_out(config, spec, identity))
        folder = RunFolder(str(config.out))
        with claimed(folder, Origin(identity, {MEASURED: images})):
            if ranks.on_first(lambda: _is_finished(folder, config)):
                say(f"{folder.path} is finished.")
            else:
                bf16 = config.trainer.precision == "bf16-mixed"
                run = folder.path.resolve().name
                evaluator = Evaluator(model, conditions, spec.mean, config.seed, run, bf16=bf16)
                _run(config, cluster, evaluator, spec, images, identity, doubts)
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


def _run(
    config: Config,
    cluster: Cluster,
    evaluator: Evaluator,
    spec: ModelSpec,
    images: ImageSet,
    identity: dict[str, Any],
    doubts: list[str],
) -> None:
    folder = RunFolder(str(config.out))
    launch = describe_launch(cluster, "bf16-mixed" if evaluator.bf16 else "32-true")
    info = RecordInfo(
        model=spec.name,
        data=data_name(config.data),
        band=spec.band,
        size=(spec.size, spec.size),
        classes=readable(images.classes),
        synthetic=config.data.is_demo,
        warnings=doubts,
    )
    if config.data.is_demo:
        say(DEMO_NOTICE)
    say(
        f"Evaluating {spec.name} on {len(images):,} images of {info.data} under "
        f"{len(evaluator.conditions):,} conditions, at {spec.size}×{spec.size} with mean "
        f"{spec.mean} and deviation {spec.std}."
    )
    done = ranks.on_first(lambda: saved_images(folder))
    positions = [i for i, image in enumerate(images.ids.to_pylist()) if image not in done]
    if done:
        say(f"Resuming {folder.path} after {len(done):,} images.")
    source = evaluator.source = _batches(config, cluster, spec, images)
    with signals.deferred(), tracked(folder, config, identity, launch) as tracker:
        shown = ranks.rank() == 0
        progress = Progress("Evaluating", len(images), "images", done=len(done), shown=shown)
        with (
            closing(source.batches(own_share(positions), cluster.device)) as batches,
            closing(progress),
            closing(Parts(folder)) as parts,
        ):
            speaks = ranks.rank() % cluster.devices == 0
            wait = LoaderWait(cluster.device, source.workers, shown=speaks)
            for records, count in measure(evaluator, wait.over(batches), info, folder.parts):
                ranks.on_first(partial(parts.add, records))
                progress.advance(count)
        example = partial(_example, source, cluster, evaluator, info)
        ranks.on_first(lambda: finish(folder, tracker, spec.outputs, example()))


def _example(
    source: EvaluationImages, cluster: Cluster, evaluator: Evaluator, info: RecordInfo
) -> Image.Image | None:
    """The first image through the first few bands, and under the first few attacks."""
    batch = next(source.batches([0], cluster.device, workers=0))
    if not batch.ids:
        return None
    attacks = attacks_in(evaluator.conditions)
    # Evenly spaced, so that each method shows.
    attacks = attacks[:: -(-len(attacks) // _EXAMPLE_TILES) or 1]
    clean = [condition for condition in evaluator.conditions if condition.perturbation is None]
    shown = clean[:_EXAMPLE_TILES] + [replace(clean[0], perturbation=parse(one)) for one in attacks]
    with evaluating(evaluator.model):
        return draw_conditions(
            batch.pixels, shown, evaluator.fill, evaluator.model, batch.labels, info.classes
        )


def _batches(
    config: Config, cluster: Cluster, spec: ModelSpec, images: ImageSet
) -> EvaluationImages:
    data = config.data
    crop = evaluation_crop(data, images, crop_for(spec))
    workers = data.workers
    if workers is None:
        workers = default_workers(cluster.devices, cluster.accelerator == "cpu")
    batch_size = (
        max(1, data.batch_size // cluster.world_size) if data.batch_size else _PROCESS_BATCH
    )
    dataset = CroppedImages(images, crop, spec.size, config.seed, data.skip_damaged)
    return EvaluationImages(dataset, range(len(images)), batch_size, workers)
