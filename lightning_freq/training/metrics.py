"""RunningMeans over images and processes, in which each image counts exactly once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torchmetrics import MeanMetric


class RunningMeans(nn.ModuleDict):
    def __init__(self, *names: str) -> None:
        # By default a mean drops NaN, which would hide a diverged run, and waits for the device.
        super().__init__()
        for name in names:
            self[name] = MeanMetric("disable").set_dtype(torch.float64)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """`bf16-true` casts the whole module, and a sum in 16 bits soon stops growing."""
        super()._apply(*arguments, **options)
        for name in self:
            self._mean(name).set_dtype(torch.float64)
        return self

    def add(self, **values: Tensor) -> None:
        for name, value in values.items():
            self._mean(name).update(value.detach().double())

    def totals(self) -> dict[str, list[float]]:
        """The sum and the count behind each mean, over all processes."""
        totals = {}
        for name in self:
            with (mean := self._mean(name)).sync_context():
                totals[name] = [float(mean.mean_value), float(mean.weight)]
        return totals

    def restore(self, totals: dict[str, list[float]]) -> None:
        """Call this on one process only, since the processes' totals are added up."""
        for name, (total, count) in totals.items():
            self._mean(name).mean_value.fill_(total)
            self._mean(name).weight.fill_(count)

    @torch.inference_mode(False)  # Or a later fit could not add to the sums that this makes.
    def compute_and_reset(self, prefix: str) -> dict[str, Tensor]:
        """The means since they were last taken, if there has been an update."""
        totals = self.totals()
        for name in self:
            self._mean(name).reset()
        return {
            prefix + name: torch.tensor(total / count, dtype=torch.float64)
            for name, (total, count) in totals.items()
            if count
        }

    def _mean(self, name: str) -> Any:
        return self[name]


def without_padding(rows: Tensor, batch_idx: int, loader: Any) -> Tensor:
    """Lightning's sampler repeats images until all processes have equally many. Drop the repeat."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or loader.batch_size is None:
        return rows
    last = batch_idx * loader.batch_size + len(rows) - 1
    is_repeat = last * sampler.num_replicas + sampler.rank >= len(sampler.dataset)  # type: ignore[arg-type]
    return rows[:-1] if is_repeat else rows
