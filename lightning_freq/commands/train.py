"""`train(config)`: start a training run, or continue it."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import pandas as pd
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from timm.layers import convert_sync_batchnorm

from lightning_freq.commands.eval_data import training_doubts
from lightning_freq.commands.format_1 import changes_as_begun
from lightning_freq.commands.identity import Origin, check_starting_weights, training_origin
from lightning_freq.commands.lifecycle import (
    DEMO_NOTICE,
    claimed,
    conclude,
    describe_launch,
    folder_name,
    say,
    tracked,
)
from lightning_freq.commands.trainer import UserParts, make_trainer
from lightning_freq.config import Config, with_values
from lightning_freq.data.classes import readable
from lightning_freq.data.datamodule import DEFAULT_BATCH_SIZE, DEFAULT_SIZE, BandDataModule
from lightning_freq.data.sources.opening import data_name, native_size
from lightning_freq.distributed import ranks, signals
from lightning_freq.distributed.config import accumulation, training_precision
from lightning_freq.distributed.launch import Cluster, launched
from lightning_freq.errors import InputError, Interrupted
from lightning_freq.evaluation.conditions import training_conditions
from lightning_freq.models.load import classifier_to_train, from_checkpoint
from lightning_freq.models.providers.registry import loader_for
from lightning_freq.store.checkpoints import Checkpoint
from lightning_freq.store.records import RecordInfo, StoredRecords
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.callback import BandEvaluation
from lightning_freq.training.config import one_objective, recipe_of
from lightning_freq.training.ideas import check_bands
from lightning_freq.training.logging import RunLogger, RunProgress
from lightning_freq.training.module import BandModule
from lightning_freq.training.resume import Resuming, RunCheckpointIO

DEFAULT_MODEL = "mobilenetv1_100"


def train(
    config: Config,
    callbacks: Callback | Sequence[Callback] = (),
    logger: Logger | Sequence[Logger] | None = None,
) -> pd.DataFrame:
    """Train until the run is finished, from wherever its folder left off. Returns its results.

    `callbacks` and `logger` are Lightning's, and join the run's own.
    """
    parts = UserParts.of(callbacks, logger)
    with launched(config.trainer) as cluster:
        config = _with_defaults(config)
        folder = RunFolder(str(config.out))
        parts.keep_out_of(folder.checkpoints.last.parent)
        data = ranks.on_every(lambda: _checked_data(config, cluster))
        origin = ranks.on_every(lambda: training_origin(config, data, parts.callbacks))
        with claimed(folder, origin):
            checkpoint = ranks.on_first(lambda: _to_resume(folder, origin, config))
            if checkpoint is None or not checkpoint["finished"]:
                _fit(config, cluster, data, origin, checkpoint, parts)
            return conclude(folder, config)


def _with_defaults(config: Config) -> Config:
    # Only the first process may have the folder, so the others take its word on what is there.
    begun = ranks.on_first(lambda: changes_as_begun(config, _folder_of))
    config = with_values(config, begun)
    if kept := ", ".join(f"{key}={value}" for key, value in begun.items() if key != "out"):
        say(f"{config.out} was begun by an earlier release, and keeps its {kept}.")
    data = replace(
        config.data,
        size=ranks.on_every(lambda: config.data.size or native_size(config.data) or DEFAULT_SIZE),
        batch_size=config.data.batch_size or DEFAULT_BATCH_SIZE,
    )
    model = replace(config.model, name=_model_name(config))
    out = config.out or str(_folder_of(config).path)
    return replace(config, band=config.band or "full", out=out, data=data, model=model)


def _model_name(config: Config) -> str | None:
    model = config.model
    is_default = model.name == "mobilenetv1" or not (model.name or model.checkpoint)
    return DEFAULT_MODEL if is_default else model.name


def _folder_of(config: Config) -> RunFolder:
    name = _model_name(config)
    model = loader_for(name).short_name() if name else "finetuned"
    parts = [data_name(config.data), model, config.band or "full"]
    parts += [f"seed{config.seed}"] * bool(config.seed)
    parts += [f"split{config.data.seed}"] * bool(config.data.seed)
    return RunFolder(config.out or f"runs/{folder_name(*parts)}")


def _to_resume(folder: RunFolder, origin: Origin, config: Config) -> Checkpoint | None:
    """The newest checkpoint, or just its word `finished` if there is nothing left to do."""
    manifest, epochs = folder.read_manifest(), config.train.epochs
    check_starting_weights(config, origin, folder)
    if not manifest.get("finished"):
        folder.checkpoints.check_own(manifest.get("id"))
        checkpoint = folder.checkpoints.load_newest()
        if checkpoint is None or not checkpoint["finished"]:
            return checkpoint
    if not folder.records.exists():
        if not folder.checkpoints.exist():
            return None
        raise InputError(
            f"{folder.path} is finished, and its records are gone. To measure its weights again, "
            "give them to `eval` as model.checkpoint. To train again, give another out=FOLDER."
        )
    origin.check_measuring(folder)
    done = StoredRecords(folder.records).epochs[-1] + 1
    how = "all" if done == epochs else f"a callback stopped it, and {done} of"
    say(f"{folder.path} is finished: {how} {epochs} epochs are done.")
    if not folder.checkpoints.last.exists():
        say(f"{folder.checkpoints.last} is gone. To train again, give another out=FOLDER.")
    return {"finished": True}


def _checked_data(config: Config, cluster: Cluster) -> BandDataModule:
    """The data module, after every check that would otherwise fail an epoch later."""
    recipe = config.train
    if recipe.random_bands and config.band != "full":
        raise InputError(
            f"train.random_bands takes the place of band={config.band}. Leave one of them out."
        )
    if config.trainer.sync_batchnorm and cluster.accelerator == "cpu" and cluster.world_size > 1:
        raise InputError("trainer.sync_batchnorm needs GPUs: torch has no CPU version of it.")
    data = BandDataModule(
        config.data,
        str(config.band),
        limit=recipe.limit,
        random_bands=recipe.random_bands,
    )
    data.seed = config.seed
    training_conditions(data.band, (data.size, data.size), config.eval, config.attack, config.seed)
    objective = one_objective(recipe.objective, recipe.adversarial)
    check_bands(recipe.augment, objective, data.band, data.size)
    accumulation(data.batch_size, cluster.world_size, config.trainer.accumulate_grad_batches)
    data.val_limit = config.eval.limit
    return data


def _fit(
    config: Config,
    cluster: Cluster,
    data: BandDataModule,
    origin: Origin,
    checkpoint: Checkpoint | None,
    parts: UserParts,
) -> None:
    folder = RunFolder(str(config.out))
    module = ranks.on_every(lambda: _make_module(config, cluster, data, checkpoint))
    name, precision = module.classifier.spec.name, config.trainer.precision
    evaluation = BandEvaluation(attack=config.attack, seed=config.seed, **asdict(config.eval))
    evaluation.folder = folder
    evaluation.info = RecordInfo(
        model=name,
        data=data_name(config.data),
        classes=readable(data.classes),
        synthetic=config.data.is_demo,
        warnings=training_doubts(config, data),
    )
    launch = describe_launch(cluster, training_precision(precision, cluster.accelerator))
    launch["measuring"] = origin.measuring
    if config.data.is_demo:
        say(DEMO_NOTICE)
    say(
        f"Training {name} on band {config.band} of {evaluation.info.data}: "
        f"{len(data.splits[0]):,} images of {len(data.classes):,} classes at {data.size}×"
        f"{data.size}, on {cluster.world_size} × {launch['hardware']} in {launch['precision']}."
    )
    if checkpoint:
        step, epoch = checkpoint["global_step"], checkpoint["epoch"] + 1
        say(f"Resuming {folder.path} in epoch {epoch}, after step {step:,}.")
    with signals.deferred(), tracked(folder, config, origin.identity, launch) as tracker:
        logger = RunLogger(folder.metrics, tracker, evaluation, data.steps_per_epoch)
        ranks.on_first(lambda: logger.rewind(checkpoint["metric_rows"] if checkpoint else 0))
        io = RunCheckpointIO(folder, checkpoint)
        own = [
            Resuming(io, logger, data, asdict(config)),
            evaluation,
            RunProgress(data, evaluation),
        ]
        trainer = make_trainer(config, cluster, own, logger, io, parts)
        try:
            trainer.fit(
                module, datamodule=data, ckpt_path=folder.checkpoints.last if checkpoint else None
            )
        except SIGTERMException:
            # Lightning's own handler is in place for a moment before the first step.
            raise Interrupted from None


def _make_module(
    config: Config, cluster: Cluster, data: BandDataModule, checkpoint: Checkpoint | None
) -> BandModule:
    torch.manual_seed(config.seed)
    if checkpoint:
        classifier = from_checkpoint(checkpoint, config.model.name)
    else:
        classifier = classifier_to_train(config.model, data.classes, data.size, str(data.band))
    if config.trainer.sync_batchnorm and cluster.world_size > 1:
        # Not Lightning's conversion, which drops the activation inside timm's BatchNorm layers.
        classifier.backbone = convert_sync_batchnorm(classifier.backbone)
    recipe = recipe_of(asdict(config.train))
    return BandModule(classifier, data.band, compile=config.trainer.compile, **recipe).train()
