"""Data stored as NumPy arrays: a `.npz` file, or `.npy` files."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from lightning_freq.data.classes import encode_labels
from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import DamagedImage, from_levels
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.index import is_hidden
from lightning_freq.data.sources.splits import SplitSource, choose_splits
from lightning_freq.errors import InputError, quoted, warn

_MAX_CHANNELS = 4
# Standardised pixels stay below this, and pixels on a scale of 255 hardly ever do.
_LOWEST_PEAK_OF_255 = 16
_ROUNDING = 1e-3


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
    if images.dtype.kind not in "buif":
        raise InputError(f"{name} holds {images.dtype}: expected numbers.")
    if images.dtype in (np.uint8, np.uint16):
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


SUFFIXES = (".npz", ".npy")
_IMAGES = re.compile(r"(?:^|[_-])(?:x|images?|imgs|data)(?:[_-]|$)", re.I)
_LABELS = re.compile(r"(?:^|[_-])(?:y|labels?|targets?)(?:[_-]|$)", re.I)
_ALL = "images"
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class ArrayReader:
    """Reads the image whose id ends with its row, as in "train/17"."""

    levels: np.ndarray
    config: DataConfig

    def __call__(self, image: str) -> Image.Image:
        try:
            return from_levels(self._row(image), self.config.bit_depth, self.config.alpha)
        except ValueError as error:
            raise DamagedImage(f"{image} cannot be read: {error}.") from error

    def holds_rgb(self, size: int) -> bool:
        """Whether the images need no more than copying to be size×size in 8-bit RGB."""
        is_square = self.levels.shape[1:] in ((size, size), (size, size, 3))
        return is_square and self.levels.dtype == np.uint8

    def rgb(self, images: list[str]) -> np.ndarray:
        """N×3×S×S, where `holds_rgb`."""
        levels = self.levels[[int(image.rpartition("/")[2]) for image in images]]
        return levels[:, None].repeat(3, 1) if levels.ndim == 3 else levels.transpose(0, 3, 1, 2)

    def stored(self, image: str) -> bytes:
        return self._row(image).tobytes()

    def _row(self, image: str) -> np.ndarray:
        return self.levels[int(image.rpartition("/")[2])]


def array_images(
    split: str, images: np.ndarray, labels: np.ndarray, config: DataConfig, where: object
) -> ImageSet:
    name = f'the array of images for "{split}" in {where}'
    levels = _as_levels(channels_last(images, name), name)
    if levels.shape[3] in (2, 4) and config.alpha == "drop" and np.ptp(levels[..., -1]):
        warn(
            f"The last of the {levels.shape[3]} channels of {name} is taken as transparency, and "
            "dropped. Only grey and RGB images are read."
        )
    labels = class_labels(labels, len(levels), f'the array of labels for "{split}" in {where}')
    codes, classes = encode_labels(pa.array(labels).cast(pa.string()), config.first_label)
    ids = pa.array([f"{split}/{row}" for row in range(len(levels))])
    read = ArrayReader(levels[..., 0] if levels.shape[3] == 1 else levels, config)
    return ImageSet(ids, codes, classes, read, read.stored)


def array_files(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES)
    return sorted(file for file in files if not is_hidden(file.name))


class ArraySource(SplitSource):
    """Pairs arrays by their names: `x_train` with `y_train`, `val_images` with `val_labels`."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        self._path, self._config = path, config
        self._files = _find_arrays(path, config.labels)
        self._pairs = _pair_up(list(self._files), path)
        self._splits = choose_splits(list(self._pairs), config, path)

    def describe(self) -> str:
        return self._splits.describe(lambda split: f'array "{self._pairs[split][0]}"')

    def _load(self, split: str) -> ImageSet:
        images, labels = map(self._array, self._pairs[split])
        return array_images(split, images, labels, self._config, self._path)

    def _array(self, key: str) -> np.ndarray:
        with _opened(self._files[key]) as content:
            return np.asarray(content) if isinstance(content, np.ndarray) else content[key]


@contextmanager
def _opened(file: Path) -> Iterator[np.ndarray | np.lib.npyio.NpzFile]:
    try:
        content = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            yield content
        else:
            with content:
                yield content
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file} is damaged, or holds Python objects, which are not loaded since that can run "
            "code. Save arrays of numbers with numpy.savez or numpy.save."
        ) from error


def _find_arrays(path: Path, labels: str | None) -> dict[str, Path]:
    """The file that holds each array, by the array's name."""
    files = array_files(path) if path.is_dir() else [path]
    if len(files) == 1 and files[0].suffix.lower() == ".npz":
        with _opened(files[0]) as content:
            return dict.fromkeys(getattr(content, "files", ()), files[0])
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
        siblings = array_files(images.parent)
        found = [file for file in siblings if _split_of(file.stem, _LABELS) == (split or _ALL)]
    if file := next((f for f in found if f.suffix.lower() == ".npy" and f.is_file()), None):
        return file
    raise InputError(f"{images} needs labels. Give their .npy file as data.labels=FILE.")


def _split_of(key: str, kind: re.Pattern[str]) -> str | None:
    """What is left of a name without its word for images, or for labels."""
    rest, found = kind.subn("_", key, count=1)
    return rest.strip("_").lower() or _ALL if found else None


def _pair_up(keys: list[str], where: Path) -> dict[str, tuple[str, str]]:
    """The names of each split's images and labels."""
    if keys == ["arr_0", "arr_1"]:
        return {_ALL: ("arr_0", "arr_1")}
    labels = _by_split(keys, _LABELS, where)
    images = _by_split([key for key in keys if key not in labels.values()], _IMAGES, where)
    if not (pairs := {s: (key, labels[s]) for s, key in images.items() if s in labels}):
        raise InputError(
            f"{where} holds {quoted(keys, 20) or 'no arrays'}: expected images with their labels, "
            "named like x_train and y_train, train_images and train_labels, or images and labels."
        )
    if unlabelled := [key for split, key in images.items() if split not in labels]:
        warn(f"{where} has no labels for {quoted(unlabelled)}, which is left out.")
    return pairs


def _by_split(keys: list[str], kind: re.Pattern[str], where: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for key in keys:
        if (split := _split_of(key, kind)) and found.setdefault(split, key) != key:
            raise InputError(
                f'{where} holds both "{found[split]}" and "{key}", and it is unclear which to '
                "use. Remove or rename the other."
            )
    return found


def _as_levels(images: np.ndarray, name: str) -> np.ndarray:
    """As uint8 or uint16. A part at a time, since a float copy of all would not fit."""
    white = white_level(images, name)
    if images.dtype in (np.uint8, np.uint16):
        return images
    levels, moved = np.empty(images.shape, np.uint8), 0.0
    step = max(1, _VALUES_AT_ONCE // images[0].size)
    for start in range(0, len(images), step):
        exact = images[start : start + step].astype(np.float32) * (255 / white)
        levels[start : start + step] = rounded = exact.round()
        moved = max(moved, float(np.abs(exact - rounded).max()))
    if moved > 0.1:
        warn(f"Rounding to 8 bits moved {name} by up to {moved:.1f}/255, in every band.")
    return levels
