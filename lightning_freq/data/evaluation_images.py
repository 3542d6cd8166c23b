"""The images of an evaluation, in an order of which every prefix is class-balanced."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from lightning_freq.data.image_set import balanced_order, draw_lots
from lightning_freq.data.loading import CroppedImages, make_loader, refuse_damage, to_pixels
from lightning_freq.errors import InputError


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
    dataset: Dataset[Any]
    order: Sequence[int]
    batch_size: int
    workers: int
    collate: Callable[[Any], Any] = default_collate

    @classmethod
    def of(cls, dataset: CroppedImages, batch_size: int, workers: int) -> "EvaluationImages":
        ordered = replace(dataset, images=dataset.images.balanced(dataset.seed))
        return cls(ordered, range(len(ordered)), batch_size, workers)

    @classmethod
    def from_loader(cls, loader: DataLoader[Any], seed: int) -> "EvaluationImages":
        """The images of a loader of (pixels, labels), however it shuffles or shards them."""
        dataset, batch_size = loader.dataset, loader.batch_size or 64
        if isinstance(dataset, CroppedImages):
            return cls.of(replace(dataset, seed=seed), batch_size, loader.num_workers)
        if isinstance(dataset, IterableDataset):
            raise InputError("a fixed subset needs a data set with indices, not an iterable one.")
        indices = np.array(_indices(loader))
        lots = draw_lots([str(index) for index in indices], seed)
        order = indices[balanced_order(_labels(dataset, indices), lots)]
        return cls(dataset, order.tolist(), batch_size, loader.num_workers, loader.collate_fn)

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
            collate_fn=self.collate,
        )
        for group, loaded in zip(groups, loader, strict=True):
            batch = self._unpack(loaded, group)
            pixels = batch.pixels.to(device, non_blocking=True)
            yield batch._replace(
                pixels=to_pixels(pixels) if pixels.dtype == torch.uint8 else pixels.float(),
                labels=batch.labels.to(device, non_blocking=True),
            )

    def _unpack(self, loaded: Any, positions: Sequence[int]) -> EvaluationBatch:
        if not isinstance(self.dataset, CroppedImages):
            pixels, labels = _pair(loaded)
            ids = [str(self.order[position]) for position in positions]
            return EvaluationBatch(pixels, labels, ids, positions, ())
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


def _pair(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"the loader gives a {type(item).__name__}: expected (pixels, labels).")
    return item[0], item[1]


def _indices(loader: DataLoader[Any]) -> list[int]:
    """A sampler that picks a validation part of the data set must be honoured."""
    sampler = loader.sampler
    if isinstance(sampler, DistributedSampler):
        return list(range(len(sampler.dataset)))  # type: ignore[arg-type]
    if isinstance(sampler, SubsetRandomSampler):
        return sorted(set(map(int, sampler.indices)))
    if loader.batch_size is None and loader.batch_sampler is not None:
        return sorted({int(index) for batch in loader.batch_sampler for index in batch})
    return sorted(set(map(int, sampler)))


def _labels(dataset: Any, indices: np.ndarray) -> np.ndarray:
    if isinstance(dataset, Subset):
        return _labels(dataset.dataset, np.asarray(dataset.indices)[indices])
    if hasattr(dataset, "targets"):
        return np.asarray(dataset.targets)[indices]
    return np.array([int(_pair(dataset[int(index)])[1]) for index in indices])
