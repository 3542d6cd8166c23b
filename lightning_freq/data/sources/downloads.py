"""The built-in data sets, which torchvision downloads to the user's cache folder."""

import logging
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from torchvision import datasets

from lightning_freq.data.sources.index import cache_folder
from lightning_freq.errors import InputError

_DOWNLOADS: dict[str, tuple[str, Callable[[str], object]]] = {
    "imagenette": (
        "imagenette2-160",
        lambda root: datasets.Imagenette(root, size="160px", download=True),
    ),
    "cifar10": ("cifar-10-batches-py", lambda root: datasets.CIFAR10(root, download=True)),
    "cifar100": ("cifar-100-python", lambda root: datasets.CIFAR100(root, download=True)),
}

log = logging.getLogger(__name__)


def download(name: str) -> Path:
    """The data set's folder. Only the first call downloads it."""
    unpacked, fetch = _DOWNLOADS[name]
    root = cache_folder() / name
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / "download.lock"):
        if not (root / unpacked).exists():
            log.info(f"Downloading {name} to {root}")
            # torchvision takes a half-unpacked folder for a whole one, so unpack elsewhere.
            with TemporaryDirectory(dir=root) as scratch:
                try:
                    fetch(scratch)
                except (OSError, RuntimeError) as error:
                    raise InputError(
                        f"{name} could not be downloaded: {error}. "
                        "Give a copy as data.path=FOLDER, or DATA=FOLDER with make."
                    ) from error
                (Path(scratch) / unpacked).rename(root / unpacked)
    return root / unpacked
