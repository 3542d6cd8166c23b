"""`lightning-freq check`: read a whole data set before a run depends on it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

import numpy as np
import torch

from lightning_freq.commands.eval_data import evaluation_data
from lightning_freq.commands.inputs import data_size, prepare_model
from lightning_freq.config import Config
from lightning_freq.data.checks import (
    UNREAD,
    duplicates,
    imagenet_training_images,
    is_faint,
    pixel_digest,
    refuse_lossy_reading,
    resolution,
    warn_if_faint,
    warn_if_resampled,
)
from lightning_freq.data.datamodule import DEFAULT_SIZE
from lightning_freq.data.decode import DamagedImage, size_of
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.opening import align_classes, open_source
from lightning_freq.data.transforms import CenterCrop, evaluation_crop
from lightning_freq.errors import InputError, quoted, warn
from lightning_freq.models.providers.python_file import UserCode
from lightning_freq.report.terminal import Progress
from lightning_freq.spectral import Band, parse_bands

_DUPLICATES_SHOWN = 50


class _Scan(NamedTuple):
    """What reading each image of a split showed."""

    sizes: dict[int, tuple[int, int]]
    """Width and height, by row."""
    digests: np.ndarray
    faint: list[bool]
    faults: list[str]


def check(config: Config) -> bool:
    """Print counts and faults. Returns whether a run could use the data as it is."""
    size, model = data_size(config), None
    name = config.model.name or ""
    # A dot gives the tag of published weights, except in the name of a user's file.
    if config.model.checkpoint or ("." in name and not UserCode.takes(name)):
        model = prepare_model(config, torch.device("cpu"))
        size = model.spec.size
    bands = parse_bands([config.band or "full", *(config.eval.bands or ())])
    # Left to its default, the size may yet be raised, so bands are judged at the usual one.
    band_size = size if config.data.size or model is not None else DEFAULT_SIZE
    for band in bands:
        band.check(band_size, band_size)
    source = open_source(config.data, size)
    train, val = source.train(), source.val()
    print(f"Data: {source.describe()}.")
    named = {"train" if val else "all images": train, "validation": val}
    splits = {name: images for name, images in named.items() if images}
    usual = CenterCrop(size) if model is None else CenterCrop.of(model.spec)
    faults, digests = [], {}
    for name, images in splits.items():
        scan = _scan(name, images)
        faults += scan.faults
        digests[name] = images, scan.digests
        warn_if_faint(f"images ({name})", scan.faint)
        warn_if_resampled(images, size)
        crop = replace(evaluation_crop(config.data, images, usual), size=band_size)
        faults += _unresolved_bands(name, images, scan, crop, bands)
    with _noting(faults):
        surveys = [images.reader.survey(images.ids, complete=True) for images in splits.values()]
        refuse_lossy_reading(surveys, config.data)
    with _noting(faults):
        if train and val:
            align_classes(train, val)
        if model is not None:
            evaluation_data(config, model)
    if model is None and (measured := val or train):
        _print_limits(measured, is_split=val is not None)
    faults = list(dict.fromkeys(faults))
    copies = list(duplicates(digests))
    for fault in faults + copies[:_DUPLICATES_SHOWN]:
        print(f"fault: {fault}")
    if len(copies) > _DUPLICATES_SHOWN:
        print(f"fault: {len(copies) - _DUPLICATES_SHOWN:,} more groups of identical images.")
    print(f"Faults: {len(faults) + len(copies):,}")
    return not (faults or copies)


@contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    """A refusal in the block joins the faults, and the check goes on."""
    try:
        yield
    except InputError as error:
        faults.append(str(error))


def _print_limits(images: ImageSet, *, is_split: bool) -> None:
    """What is no fault of the data, and yet matters to one use of it."""
    if not is_split and (lone := images.lone_classes()):
        print(f"note: class {quoted(lone)} has one image, too few for `train` to hold one out.")
    try:
        if count := imagenet_training_images(images).sum():
            print(
                f"note: {count:,} of the {len(images):,} images to measure are ImageNet training "
                "images, by their names. They are left out for a model that was trained on those."
            )
    except InputError as error:
        print(f"note: {error}")


def _scan(name: str, images: ImageSet) -> _Scan:
    def look(row: int) -> tuple[tuple[int, int], int, bool] | str:
        try:
            image = images.read(images.ids[row].as_py())
        except DamagedImage as error:
            return str(error)
        return size_of(image), pixel_digest(image), is_faint(image)

    scan = _Scan({}, np.full(len(images), UNREAD, np.int64), [], [])
    progress = Progress(f"Reading {name}", len(images), "images", shown=True)
    with ThreadPool() as pool, closing(progress):
        for row, found in enumerate(pool.imap(look, range(len(images)), chunksize=64)):
            if isinstance(found, str):
                scan.faults.append(found)
            else:
                scan.sizes[row], scan.digests[row], faint = found
                scan.faint.append(faint)
            progress.advance()
    counts = np.bincount(images.labels)
    print(
        f"{name}: {len(images):,} images of {len(images.classes):,} classes, "
        f"{counts.min():,} to {counts.max():,} in a class, {len(scan.faults):,} unreadable"
    )
    return scan


def _unresolved_bands(
    name: str, images: ImageSet, scan: _Scan, crop: CenterCrop, bands: list[Band]
) -> Iterator[str]:
    """A fault for a band that no image holds, and a warning for one that only some hold."""
    size = crop.size
    radii = {one: resolution(one, crop) for one in set(scan.sizes.values())}
    for band in bands:
        too_low = {radius for radius in set(radii.values()) if band.lies_beyond(radius, size, size)}
        rows = [row for row, one in scan.sizes.items() if radii[one] in too_low]
        if not rows:
            continue
        message = (
            f'{name}: {len(rows):,} images are so small that band "{band}" holds only '
            f"upsampling: {quoted(images.ids.take(rows))}."
        )
        if len(rows) == len(scan.sizes):
            yield message
        else:
            warn(message)
