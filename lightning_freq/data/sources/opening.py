"""Finds or downloads the source that the settings name, and takes from it what a run needs."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from torchvision import datasets

from lightning_freq.data.checks import (
    faint_in_sample,
    refuse_lossy_reading,
    warn_if_faint,
    warn_if_resampled,
)
from lightning_freq.data.config import DataConfig
from lightning_freq.data.head import label_with_outputs
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.arrays import ArraySource
from lightning_freq.data.sources.cifar import CifarSource
from lightning_freq.data.sources.demo import DemoSource
from lightning_freq.data.sources.folders import FolderSource
from lightning_freq.data.sources.index import cache_folder
from lightning_freq.data.sources.parquet import ParquetSource
from lightning_freq.data.sources.splits import Source
from lightning_freq.data.transforms import small_side
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError, capture_warnings, legible, nearest, quoted, warn

SOURCES: tuple[type[Source], ...] = (ParquetSource, CifarSource, ArraySource, FolderSource)
"""The first that recognises `data.path` reads it. The last takes any folder."""
_DOWNLOADS: dict[str, tuple[str, Callable[[str], object]]] = {
    "imagenette": (
        "imagenette2-160",
        lambda root: datasets.Imagenette(root, size="160px", download=True),
    ),
    "cifar10": ("cifar-10-batches-py", lambda root: datasets.CIFAR10(root, download=True)),
    "cifar100": ("cifar-100-python", lambda root: datasets.CIFAR100(root, download=True)),
}

log = logging.getLogger(__name__)


def open_source(config: DataConfig, size: int) -> Source:
    if config.is_demo:
        return DemoSource(size)
    path = _location(config)
    for kind in SOURCES:
        if source := kind.open(path, config):
            return source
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


def native_size(config: DataConfig) -> int | None:
    """The side of the data's images, if they are small and of one size. Photographs have none."""
    if config.is_demo or config.augmentation == "resized_crop":
        return None
    # The run warns when it opens the data for itself.
    with capture_warnings():
        source = open_source(config, 0)
        images = source.val() or source.train()
    return small_side(images) if images else None


def data_name(config: DataConfig) -> str:
    if not config.path:
        return str(config.builtin)
    return legible(Path(config.path).expanduser().resolve().name)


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
    _refuse_another_order(config, train)
    _introduce(config, source, size, {"training images": train, "validation images": val})
    if val is None:
        return train.split(config.val_fraction, seed)
    return train, replace(align_classes(train, val), is_validation=True)


def _refuse_another_order(config: DataConfig, images: ImageSet) -> None:
    """A training numbers its outputs itself, so `data.class_order` can only agree with that."""
    if config.class_order is None:
        return
    with suppress(InputError):
        declared = label_with_outputs(images, None, len(images.classes), config)
        if (declared.labels == images.labels).all():
            return
    raise InputError(
        f"data.class_order={config.class_order} describes a model that is already trained. A "
        f"training orders its outputs as {quoted(images.classes)}, and stores their names, which "
        "`eval` then matches. Leave the setting out."
    )


def _introduce(
    config: DataConfig, source: Source, size: int, splits: dict[str, ImageSet | None]
) -> None:
    """Say what was taken as what, and look at the images before any work."""
    if config.is_demo:
        return
    ranks.say(f"Data: {source.describe()}.")
    used = {name: images for name, images in splits.items() if images}
    refuse_lossy_reading([images.survey for images in used.values()], config)
    for name, images in used.items():
        warn_if_faint(name, faint_in_sample(images))
        warn_if_resampled(images, size)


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
