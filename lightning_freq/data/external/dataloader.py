"""The adapter for a user's loader: each image that it gives, once, over all processes.

With several processes, every one of them must call `survey`.
"""

import copy
import hashlib
import random
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, default_collate

from lightning_freq.data.batches import CroppedImages, EvaluationBatch, EvaluationImages
from lightning_freq.data.external.batches import collate_samples, read_batch
from lightning_freq.data.image_set import balanced_order, hash_keys
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError

Groups = list[list[int]]
"""The data set's indices, batch by batch."""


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
            torch.cuda.manual_seed(seed)
        try:
            yield
        except BaseException as error:
            # Lightning restores nothing when an error passes through.
            failure = error
    if failure is not None:
        raise failure


def drawn_groups(loader: Any, max_batches: int | None, seed: int, passes: int = 1) -> list[Groups]:
    """What the loader's sampler draws in each of its next passes.

    The list is empty for a loader whose batches are not simply its sampler's indices.
    """
    if (
        not isinstance(loader, DataLoader)
        or type(loader).__iter__ is not DataLoader.__iter__
        or isinstance(loader.dataset, IterableDataset)
        or loader.batch_sampler is None
    ):
        return []
    sampler = _own_copy(loader.batch_sampler, loader)
    with seeded(seed):
        drawn = [[list(group) for group in islice(sampler, max_batches)] for _ in range(passes)]
    if not all(_is_index(index) for group in drawn[0] for index in group):
        return []
    return [[list(map(int, group)) for group in groups] for groups in drawn]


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


_RANDOM_SAMPLER = (
    "The loader draws other images on every pass, from a random sampler or from shuffling with "
    "drop_last or a limit on its batches. One seeded draw is measured, so the numbers differ "
    "from those of your own passes."
)
_RANDOM_TRANSFORM = (
    "The loader's preprocessing is random: the same images came out differently twice. One "
    "seeded draw is measured. Random crops and resizes also move content between bands."
)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Survey:
    images: EvaluationImages | LoaderImages
    warnings: Sequence[str] = ()


class _Seen(NamedTuple):
    label: int
    index_in_dataset: int | None
    digest: bytes | None


def survey(reader: Reader, seed: int) -> Survey:
    """Find out which images the reader gives, and put them in a class-balanced order."""
    loader = reader.loader
    if isinstance(loader, Iterator):
        raise InputError(
            f"the loader is a {type(loader).__name__}, which can be read only once. "
            "Give a DataLoader, or a list of its batches."
        )
    draws = ranks.gather(drawn_groups(loader, reader.max_batches, seed, passes=2))
    if not all(draws):
        return Survey(_as_they_come(reader, None, seed, one_dataset=False))
    indices, next_time = (
        sorted({index for own in draws for group in own[turn] for index in group})
        for turn in (0, 1)
    )
    if not indices:
        raise InputError("the loader gives no images.")
    doubts = [_RANDOM_SAMPLER] * (indices != next_time)
    plain = reader.prepare is None and loader.collate_fn in (default_collate, collate_samples)
    if plain and isinstance(loader.dataset, CroppedImages):
        chosen = replace(loader.dataset, images=loader.dataset.images.take(np.array(indices)))
        images = EvaluationImages.of(chosen, loader.batch_size or 64, loader.num_workers)
        return Survey(images, doubts)
    groups = draws[ranks.rank()][0]
    first = next(own[0][0] for own in draws if own[0])
    one_dataset = _is_one_dataset(reader, first, seed)
    if any(ranks.gather(ranks.on_every(lambda: _is_random(reader, groups[:1], seed)))):
        doubts.append(_RANDOM_TRANSFORM)
    if one_dataset and plain and type(loader.batch_sampler) is BatchSampler:
        return Survey(_regrouped(reader, indices, seed), doubts)
    if one_dataset and all(own[0] == groups for own in draws):
        groups = groups[ranks.rank() :: ranks.world_size()]
    return Survey(_as_they_come(reader, groups, seed, one_dataset), doubts)


def first_batch(images: EvaluationImages | LoaderImages, count: int) -> EvaluationBatch:
    """Up to `count` images on the CPU, the same on every process."""

    def own() -> EvaluationBatch | None:
        if isinstance(images, EvaluationImages):
            head = range(min(count, len(images)))
            return next(replace(images, batch_size=len(head)).batches(head, _CPU, workers=0))
        with closing(images.own_batches(None, _CPU)) as batches:
            batch = next(batches, None)
        if batch is None:
            return None
        pixels, labels = batch.pixels[:count].clone(), batch.labels[:count].clone()
        return EvaluationBatch(pixels, labels, batch.ids[:count], range(len(labels)), ())

    return next(batch for batch in ranks.gather(ranks.on_every(own)) if batch is not None)


def _regrouped(reader: Reader, indices: Sequence[int], seed: int) -> LoaderImages:
    """No image depends on its batch, so batches are cut anew and a subset loads only itself."""
    labels = _targets(reader.loader.dataset, np.array(indices))
    if labels is None:
        unordered = LoaderImages(reader, len(indices), indices)
        own = ranks.on_every(
            lambda: [
                pair
                for batch in unordered.own_batches(None, _CPU)
                for pair in zip(batch.positions, batch.labels.tolist(), strict=True)
            ]
        )
        labels = np.array([label for _, label in sorted(p for ps in ranks.gather(own) for p in ps)])
    order = balanced_order(labels, hash_keys(list(map(str, indices)), seed))
    return LoaderImages(reader, len(indices), [indices[row] for row in order])


def _as_they_come(
    reader: Reader, groups: Groups | None, seed: int, one_dataset: bool
) -> LoaderImages:
    """Batches stay as the loader cuts them, since a collate function or a hook sees them whole."""
    seen = ranks.gather(ranks.on_every(lambda: list(_look_through(reader, groups))))
    indexed = one_dataset and all(one.index_in_dataset is not None for own in seen for one in own)
    ids: list[str] = []
    labels: list[int] = []
    rows: list[list[int | None]] = []
    known: set[Hashable] = set()
    for own in seen:
        rows.append([])
        for one in own:
            # Lightning pads the processes' shares with repeats, and a stream may not be split.
            is_repeat = (one.index_in_dataset if indexed else (one.label, one.digest)) in known
            rows[-1].append(None if is_repeat else len(ids))
            if not is_repeat:
                ids.append(str(one.index_in_dataset if indexed else len(ids)))
                labels.append(one.label)
            if indexed:
                known.add(one.index_in_dataset)
        known.update((one.label, one.digest) for one in own)
    if not ids:
        raise InputError("the loader gives no images.")
    order = balanced_order(np.array(labels), hash_keys(ids, seed))
    positions = order.argsort().tolist()
    slots: dict[int, list[Slot | None]] = defaultdict(list)
    for one, row in zip(seen[ranks.rank()], rows[ranks.rank()], strict=True):
        slots[one.label].append(None if row is None else Slot(ids[row], positions[row]))
    indices = [int(ids[row]) for row in order] if indexed else None
    return LoaderImages(reader, len(ids), indices, groups, slots)


def _look_through(reader: Reader, groups: Groups | None) -> Iterator[_Seen]:
    for number, (pixels, labels) in enumerate(reader.read(groups)):
        # A collate function may drop or add images, and then indices no longer tell them.
        indices = groups[number] if groups and len(groups[number]) == len(labels) else None
        for row, label in enumerate(labels.tolist()):
            digest = _digest(pixels[row]) if ranks.world_size() > 1 else None
            yield _Seen(label, None if indices is None else indices[row], digest)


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


def _is_random(reader: Reader, groups: Groups, seed: int) -> bool:
    digests = []
    for turn in (0, 1):
        with seeded(seed + turn):
            digests.append([_digest(pixels) for pixels, _ in reader.read(groups)])
    return digests[0] != digests[1]


def _digest(pixels: Tensor) -> bytes:
    return hashlib.sha256(pixels.cpu().numpy().tobytes()).digest()[:16]


def _targets(dataset: Any, indices: np.ndarray) -> np.ndarray | None:
    """torchvision's list of labels, which spares loading every image. It only sets the order."""
    if isinstance(dataset, Subset):
        return _targets(dataset.dataset, np.asarray(dataset.indices)[indices])
    targets = getattr(dataset, "targets", ())
    targets = np.asarray(targets.cpu() if isinstance(targets, Tensor) else targets)
    return targets[indices] if targets.ndim == 1 and len(targets) > indices.max() else None
