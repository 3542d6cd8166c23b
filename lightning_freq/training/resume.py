"""Saves a training run between steps, and puts it back exactly where it was.

The position is (epoch, step), and the order of images and all randomness are functions of it.
Lightning's ModelCheckpoint cannot do this job: it saves before the loggers have their row, does
not save on a signal, and skips the validation of an epoch that was stopped on its last batch.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_freq.data.datamodule import BandDataModule
from lightning_freq.distributed import ranks, signals
from lightning_freq.errors import InputError, Interrupted, RunError
from lightning_freq.store.checkpoints import Checkpoint
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.logging import RunLogger, check_finite
from lightning_freq.training.position import loops_at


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
            check_finite(checkpoint["running_totals"]["loss"][0], checkpoint["global_step"])
            check_finite(_sum_of(checkpoint["state_dict"]), checkpoint["global_step"])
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


class Resuming(Callback):
    """Saves when the next thing begins, by when every callback and logger has seen the last.

    So it must be the first callback.
    """

    def __init__(
        self, io: RunCheckpointIO, logger: RunLogger, data: BandDataModule, settings: dict[str, Any]
    ) -> None:
        self._io, self._logger, self._data, self._settings = io, logger, data, settings
        self._saved, self._saved_at = (0, 0), time.monotonic()
        self._best_top1, self._skipped = -1.0, 0
        self._totals: dict[str, list[float]] = {}
        self._own: dict[str, Any] = {}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Checkpoint) -> None:
        data = self._data
        self._saved = epoch, step = checkpoint["epoch"], checkpoint["global_step"]
        self._best_top1 = checkpoint["best_top1"]
        data.start = epoch, step - epoch * data.steps_per_epoch
        if trainer.is_global_zero:
            self._totals = checkpoint["running_totals"]
            self._skipped = data.skipped = checkpoint["skipped"]
        checkpoint["loops"] = self._loops(trainer, epoch, step)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Checkpoint) -> None:
        checkpoint.update(self._own, config=self._settings)
        if self._own:
            checkpoint["loops"] |= self._loops(trainer, checkpoint["epoch"], trainer.global_step)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Lightning has just put in its own SIGTERM handler, which exits without saving.
        signals.listen()
        pl_module.train_means.restore(self._totals)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._save_epoch(trainer, finished=False)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        step, part = trainer.global_step, batch_idx % trainer.accumulate_grad_batches
        if part == 0:
            self._between_steps(trainer, is_due=step % self._setting("checkpoint_steps") == 0)
        moment = np.random.SeedSequence((self._settings["seed"], step, part, trainer.global_rank))
        torch.manual_seed(int(moment.generate_state(1)[0]))

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        # By the next save, the data module has already counted the next batch.
        self._skipped = self._data.skipped

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._between_steps(trainer, is_due=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._between_steps(trainer, is_due=True)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._save_epoch(trainer, finished=True)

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
            raise Interrupted

    def _save_epoch(self, trainer: Trainer, *, finished: bool) -> None:
        top1 = self._logger.top1
        is_best, self._best_top1 = top1 > self._best_top1, max(top1, self._best_top1)
        self._save(trainer, is_best=is_best, finished=finished)

    def _save(self, trainer: Trainer, *, is_best: bool = False, finished: bool = False) -> None:
        position = trainer.current_epoch, trainer.global_step
        if position == self._saved:
            return
        module: Any = trainer.lightning_module
        ranks.on_first(lambda: self._logger.flush(trainer.global_step))
        self._own = {
            "finished": finished,
            "best_top1": self._best_top1,
            "running_totals": module.train_means.totals(),
            "skipped": sum(ranks.gather(self._skipped)),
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


def _sum_of(weights: dict[str, Any]) -> float:
    """Not finite if the last step broke the weights, which no loss has shown yet."""
    return float(sum(weight.sum() for weight in weights.values() if weight.is_floating_point()))
