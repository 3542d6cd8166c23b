"""From an image set to batches: workers decode and crop, and the device makes pixels.

The training order and the crops are functions of seed, epoch and index, whatever the number of
processes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from lightning_freq.data.decode import DamagedImage
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.arrays import ArrayReader
from lightning_freq.data.transforms import CenterCrop, Crop, PadCrop

Key = int | tuple[int, int]
_REPLACEMENT_TRIES = 100
_MAX_RESIDENT_BYTES = 2**30
_DRAWS = 4
"""Those of an image under `PadCrop`: two for its place, one for its flip and one for its band."""


class Loaded(NamedTuple):
    """One image or, once collated, a batch of them."""

    pixels: Tensor
    """uint8 or, where the data is finer than that, float32 in [0, 1]."""
    labels: Any
    ids: Any
    damage: Any
    """Why the image could not be read, or "". Raised in a worker, it would gain a traceback."""
    band_draw: Any
    """A uniform draw that picks the image's random band."""


@dataclass(frozen=True)
class CroppedImages(Dataset[Loaded]):
    """Indexed by position, or by (epoch, position) for training."""

    images: ImageSet
    crop: Crop
    size: int
    seed: int = 0
    skip_damaged: bool = False

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, key: Key) -> Loaded:
        return self._item(key, *self._index_and_generator(key))

    def __getitems__(self, keys: Sequence[Key]) -> list[Loaded]:
        """The same as one by one. Images in an array skip Pillow, which is most of the cost."""
        reader, crop = self.images.reader, self.crop
        is_whole = isinstance(crop, CenterCrop) and crop.crop_pct == 1
        is_in_memory = isinstance(reader, ArrayReader) and reader.holds_rgb(self.size)
        # Seeding is several times as fast in one go as between images, which empty the CPU's cache.
        indices, generators = zip(*map(self._index_and_generator, keys), strict=True)
        if not (is_in_memory and (is_whole or isinstance(crop, PadCrop))):
            return _of_one_type(list(map(self._item, keys, indices, generators)))
        images = self.images.take(np.array(indices))
        ids = images.ids.to_pylist()
        levels = cast(ArrayReader, reader).rgb(ids)
        pixels = (
            crop.each(levels, generators) if isinstance(crop, PadCrop) else torch.tensor(levels)
        )
        rows = zip(pixels.contiguous(), images.labels.tolist(), ids, generators, strict=True)
        return [Loaded(image, label, name, "", rng.random()) for image, label, name, rng in rows]

    def _index_and_generator(self, key: Key) -> tuple[int, np.random.Generator]:
        epoch, index = key if isinstance(key, tuple) else (0, key)
        if not isinstance(self.crop, PadCrop):
            return index, np.random.default_rng((self.seed, epoch, index, 1))
        stream = _stream_of(self.seed, epoch).advance(_DRAWS * int(index))
        return index, np.random.Generator(stream)

    def _item(self, key: Key, index: int, generator: np.random.Generator) -> Loaded:
        loaded = self._load(index, generator)
        if loaded.damage and self.skip_damaged and isinstance(key, tuple):
            # A training batch must stay full, so another image stands in.
            for other in generator.integers(len(self), size=_REPLACEMENT_TRIES):
                if not (stand_in := self._load(int(other), generator)).damage:
                    return stand_in._replace(damage=loaded.damage)
            raise DamagedImage(f"nearly every training image is damaged. {loaded.damage}")
        return loaded

    def _load(self, index: int, generator: np.random.Generator) -> Loaded:
        name, label = self.images.ids[index].as_py(), int(self.images.labels[index])
        try:
            pixels, damage = self.crop(self.images.read(name), generator), ""
        except DamagedImage as error:
            pixels, damage = torch.zeros(3, self.size, self.size, dtype=torch.uint8), str(error)
        return Loaded(pixels.contiguous(), label, name, damage, generator.random())


class ResidentImages(Dataset[Loaded]):
    """A small array of training images, kept padded on the device and cropped in whole batches.

    It gives the same pixels as the `CroppedImages` that it is made from.
    """

    def __init__(self, source: CroppedImages, device: torch.device) -> None:
        self._source, self._crop = source, cast(PadCrop, source.crop)
        self._ids = np.array(source.images.ids.to_pylist(), object)
        self._labels = torch.tensor(source.images.labels, dtype=torch.int64)
        levels = cast(ArrayReader, source.images.reader).rgb(self._ids.tolist())
        padded = torch.from_numpy(self._crop.padded(levels)).contiguous().to(device)
        self._windows = padded.unfold(2, source.size, 1).unfold(3, source.size, 1)
        self._epoch, self._draws = -1, np.empty(0)

    @staticmethod
    def can_hold(source: CroppedImages) -> bool:
        reader, crop = source.images.reader, source.crop
        if not (isinstance(crop, PadCrop) and isinstance(reader, ArrayReader)):
            return False
        size = len(source) * 3 * (source.size + 2 * crop.margin) ** 2
        return reader.holds_rgb(source.size) and size <= _MAX_RESIDENT_BYTES

    def __len__(self) -> int:
        return len(self._source)

    def __getitems__(self, keys: Sequence[tuple[int, int]]) -> Loaded:
        """A batch that is collated already."""
        epoch, rows = keys[0][0], np.array([index for _, index in keys])
        if epoch != self._epoch:
            generator = np.random.Generator(_stream_of(self._source.seed, epoch))
            self._epoch, self._draws = epoch, generator.random((len(self), _DRAWS))
        across, down, flip, band = self._draws[rows].T
        places = self._windows.shape[2]
        mirrored = np.flatnonzero((flip < 0.5) & self._crop.flip)
        image, top, left, mirrored_rows = (
            torch.from_numpy(values.astype(np.int64)).to(self._windows.device, non_blocking=True)
            for values in (rows, down * places, across * places, mirrored)
        )
        pixels = self._windows[image, :, top, left]
        pixels.index_copy_(0, mirrored_rows, pixels.index_select(0, mirrored_rows).flip(3))
        ids, damage = self._ids[rows].tolist(), [""] * len(rows)
        return Loaded(pixels, self._labels[rows], ids, damage, torch.tensor(band))


def _stream_of(seed: int, epoch: int) -> np.random.PCG64:
    """One stream for an epoch, in which each image has its place, so that all can draw at once."""
    return np.random.PCG64((seed, epoch, 0, 2))


def _of_one_type(batch: list[Loaded]) -> list[Loaded]:
    """Stacking uint8 with floats would leave its levels on a scale of 255."""
    if len({one.pixels.dtype for one in batch}) < 2:
        return batch
    return [one._replace(pixels=to_pixels(one.pixels)) for one in batch]


def refuse_damage(damage: Sequence[str]) -> None:
    if found := next(filter(None, damage), None):
        raise DamagedImage(
            f"{found} Replace the file and repeat the command (or `lightning-freq resume FOLDER`), "
            "or add data.skip_damaged=true."
        )


def to_pixels(levels: Tensor) -> Tensor:
    """float32 in [0, 1], from uint8 or from floats that are pixels already."""
    return levels if levels.is_floating_point() else levels.float().div_(255)


class EpochSampler(DistributedSampler[tuple[int, int]]):
    """Yields (epoch, index) for one process's share of each global batch.

    It is a DistributedSampler only so that Lightning does not wrap it in another. `start` is
    the (epoch, step within it) to resume at. It comes at construction because Lightning starts
    the workers before it first calls `set_epoch`. The length stays that of a whole epoch, since
    Lightning reads it once.
    """

    def __init__(
        self,
        images: int,
        batch_size: int,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        start: tuple[int, int] = (0, 0),
    ) -> None:
        self.images, self.batch_size, self.seed = images, batch_size, seed
        self.rank, self.num_replicas = rank, world_size
        self.start = start
        self.epoch = start[0]

    def __len__(self) -> int:
        return self.images // self.batch_size * self.batch_size // self.num_replicas

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch = self.epoch
        order = _order(self.images, self.seed, epoch)
        first = self.start[1] * self.batch_size if epoch == self.start[0] else 0
        share = order[first + self.rank : len(self) * self.num_replicas : self.num_replicas]
        return ((epoch, int(index)) for index in share)


def visited(images: int, batch_size: int, seed: int, steps: int) -> np.ndarray:
    """Whether each image is in one of a run's first steps."""
    seen, steps_per_epoch = np.zeros(images, bool), images // batch_size
    for epoch, first in enumerate(range(0, steps, steps_per_epoch)):
        seen[_order(images, seed, epoch)[: min(steps - first, steps_per_epoch) * batch_size]] = True
    return seen


def _order(images: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch)).permutation(images)
