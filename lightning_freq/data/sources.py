"""Finds the source that the settings name, and takes from it what a run needs."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from torchvision.datasets import Imagenette

from lightning_freq.data.config import DataConfig
from lightning_freq.data.demo import DemoSource
from lightning_freq.data.folders import FolderSource
from lightning_freq.data.image_set import ImageSet, Source
from lightning_freq.data.index import cache_folder, subfolders
from lightning_freq.data.parquet import ParquetSource, parquet_files
from lightning_freq.errors import InputError, nearest, some, warn

log = logging.getLogger(__name__)


def open_source(config: DataConfig, size: int) -> Source:
    if config.is_demo:
        return DemoSource(size)
    if config.path is not None:
        root = Path(config.path).expanduser()
    elif config.builtin == "imagenette":
        root = _download_imagenette()
    else:
        raise InputError("no data: give data.path=FOLDER, or DATA=FOLDER with make.")
    if not root.is_dir():
        siblings = subfolders(root.parent) if root.parent.is_dir() else []
        raise InputError(f'data.path "{root}" is not a folder.{nearest(root.name, siblings)}')
    if config.labels is None and parquet_files(root):
        return ParquetSource(root, config)
    return FolderSource(root, config)


def data_name(config: DataConfig) -> str:
    return Path(config.path).expanduser().resolve().name if config.path else str(config.builtin)


def evaluation_images(config: DataConfig, size: int) -> ImageSet:
    """The validation split if there is one, and otherwise every image."""
    source = open_source(config, size)
    images = source.val() or source.train()
    if images is None:
        raise InputError(f"{config.path} holds no images.")
    return images


def training_images(config: DataConfig, size: int, seed: int) -> tuple[ImageSet, ImageSet]:
    """The training and validation images, labelled by one list of classes."""
    source = open_source(config, size)
    train, val = source.train(), source.val()
    if train is None:
        raise InputError(f'{config.path} has a validation split and none called "train".')
    if len(train.classes) < 2:
        raise InputError(
            f"{config.path} has only class {some(train.classes)}: expected two or more. "
            "Give the folder that holds the class folders, or data.labels=FILE."
        )
    if val is None:
        return train.split(config.val_fraction, seed)
    return train, align_classes(train, val)


def align_classes(train: ImageSet, val: ImageSet) -> ImageSet:
    position = {name: index for index, name in enumerate(train.classes)}
    if unknown := [name for name in val.classes if name not in position]:
        raise InputError(
            f"validation class {some(unknown)} is not in the training split, whose classes are "
            f"{some(train.classes)}.{nearest(unknown[0], train.classes)}"
        )
    if absent := sorted(position.keys() - set(val.classes)):
        warn(f"Class {some(absent)} has no validation images, so no accuracy covers it.")
    return val.relabel([position[name] for name in val.classes], train.classes)


def _download_imagenette() -> Path:
    root = cache_folder() / "imagenette"
    folder = root / "imagenette2-160"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / "download.lock"):
        if not folder.exists():
            log.info(f"Downloading Imagenette to {root}")
            # torchvision takes a half-unpacked folder for a whole one, so unpack elsewhere.
            with TemporaryDirectory(dir=root) as scratch:
                try:
                    Imagenette(scratch, size="160px", download=True)
                except (OSError, RuntimeError) as error:
                    raise InputError(
                        f"Imagenette could not be downloaded: {error}. "
                        "Give a copy as data.path=FOLDER, or DATA=FOLDER with make."
                    ) from error
                (Path(scratch) / folder.name).rename(folder)
    return folder
