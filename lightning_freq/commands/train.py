"""`train(config)`: start a training run, or continue it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from timm.layers import convert_sync_batchnorm

from lightning_freq.commands.eval_data import Seen, Training, describe_pixels
from lightning_freq.commands.identity import RunIdentity, run_identity
from lightning_freq.commands.lifecycle import (
    DEMO_NOTICE,
    claimed,
    conclude,
    default_out,
    describe_launch,
    tracked,
)
from lightning_freq.commands.trainer import RecordSeen, UserParts, make_trainer
from lightning_freq.config import Config
from lightning_freq.data.batches import visited
from lightning_freq.data.checks import highest_radius
from lightning_freq.data.classes import readable
from lightning_freq.data.datamodule import DEFAULT_BATCH_SIZE, DEFAULT_SIZE, BandDataModule
from lightning_freq.data.sources.opening import data_name, native_size
from lightning_freq.distributed import ranks, signals
from lightning_freq.distributed.config import accumulation, training_precision
from lightning_freq.distributed.launch import Cluster, launched
from lightning_freq.errors import InputError
from lightning_freq.evaluation.conditions import training_conditions
from lightning_freq.models.load import (
    classifier_to_train,
    fingerprint,
    from_checkpoint,
    weights_file,
)
from lightning_freq.models.providers.registry import loader_for
from lightning_freq.store.checkpoints import Checkpoint
from lightning_freq.store.identity import HELD_OUT, MEASURED, TRAINED_ON, differences
from lightning_freq.store.records import RecordInfo, StoredRecords
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.callback import BandEvaluation
from lightning_freq.training.config import one_objective, recipe_of
from lightning_freq.training.ideas import Given, Ideas, check_bands
from lightning_freq.training.logging import RunLogger, RunProgress
from lightning_freq.training.module import BandModule
from lightning_freq.training.resume import (
    ExactResume,
    RunCheckpointIO,
    leave_signals_to_us,
    seed_generators,
)
from lightning_freq.training.user_objects import describe_class

DEFAULT_MODEL = "mobilenetv1_100"


def train(
    config: Config,
    callbacks: Callback | Sequence[Callback] = (),
    logger: Logger | Sequence[Logger] | None = None,
    *,
    augment: Given | Sequence[Given] = (),
    objective: Given | None = None,
    module: type[BandModule] = BandModule,
) -> pd.DataFrame:
    """Train until the run is finished, from wherever its folder left off, and write its report.

    Args:
        config: The settings, from `load_config`.
        callbacks: Lightning callbacks, which join the run's own.
        logger: Lightning loggers, which get all that the run logs.
        augment: Augmentations that follow those of `train.augment`. Each is a name, or a callable
            `(pixels, labels) -> (pixels, labels)`.
        objective: In the place of `train.objective`: a name, or a callable
            `(model, batch) -> loss`.
        module: A subclass of `BandModule` to train. It is called with `BandModule`'s arguments.

    Returns:
        The last epoch's results, with a row for each condition.

    Example:
        >>> from lightning_freq import load_config
        >>> def darken(pixels, labels):
        ...     return 0.5 * pixels, labels
        >>> train(load_config("band=lp8", files=["cifar10"]), augment=darken)  # doctest: +SKIP
    """
    parts = UserParts.of(config.train, callbacks, logger, augment, objective, module)
    with launched(config.trainer) as cluster:
        config = _with_defaults(config)
        folder = RunFolder(str(config.out))
        parts.keep_out_of(folder.checkpoints.last.parent)
        data = ranks.on_every(lambda: _checked_data(config, cluster, parts))
        identity = ranks.on_every(lambda: _identity(config, data, parts))
        with claimed(folder, identity) as listed:
            checkpoint = ranks.on_first(lambda: _to_resume(folder, identity))
            if checkpoint is None or not checkpoint["finished"]:
                _fit(folder, identity, cluster, data, listed, checkpoint, parts)
            return conclude(folder, config)


def _with_defaults(config: Config) -> Config:
    data = replace(
        config.data,
        size=ranks.on_every(lambda: config.data.size or native_size(config.data) or DEFAULT_SIZE),
        batch_size=config.data.batch_size or DEFAULT_BATCH_SIZE,
    )
    model = config.model
    if not (model.name or model.checkpoint):
        model = replace(model, name=DEFAULT_MODEL)
    config = replace(config, band=config.band or "full", data=data, model=model)
    return replace(config, out=config.out or _default_out(config))


def _default_out(config: Config) -> str:
    name = config.model.name
    model = loader_for(name).short_name() if name else "finetuned"
    parts = [data_name(config.data), model, config.band]
    ideas = filter(None, [*config.train.augment, config.train.objective])
    parts += [name.rpartition(".py:")[2] for name in ideas]
    if config.seed:
        parts.append(f"seed{config.seed}")
    if config.data.seed:
        parts.append(f"split{config.data.seed}")
    return default_out(*parts)


def _identity(config: Config, data: BandDataModule, parts: UserParts) -> RunIdentity:
    train, val = data.splits
    found = {
        **fingerprint(config.model),
        **Ideas(parts.augment, parts.objective).fingerprint(),
        "the module": None if parts.module is BandModule else describe_class(parts.module),
        "model.checkpoint": "given" if config.model.checkpoint else None,
        "the averaging callback": parts.averaging,
        "classes": list(data.classes),
    }
    images = {TRAINED_ON: train, MEASURED if val.is_validation else HELD_OUT: val}
    return run_identity("train", config, images, found, parts.acting, partial(_trained_on, data))


def _trained_on(data: BandDataModule, folder: RunFolder, changed: list[str]) -> list[str]:
    checkpoint, images = folder.checkpoints.load_newest(), data.splits[0]
    if checkpoint is None:
        return []
    seen = visited(len(images), data.batch_size, data.seed, checkpoint["global_step"])
    rows = pc.index_in(changed, images.ids).to_pylist()
    used = [name for name, row in zip(changed, rows, strict=True) if seen[row]]
    # Only the number of skipped images is stored. Allow that many changed images, as repairs.
    return used if len(used) > checkpoint["skipped"] else []


def _to_resume(folder: RunFolder, identity: RunIdentity) -> Checkpoint | None:
    """The checkpoint to resume from, None for a new run, or `{"finished": True}`."""
    manifest, epochs = folder.read_manifest(), identity.config.train.epochs
    _check_starting_weights(identity.config.model.checkpoint, folder)
    if not manifest.get("finished"):
        folder.checkpoints.keep_own(folder.id)
        checkpoint = folder.checkpoints.load_newest()
        if checkpoint is None:
            return None
        if not checkpoint["finished"]:
            launch = manifest["launches"][-1]
            for change in differences(launch, {"callbacks": identity.callbacks}, {}):
                if launch["callbacks"] is not None:
                    ranks.say(f"The run goes on with other callbacks, and records both: {change}.")
            return checkpoint
    if not folder.records.exists():
        if not folder.checkpoints.exist():
            return None
        raise InputError(
            f"{folder.path} is finished, and its records are gone. To measure its weights again, "
            "give them to `eval` as model.checkpoint. To train again, give another out=FOLDER."
        )
    identity.check_finished(folder)
    done = StoredRecords(folder.records).epochs[-1] + 1
    how = "all" if done == epochs else f"a callback stopped it, and {done} of"
    ranks.say(f"{folder.path} is finished: {how} {epochs} epochs are done.")
    if not folder.checkpoints.last.exists():
        ranks.say(f"{folder.checkpoints.last} is gone. To train again, give another out=FOLDER.")
    return {"finished": True}


def _check_starting_weights(file: str | None, folder: RunFolder) -> None:
    """Refuse a missing `model.checkpoint`, unless it is the path that this run started from."""
    if file and folder.has_progress and not weights_file(Path(file)).is_file():
        stored = (folder.read_manifest()["settings"], folder.settings())
        if all(file != settings.get("model.checkpoint") for settings in stored):
            raise InputError(f"model.checkpoint={file}: no such run or file of weights.")


def _checked_data(config: Config, cluster: Cluster, parts: UserParts) -> BandDataModule:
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
    radius = highest_radius(data.splits[1], data.val_crop)
    training_conditions(
        data.band, (data.size, data.size), config.eval, config.attack, config.seed, radius
    )
    objective = one_objective(parts.objective, recipe.adversarial)
    check_bands(Ideas(parts.augment, objective), data.band, data.size)
    accumulation(data.batch_size, cluster.world_size, config.trainer.accumulate_grad_batches)
    data.val_limit = config.eval.limit
    return data


def _fit(
    folder: RunFolder,
    identity: RunIdentity,
    cluster: Cluster,
    data: BandDataModule,
    listed: pd.DataFrame,
    checkpoint: Checkpoint | None,
    parts: UserParts,
) -> None:
    config = identity.config
    module = ranks.on_every(lambda: _make_module(config, cluster, data, checkpoint, parts))
    name, precision = module.classifier.spec.name, config.trainer.precision
    evaluation = BandEvaluation(attack=config.attack, seed=config.seed, **asdict(config.eval))
    evaluation.folder = folder
    seen = ranks.on_every(lambda: _seen(config, module, listed, checkpoint))
    evaluation.info = ranks.on_every(lambda: _leave_out_seen(config, data, listed, seen, name))
    launch = describe_launch(cluster, training_precision(precision, cluster.accelerator))
    if config.data.is_demo:
        ranks.say(DEMO_NOTICE)
    ranks.say(
        f"Training {name} on band {config.band} of {evaluation.info.data}: "
        f"{len(data.splits[0]):,} images of {len(data.classes):,} classes at {data.size}×"
        f"{data.size}, on {cluster.world_size} × {launch['hardware']} in {launch['precision']}."
    )
    if checkpoint:
        step, epoch = checkpoint["global_step"], checkpoint["epoch"] + 1
        ranks.say(f"Resuming {folder.path} in epoch {epoch}, after step {step:,}.")
    with signals.deferred(), tracked(folder, identity, launch) as tracker:
        logger = RunLogger(folder.metrics, tracker, evaluation, data.steps_per_epoch)
        ranks.on_first(lambda: logger.rewind(checkpoint["metric_rows"] if checkpoint else 0))
        io = RunCheckpointIO(folder, checkpoint)
        own = [
            ExactResume(io, logger, data, asdict(config)),
            RecordSeen(seen.for_checkpoint()),
            evaluation,
            RunProgress(data, evaluation, folder.status),
        ]
        trainer = make_trainer(config, cluster, own, logger, io, parts)
        leave_signals_to_us(trainer)
        trainer.fit(
            module, datamodule=data, ckpt_path=folder.checkpoints.last if checkpoint else None
        )


def _seen(
    config: Config, module: BandModule, listed: pd.DataFrame, checkpoint: Checkpoint | None
) -> Seen:
    """The run's images, and those that had gone into the weights which it started from."""
    earlier = None
    if checkpoint:
        earlier = Seen.of_checkpoint(checkpoint)
    elif config.model.checkpoint:
        earlier = Training.of(module.classifier, weights_file(Path(config.model.checkpoint))).seen()
    return Seen.of_list(listed, imagenet=config.model.pretrained).after(earlier or Seen())


def _leave_out_seen(
    config: Config, data: BandDataModule, listed: pd.DataFrame, seen: Seen, model: str
) -> RecordInfo:
    """Keep training images out of the validation, and describe what is measured."""
    val = data.splits[1]
    info = RecordInfo(
        model=model,
        data=data_name(config.data),
        classes=readable(data.classes),
        synthetic=config.data.is_demo,
        warnings=data.warnings,
        pixels=describe_pixels(config.data, val, data.val_crop),
    )
    sums = listed.loc[listed["role"] != TRAINED_ON, "checksum"].to_numpy("int64", na_value=0)
    is_left_out, info = seen.count_in(val, sums, config.eval.training_images, info)
    data.val_left_out = val.ids.take(np.flatnonzero(is_left_out)).to_pylist()
    return info


def _make_module(
    config: Config,
    cluster: Cluster,
    data: BandDataModule,
    checkpoint: Checkpoint | None,
    parts: UserParts,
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
    recipe.update(augment=parts.augment, objective=parts.objective)
    # So that a user's code draws the same as it is built, whether the run is new or resumed.
    seed_generators(config.seed, 0, 0, 0, 1)
    return parts.module(classifier.train(), data.band, compile=config.trainer.compile, **recipe)
