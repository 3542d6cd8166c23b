"""The adapter for a user's loader: each image that it gives, once, over all processes.

With several processes, every one of them must call `survey`.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, Subset, default_collate

from lightning_freq.data.batches import CroppedImages
from lightning_freq.data.evaluation_images import EvaluationBatch, EvaluationImages
from lightning_freq.data.external.batches import collate_samples
from lightning_freq.data.image_set import balanced_order, draw_lots
from lightning_freq.data.loader_images import LoaderImages, Reader, Slot
from lightning_freq.data.loader_passes import Groups, drawn_groups, seeded
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError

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
    doubts: Sequence[str] = ()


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
    order = balanced_order(labels, draw_lots(list(map(str, indices)), seed))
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
    order = balanced_order(np.array(labels), draw_lots(ids, seed))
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
