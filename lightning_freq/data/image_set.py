"""A labelled set of images: its reader, the seeded ways to take a part, and its checksums."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.data.classes import Naming, encode_labels
from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import (
    DamagedImage,
    File,
    Header,
    Picture,
    decode,
    read_header,
    read_levels,
    size_of,
    split_alpha,
)
from lightning_freq.errors import InputError, quoted

T = TypeVar("T")

TOP_OF_14_BITS = 2**14 - 1
_SURVEYED_FILES, _SURVEYED_PIXELS = 20_000, 500_000_000
# Threads wait for a network file system together.
_THREADS, _IMAGES_A_TASK = 8, 256
MAX_CHECKSUMS = 65_536
TRAINING_BYTES, MEASURED_BYTES = 1_000_000_000, 8_000_000_000
_ROWS_AT_ONCE = 1 << 16
_SAMPLES = 32


class Survey(NamedTuple):
    """The facts about a split's images that decide how they are read and cropped."""

    sizes: frozenset[tuple[int, int]]
    """Each width and height that occurs."""
    transparent: str | None = None
    """The id of an image that would lose something with its alpha."""
    peak: int | None = None
    """The highest value in the 16-bit images. The search ends at one that needs over 14 bits."""


class ImageReader(ABC):
    """Reads an image by its id. Only `read` is needed, and the rest can make a source faster."""

    @abstractmethod
    def read(self, image: str) -> Picture:
        """The picture, or `DamagedImage`."""

    def stored(self, image: str) -> bytes:
        """The bytes from which the image's checksum is taken."""
        return self.read(image).tobytes()

    def header(self, image: str) -> Header:
        return Header(size_of(self.read(image)))

    def headers(self, ids: Sequence[str]) -> dict[str, Header]:
        """Of the images that can be opened. A damaged one is left for the run to report."""

        def header(image: str) -> Header | None:
            with suppress(DamagedImage):
                return self.header(image)
            return None

        found = zip(ids, in_threads(header, ids), strict=True)
        return {image: header for image, header in found if header}

    def survey(self, ids: Sequence[str], *, complete: bool = False) -> Survey:
        """Look at the images. Of a very large split, only a random part, unless `complete`."""
        headers = self.headers(_shuffled(ids, complete))
        return Survey(frozenset(header.size for header in headers.values()))


@dataclass(frozen=True)
class EncodedReader(ImageReader):
    """For images in a file format, such as JPEG or PNG."""

    config: DataConfig

    @abstractmethod
    def open(self, image: str) -> tuple[File, object]:
        """The image's file, and what messages call it."""

    def read(self, image: str) -> Picture:
        return decode(*self.open(image), self.config)

    def header(self, image: str) -> Header:
        return read_header(*self.open(image))

    def survey(self, ids: Sequence[str], *, complete: bool = False) -> Survey:
        """Decodes only the files whose headers raise a question that the settings leave open."""
        headers = self.headers(_shuffled(ids, complete))
        transparent, peak, pixels = None, None, 0
        seeks_alpha, seeks_depth = self.config.alpha is None, self.config.bit_depth is None
        for image, header in headers.items():
            if not ((seeks_alpha and header.has_alpha) or (seeks_depth and header.has_16_bits)):
                continue
            if pixels > _SURVEYED_PIXELS and not complete:
                break
            pixels += header.size[0] * header.size[1]
            with suppress(DamagedImage):
                colours, alpha = split_alpha(read_levels(*self.open(image)))
                if seeks_alpha and alpha is not None and is_transparent(alpha):
                    transparent, seeks_alpha = image, False
                if seeks_depth and header.has_16_bits:
                    peak = max(peak or 0, int(colours.max()))
                    seeks_depth = peak <= TOP_OF_14_BITS
        return Survey(frozenset(header.size for header in headers.values()), transparent, peak)


@dataclass(frozen=True)
class FileReader(EncodedReader):
    """An image's id is its path under `root`."""

    root: Path

    def open(self, image: str) -> tuple[File, object]:
        return self.root / image, self.root / image

    def stored(self, image: str) -> bytes:
        try:
            return (self.root / image).read_bytes()
        except OSError:
            return b""  # Reading it for the run reports the damage.


def is_transparent(alpha: np.ndarray) -> bool:
    """Whether an alpha channel hides some pixels more than others, or hides them all."""
    return bool(alpha.min() < alpha.max() or alpha.max() == 0)


def in_threads(function: Callable[[str], T], ids: Sequence[str]) -> list[T]:
    def of_part(start: int) -> list[T]:
        return [function(image) for image in ids[start : start + _IMAGES_A_TASK]]

    with ThreadPoolExecutor(_THREADS) as pool:
        parts = pool.map(of_part, range(0, len(ids), _IMAGES_A_TASK))
        return [result for part in parts for result in part]


def _shuffled(ids: Sequence[str], complete: bool) -> list[str]:
    rows = np.random.default_rng(0).permutation(len(ids))
    return [str(ids[row]) for row in rows[: None if complete else _SURVEYED_FILES].tolist()]


@dataclass(frozen=True)
class _WholeSplit:
    """Every part of a split shares one survey, so that a subset is read and cropped like all."""

    ids: pa.Array
    reader: ImageReader

    @cached_property
    def survey(self) -> Survey:
        return self.reader.survey(self.ids)


@dataclass(frozen=True)
class ImageSet:
    """Only flat arrays grow with the images, so forked workers share them without a copy."""

    ids: pa.Array
    """A name for each image that does not change when the data moves."""
    labels: np.ndarray
    """Each image's position in `classes`."""
    classes: tuple[str, ...]
    naming: Naming
    whole: _WholeSplit
    balanced: bool = False
    """Whether a subset has as many images of each class, and not the classes' proportions."""
    is_validation: bool = False
    """Whether the data itself sets these images apart, so that no split was drawn."""

    @classmethod
    def of(
        cls,
        ids: pa.Array,
        labels: pa.Array,
        reader: ImageReader,
        config: DataConfig,
        *,
        stored_order: Sequence[str] = (),
        in_folders: bool = False,
    ) -> Self:
        """A split, from each image's id and the name of its class. See `Naming` for the rest."""
        codes, classes, written = encode_labels(labels, config.first_label)
        naming = Naming(written, tuple(stored_order), in_folders)
        whole = _WholeSplit(ids, reader)
        return cls(ids, codes, classes, naming, whole, config.subsets == "balanced")

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def reader(self) -> ImageReader:
        return self.whole.reader

    @property
    def survey(self) -> Survey:
        """Of the whole split that these images were taken from."""
        return self.whole.survey

    def read(self, image: str) -> Picture:
        return self.reader.read(image)

    def stored(self, image: str) -> bytes:
        return self.reader.stored(image)

    def sample(self) -> list[str]:
        """The ids of a few evenly spaced images of the whole split."""
        ids = self.whole.ids
        rows = np.linspace(0, len(ids) - 1, min(_SAMPLES, len(ids))).astype(int)
        return list(ids.take(rows).to_pylist())

    def take(self, rows: np.ndarray) -> "ImageSet":
        return replace(self, ids=self.ids.take(rows), labels=self.labels[rows])

    def relabel(self, outputs: Sequence[int], classes: Sequence[str]) -> "ImageSet":
        """The same images, with class i now at position `outputs[i]` of `classes`."""
        labels = np.asarray(outputs, dtype=np.int32)[self.labels]
        return replace(self, labels=labels, classes=tuple(classes), naming=Naming(tuple(classes)))

    def subset(self, seed: int, limit: int | None = None) -> "ImageSet":
        """The images in an order of which every prefix is a fair, seeded subset."""
        order = subset_order(self.labels, self._keys(seed), balanced=self.balanced)
        return self.take(order[:limit])

    def lone_classes(self) -> list[str]:
        """The classes that have one image, and so cannot be split."""
        return [self.classes[label] for label in np.flatnonzero(np.bincount(self.labels) == 1)]

    def split(self, val_fraction: float, seed: int) -> tuple["ImageSet", "ImageSet"]:
        """A seeded, stratified split that leaves each class on both sides."""
        counts = np.bincount(self.labels, minlength=len(self.classes))
        if single := self.lone_classes():
            raise InputError(
                f"the data has no validation split, and class {quoted(single)} has one image, too "
                "few to split. Add images, or give train and val folders."
            )
        held_out = np.clip(np.round(counts * val_fraction), 1, counts - 1)
        is_val = _rank_in_group(self.labels, self._keys(seed)) < held_out[self.labels]
        return self.take(np.flatnonzero(~is_val)), self.take(np.flatnonzero(is_val))

    def fingerprint(self) -> str:
        """Changes when an image is added, removed, renamed, reordered or relabelled."""
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        for ids in self._slices():
            digest.update("\0".join(ids.to_pylist()).encode())
        return f"{len(self):,} images ({digest.hexdigest()[:10]})"

    def _keys(self, seed: int) -> np.ndarray:
        """Drawn from the bare file name, so that every layout of the data gives one subset."""
        stems = (pc.replace_substring_regex(ids, r"^.*/|\.[^./]*$", "") for ids in self._slices())
        return np.concatenate([hash_keys(stem.to_pylist(), seed) for stem in stems])

    def _slices(self) -> Iterator[pa.Array]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield self.ids.slice(start, _ROWS_AT_ONCE)


def hash_keys(names: Sequence[str], seed: int) -> np.ndarray:
    """A pseudo-random number for each name, which depends on that name and the seed alone."""
    return pd.util.hash_array(np.array(names, dtype=object), hash_key=f"{seed:016x}")


def subset_order(labels: np.ndarray, keys: np.ndarray, *, balanced: bool = False) -> np.ndarray:
    """An order in which every prefix has the classes' proportions. `keys` are pseudo-random.

    The image of rank r in a class of n stands at (r + u) / n, so each class is spread evenly. The
    offsets u cover (0, 1) evenly among the classes of one size, and among the sizes. A long tail
    of small classes therefore has its share of a short prefix too.

    With `balanced`, it is one image of each class, then a second of each, and so on. For classes
    of one size the two orders are the same.
    """
    rank = _rank_in_group(labels, keys)
    if balanced:
        return np.lexsort((keys, rank))
    _, label, counts = np.unique(labels, return_inverse=True, return_counts=True)
    sizes, size_of_class, peers = np.unique(counts, return_inverse=True, return_counts=True)
    group = size_of_class[label]
    place = _rank_in_group(group * len(labels) + rank, keys)
    # The low bits of the keys play no part in the ranks, so they can shuffle the sizes.
    draws = np.bincount(group, keys % 1024) % 1024
    shift = (draws.argsort(kind="stable").argsort() + 0.5) / len(sizes)
    offset = (place + shift[group]) / peers[group]
    return np.lexsort((keys, (rank + offset) / sizes[group]))


def _rank_in_group(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    order = np.lexsort((keys, groups))
    ordered = groups[order]
    rank = np.empty(len(groups), dtype=np.int64)
    rank[order] = np.arange(len(groups)) - np.searchsorted(ordered, ordered)
    return rank


def ids_to_checksum(images: ImageSet, budget: int) -> list[str]:
    """The ids whose content is checked at each start: all, or as many as `budget` bytes hold."""
    sizes = [len(images.stored(name)) for name in _evenly(images, _SAMPLES)]
    return _evenly(images, min(MAX_CHECKSUMS, budget * len(sizes) // max(1, sum(sizes))))


def checksums(images: ImageSet, ids: Sequence[str]) -> np.ndarray:
    digests = in_threads(lambda name: hashlib.sha256(images.stored(name)).digest()[:8], ids)
    return np.frombuffer(b"".join(digests), "<i8")


def _evenly(images: ImageSet, count: int) -> list[str]:
    rows = np.linspace(0, len(images) - 1, max(1, min(count, len(images)))).round().astype(int)
    return list(images.ids.take(rows).to_pylist())
