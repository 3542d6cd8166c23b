"""A user's loader as a source of batches: each image that it gives, once, over all processes.

A pass over the loader leaves it, and all random state, as they were.
"""

import copy
import hashlib
import random
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from lightning_freq.data.batch_source import (
    Batches,
    BatchSource,
    EvaluationBatch,
    StoredImages,
    in_groups,
    own_share,
)
from lightning_freq.data.batches import CroppedImages
from lightning_freq.data.external.batches import ValueRange, collate_samples, read_batch, to_floats
from lightning_freq.data.image_set import hash_keys, subset_order
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError

_SAMPLE_IMAGES = 2
Groups = list[list[int]]
"""The data set's indices, batch by batch."""


@dataclass(frozen=True)
class Reader:
    """A loader with all that stands between it and the model."""

    loader: Any
    prepare: Callable[[Any], Any] | None = None
    """What a batch goes through after the loader."""
    max_batches: int | None = None

    def read(self, groups: Groups | None = None, **changes: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and labels of the loader's own batches, or of `groups`."""
        batches = one_pass(self.loader, groups, **changes)
        for batch in islice(batches, self.max_batches) if groups is None else batches:
            yield read_batch(batch if self.prepare is None else self.prepare(batch))


class Slot(NamedTuple):
    position: int
    id: str


@dataclass(frozen=True, kw_only=True)
class LoaderImages(BatchSource):
    reader: Reader
    sample: EvaluationBatch
    values: ValueRange
    """The range of all the images, which tells whether they are pixels."""
    order: Sequence[int] | None
    """The data set's index for each position, where images can be loaded by their index."""
    groups: Groups | None
    """This process's batches, where the sampler tells them."""
    slots: Mapping[int, Sequence[Slot | None]] | None = field(repr=False)
    """Where the loader's batches are kept as they come: for each class, the slots of this
    process's images of it in turn, with None for a repeat. Counting within a class keeps every
    subset fair also for a stream that shuffles itself."""

    def load(self, positions: Sequence[int], device: torch.device, workers: int | None) -> Batches:
        if self.order is None:
            raise InputError(
                "a perturbation of two images, or a search for shortcuts, has to load images by "
                "their index, which this loader does not allow. Use a DataLoader over a data set "
                "with indices."
            )
        loader = self.reader.loader
        chunks = list(in_groups(positions, loader.batch_size or 1))
        groups = [[self.order[position] for position in chunk] for chunk in chunks]
        # A worker_init_fn may be what opens the data set's files.
        needs_workers = workers is None or loader.worker_init_fn is not None
        loaded = self.reader.read(groups, **{} if needs_workers else {"num_workers": workers})
        for chunk, group, (images, labels) in zip(chunks, groups, loaded, strict=True):
            yield _on(device, EvaluationBatch(images, labels, list(map(str, group)), chunk))

    def load_own(self, device: torch.device, done: Collection[str]) -> Batches:
        if self.slots is None:
            return self.load(own_share(range(self.count)), device, None)
        return self._as_they_come(self.slots, device)

    def load_example(self, device: torch.device) -> EvaluationBatch:
        return _on(device, self.sample)

    def _as_they_come(
        self, slots: Mapping[int, Sequence[Slot | None]], device: torch.device
    ) -> Batches:
        waiting = defaultdict(deque, {label: deque(own) for label, own in slots.items()})
        # A stream may give more images of a class than it did before. They are left out, since
        # they have no place in the order.
        for images, labels in self.reader.read(self.groups):
            taken = [
                waiting[label].popleft() if waiting[label] else None for label in labels.tolist()
            ]
            kept = sorted(
                (*slot, row)
                for row, slot in enumerate(taken)
                if slot and slot.position < self.count
            )
            if kept:
                positions, ids, rows = map(list, zip(*kept, strict=True))
                yield _on(
                    device, EvaluationBatch(to_floats(images)[rows], labels[rows], ids, positions)
                )


def _on(device: torch.device, batch: EvaluationBatch) -> EvaluationBatch:
    return batch._replace(pixels=to_floats(batch.pixels.to(device)), labels=batch.labels.to(device))


class _Seen(NamedTuple):
    label: int
    index_in_dataset: int | None
    digest: bytes | None


class _Pass(NamedTuple):
    """What one process's pass over its batches showed."""

    seen: list[_Seen]
    ranges: list[ValueRange]
    sample: tuple[Tensor, Tensor] | None


def survey(reader: Reader, seed: int) -> BatchSource:
    """Read the loader once, for its labels and its range of values. Every process must call it."""
    loader = reader.loader
    if isinstance(loader, Iterator):
        raise InputError(
            f"the loader is a {type(loader).__name__}, which can be read only once. "
            "Give a DataLoader, or a list of its batches."
        )
    groups = drawn_groups(loader, reader.max_batches, seed)
    draws = [own for own in ranks.gather(groups) if own is not None]
    if groups is None or len(draws) < ranks.world_size():
        return _surveyed(reader, None, seed, one_dataset=False)
    indices = sorted({index for own in draws for group in own for index in group})
    if not indices:
        raise InputError("the data holds no images.")
    is_plain = reader.prepare is None and loader.collate_fn in (default_collate, collate_samples)
    if is_plain and isinstance(dataset := loader.dataset, CroppedImages):
        images = dataset.images.take(np.array(indices)).subset(dataset.seed)
        dataset = replace(dataset, images=images)
        return StoredImages.of(dataset, loader.batch_size or 64, loader.num_workers)
    one_dataset = _is_one_dataset(reader, next(own[0] for own in draws if own), seed)
    if one_dataset and is_plain and type(loader.batch_sampler) is BatchSampler:
        # No image depends on its batch, so batches are cut anew and a subset loads only itself.
        groups = list(map(list, in_groups(own_share(indices), loader.batch_sampler.batch_size)))
        return replace(_surveyed(reader, groups, seed, one_dataset=True), slots=None)
    if one_dataset and all(own == groups for own in draws):
        groups = groups[ranks.rank() :: ranks.world_size()]
    return _surveyed(reader, groups, seed, one_dataset=one_dataset)


def _surveyed(
    reader: Reader, groups: Groups | None, seed: int, *, one_dataset: bool
) -> LoaderImages:
    """Batches stay as the loader cuts them, since a collate function or a hook sees them whole."""
    passes = ranks.gather(ranks.on_every(lambda: _look_through(reader, groups)))
    seen = [own.seen for own in passes]
    indexed = one_dataset and all(one.index_in_dataset is not None for own in seen for one in own)
    ids, labels, rows = _without_repeats(seen, indexed)
    sample = next((own.sample for own in passes if own.sample), None)
    if sample is None:
        raise InputError("the data holds no images.")
    order = subset_order(np.array(labels), hash_keys(ids, seed))
    positions = order.argsort().tolist()
    slots: dict[int, list[Slot | None]] = defaultdict(list)
    for one, row in zip(seen[ranks.rank()], rows[ranks.rank()], strict=True):
        slots[one.label].append(None if row is None else Slot(positions[row], ids[row]))
    count, channels, height, width = sample[0].shape
    return LoaderImages(
        count=len(ids),
        size=(height, width),
        channels=channels,
        classes=sorted(set(labels)),
        reader=reader,
        sample=EvaluationBatch(*sample, list(map(str, range(count))), range(count)),
        values=ValueRange.joined(part for own in passes for part in own.ranges),
        order=[int(ids[row]) for row in order] if indexed else None,
        groups=groups,
        slots=slots,
    )


def _look_through(reader: Reader, groups: Groups | None) -> _Pass:
    seen, ranges, sample = [], [], None
    for number, (images, labels) in enumerate(reader.read(groups)):
        if not len(labels):
            continue
        ranges.append(ValueRange.of(images))
        if sample is None:
            first = slice(_SAMPLE_IMAGES)
            sample = to_floats(images[first]).cpu().clone(), labels[first].cpu().clone()
        # A collate function may drop or add images, and then indices no longer tell them.
        indices = groups[number] if groups and len(groups[number]) == len(labels) else None
        for row, label in enumerate(labels.tolist()):
            digest = _digest(images[row]) if ranks.world_size() > 1 else None
            seen.append(_Seen(label, None if indices is None else indices[row], digest))
    return _Pass(seen, ranges, sample)


def _without_repeats(
    seen: Sequence[Sequence[_Seen]], indexed: bool
) -> tuple[list[str], list[int], list[list[int | None]]]:
    """Each image's id and label, and for each process its images' rows in those lists.

    Lightning pads the processes' shares with repeats, and a stream may not be split at all. A
    repeat's row is None.
    """
    ids: list[str] = []
    labels: list[int] = []
    rows: list[list[int | None]] = []
    known: set[Hashable] = set()
    for own in seen:
        rows.append([])
        for one in own:
            is_repeat = (one.index_in_dataset if indexed else (one.label, one.digest)) in known
            rows[-1].append(None if is_repeat else len(ids))
            if not is_repeat:
                ids.append(str(one.index_in_dataset if indexed else len(ids)))
                labels.append(one.label)
            if indexed:
                known.add(one.index_in_dataset)
        known.update((one.label, one.digest) for one in own)
    return ids, labels, rows


def _is_one_dataset(reader: Reader, group: list[int], seed: int) -> bool:
    """Whether an index means one image on all processes. Each may hold a shard of its own."""
    if ranks.world_size() == 1:
        return True
    dataset = reader.loader.dataset
    if len(set(ranks.gather(len(dataset) if hasattr(dataset, "__len__") else None))) > 1:
        return False
    with seeded(seed):
        digest = ranks.on_every(lambda: _digest(next(reader.read([group]))[0]))
    return len(set(ranks.gather(digest))) == 1


def _digest(images: Tensor) -> bytes:
    return hashlib.sha256(to_floats(images).cpu().numpy().tobytes()).digest()[:16]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, whatever a transform or a model draws does not depend on what ran before."""
    # Seeding CUDA before it has started would take effect later, and could not be undone.
    on_cuda = torch.cuda.is_initialized()
    failure = None
    with isolate_rng(on_cuda):
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if on_cuda:
            torch.cuda.manual_seed_all(seed)
        try:
            yield
        except BaseException as error:
            # Lightning restores nothing when an error passes through.
            failure = error
    if failure is not None:
        raise failure


def drawn_groups(loader: Any, max_batches: int | None, seed: int) -> Groups | None:
    """What the loader's sampler draws in its next pass.

    None for a loader whose batches are not simply its sampler's indices.
    """
    if (
        not isinstance(loader, DataLoader)
        or type(loader).__iter__ is not DataLoader.__iter__
        or isinstance(loader.dataset, IterableDataset)
        or loader.batch_sampler is None
    ):
        return None
    sampler = _own_copy(loader.batch_sampler, loader)
    with seeded(seed):
        drawn = [list(group) for group in islice(sampler, max_batches)]
    if not all(_is_index(index) for group in drawn for index in group):
        return None
    return [list(map(int, group)) for group in drawn]


def one_pass(loader: Iterable[Any], groups: Groups | None = None, **changes: Any) -> Iterator[Any]:
    """The loader's batches, or those of `groups`, through its workers and its collate function."""
    if not isinstance(loader, DataLoader):
        return iter(loader)
    private = copy.copy(loader)
    # Its constructor may be a subclass's, and once built it refuses to have these assigned.
    settings = vars(private)
    settings.update(changes, generator=None, persistent_workers=False, in_order=True)
    if groups is None:
        settings["sampler"] = _own_copy(loader.sampler, loader)
        settings["batch_sampler"] = _own_copy(loader.batch_sampler, loader)
    else:
        settings["batch_sampler"] = groups
        settings["num_workers"] = min(private.num_workers, len(groups))
    return iter(private)


def _own_copy(sampler: Any, loader: DataLoader[Any]) -> Any:
    """A sampler may keep a count, or share its generator with the training loader."""
    with suppress(TypeError, RuntimeError):
        return copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    return sampler


def _is_index(value: Any) -> bool:
    return isinstance(value, Integral) or (isinstance(value, torch.Tensor) and value.ndim == 0)
