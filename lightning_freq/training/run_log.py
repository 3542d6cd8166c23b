"""Logs a training run to the terminal, metrics.csv and W&B."""

import logging
import time
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_freq import ranks
from lightning_freq.data.module import BandDataModule
from lightning_freq.reporting.terminal import Progress
from lightning_freq.reporting.tracker import Tracker
from lightning_freq.store.metrics import Logged
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.band_evaluation import BandEvaluation
from lightning_freq.training.module import check_finite

log = logging.getLogger(__name__)


class RunLog(Callback):
    def __init__(
        self, folder: RunFolder, tracker: Tracker, data: BandDataModule, evaluation: BandEvaluation
    ) -> None:
        self._folder, self._tracker = folder, tracker
        self._data, self._evaluation = data, evaluation
        self._progress: Progress | None = None
        self._since = (0, 0.0)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        steps = self._data.steps_per_epoch
        done = trainer.global_step - trainer.current_epoch * steps
        shown = trainer.is_global_zero
        self._progress = Progress(_title(trainer), steps, "steps", done=done, shown=shown)
        self._since = trainer.global_step, time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches or self._progress is None:
            return
        step = trainer.global_step
        ends_epoch = step % self._data.steps_per_epoch == 0
        status = None
        if ends_epoch or step % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            values = self._training_values(pl_module, step)
            ranks.on_first(lambda: self._log_training(Logged(trainer.current_epoch, step, values)))
            status = "loss {train/loss:.3f}, {train/images_per_second:.0f} images/s".format(
                **values
            )
        self._progress.advance(status=status)
        if ends_epoch:
            self._progress.close()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._close()
        ranks.on_first(lambda: self._log_evaluation(trainer))

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def _training_values(self, module: Any, step: int) -> dict[str, float]:
        means = module.take_means()
        ranks.on_every(lambda: check_finite(means["loss"], step))
        first, start = self._since
        self._since = step, time.perf_counter()
        speed = (step - first) * self._data.batch_size / (self._since[1] - start)
        values = {f"train/{name}": value for name, value in means.items()}
        values |= {"train/lr": module.rate, "train/images_per_second": round(speed, 1)}
        if self._data.config.skip_damaged:
            values["train/skipped"] = sum(ranks.gather(self._data.skipped))
        return values

    def _log_training(self, logged: Logged) -> None:
        self._folder.metrics.append(logged)
        self._tracker.log(logged)

    def _log_evaluation(self, trainer: Trainer) -> None:
        evaluation = self._evaluation
        metrics = evaluation.metrics
        logged = Logged(trainer.current_epoch, trainer.global_step, metrics)
        self._folder.metrics.append(logged)
        self._tracker.log_evaluation(
            logged, evaluation.records, evaluation.results, evaluation.picture
        )
        line = f"top-1 {metrics['val/top1']:.1%} on {metrics['val/images']:,.0f} images"
        attacked = [
            f"{metrics[name]:.1%} {side} the band"
            for name, side in (("val/attack_in", "inside"), ("val/attack_out", "outside"))
            if name in metrics
        ]
        if attacked:
            line += f"; attacked, {' and '.join(attacked)}"
            line += f" on {metrics['val/attacked_images']:,.0f}"
        log.info(f"{_title(trainer)}: {line}")

    def _close(self) -> None:
        if self._progress is not None:
            self._progress.close()


def _title(trainer: Trainer) -> str:
    return f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
