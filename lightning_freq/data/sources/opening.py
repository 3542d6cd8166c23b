"""Finds the source that the settings name, and takes from it what a run needs."""

import logging
from dataclasses import replace
from pathlib import Path

from lightning_freq.data.checks import doubt_images
from lightning_freq.data.config import DataConfig
from lightning_freq.data.image_set import ImageSet, Source
from lightning_freq.data.sources.arrays import SUFFIXES, ArraySource, array_files
from lightning_freq.data.sources.cifar import (
    ARCHIVE_SUFFIXES,
    CifarSource,
    cifar_inside,
    is_unpacked_cifar,
)
from lightning_freq.data.sources.demo import DemoSource
from lightning_freq.data.sources.downloads import download
from lightning_freq.data.sources.folders import FolderSource
from lightning_freq.data.sources.index import subfolders
from lightning_freq.data.sources.parquet import ParquetSource, parquet_files
from lightning_freq.data.sources.splits import released_train_split, role_of
from lightning_freq.data.transforms import small_side
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError, capture_warnings, nearest, quoted, warn

log = logging.getLogger(__name__)


def open_source(config: DataConfig, size: int) -> Source:
    if config.is_demo:
        return DemoSource(size)
    path = _location(config)
    if path.is_dir():
        return _open_folder(path, config)
    if path.is_file() and path.name.lower().endswith(SUFFIXES):
        return ArraySource(path, config)
    if path.is_file() and path.name.lower().endswith(ARCHIVE_SUFFIXES):
        return CifarSource(path, config)
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(
        f'data.path "{path}" is not a folder, a CIFAR archive, or a .npz or .npy file.'
        + ("" if path.exists() else nearest(path.name, siblings))
    )


def _location(config: DataConfig) -> Path:
    if config.path is not None:
        return Path(config.path).expanduser()
    if config.builtin is None:
        raise InputError("no data: give data.path=FOLDER, or DATA=FOLDER with make.")
    return download(config.builtin)


def _open_folder(root: Path, config: DataConfig) -> Source:
    if config.labels is not None:
        return FolderSource(root, config)
    if parquet_files(root):
        return ParquetSource(root, config)
    if is_unpacked_cifar(root):
        return CifarSource(root, config)
    # Folders of images go before an archive or arrays that lie beside them.
    folders = subfolders(root)
    cifar = None if any(role_of(f)[0] for f in folders) else cifar_inside(root, config.builtin)
    if cifar is not None and (cifar.is_dir() or not folders):
        return CifarSource(cifar, config)
    if not folders and array_files(root):
        return ArraySource(root, config)
    return FolderSource(root, config)


def native_size(config: DataConfig) -> int | None:
    """The side of the data's images, if they are small and of one size. Photographs have none."""
    if config.is_demo or config.augmentation == "resized_crop":
        return None
    # The run warns when it opens the data for itself.
    with capture_warnings():
        source = open_source(config, 0)
        images = source.val() or source.train()
    return small_side(images) if images else None


def as_in_format_1(config: DataConfig) -> DataConfig:
    """The settings that read and crop the data as a run of format 1 did."""
    config = replace(config, augmentation="resized_crop")
    root = Path(config.path).expanduser() if config.path else None
    if config.train_split or not (root and root.is_dir()) or parquet_files(root):
        return config
    is_kaggle = (root / "ILSVRC").is_dir()
    return config if is_kaggle else replace(config, train_split=released_train_split(root))


def data_name(config: DataConfig) -> str:
    return Path(config.path).expanduser().resolve().name if config.path else str(config.builtin)


def evaluation_images(config: DataConfig, size: int) -> ImageSet:
    """The validation split if there is one, and otherwise every image."""
    source = open_source(config, size)
    val = source.val()
    images = replace(val, is_validation=True) if val else source.train()
    if images is None:
        raise InputError(f"{config.path} holds no images.")
    _introduce(config, source, size, {"images": images})
    return images


def training_images(config: DataConfig, size: int, seed: int) -> tuple[ImageSet, ImageSet]:
    """The training and validation images, labelled by one list of classes."""
    source = open_source(config, size)
    train, val = source.train(), source.val()
    if train is None:
        raise InputError(
            f"{config.path} has a validation split and none for training. "
            "Name one with data.train_split=NAME."
        )
    if len(train.classes) < 2:
        raise InputError(
            f"{config.path} has only class {quoted(train.classes)}: expected two or more. "
            "Give the folder that holds the class folders, or data.labels=FILE."
        )
    _introduce(config, source, size, {"training images": train, "validation images": val})
    if val is None:
        return train.split(config.val_fraction, seed)
    return train, replace(align_classes(train, val), is_validation=True)


def _introduce(
    config: DataConfig, source: Source, size: int, used: dict[str, ImageSet | None]
) -> None:
    """Say what was taken as what, and warn of what a sample of the images shows."""
    if config.is_demo:
        return
    if ranks.rank() == 0:
        log.info(f"Data: {source.describe()}.")
    for name, images in used.items():
        if images:
            doubt_images(name, images, size)


def align_classes(train: ImageSet, val: ImageSet) -> ImageSet:
    position = {name: index for index, name in enumerate(train.classes)}
    if unknown := [name for name in val.classes if name not in position]:
        raise InputError(
            f"validation class {quoted(unknown)} is not in the training split, whose classes are "
            f"{quoted(train.classes)}.{nearest(unknown[0], train.classes)}"
        )
    if absent := sorted(position.keys() - set(val.classes)):
        warn(f"Class {quoted(absent)} has no validation images, so no accuracy covers it.")
    return val.relabel([position[name] for name in val.classes], train.classes)
