"""The means that a `BandModule` logs, in which each image counts exactly once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import MeanMetric

from lightning_freq.distributed import ranks
from lightning_freq.errors import RunError

Totals = Mapping[str, Sequence[float]]
"""The sum and the count behind each mean."""


class RunningMeans:
    """Named means over batches and processes. Adding to them never waits for the device.

    It is not a module, since `bf16-true` would cast the sums, which then soon stop growing.
    """

    def __init__(self) -> None:
        self._means: dict[str, Any] = {}
        self._restored: Totals = {}

    def add(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            dtype = torch.float32 if value.is_mps else torch.float64
            if name not in self._means:
                # By default a mean drops NaN, which would hide a diverged run, and waits to do so.
                self._means[name] = MeanMetric("disable").set_dtype(dtype).to(value.device)
            self._means[name].update(value.detach().to(dtype))

    def totals(self) -> dict[str, list[float]]:
        """The totals over all processes. Every process must call it."""
        own = {name: (m.mean_value.item(), m.weight.item()) for name, m in self._means.items()}
        totals: dict[str, list[float]] = {}
        for part in (self._restored, *ranks.gather(own)):
            for name, (total, count) in part.items():
                total_before, count_before = totals.get(name, (0.0, 0.0))
                totals[name] = [total_before + total, count_before + count]
        return totals

    def restore(self, totals: Totals) -> None:
        """Go on from what `totals()` gave in an earlier launch."""
        self._means, self._restored = {}, totals

    def compute_and_reset(self, prefix: str) -> dict[str, Tensor]:
        """The means of what has been added since the last call."""
        totals = self.totals()
        self.restore({})
        return {
            prefix + name: torch.tensor(total / count, dtype=torch.float64)
            for name, (total, count) in sorted(totals.items())
            if count
        }


def check_finite(loss: float, step: int, ideas: Sequence[object] = ()) -> None:
    """Stop a run that has diverged, and name the augmentations and the objective that it uses."""
    if math.isfinite(loss):
        return
    problem = f"the loss became {'NaN' if math.isnan(loss) else 'infinite'} by step {step:,}"
    remedies = "train.lr, set trainer.gradient_clip_val, or use trainer.precision=32-true."
    if not ideas:
        raise RunError(f"{problem}. Lower {remedies}")
    raise RunError(
        f"{problem}, with {' and '.join(map(str, ideas))}. Look there for a division by 0, or a "
        f"root or logarithm of 0. Otherwise lower {remedies}"
    )


def without_padding(rows: Tensor, batch_idx: int, loader: Any) -> Tensor:
    """Lightning's sampler repeats images until all processes have equally many. Drop the repeat."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or loader.batch_size is None:
        return rows
    last = batch_idx * loader.batch_size + len(rows) - 1
    is_repeat = last * sampler.num_replicas + sampler.rank >= len(sampler.dataset)  # type: ignore[arg-type]
    return rows[:-1] if is_repeat else rows


def is_logged_step(trainer: Any, batch_idx: int) -> bool:
    """Whether Lightning hands its loggers a row after this batch."""
    has_stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
    every = trainer.log_every_n_steps
    return bool(has_stepped and every and trainer.global_step % every == 0)
