"""The source of an evaluation's batches, and its form for images that we read ourselves."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from lightning_freq.data.batches import CroppedImages, refuse_damage, to_pixels
from lightning_freq.data.checks import highest_radius
from lightning_freq.data.transforms import CenterCrop
from lightning_freq.data.workers import make_loader
from lightning_freq.distributed import ranks


class EvaluationBatch(NamedTuple):
    pixels: Tensor
    """N×C×H×W in [0, 1], unfiltered."""
    labels: Tensor
    ids: Sequence[str]
    positions: Sequence[int]
    """Each image's place in its source, rising."""
    skipped: Sequence[str] = ()
    """The ids of the damaged images that were left out."""


Batches = Generator[EvaluationBatch, None, None]
Step = Callable[[EvaluationBatch], EvaluationBatch]


@dataclass(frozen=True, kw_only=True)
class BatchSource(ABC):
    """The images of an evaluation, in an order of which every prefix is a fair subset."""

    count: int
    size: tuple[int, int]
    channels: int
    classes: Sequence[int]
    """The labels that the data has, also beyond a limit."""
    highest_radius: float = math.inf
    """Where the images were enlarged, the radius beyond which they hold nothing of their own."""
    steps: Sequence[Step] = ()
    """What each batch goes through on its device."""

    @abstractmethod
    def load(self, positions: Sequence[int], device: torch.device, workers: int | None) -> Batches:
        """The images at these positions. `workers` takes the place of the source's own number."""

    @abstractmethod
    def load_own(self, device: torch.device, done: Collection[str]) -> Batches:
        """This process's share of the images, without those whose ids are `done`."""

    def load_example(self, device: torch.device) -> EvaluationBatch:
        return next(self.load([0], device, 0))

    def __len__(self) -> int:
        return self.count

    def batches(
        self, positions: Sequence[int], device: torch.device, *, workers: int | None = None
    ) -> Batches:
        return self._converted(self.load(positions, device, workers))

    def own_batches(self, device: torch.device, done: Collection[str] = ()) -> Batches:
        return self._converted(self.load_own(device, done))

    def example(self, device: torch.device) -> EvaluationBatch:
        """An image or two for pictures and trials. A damaged one leaves the batch empty."""
        return self._convert(self.load_example(device))

    def first(self, limit: int | None) -> Self:
        return replace(self, count=min(self.count, limit or self.count))

    def with_pixels(self, change: Callable[[Tensor], Tensor]) -> Self:
        def step(batch: EvaluationBatch) -> EvaluationBatch:
            return batch._replace(pixels=change(batch.pixels))

        return replace(self, steps=[*self.steps, step])

    def with_labels(self, outputs: Sequence[int]) -> Self:
        """With `outputs[i]` in the place of label i."""

        def step(batch: EvaluationBatch) -> EvaluationBatch:
            return batch._replace(labels=batch.labels.new_tensor(outputs)[batch.labels])

        classes = sorted({outputs[label] for label in self.classes})
        return replace(self, steps=[*self.steps, step], classes=classes)

    def _converted(self, batches: Batches) -> Batches:
        try:
            yield from map(self._convert, batches)
        finally:
            batches.close()

    def _convert(self, batch: EvaluationBatch) -> EvaluationBatch:
        for step in self.steps:
            batch = step(batch)
        return batch


def own_share(positions: Sequence[int]) -> Sequence[int]:
    """This process's images, without padding: it may get none."""
    return positions[ranks.rank() :: ranks.world_size()]


def in_groups(positions: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (positions[start : start + size] for start in range(0, len(positions), size))


@dataclass(frozen=True, kw_only=True)
class StoredImages(BatchSource):
    """An image set in the order that it has, decoded and cropped by workers."""

    dataset: CroppedImages
    batch_size: int
    workers: int

    @classmethod
    def of(cls, dataset: CroppedImages, batch_size: int, workers: int) -> Self:
        return cls(
            count=len(dataset),
            size=(dataset.size, dataset.size),
            channels=3,
            classes=np.unique(dataset.images.labels).tolist(),
            highest_radius=highest_radius(dataset.images, cast(CenterCrop, dataset.crop)),
            dataset=dataset,
            batch_size=batch_size,
            workers=workers,
        )

    def load(self, positions: Sequence[int], device: torch.device, workers: int | None) -> Batches:
        groups = list(in_groups(positions, self.batch_size))
        workers = self.workers if workers is None else workers
        loader = make_loader(self.dataset, min(workers, len(groups)), device, batch_sampler=groups)
        for group, loaded in zip(groups, loader, strict=True):
            batch = self._without_damage(loaded, group)
            yield batch._replace(
                pixels=to_pixels(batch.pixels.to(device, non_blocking=True)),
                labels=batch.labels.to(device, non_blocking=True),
            )

    def load_own(self, device: torch.device, done: Collection[str]) -> Batches:
        ids = self.dataset.images.ids[: self.count].to_pylist()
        left = [position for position, image in enumerate(ids) if image not in done]
        return self.load(own_share(left), device, None)

    def _without_damage(self, loaded: Any, positions: Sequence[int]) -> EvaluationBatch:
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
