"""What a training run logs and shows: metrics.csv, W&B and its progress."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from lightning_freq.data.datamodule import BandDataModule
from lightning_freq.distributed import ranks
from lightning_freq.report.terminal import Progress
from lightning_freq.store.metrics import EVALUATED, Logged, MetricsFile
from lightning_freq.store.status import LONG_SECONDS, StatusFile, duration
from lightning_freq.tracking.tracker import Tracker
from lightning_freq.training.callback import BandEvaluation
from lightning_freq.training.metrics import check_finite, is_logged_step

_STEPS_TIMED = 20


class RunLogger(Logger):
    """Holds a step's numbers until `flush`, since W&B takes one row for each moment."""

    name, version = "lightning_freq", ""

    def __init__(
        self, file: MetricsFile, tracker: Tracker, evaluation: BandEvaluation, steps_per_epoch: int
    ) -> None:
        self._file, self._tracker, self._evaluation = file, tracker, evaluation
        self._steps_per_epoch = steps_per_epoch
        self._pending: dict[int, dict[str, float]] = defaultdict(dict)

    @property
    def rows(self) -> int:
        return len(self._file)

    @property
    def top1(self) -> float:
        """The validation top-1 of this launch's latest epoch, or −1 before its first."""
        return self._evaluation.metrics.get("val/top1", -1.0)

    def log_hyperparams(self, params: Any, *arguments: Any, **options: Any) -> None:
        """Do nothing: config.yaml holds the settings, and W&B has them from the start."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if ranks.rank() == 0 and step is not None:
            # Lightning counts steps from 0, and a row here says how many are done.
            values = {name: float(value) for name, value in metrics.items() if name != "epoch"}
            self._pending[step + 1] |= values

    def rewind(self, rows: int) -> None:
        """Go back to a checkpoint's count of rows, and offer those to W&B again."""
        self._file.truncate(rows)
        for logged in self._file.read():
            self._tracker.log(logged)

    def has_rows(self, last_step: int) -> bool:
        return any(step <= last_step for step in self._pending)

    def flush(self, last_step: int) -> None:
        for step in sorted(step for step in self._pending if step <= last_step):
            values, evaluation = self._pending.pop(step), self._evaluation
            check_finite(values.get("train/loss", 0), step)
            if EVALUATED in values:
                values |= evaluation.metrics  # Lightning has rounded them to 32 bits.
            for logged in Logged((step - 1) // self._steps_per_epoch, step, values).moments():
                self._file.append(logged)
                if logged.is_training:
                    self._tracker.log(logged)
                else:
                    shown = evaluation.records, evaluation.results, evaluation.picture
                    self._tracker.log_evaluation(logged, *shown)


class RunProgress(Callback):
    """Shows a bar and each epoch's result, and logs the speed. It must follow the evaluation."""

    def __init__(
        self, data: BandDataModule, evaluation: BandEvaluation, status: StatusFile
    ) -> None:
        self._data, self._evaluation, self._status = data, evaluation, status
        self._bar: Progress | None = None
        self._steps, self._seconds = 0, 0.0
        """Since the speed was last logged."""
        self._last_step_at = 0.0
        self._step_seconds = deque[float](maxlen=_STEPS_TIMED)
        self._evaluation_seconds = 0.0
        self._has_said = False

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "seconds": self._seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steps, self._seconds = state_dict["steps"], state_dict["seconds"]

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._bar is None:
            steps = self._data.steps_per_epoch
            done = trainer.global_step - trainer.current_epoch * steps
            shown = trainer.is_global_zero
            self._bar = Progress(_title(trainer), steps, "steps", done=done, shown=shown)
            self._last_step_at = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._bar is None or (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        now, status = time.perf_counter(), None
        self._steps, self._seconds = self._steps + 1, self._seconds + now - self._last_step_at
        self._step_seconds.append(now - self._last_step_at)
        self._last_step_at = now
        self._report_time_left(trainer)
        if is_logged_step(trainer, batch_idx):
            status = f"{self._log_speed(pl_module):.0f} images/s"
            if (loss := trainer.callback_metrics.get("train/loss")) is not None:
                status = f"loss {loss:.3f}, {status}"
        self._bar.advance(status=status)
        if trainer.is_last_batch:
            self._close()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._close()
        if self._steps:
            self._log_speed(pl_module)
        ranks.say(f"{_title(trainer)}: {_summary(self._evaluation.metrics)}")
        if self._step_seconds:
            self._evaluation_seconds = time.perf_counter() - self._last_step_at

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def _report_time_left(self, trainer: Trainer) -> None:
        epochs, timed = trainer.max_epochs or 0, self._step_seconds
        steps = epochs * self._data.steps_per_epoch
        # The median, since a launch's first steps are slow.
        seconds = (steps - trainer.global_step) * statistics.median(timed)
        seconds += (epochs - trainer.current_epoch) * self._evaluation_seconds
        where = f"{_title(trainer).lower()}, step {trainer.global_step:,} of {steps:,}"
        self._status.progress(where, seconds)
        if len(timed) == _STEPS_TIMED and seconds > LONG_SECONDS and not self._has_said:
            self._has_said = True
            besides = "" if self._evaluation_seconds else ", besides its evaluations"
            ranks.say(
                f"This training will take about {duration(seconds)} more{besides}. A lower "
                "train.epochs or train.limit makes it shorter."
            )

    def _log_speed(self, module: Any) -> float:
        speed = self._steps * self._data.batch_size / self._seconds
        self._steps, self._seconds = 0, 0.0
        module.log("train/images_per_second", speed)
        if self._data.config.skip_damaged:
            module.log("train/skipped", float(sum(ranks.gather(self._data.skipped))))
        return speed

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def _title(trainer: Trainer) -> str:
    return f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"


def _summary(metrics: dict[str, float]) -> str:
    line = f"top-1 {metrics['val/top1']:.1%} on {metrics['val/images']:,.0f} images"
    attacked = [
        f"{metrics[name]:.1%} {side} the band"
        for name, side in (("val/attack_in", "inside"), ("val/attack_out", "outside"))
        if name in metrics
    ]
    if attacked:
        line += f"; attacked, {' and '.join(attacked)} on {metrics['val/attacked_images']:,.0f}"
    return line
