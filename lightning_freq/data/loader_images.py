"""The images of a user's loader, batch by batch, with their places in the balanced order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_freq.data.evaluation_images import EvaluationBatch
from lightning_freq.data.external.batches import read_batch
from lightning_freq.data.loader_passes import Groups, one_pass
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError


class Slot(NamedTuple):
    id: str
    position: int


@dataclass(frozen=True)
class Reader:
    """A loader with all that stands between it and the model."""

    loader: Any
    prepare: Callable[[Any], Any] | None = None
    """What a batch goes through after the loader."""
    max_batches: int | None = None
    finish: Callable[[Tensor], Tensor] = lambda images: images
    """The last step from a batch's images to pixels in [0, 1]."""
    outputs: Sequence[int] | None = None
    """The model's output for each label, where that is not the label itself."""

    def read(self, groups: Groups | None = None, **changes: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """Pixels and labels of the loader's own batches, or of `groups`."""
        batches = one_pass(self.loader, groups, **changes)
        for batch in islice(batches, self.max_batches) if groups is None else batches:
            images, labels = read_batch(batch if self.prepare is None else self.prepare(batch))
            if self.outputs is not None:
                labels = labels.new_tensor(self.outputs)[labels]
            yield self.finish(images), labels


@dataclass(frozen=True)
class LoaderImages:
    reader: Reader
    count: int
    order: Sequence[int] | None = None
    """The data set's index for each position, where images can be loaded by their index."""
    groups: Groups | None = None
    """This process's batches, where the sampler tells them."""
    slots: Mapping[int, Sequence[Slot | None]] | None = field(default=None, repr=False)
    """Where the loader's batches are kept as they come: for each class, the slots of this
    process's images of it in turn, with None for a repeat. Counting within a class keeps every
    subset balanced also for a stream that shuffles itself."""

    def __len__(self) -> int:
        return self.count

    def batches(
        self, positions: Sequence[int], device: torch.device, *, workers: int | None = None
    ) -> Generator[EvaluationBatch, None, None]:
        if self.order is None:
            raise InputError(
                "a perturbation of two images, or a search for shortcuts, has to load images by "
                "their index, which this loader does not allow. Use a DataLoader over a data set "
                "with indices."
            )
        loader = self.reader.loader
        size = loader.batch_size or 1
        chunks = [positions[start : start + size] for start in range(0, len(positions), size)]
        groups = [[self.order[position] for position in chunk] for chunk in chunks]
        # A worker_init_fn may be what opens the data set's files.
        needs_workers = workers is None or loader.worker_init_fn is not None
        loaded = self.reader.read(groups, **{} if needs_workers else {"num_workers": workers})
        for chunk, group, (pixels, labels) in zip(chunks, groups, loaded, strict=True):
            ids = list(map(str, group))
            yield EvaluationBatch(pixels.to(device), labels.to(device), ids, chunk, ())

    def own_batches(
        self, limit: int | None, device: torch.device
    ) -> Generator[EvaluationBatch, None, None]:
        """This process's part of the first `limit` images."""
        if self.slots is None:
            positions = range(self.count)[:limit]
            yield from self.batches(positions[ranks.rank() :: ranks.world_size()], device)
            return
        for pixels, labels, slots in self._with_slots(self.reader.read(self.groups), self.slots):
            kept = sorted(
                (slot.position, slot.id, row)
                for row, slot in enumerate(slots)
                if slot is not None and (limit is None or slot.position < limit)
            )
            if kept:
                places, ids, rows = map(list, zip(*kept, strict=True))
                yield EvaluationBatch(
                    pixels[rows].to(device), labels[rows].to(device), ids, places, ()
                )

    def _with_slots(
        self, batches: Iterable[tuple[Tensor, Tensor]], slots: Mapping[int, Sequence[Slot | None]]
    ) -> Iterator[tuple[Tensor, Tensor, list[Slot | None]]]:
        waiting = {label: deque(own) for label, own in slots.items()}
        # A stream may give other images than it did before. They come after all the others.
        spare = self.count + ranks.rank()
        for pixels, labels in batches:
            taken = []
            for label in labels.tolist():
                if waiting.get(label):
                    taken.append(waiting[label].popleft())
                else:
                    taken.append(Slot(str(spare), spare))
                    spare += ranks.world_size()
            yield pixels, labels, taken
