"""CIFAR-10 and CIFAR-100 in their authors' formats: Python or binary, packed or unpacked."""

import io
import pickle
import re
import tarfile
import zlib
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import EXTENSIONS
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.arrays import array_images
from lightning_freq.data.sources.index import subfolders
from lightning_freq.data.sources.splits import Source, choose_splits, role_of
from lightning_freq.errors import InputError, quoted

_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_USUAL_NAME = re.compile(r"cifar-(10|100)-(batches-py|batches-bin|python|binary)(\.tar\.gz|\.tar)?")
_PART = re.compile(
    r"(data_batch_[1-5]|test_batch|train|test)(\.bin)?"
    r"|meta|batches\.meta(\.txt)?|fine_label_names\.txt"
)
_CIFAR_10 = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_CIFAR_100 = {"train": ["train"], "test": ["test"]}
_SHAPE, _IMAGE_BYTES = (-1, 3, 32, 32), 3 * 32 * 32
_MAX_PART_BYTES = 500_000_000
_SAFE_NAMES = {
    "numpy": ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"),
    "_codecs": ("encode",),
}


def _is_unpacked(folder: Path) -> bool:
    marks = ("data_batch_1", "data_batch_1.bin", "test_batch", "test_batch.bin")
    marks_of_100 = (("meta", "test"), ("fine_label_names.txt", "test.bin"))
    return any((folder / name).is_file() for name in marks) or any(
        all((folder / name).is_file() for name in names) for names in marks_of_100
    )


def _cifar_inside(folder: Path, builtin: str | None) -> Path | None:
    """The CIFAR folder or archive in a folder that it was downloaded to, as by torchvision."""
    found = {
        path: f"cifar{named[1]}"
        for path in sorted(folder.glob("cifar-*"))
        if (named := _USUAL_NAME.fullmatch(path.name)) and (path.is_file() or _is_unpacked(path))
    }
    paths = [path for path in found if found[path] == builtin] or list(found)
    if len({found[path] for path in paths}) > 1:
        raise InputError(
            f"{folder} holds {quoted([p.name for p in paths])}. Give one as data.path."
        )
    return min(paths, key=Path.is_file, default=None)


class CifarSource(Source):
    def __init__(self, path: Path, config: DataConfig) -> None:
        self._path, self._config = path, config
        self._parts = _read_parts(path)
        self._suffix = ".bin" if any(name.endswith(".bin") for name in self._parts) else ""
        self._is_10 = any("_batch" in name for name in self._parts)
        self._files = {
            split: [name + self._suffix for name in names]
            for split, names in (_CIFAR_10 if self._is_10 else _CIFAR_100).items()
            if any(name + self._suffix in self._parts for name in names)
        }
        if not self._files:
            raise InputError(f"{path} is not CIFAR. Unpack it, and give the folder as data.path.")
        self.splits = choose_splits(list(self._files), config, path)

    @classmethod
    def open(cls, path: Path, config: DataConfig) -> Self | None:
        if path.is_file():
            return cls(path, config) if path.name.lower().endswith(_ARCHIVE_SUFFIXES) else None
        if not path.is_dir() or config.labels is not None:
            return None
        if _is_unpacked(path):
            return cls(path, config)
        # Folders of images go before an archive that lies beside them.
        folders = subfolders(path)
        if any(role_of(name)[0] for name in folders):
            return None
        inside = _cifar_inside(path, config.builtin)
        return cls(inside, config) if inside and (inside.is_dir() or not folders) else None

    def describe(self) -> str:
        name = "CIFAR-10" if self._is_10 else "CIFAR-100"
        return self.splits.describe(lambda split: f'{name}\'s "{split}"')

    def load(self, split: str) -> ImageSet:
        try:
            images, labels = zip(*map(self._batch, self._files[split]), strict=True)
            classes = self._class_names()
            names = np.array(classes, dtype=str)[np.concatenate(labels)]
        except InputError:
            raise
        # A damaged pickle raises many types.
        except Exception as error:
            raise InputError(
                f'{self._path}: the files of "{split}" are damaged, or are not CIFAR\'s: {error}.'
            ) from error
        pixels = np.ascontiguousarray(np.concatenate(images).transpose(0, 2, 3, 1))
        return array_images(split, pixels, names, self._config, self._path, classes)

    def _batch(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        if not self._suffix:
            batch = self._unpickled(name)
            labels = batch["labels" if self._is_10 else "fine_labels"]
            return batch["data"].reshape(_SHAPE), np.array(labels)
        # CIFAR-100 has a coarse label before the fine one.
        first = 1 if self._is_10 else 2
        rows = np.frombuffer(self._part(name), np.uint8).reshape(-1, first + _IMAGE_BYTES)
        return rows[:, first:].reshape(_SHAPE), rows[:, first - 1]

    def _class_names(self) -> list[str]:
        if self._suffix:
            file = "batches.meta.txt" if self._is_10 else "fine_label_names.txt"
            return self._part(file).decode().split()
        if self._is_10:
            return self._unpickled("batches.meta")["label_names"]
        return self._unpickled("meta")["fine_label_names"]

    def _unpickled(self, name: str) -> dict[str, Any]:
        content = _ArraysOnly(io.BytesIO(self._part(name)), encoding="latin1").load()
        return {k.decode() if isinstance(k, bytes) else k: value for k, value in content.items()}

    def _part(self, name: str) -> bytes:
        if name not in self._parts:
            raise InputError(f'{self._path} lacks CIFAR\'s file "{name}". Download it again.')
        return self._parts[name]


class _ArraysOnly(pickle.Unpickler):
    """A pickle may call any function that it names. This lets it build arrays and no more."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _SAFE_NAMES.get(module.split(".")[0], ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"one asks to run {module}.{name}, which is refused")


def _read_parts(path: Path) -> dict[str, bytes]:
    """CIFAR's files by their names. An archive is read in memory, so nothing is written."""
    if path.is_dir():
        files = (file for file in path.iterdir() if _PART.fullmatch(file.name) and file.is_file())
        return {file.name: file.read_bytes() for file in files}
    parts = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                if member.isfile() and _PART.fullmatch(name) and member.size <= _MAX_PART_BYTES:
                    parts[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
                elif name.lower().endswith(EXTENSIONS):
                    return {}  # An archive of image files can take hours to read through.
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short. Download it again.") from error
    return parts
