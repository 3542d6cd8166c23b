"""Saves a training run between steps, and puts it back exactly where it was.

The position is (epoch, step), and the order of images and all randomness are functions of it.
Lightning's ModelCheckpoint cannot do this job: it saves before the loggers have their row, does
not save on a signal, and skips the validation of an epoch that was stopped on its last batch.
"""

import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_freq.data.datamodule import BandDataModule
from lightning_freq.distributed import ranks, signals
from lightning_freq.errors import InputError, RunError
from lightning_freq.store.checkpoints import Checkpoint
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.logging import RunLogger
from lightning_freq.training.metrics import check_finite


class RunCheckpointIO(TorchCheckpointIO):
    """Writes a run's own checkpoints so that they survive a kill. Others are left to Lightning.

    `resumed` is the first process's checkpoint, since other nodes may not have the folder.
    """

    def __init__(self, folder: RunFolder, resumed: Checkpoint | None) -> None:
        self.checkpoints, self.resumed = folder.checkpoints, resumed
        self._run_id = folder.read_manifest().get("id")
        self._failure: Exception | None = None

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        if Path(path) != self.checkpoints.last:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        try:
            self.checkpoints.save(checkpoint | {"run_id": self._run_id}, **storage_options)
        except (InputError, RunError) as error:
            # The other processes are waiting for this one at Lightning's barrier.
            self._failure = error

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> Checkpoint:
        if Path(path) != self.checkpoints.last or self.resumed is None:
            return super().load_checkpoint(path, *arguments, **options)
        checkpoint, self.resumed = self.resumed, None
        return checkpoint


class ExactResume(Callback):
    """Saves the run, restores its position, and seeds each step.

    It saves at the start of the next batch or epoch, so that the checkpoint includes what all
    callbacks and loggers did for the previous one. It must therefore be the first callback.
    """

    def __init__(
        self, io: RunCheckpointIO, logger: RunLogger, data: BandDataModule, settings: dict[str, Any]
    ) -> None:
        self._io, self._logger, self._data, self._settings = io, logger, data, settings
        self._saved, self._saved_at = (0, 0), time.monotonic()
        self._best_top1 = -1.0
        self._part = 0
        """Which of a step's accumulated batches comes next."""
        self._is_first_batch = True
        self._totals: dict[str, list[float]] = {}
        self._own: dict[str, Any] = {}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Checkpoint) -> None:
        data = self._data
        self._saved = epoch, step = checkpoint["epoch"], checkpoint["global_step"]
        self._best_top1 = checkpoint["best_top1"]
        data.start = epoch, step - epoch * data.steps_per_epoch
        self._totals = checkpoint["running_totals"]
        if trainer.is_global_zero:
            data.skipped = checkpoint["skipped"]
        checkpoint["loops"] = self._loops(trainer, epoch, step)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Checkpoint) -> None:
        checkpoint.update(self._own, config=self._settings)
        if self._own:
            checkpoint["loops"] |= self._loops(trainer, checkpoint["epoch"], trainer.global_step)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.train_means.restore(self._totals)
        self._data.before_training_batch = partial(self._before_batch, trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._save_epoch(trainer, finished=False)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._part = (batch_idx + 1) % trainer.accumulate_grad_batches
        if self._is_first_batch:
            # Now, and not when the run has been stopped and is to be resumed.
            ideas = pl_module.ideas.all
            ranks.on_every(lambda: [one.check_resumable(one.changed_variables()) for one in ideas])
        self._is_first_batch = False

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._between_steps(trainer, is_due=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._between_steps(trainer, is_due=True)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._save_epoch(trainer, finished=True)

    def _before_batch(self, trainer: Trainer) -> None:
        """Not in `on_train_batch_start`, by when the augmentations have drawn and changed state."""
        step = trainer.global_step
        if self._part == 0:
            self._between_steps(trainer, is_due=step % self._setting("checkpoint_steps") == 0)
        seed_generators(self._settings["seed"], step, self._part, trainer.global_rank)

    def _between_steps(self, trainer: Trainer, *, is_due: bool) -> None:
        is_late = time.monotonic() - self._saved_at >= 60 * self._setting("checkpoint_minutes")
        # Processes get a signal, and see the clock run out, at different steps.
        stop, is_late, has_rows = ranks.any_of(
            signals.stop_requested(), is_late, self._logger.has_rows(trainer.global_step)
        )
        if stop or is_late or is_due:
            self._save(trainer)
        elif has_rows:
            ranks.on_first(lambda: self._logger.flush(trainer.global_step))
        if stop:
            ranks.stop_if_requested()

    def _save_epoch(self, trainer: Trainer, *, finished: bool) -> None:
        top1 = self._logger.top1
        is_best, self._best_top1 = top1 > self._best_top1, max(top1, self._best_top1)
        self._save(trainer, is_best=is_best, finished=finished)

    def _save(self, trainer: Trainer, *, is_best: bool = False, finished: bool = False) -> None:
        position = trainer.current_epoch, trainer.global_step
        if position == self._saved:
            return
        module: Any = trainer.lightning_module
        step, totals, ideas = trainer.global_step, module.train_means.totals(), module.ideas.all
        ranks.on_first(lambda: self._logger.flush(step))
        ranks.on_first(lambda: check_finite(totals.get("loss", [0])[0], step, ideas))
        ranks.on_first(lambda: check_finite(_sum_of(module.classifier.state_dict()), step, ideas))
        self._own = {
            "finished": finished,
            "best_top1": self._best_top1,
            "running_totals": totals,
            "skipped": sum(ranks.gather(self._data.skipped)),
            "metric_rows": self._logger.rows,
        }
        last = self._io.checkpoints.last
        trainer.save_checkpoint(last, weights_only=False, storage_options={"is_best": is_best})
        ranks.on_first(self._io.raise_failure)
        self._own, self._saved, self._saved_at = {}, position, time.monotonic()

    def _loops(self, trainer: Trainer, epoch: int, step: int) -> dict[str, Any]:
        return loops_at(trainer, epoch, step, self._data.steps_per_epoch)

    def _setting(self, name: str) -> Any:
        return self._settings["train"][name]


def leave_signals_to_us(trainer: Trainer) -> None:
    """Turn off Lightning's handling of SIGTERM, which exits without saving.

    With several processes it also broadcasts a flag before each batch, and waits for the GPU.
    """
    for owner, name in (
        (trainer._signal_connector, "register_signal_handlers"),
        (trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"),
    ):
        setattr(owner, name, lambda: None)


def seed_generators(*moment: int) -> None:
    """Seed the global generators of torch, NumPy and Python, each in its own way."""
    for_torch, for_numpy, for_python = np.random.SeedSequence(moment).generate_state(3).tolist()
    torch.manual_seed(for_torch)
    np.random.seed(for_numpy)  # noqa: NPY002
    random.seed(for_python)


def _sum_of(weights: dict[str, Any]) -> float:
    """The sum of the weights, which shows a last step that broke them before any loss does."""
    return float(sum(weight.sum() for weight in weights.values() if weight.is_floating_point()))


def loops_at(trainer: Trainer, epoch: int, step: int, steps_per_epoch: int) -> dict[str, Any]:
    """The loops of a Trainer that has finished `epoch` epochs and `step` optimiser steps.

    If the steps fill one more epoch, that epoch's validation and end are still to come.

    This is Lightning's private state. Lightning counts each process's batches, which would tie a
    run to its number of devices, so the state is written from (epoch, step) alone.
    tests/training/test_resume.py fails when Lightning changes this layout or its meaning.
    """
    done, accumulation = step - epoch * steps_per_epoch, trainer.accumulate_grad_batches
    fills_epoch = done == steps_per_epoch
    owes_validation = fills_epoch and trainer.enable_validation
    epochs = _counts(epoch + (done > 0), epoch)
    batches = {"total": _counts(step * accumulation), "current": _counts(done * accumulation)}
    validation = {"total": _counts(int(owes_validation), 0), "current": _counts(0)}
    steps = {"total": {"ready": step, "completed": step}, "current": {}}
    return {
        "fit_loop": {
            "epoch_progress": {"total": epochs, "current": epochs},
            "epoch_loop.state_dict": {"_batches_that_stepped": step - owes_validation},
            "epoch_loop.batch_progress": batches | {"is_last_batch": fills_epoch},
            "epoch_loop.val_loop.batch_progress": validation | {"is_last_batch": False},
            "epoch_loop.automatic_optimization.optim_progress": {
                "optimizer": {"step": steps, "zero_grad": {"total": {}, "current": {}}}
            },
        }
    }


def _counts(begun: int, ended: int | None = None) -> dict[str, int]:
    ended = begun if ended is None else ended
    return {"ready": begun, "started": begun, "processed": ended, "completed": ended}
