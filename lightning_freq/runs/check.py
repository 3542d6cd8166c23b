"""`lightning-freq check`: read a whole data set before a run depends on it."""

import math
from contextlib import closing
from multiprocessing.pool import ThreadPool

import numpy as np
import torch

from lightning_freq.config import Config
from lightning_freq.data.crops import RECIPE_CROP_PCT
from lightning_freq.data.decode import DamagedImage
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.module import DEFAULT_SIZE
from lightning_freq.data.sources import align_classes, open_source
from lightning_freq.errors import InputError, some, warn
from lightning_freq.reporting.terminal import Progress
from lightning_freq.runs.eval_data import labelled_images
from lightning_freq.runs.eval_model import prepare_model
from lightning_freq.spectral import Band, parse_bands


def check(config: Config) -> bool:
    """Print counts and faults. Returns whether a run could use the data as it is."""
    size, spec = config.data.size or DEFAULT_SIZE, None
    if config.model.checkpoint or "." in (config.model.name or ""):
        _, spec, _ = prepare_model(config, torch.device("cpu"))
        size = spec.size
    bands = parse_bands([config.band or "full", *(config.eval.bands or ())])
    for band in bands:
        band.check(size, size)
    source = open_source(config.data, size)
    train, val = source.train(), source.val()
    splits = {"train" if val else "all images": train, "validation": val}
    faults = [
        fault for name, images in splits.items() if images for fault in _scan(name, images, bands)
    ]
    try:
        if train and val:
            align_classes(train, val)
        if spec is not None:
            labelled_images(config, spec)
    except InputError as error:
        faults.append(str(error))
    for fault in faults:
        print(f"fault: {fault}")
    print(f"Faults: {len(faults):,}")
    return not faults


def _scan(name: str, images: ImageSet, bands: list[Band]) -> list[str]:
    def short_side(row: int) -> int | str:
        try:
            return min(images.read(images.ids[row].as_py()).size)
        except DamagedImage as error:
            return str(error)

    sides, faults = np.full(len(images), np.nan), []
    progress = Progress(f"Reading {name}", len(images), "images", shown=True)
    with ThreadPool() as pool, closing(progress):
        for row, found in enumerate(pool.imap(short_side, range(len(images)), chunksize=64)):
            if isinstance(found, str):
                faults.append(found)
            else:
                sides[row] = found
            progress.advance()
    counts = np.bincount(images.labels)
    print(
        f"{name}: {len(images):,} images of {len(images.classes):,} classes, "
        f"{counts.min():,} to {counts.max():,} in a class, {len(faults):,} unreadable"
    )
    # A crop of s pixels holds s/2 cycles along an axis, however far it is enlarged.
    highest_radius = math.sqrt(2) * sides * RECIPE_CROP_PCT / 2
    for band in (band for band in bands if not band.keeps_mean):
        lowest_radius = band.high if band.kind == "bs" else band.low
        if len(small := np.flatnonzero(highest_radius < lowest_radius)):
            warn(
                f'{name}: {len(small):,} images are so small that band "{band}" holds only '
                f"upsampling: {some(images.ids.take(small))}."
            )
    return faults
