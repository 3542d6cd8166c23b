"""Readers give a source's images by their ids, and survey them before a run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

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

T = TypeVar("T")

TOP_OF_14_BITS = 2**14 - 1
_SURVEYED_FILES, _SURVEYED_PIXELS = 20_000, 500_000_000
# Threads wait for a network file system together.
_THREADS, _IMAGES_A_TASK = 8, 256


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
