"""The Lightning Trainer of a training run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    DeviceStatsMonitor,
    LearningRateMonitor,
    ModelCheckpoint,
    ModelSummary,
    ProgressBar,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from lightning_freq.config import Config
from lightning_freq.distributed.config import accumulation, training_precision
from lightning_freq.distributed.launch import Cluster
from lightning_freq.errors import InputError
from lightning_freq.training.config import TrainConfig
from lightning_freq.training.ideas import Given, listed
from lightning_freq.training.module import BandModule

_ONLY_WATCHING = (Checkpoint, DeviceStatsMonitor, LearningRateMonitor, ModelSummary, ProgressBar)


class UserParts(NamedTuple):
    """The Python objects that `train` was given. The two ideas include those of the settings."""

    callbacks: list[Callback]
    loggers: list[Logger]
    augment: list[Given]
    objective: Given | None
    module: type[BandModule]

    @classmethod
    def of(
        cls,
        recipe: TrainConfig,
        callbacks: Any,
        loggers: Any,
        augment: Any,
        objective: Any,
        module: Any,
    ) -> "UserParts":
        if not (isinstance(module, type) and issubclass(module, BandModule)):
            raise InputError(f"module={module!r}: expected a subclass of BandModule.")
        if module.forward is not BandModule.forward:
            raise InputError(
                f"{module.__name__} has its own forward, which a later evaluation of the run would "
                "leave out. Put that change in the network, as model.name=FILE.py:FACTORY."
            )
        if objective is not None and recipe.objective is not None:
            raise InputError(
                "objective= and train.objective are both given. Leave one of them out."
            )
        return cls(
            _listed("callbacks", callbacks, Callback),
            _listed("logger", loggers, Logger),
            [*recipe.augment, *listed(augment)],
            recipe.objective if objective is None else objective,
            module,
        )

    @property
    def acting(self) -> list[Callback]:
        """The callbacks that may change the weights."""
        return [one for one in self.callbacks if not isinstance(one, _ONLY_WATCHING)]

    @property
    def averaging(self) -> str | None:
        """The callbacks whose averaged weights a checkpoint holds, and a resumed run needs."""
        kinds = WeightAveraging | StochasticWeightAveraging
        return ", ".join(type(c).__name__ for c in self.callbacks if isinstance(c, kinds)) or None

    def keep_out_of(self, checkpoints: Path) -> None:
        for callback in self.callbacks:
            place = isinstance(callback, ModelCheckpoint) and callback.dirpath
            if place and Path(place).resolve() == checkpoints.resolve():
                raise InputError(
                    f"{checkpoints} holds the run's own last.ckpt and best.ckpt. Give your "
                    "ModelCheckpoint another dirpath, so that neither replaces the other's files."
                )

    def has(self, kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in self.callbacks)


class RecordSeen(Callback):
    """Puts the checksums of the run's images in each checkpoint, which may leave its folder."""

    def __init__(self, seen: dict[str, Any]) -> None:
        self._seen = seen

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        checkpoint["seen"] = self._seen


def make_trainer(
    config: Config,
    cluster: Cluster,
    callbacks: Sequence[Callback],
    logger: Logger,
    io: CheckpointIO,
    parts: UserParts,
) -> Trainer:
    settings = config.trainer
    # Without this option DDP regroups its buckets after the first step of each launch, which
    # changes the order of its sums, so that a resumed run drifts.
    ddp = DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True)
    return Trainer(
        accelerator=cluster.accelerator,
        devices=cluster.devices,
        num_nodes=cluster.nodes,
        strategy=ddp if cluster.world_size > 1 else "auto",
        plugins=[cluster.environment, io],
        precision=training_precision(settings.precision, cluster.accelerator),  # type: ignore[arg-type]
        accumulate_grad_batches=accumulation(
            config.data.batch_size or 0, cluster.world_size, settings.accumulate_grad_batches
        ),
        gradient_clip_val=settings.gradient_clip_val,
        deterministic=settings.deterministic or None,
        benchmark=not settings.deterministic,
        log_every_n_steps=settings.log_every_n_steps,
        max_epochs=config.train.epochs,
        default_root_dir=config.out,
        callbacks=[*callbacks, *parts.callbacks],
        logger=[*parts.loggers, logger],
        enable_checkpointing=parts.has(Checkpoint),
        enable_progress_bar=parts.has(ProgressBar),
        enable_model_summary=False,
        # BandEvaluation measures these images anyway. Only a user's code can need the loop.
        limit_val_batches=1.0 if parts.callbacks or parts.module is not BandModule else 0,
        num_sanity_val_steps=0,
    )


def _listed(name: str, given: Any, kind: type) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given] if given else []
    for item in items:
        if not isinstance(item, kind):
            raise InputError(
                f"{name} got {item!r}: expected a {kind.__name__} of lightning.pytorch."
            )
    return items
