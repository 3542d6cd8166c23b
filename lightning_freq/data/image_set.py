"""A labelled set of images: the seeded ways to take a part of it, and its checksums."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from lightning_freq.data.decode import DamagedImage
from lightning_freq.errors import InputError, quoted

_ROWS_AT_ONCE = 1 << 16
_SAMPLES = 16


@dataclass(frozen=True)
class ImageSet:
    """Only flat arrays grow with the images, so forked workers share them without a copy."""

    ids: pa.Array
    """A name for each image that does not change when the data moves."""
    labels: np.ndarray
    """Each image's position in `classes`."""
    classes: tuple[str, ...]
    read: Callable[[str], Image.Image]
    """Decodes the image with this id to 8-bit RGB."""
    stored: Callable[[str], bytes] = str.encode
    """The image as it is stored. A generated one is known by its id alone."""
    is_validation: bool = False
    """Whether the data itself sets these images apart, so that no split was drawn."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "ImageSet":
        return replace(self, ids=self.ids.take(rows), labels=self.labels[rows])

    def relabel(self, outputs: Sequence[int], classes: Sequence[str]) -> "ImageSet":
        """The same images, with class i now at position `outputs[i]` of `classes`."""
        labels = np.asarray(outputs, dtype=np.int32)[self.labels]
        return replace(self, labels=labels, classes=tuple(classes))

    def subset(self, seed: int, limit: int | None = None) -> "ImageSet":
        """The images in an order of which every prefix is a seeded, class-balanced subset."""
        return self.take(subset_order(self.labels, self._lots(seed))[:limit])

    def split(self, val_fraction: float, seed: int) -> tuple["ImageSet", "ImageSet"]:
        """A seeded, stratified split that leaves each class on both sides."""
        counts = np.bincount(self.labels, minlength=len(self.classes))
        if single := [name for name, count in zip(self.classes, counts, strict=True) if count == 1]:
            raise InputError(
                f"the data has no validation split, and class {quoted(single)} has one image, too "
                "few to split. Add images, or give train and val folders."
            )
        held_out = np.clip(np.round(counts * val_fraction), 1, counts - 1)
        is_val = _rank_in_class(self.labels, self._lots(seed)) < held_out[self.labels]
        return self.take(np.flatnonzero(~is_val)), self.take(np.flatnonzero(is_val))

    def fingerprint(self) -> str:
        """Changes when an image is added, removed, renamed, reordered or relabelled."""
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        for ids in self._slices():
            digest.update("\0".join(ids.to_pylist()).encode())
        return f"{len(self):,} images ({digest.hexdigest()[:10]})"

    def checksums(self) -> list[int]:
        """Of a few evenly spaced files, to tell apart data sets that share all their names."""
        rows = np.linspace(0, len(self) - 1, _SAMPLES).astype(int)
        return [zlib.crc32(self.stored(name)) for name in self.ids.take(rows).to_pylist()]

    def _lots(self, seed: int) -> np.ndarray:
        """Drawn from the bare file name, so that every layout of the data gives one subset."""
        stems = (pc.replace_substring_regex(ids, r"^.*/|\.[^./]*$", "") for ids in self._slices())
        return np.concatenate([hash_keys(stem.to_pylist(), seed) for stem in stems])

    def _slices(self) -> Iterator[pa.Array]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield self.ids.slice(start, _ROWS_AT_ONCE)


class Source(Protocol):
    """A data set as it is stored. Data without a validation split is all in `train`."""

    def train(self) -> ImageSet | None: ...

    def val(self) -> ImageSet | None: ...

    def describe(self) -> str:
        """Which of its parts are taken as what."""


def hash_keys(names: Sequence[str], seed: int) -> np.ndarray:
    """A pseudo-random number for each name, which depends on that name and the seed alone."""
    return pd.util.hash_array(np.array(names, dtype=object), hash_key=f"{seed:016x}")


def subset_order(labels: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """One image of each class, then a second of each, and so on."""
    return np.lexsort((lots, _rank_in_class(labels, lots)))


def _rank_in_class(labels: np.ndarray, lots: np.ndarray) -> np.ndarray:
    order = np.lexsort((lots, labels))
    ordered = labels[order]
    rank = np.empty(len(labels), dtype=np.int64)
    rank[order] = np.arange(len(labels)) - np.searchsorted(ordered, ordered)
    return rank


_IMAGES = 32


def sample(images: ImageSet) -> Iterator[Image.Image]:
    """Evenly spaced images. A damaged one is left for the run to report."""
    rows = np.linspace(0, len(images) - 1, min(_IMAGES, len(images))).astype(int)
    for name in images.ids.take(rows).to_pylist():
        with suppress(DamagedImage):
            yield images.read(name)


MAX_FOLLOWED = 65_536
TRAINING_BYTES, MEASURED_BYTES = 1_000_000_000, 8_000_000_000
_SIZE_SAMPLES = 32
# Threads wait for a network file system together, and hashing lets go of the interpreter.
_THREADS, _IMAGES_A_TASK = 8, 256


def ids_to_checksum(images: ImageSet, budget: int) -> list[str]:
    """The ids whose content is checked at each start: all, or as many as `budget` bytes hold."""
    sizes = [len(images.stored(name)) for name in _evenly(images, _SIZE_SAMPLES)]
    return _evenly(images, min(MAX_FOLLOWED, budget * len(sizes) // max(1, sum(sizes))))


def checksums(images: ImageSet, ids: Sequence[str]) -> np.ndarray:
    def of_part(start: int) -> bytes:
        part = ids[start : start + _IMAGES_A_TASK]
        return b"".join(hashlib.sha256(images.stored(name)).digest()[:8] for name in part)

    with ThreadPoolExecutor(_THREADS) as pool:
        digests = b"".join(pool.map(of_part, range(0, len(ids), _IMAGES_A_TASK)))
    return np.frombuffer(digests, "<i8")


def _evenly(images: ImageSet, count: int) -> list[str]:
    rows = np.linspace(0, len(images) - 1, max(1, min(count, len(images)))).round().astype(int)
    return list(images.ids.take(rows).to_pylist())
