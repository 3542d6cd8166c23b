"""The images of an evaluation, in an order of which every prefix is class-balanced."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_freq.data.batches import CroppedImages, make_loader, refuse_damage, to_pixels
from lightning_freq.distributed import ranks


class EvaluationBatch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    ids: Sequence[str]
    positions: Sequence[int]
    """Each image's place in the balanced order, rising."""
    skipped: Sequence[str]
    """The ids of the damaged images that were left out."""


@dataclass(frozen=True)
class EvaluationImages:
    dataset: CroppedImages
    order: Sequence[int]
    batch_size: int
    workers: int

    @classmethod
    def of(cls, dataset: CroppedImages, batch_size: int, workers: int) -> "EvaluationImages":
        ordered = replace(dataset, images=dataset.images.balanced(dataset.seed))
        return cls(ordered, range(len(ordered)), batch_size, workers)

    def __len__(self) -> int:
        return len(self.order)

    def batches(
        self, positions: Sequence[int], device: torch.device, *, workers: int | None = None
    ) -> Generator[EvaluationBatch, None, None]:
        groups = [
            positions[start : start + self.batch_size]
            for start in range(0, len(positions), self.batch_size)
        ]
        loader = make_loader(
            self.dataset,
            self.workers if workers is None else workers,
            batch_sampler=[[self.order[position] for position in group] for group in groups],
        )
        for group, loaded in zip(groups, loader, strict=True):
            batch = self._unpack(loaded, group)
            pixels = batch.pixels.to(device, non_blocking=True)
            yield batch._replace(
                pixels=to_pixels(pixels),
                labels=batch.labels.to(device, non_blocking=True),
            )

    def own_batches(
        self, limit: int | None, device: torch.device
    ) -> Generator[EvaluationBatch, None, None]:
        """This process's part of the first `limit` images."""
        return self.batches(range(len(self))[:limit][ranks.rank() :: ranks.world_size()], device)

    def _unpack(self, loaded: Any, positions: Sequence[int]) -> EvaluationBatch:
        if not self.dataset.skip_damaged:
            refuse_damage(loaded.damage)
        rows = [row for row, damage in enumerate(loaded.damage) if not damage]
        whole = len(rows) == len(positions)
        return EvaluationBatch(
            loaded.pixels if whole else loaded.pixels[rows],
            loaded.labels[rows],
            [loaded.ids[row] for row in rows],
            [positions[row] for row in rows],
            [name for name, damage in zip(loaded.ids, loaded.damage, strict=True) if damage],
        )
