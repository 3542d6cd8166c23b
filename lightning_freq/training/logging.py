"""The Lightning logger of a run: whatever is logged goes to metrics.csv and to W&B."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger

from lightning_freq.distributed import ranks
from lightning_freq.errors import RunError
from lightning_freq.store.metrics import EVALUATED, Logged, MetricsFile
from lightning_freq.tracking.tracker import Tracker
from lightning_freq.training.callback import BandEvaluation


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
        """After this launch's latest epoch, and −1 before its first."""
        return self._evaluation.metrics.get("val/top1", -1.0)

    def log_hyperparams(self, params: Any, *arguments: Any, **options: Any) -> None:
        """config.yaml holds them, and W&B has them from the start."""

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


def check_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise RunError(
            f"the loss became {'NaN' if math.isnan(loss) else 'infinite'} by step {step:,}. "
            "Lower train.lr, set trainer.gradient_clip_val, or use trainer.precision=32-true."
        )
