"""`lightning-freq check`: read a whole data set before a run depends on it."""

import math
from contextlib import closing
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

import numpy as np
import torch

from lightning_freq.commands.eval_data import labelled_images
from lightning_freq.commands.inputs import data_size, prepare_model
from lightning_freq.config import Config
from lightning_freq.data.checks import (
    UNREAD,
    Contrast,
    doubt_contrast,
    doubt_pretraining,
    doubt_size,
    duplicates,
    pixel_digest,
)
from lightning_freq.data.datamodule import DEFAULT_SIZE
from lightning_freq.data.decode import DamagedImage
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

    short_sides: np.ndarray
    digests: np.ndarray
    contrasts: list[Contrast]
    faults: list[str]


def check(config: Config) -> bool:
    """Print counts and faults. Returns whether a run could use the data as it is."""
    size, spec = data_size(config), None
    name = config.model.name or ""
    # A dot gives the tag of published weights, except in the name of a user's file.
    if config.model.checkpoint or ("." in name and not UserCode.takes(name)):
        spec = prepare_model(config, torch.device("cpu")).spec
        size = spec.size
    bands = parse_bands([config.band or "full", *(config.eval.bands or ())])
    # Left to its default, the size may yet be raised, so a band beyond it only gets a warning.
    band_size = size if config.data.size or spec else DEFAULT_SIZE
    for band in bands:
        band.check(band_size, band_size)
    source = open_source(config.data, size)
    train, val = source.train(), source.val()
    print(f"Data: {source.describe()}.")
    faults, digests = [], {}
    for name, images in {"train" if val else "all images": train, "validation": val}.items():
        if images:
            scan = _scan(name, images)
            faults += scan.faults
            digests[name] = images, scan.digests
            doubt_contrast(f"images ({name})", scan.contrasts)
            doubt_size(images, size)
            crop = evaluation_crop(config.data, images, CenterCrop(size))
            _doubt_bands(name, images, scan.short_sides * crop.crop_pct, bands, band_size)
    if spec is None and (measured := val or train):
        doubt_pretraining(measured)
    copies = list(duplicates(digests))
    try:
        if train and val:
            align_classes(train, val)
        if spec is not None:
            labelled_images(config, spec)
    except InputError as error:
        faults.append(str(error))
    for fault in faults + copies[:_DUPLICATES_SHOWN]:
        print(f"fault: {fault}")
    if len(copies) > _DUPLICATES_SHOWN:
        print(f"fault: {len(copies) - _DUPLICATES_SHOWN:,} more groups of identical images.")
    print(f"Faults: {len(faults) + len(copies):,}")
    return not (faults or copies)


def _scan(name: str, images: ImageSet) -> _Scan:
    def look(row: int) -> tuple[int, int, Contrast] | str:
        try:
            image = images.read(images.ids[row].as_py())
        except DamagedImage as error:
            return str(error)
        return min(image.size), pixel_digest(image), Contrast.of(image)

    scan = _Scan(np.full(len(images), np.nan), np.full(len(images), UNREAD, np.int64), [], [])
    progress = Progress(f"Reading {name}", len(images), "images", shown=True)
    with ThreadPool() as pool, closing(progress):
        for row, found in enumerate(pool.imap(look, range(len(images)), chunksize=64)):
            if isinstance(found, str):
                scan.faults.append(found)
            else:
                scan.short_sides[row], scan.digests[row], contrast = found
                scan.contrasts.append(contrast)
            progress.advance()
    counts = np.bincount(images.labels)
    print(
        f"{name}: {len(images):,} images of {len(images.classes):,} classes, "
        f"{counts.min():,} to {counts.max():,} in a class, {len(scan.faults):,} unreadable"
    )
    return scan


def _doubt_bands(
    name: str, images: ImageSet, crop_sides: np.ndarray, bands: list[Band], size: int
) -> None:
    frequencies = torch.fft.fftfreq(size, 1 / size)
    radii = torch.hypot(frequencies[:, None], frequencies)
    # A crop of s pixels holds s/2 cycles along an axis, however far it is enlarged.
    highest_radius = math.sqrt(2) * crop_sides / 2
    for band in (band for band in bands if not band.keeps_mean):
        gain = band.mask(size, size).float()
        lowest_radius = float(radii[gain >= gain.max() / 2].min())
        if len(small := np.flatnonzero(highest_radius < lowest_radius - 1e-3)):
            warn(
                f'{name}: {len(small):,} images are so small that band "{band}" holds only '
                f"upsampling: {quoted(images.ids.take(small))}."
            )
