"""Saves a training run at step boundaries, and puts it back exactly where it was.

The position is (epoch, step), and everything else that varies is a function of it. A checkpoint
whose step ends its epoch still owes that epoch's evaluation: resuming it runs an epoch of no
batches, whose end does what is owed. Lightning's own loop state is not stored, since it counts
batches for each process, and so would tie a run to its number of devices.
"""

import time
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_freq import ranks, signals
from lightning_freq.data.module import BandDataModule
from lightning_freq.errors import Interrupted
from lightning_freq.store.checkpoints import Checkpoint
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.band_evaluation import BandEvaluation
from lightning_freq.training.module import check_finite


class Resuming(Callback):
    """Must be the last callback, so that what the others log is on disk before it saves."""

    def __init__(
        self,
        folder: RunFolder,
        data: BandDataModule,
        evaluation: BandEvaluation,
        settings: dict[str, Any],
        checkpoint: Checkpoint | None,
    ) -> None:
        self._folder, self._data, self._evaluation = folder, data, evaluation
        self._settings, self._checkpoint = settings, checkpoint
        self._best_top1 = checkpoint["best_top1"] if checkpoint else -1.0
        self._saved_at = time.monotonic()

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self._checkpoint is None:
            return
        epoch, step = self._checkpoint["epoch"], self._checkpoint["global_step"]
        self._data.start = epoch, step - epoch * self._data.steps_per_epoch
        self._data.skipped = self._checkpoint["skipped"] if trainer.is_global_zero else 0
        epochs: Any = trainer.fit_loop.epoch_progress.current
        epochs.ready = epochs.started = epochs.processed = epochs.completed = epoch
        steps = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        steps.total.ready = steps.total.completed = step

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Lightning has just put in its own SIGTERM handler, which exits without saving.
        signals.listen()
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is not None:
            trainer.optimizers[0].load_state_dict(checkpoint["optimizer"])
            pl_module.restore_totals(checkpoint["running_totals"])
            if checkpoint["scaler"]:
                trainer.precision_plugin.load_state_dict(checkpoint["scaler"])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        config, step = pl_module.config, trainer.global_step
        is_late = time.monotonic() - self._saved_at >= 60 * config.checkpoint_minutes
        # Processes get a signal, and see the clock run out, at different steps.
        stop, is_late = ranks.any_of(signals.stop_requested(), is_late)
        is_due = step % config.checkpoint_steps == 0 or step % self._data.steps_per_epoch == 0
        if stop or is_late or is_due:
            self._save(trainer, pl_module, trainer.current_epoch)
        if stop:
            raise Interrupted

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        top1 = self._evaluation.metrics["val/top1"]
        is_best, self._best_top1 = top1 > self._best_top1, max(top1, self._best_top1)
        self._save(trainer, pl_module, trainer.current_epoch + 1, is_best=is_best)

    def _save(self, trainer: Trainer, module: Any, epoch: int, *, is_best: bool = False) -> None:
        totals, skipped = module.running_totals(), sum(ranks.gather(self._data.skipped))
        weights = module.classifier.backbone.state_dict()

        def write() -> None:
            check_finite(totals["loss"][0], trainer.global_step)
            check_finite(_sum_of(weights), trainer.global_step)
            checkpoint = {
                "epoch": epoch,
                "global_step": trainer.global_step,
                "model": asdict(module.classifier.spec),
                "config": self._settings,
                "state_dict": weights,
                "optimizer": trainer.optimizers[0].state_dict(),
                "scaler": trainer.precision_plugin.state_dict(),
                "running_totals": totals,
                "skipped": skipped,
                "best_top1": self._best_top1,
                "metric_rows": len(self._folder.metrics),
            }
            self._folder.checkpoints.save(checkpoint, is_best=is_best)

        ranks.on_first(write)
        self._saved_at = time.monotonic()


def _sum_of(weights: dict[str, Any]) -> float:
    """Not finite if the last step broke the weights, which no loss has shown yet."""
    return float(sum(weight.sum() for weight in weights.values() if weight.is_floating_point()))
