"""Stored sets of corrupted images, in the layouts of CIFAR-10-C and of ImageNet-C."""

import hashlib
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_freq.errors import InputError, quoted
from lightning_freq.evaluation.corruptions.base import Corruption
from lightning_freq.evaluation.perturbations import PerturbationInput
from lightning_freq.results.corruptions import SEVERITIES

_LABELS = "labels.npy"
_IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png")
_THREADS = 8
# ImageNet-C has 95 folders of 50,000 files, so only this many of each are read for its identity.
_FILES_TO_HASH = 256


class StoredSet(ABC):
    """Each clean image has a row, under which every corruption and severity has its copy."""

    def __init__(self, folder: Path, paths: Mapping[str, Path]) -> None:
        self.folder, self.paths = folder, paths

    @property
    @abstractmethod
    def labels(self) -> Sequence[Any]:
        """Each row's class, as a number or as the name of a folder."""

    @abstractmethod
    def read(self, name: str, severity: int, rows: Sequence[int]) -> np.ndarray:
        """N×H×W×C in uint8."""

    @abstractmethod
    def require(self, name: str, rows: Sequence[int]) -> None:
        """Refuse a corruption that lacks one of these rows at some severity."""

    @abstractmethod
    def _content(self, name: str) -> Iterator[bytes]:
        """What a corruption is known by, in pieces."""

    def fingerprint(self, names: Sequence[str]) -> str:
        def digest(name: str) -> bytes:
            self.require(name, ())
            hashed = hashlib.sha256(name.encode())
            for piece in self._content(name):
                hashed.update(piece)
            return hashed.digest()

        with ThreadPoolExecutor(_THREADS) as pool:
            digests = b"".join(pool.map(digest, names))
        return hashlib.sha256(digests + repr(self.labels).encode()).hexdigest()[:10]

    def refusal(self, cause: str) -> InputError:
        return InputError(f"eval.corruptions={self.folder}: {cause}")


class ArraySet(StoredSet):
    """`NAME.npy` holds all images five times over, by rising severity, beside `labels.npy`."""

    @cached_property
    def labels(self) -> list[int]:
        labels = self._mapped(self.folder / _LABELS)
        if labels.ndim != 1 or labels.dtype.kind not in "ui" or not len(labels):
            raise self.refusal(f"{_LABELS} has {labels.dtype} of shape {labels.shape}, not labels.")
        count = len(labels) // len(SEVERITIES)
        if not np.array_equal(np.tile(labels[:count], len(SEVERITIES)), labels):
            raise self.refusal(
                f"the {len(labels):,} labels of {_LABELS} are not one list five times over. Each "
                "file must hold all images at severity 1, then all at severity 2, and so on."
            )
        return list(labels[:count].tolist())

    def read(self, name: str, severity: int, rows: Sequence[int]) -> np.ndarray:
        # Mapped anew each time, so that what was read does not stay in the process's memory.
        levels = self._mapped(self.paths[name])[np.add(rows, (severity - 1) * len(self.labels))]
        return levels[..., None] if levels.ndim == 3 else levels

    def require(self, name: str, rows: Sequence[int]) -> None:
        images, count = self._mapped(self.paths[name]), len(SEVERITIES) * len(self.labels)
        is_image = images.ndim >= 3 and images.shape[3:] in ((), (1,), (3,))
        if not is_image or images.dtype != np.uint8 or len(images) != count:
            raise self.refusal(
                f"{self.paths[name].name} has {images.dtype} of shape {images.shape}: expected "
                f"uint8 of shape ({count}, H, W, 3), with an image for each label."
            )

    def _content(self, name: str) -> Iterator[bytes]:
        with self.paths[name].open("rb") as file:
            yield hashlib.file_digest(file, "sha256").digest()

    def _mapped(self, path: Path) -> np.ndarray:
        try:
            return np.lib.format.open_memmap(path, mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise self.refusal(f"{path.name} is missing, damaged or cut short.") from error


class FileSet(StoredSet):
    """`NAME/SEVERITY/CLASS/FILE`. Its rows are in the order of `ImageFolder`."""

    @cached_property
    def files(self) -> list[tuple[str, str]]:
        """The class and the name of each row's file."""
        first = next(iter(self.paths.values())) / "1"
        found = [
            (folder.name, name)
            for folder in _folders_in(first)
            for name in sorted(os.listdir(folder))
            if name.lower().endswith(_IMAGE_SUFFIXES) and not name.startswith(".")
        ]
        if not found:
            raise self.refusal(f"{first} holds no class folders with images.")
        return found

    @cached_property
    def labels(self) -> list[str]:
        return [folder for folder, _ in self.files]

    def read(self, name: str, severity: int, rows: Sequence[int]) -> np.ndarray:
        paths = [self._path(name, severity, row) for row in rows]
        with ThreadPoolExecutor(_THREADS) as pool:
            images = list(pool.map(self._decoded, paths))
        for path, image in zip(paths, images, strict=True):
            if image.shape != images[0].shape:
                raise self.refusal(f"{path} and {paths[0]} differ in size.")
        return np.stack(images)

    def require(self, name: str, rows: Sequence[int]) -> None:
        wanted: dict[str, set[str]] = {}
        for row in rows:
            wanted.setdefault(self.labels[row], set()).add(self.files[row][1])
        for severity, label in product(SEVERITIES, wanted):
            folder = self.paths[name] / str(severity) / label
            if missing := wanted[label] - set(os.listdir(folder) if folder.is_dir() else ()):
                raise self.refusal(f"{folder} lacks {quoted(sorted(missing))}. Unpack it again.")

    def _content(self, name: str) -> Iterator[bytes]:
        yield repr(self.files).encode()
        rows = np.unique(np.linspace(0, len(self.files) - 1, _FILES_TO_HASH).round().astype(int))
        for severity, row in product(SEVERITIES, rows):
            # A missing file is refused only if an evaluation needs it.
            path = self._path(name, severity, row)
            yield path.read_bytes() if path.is_file() else b""

    def _path(self, name: str, severity: int, row: int) -> Path:
        return self.paths[name].joinpath(str(severity), *self.files[row])

    def _decoded(self, path: Path) -> np.ndarray:
        try:
            with Image.open(path) as image:
                return np.asarray(image.convert("RGB"))
        except OSError as error:
            raise self.refusal(f"{path} is missing or damaged. Unpack it again.") from error


def open_set(folder: Path) -> StoredSet:
    arrays = sorted(path for path in folder.glob("*.npy") if not path.name.startswith("."))
    if names := {path.stem: path for path in arrays if path.name != _LABELS}:
        return ArraySet(folder, names)
    # ImageNet-C's archives are often unpacked into a folder each, as in noise/shot_noise.
    paths = {
        path.name: path
        for outer in _folders_in(folder)
        for path in ([outer] if (outer / "1").is_dir() else _folders_in(outer))
        if (path / "1").is_dir()
    }
    if not paths:
        raise InputError(
            f"eval.corruptions={folder} is no set of corruptions: expected NAME.npy beside "
            f"{_LABELS}, as in CIFAR-10-C, or NAME/SEVERITY/CLASS/FILE, as in ImageNet-C."
        )
    return FileSet(folder, paths)


def _folders_in(folder: Path) -> list[Path]:
    return sorted(one for one in folder.iterdir() if one.is_dir() and not one.name.startswith("."))


@dataclass(frozen=True)
class Pairing:
    """How a stored set lines up with the clean images of one evaluation."""

    rows: Mapping[str, int]
    """The row of each clean image, by its id."""
    originals: Mapping[str, Tensor]
    """The first few clean images, in the crop that the set was made from."""
    is_imagenet_c: bool


@dataclass(frozen=True)
class StoredCorruption(Corruption):
    stored: StoredSet
    pairing: Pairing = field(default=Pairing({}, {}, False), repr=False, compare=False)
    """Empty until the clean images are known. See `with_pairings`."""

    def check(self, height: int, width: int) -> None:
        self.stored.require(self.name, ())
        size = self.stored.read(self.name, self.severity, [0]).shape[1:3]
        if size != (height, width):
            raise self.stored.refusal(
                f"the images of {self.name} are {size[0]}×{size[1]}, and the model is measured at "
                f"{height}×{width}. Resizing them would change the corruption, so measure at "
                "their size, or compute corruptions by name."
            )

    def levels(self, batch: PerturbationInput) -> np.ndarray:
        rows = [self.pairing.rows[image] for image in batch.ids]
        return self.stored.read(self.name, self.severity, rows)

    def originals(self, batch: PerturbationInput, count: int) -> Tensor:
        return torch.stack([self.pairing.originals[image] for image in batch.ids[:count]])

    def origin(self) -> dict[str, Any]:
        return {
            "corruption_set": self.stored.folder.resolve().name,
            "corruption_digest": self._digest,
            "is_imagenet_c": self.pairing.is_imagenet_c,
        }

    @cached_property
    def _digest(self) -> str:
        """Of its first image, by which a comparison tells two sets apart."""
        return f"{zlib.crc32(self.stored.read(self.name, self.severity, [0]).tobytes()):08x}"
