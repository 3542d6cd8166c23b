"""Data stored as NumPy arrays: a `.npz` file, or `.npy` files."""

import errno
import re
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Literal, Self

import numpy as np
import pyarrow as pa

from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import DamagedImage, Header, Picture, from_values, split_alpha
from lightning_freq.data.image_set import ImageReader, ImageSet, Survey, is_transparent
from lightning_freq.data.sources.index import is_hidden, subfolders
from lightning_freq.data.sources.splits import Source, choose_splits
from lightning_freq.errors import InputError, quoted

_SUFFIXES = (".npz", ".npy")
_IMAGES = re.compile(r"(?:^|[_-])(?:x|images?|imgs|data)(?:[_-]|$)", re.I)
_LABELS = re.compile(r"(?:^|[_-])(?:y|labels?|targets?)(?:[_-]|$)", re.I)
_ALL = "images"
_MAX_CHANNELS = 4
# Standardised pixels stay below this, and pixels on a scale of 255 hardly ever do.
_LOWEST_PEAK_OF_255 = 16
_ROUNDING = 1e-3
# What float32 adds to a level of up to 255.
_FLOAT_ERROR = 4e-5


def channels_last(images: np.ndarray, name: str) -> np.ndarray:
    """An N×H×W×C view of N×H×W, N×H×W×C or N×C×H×W images."""
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[1] <= _MAX_CHANNELS < images.shape[3]:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or not images.size or images.shape[3] > _MAX_CHANNELS:
        raise InputError(
            f"{name} has shape {images.shape}: expected images as N×H×W, N×H×W×C or N×C×H×W, "
            "grey or in colour."
        )
    return images


def white_level(images: np.ndarray, name: str) -> int:
    """The value that stands for white: 1, 255 or 65,535."""
    if images.dtype.kind == "u" and images.itemsize <= 2:
        return int(np.iinfo(images.dtype).max)
    low, high = float(images.min()), float(images.max())
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 1
    if low >= 0 and high <= 255 and (images.dtype.kind != "f" or high >= _LOWEST_PEAK_OF_255):
        return 255
    raise InputError(
        f"{name} holds values from {low:.4g} to {high:.4g}: expected pixels from 0 to 1, from 0 to "
        "255, or as uint16. If they are normalised, undo that, and give the mean and deviation "
        "with the model."
    )


def class_labels(labels: np.ndarray, count: int, name: str) -> np.ndarray:
    """A whole number or a name for each of `count` images, from N, N×1 or one-hot labels."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all():
        if (labels.sum(1) != 1).any():
            raise InputError(f"{name} gives some images several labels or none: expected one each.")
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise InputError(
            f"{name} has shape {labels.shape}: expected one label for each of {count:,} images."
        )
    if labels.dtype.kind in "SU":
        return labels.astype(str)
    if labels.dtype.kind not in "buif" or not ((labels >= 0) & (labels == labels // 1)).all():
        raise InputError(f"{name} holds labels that are neither names nor whole numbers from 0.")
    return labels.astype(np.int64)


@dataclass(frozen=True)
class ArrayReader(ImageReader):
    """Reads the image whose id ends with its row, as in "train/17"."""

    images: np.ndarray
    """N×H×W×C, usually mapped from the disk."""
    name: str
    config: DataConfig

    def read(self, image: str) -> Picture:
        values = self._values(image)
        try:
            return from_values(values, self.config)
        except ValueError as error:
            raise DamagedImage(f"{image} cannot be read: {error}.") from error

    def stored(self, image: str) -> bytes:
        return self._values(image).tobytes()

    def header(self, image: str) -> Header:
        return Header((self.images.shape[2], self.images.shape[1]))

    def survey(self, ids: Sequence[str], *, complete: bool = False) -> Survey:
        colours, alpha = split_alpha(self.images)
        transparent, peak = None, None
        if self._white == 0xFFFF and self.config.bit_depth is None:
            peak = int(colours.max())
        if alpha is not None and self.config.alpha is None and is_transparent(alpha):
            transparent = str(ids[int(alpha.min((1, 2, 3)).argmin())])
        return Survey(frozenset([self.header("").size]), transparent, peak)

    def holds_rgb(self, size: int) -> bool:
        """Whether the images need no more than copying to be size×size in 8-bit RGB."""
        is_square = self.images.shape[1:] in ((size, size, 1), (size, size, 3))
        return is_square and self.images.dtype == np.uint8

    def rgb(self, images: list[str]) -> np.ndarray:
        """N×3×S×S, where `holds_rgb`."""
        levels = self.images[list(map(_row_of, images))].transpose(0, 3, 1, 2)
        return levels.repeat(3, 1) if levels.shape[1] == 1 else levels

    @cached_property
    def _white(self) -> int:
        return white_level(self.images, self.name)

    def _values(self, image: str) -> np.ndarray:
        """uint8 where that loses nothing, and otherwise uint16, or float32 in [0, 1]."""
        row = self.images[_row_of(image)]
        if self._white == 0xFFFF:
            return row.astype(np.uint16)
        if row.dtype == np.uint8:
            return row
        exact = row.astype(np.float32) * (255 / self._white)
        levels = exact.round()
        if self.config.quantise or np.abs(exact - levels).max() < _FLOAT_ERROR:
            return levels.astype(np.uint8)
        return (row.astype(np.float32) / self._white).clip(0, 1)


def _row_of(image: str) -> int:
    return int(image.rpartition("/")[2])


def array_images(
    split: str,
    images: np.ndarray,
    labels: np.ndarray,
    config: DataConfig,
    where: object,
    stored_order: Sequence[str] = (),
) -> ImageSet:
    name = f'the array of images for "{split}" in {where}'
    if images.dtype.kind not in "buif":
        raise InputError(f"{name} holds {images.dtype}: expected numbers.")
    reader = ArrayReader(channels_last(images, name), name, config)
    labels = class_labels(labels, len(images), f'the array of labels for "{split}" in {where}')
    ids = pa.array([f"{split}/{row}" for row in range(len(images))])
    names = pa.array(labels).cast(pa.string())
    return ImageSet.of(ids, names, reader, config, stored_order=stored_order)


class ArraySource(Source):
    """Pairs arrays by their names: `x_train` with `y_train`, `val_images` with `val_labels`."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        self._path, self._config = path, config
        self._files = _find_arrays(path, config.labels)
        self._pairs, unlabelled = _pair_up(list(self._files), path)
        splits = choose_splits(list(self._pairs), config, path)
        self.splits = replace(splits, unused=[*splits.unused, *unlabelled])

    @classmethod
    def open(cls, path: Path, config: DataConfig) -> Self | None:
        if path.is_dir():
            # Folders of images go before arrays that lie beside them.
            is_arrays = config.labels is None and not subfolders(path) and bool(_array_files(path))
        else:
            is_arrays = path.is_file() and path.suffix.lower() in _SUFFIXES
        return cls(path, config) if is_arrays else None

    def describe(self) -> str:
        return self.splits.describe(lambda split: f'array "{self._pairs[split][0]}"')

    def load(self, split: str) -> ImageSet:
        images, labels = (_mapped(self._files[key], key) for key in self._pairs[split])
        return array_images(split, images, labels, self._config, self._path)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = " Raise the limit on virtual memory." if error.errno == errno.ENOMEM else ""
        raise InputError(f"{file} cannot be read: {error.strerror or error}.{hint}") from error
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file} is damaged, or holds Python objects, which are not loaded since that can run "
            "code. Save arrays of numbers with numpy.savez or numpy.save."
        ) from error


def _mapped(file: Path, key: str) -> np.ndarray:
    """An array that is read from the disk as needed. NumPy itself maps only `.npy` files."""
    with _reading(file), file.open("rb") as stream:
        if file.suffix.lower() == ".npy":
            return _map_from(stream, 0)
        with zipfile.ZipFile(stream) as archive:
            member = archive.getinfo(f"{key}.npy")
            if member.compress_type == zipfile.ZIP_STORED:
                # A member's header has 30 bytes, and ends with the lengths of two further fields.
                stream.seek(member.header_offset + 26)
                fields = sum(struct.unpack("<HH", stream.read(4)))
                return _map_from(stream, member.header_offset + 30 + fields)
            with archive.open(member) as packed, TemporaryFile() as unpacked:
                shutil.copyfileobj(packed, unpacked)
                return _map_from(unpacked, 0)


def _map_from(stream: IO[bytes], start: int) -> np.ndarray:
    stream.seek(start)
    npy = np.lib.format
    is_first = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError
    order: Literal["F", "C"] = "F" if is_fortran else "C"
    return np.asarray(np.memmap(stream, dtype, "r", stream.tell(), shape, order))


def _array_files(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES)
    return sorted(file for file in files if not is_hidden(file.name))


def _find_arrays(path: Path, labels: str | None) -> dict[str, Path]:
    """The file that holds each array, by the array's name."""
    files = _array_files(path) if path.is_dir() else [path]
    if len(files) == 1 and files[0].suffix.lower() == ".npz":
        with _reading(files[0]), zipfile.ZipFile(files[0]) as archive:
            return {name.removesuffix(".npy"): files[0] for name in archive.namelist()}
    if any(file.suffix.lower() == ".npz" for file in files):
        raise InputError(f"{path} holds {quoted([f.name for f in files])}. Give one as data.path.")
    if path.is_dir():
        return {file.stem: file for file in files}
    return {_ALL: path, "labels": _labels_beside(path, labels)}


def _labels_beside(images: Path, given: str | None) -> Path:
    if given is not None:
        found = [Path(given).expanduser(), images.parent / given]
    else:
        split = _split_of(images.stem, _IMAGES)
        siblings = _array_files(images.parent)
        found = [file for file in siblings if _split_of(file.stem, _LABELS) == (split or _ALL)]
    if file := next((f for f in found if f.suffix.lower() == ".npy" and f.is_file()), None):
        return file
    raise InputError(f"{images} needs labels. Give their .npy file as data.labels=FILE.")


def _split_of(key: str, kind: re.Pattern[str]) -> str | None:
    """What is left of a name without its word for images, or for labels."""
    rest, found = kind.subn("_", key, count=1)
    return rest.strip("_").lower() or _ALL if found else None


def _pair_up(keys: list[str], where: Path) -> tuple[dict[str, tuple[str, str]], list[str]]:
    """The names of each split's images and labels, and those of the images without labels."""
    if keys == ["arr_0", "arr_1"]:
        return {_ALL: ("arr_0", "arr_1")}, []
    labels = _by_split(keys, _LABELS, where)
    images = _by_split([key for key in keys if key not in labels.values()], _IMAGES, where)
    if not (pairs := {s: (key, labels[s]) for s, key in images.items() if s in labels}):
        raise InputError(
            f"{where} holds {quoted(keys, 20) or 'no arrays'}: expected images with their labels, "
            "named like x_train and y_train, train_images and train_labels, or images and labels."
        )
    return pairs, [key for split, key in images.items() if split not in labels]


def _by_split(keys: list[str], kind: re.Pattern[str], where: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for key in keys:
        if (split := _split_of(key, kind)) and found.setdefault(split, key) != key:
            raise InputError(
                f'{where} holds both "{found[split]}" and "{key}", and it is unclear which to '
                "use. Remove or rename the other."
            )
    return found
