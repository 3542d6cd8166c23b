"""Decoding and cropping on one core. An answer is the images' mean level, in [0, 1]."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import io, transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.baselines import SIZE, spread, training_folder
from benchmarks.contest import OURS, USUAL, Race, Setup, Work
from lightning_freq import BandDataModule

_IMAGES, _BATCH = 400, 50
_ARRAY_IMAGES, _ARRAY_BATCH, _SIDE, _MARGIN = 50_000, 250, 32, 4
_TENSORS, _INDEXING = "torchvision's decoder and uint8", "whole-batch indexing"


def loading(setup: Setup) -> Iterator[Race]:
    contenders = {
        USUAL: partial(_loading, _with_pillow, 1),
        _TENSORS: partial(_loading, _with_tensors, 255),
        OURS: partial(_loading, _ours, 255),
    }
    agree = partial(np.isclose, atol=0.05)  # Each draws its own crops.
    yield Race(f"Loading {_IMAGES} JPEG files on one core", contenders, agree, 1, expert=_TENSORS)
    contenders = {_INDEXING: _indexing, OURS: _ours_from_an_array}
    work = f"Loading {_ARRAY_IMAGES:,} images of 32×32 from an array"
    yield Race(work, contenders, agree, 0.8, expert=_INDEXING)


def _loading(make: Callable[[Setup], DataLoader[Any]], white: int, setup: Setup) -> Work:
    torch.set_num_threads(1)
    loader = make(setup)
    next(iter(loader))
    return lambda: np.mean([batch[0][..., ::16, ::16].float().mean() for batch in loader]) / white


def _some_of(folder: ImageFolder) -> DataLoader[Any]:
    return DataLoader(Subset(folder, spread(_IMAGES, len(folder))), _BATCH)


def _with_pillow(setup: Setup) -> DataLoader[Any]:
    return _some_of(training_folder(setup.data, transforms.ToTensor()))


def _with_tensors(setup: Setup) -> DataLoader[Any]:
    crop = v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()])
    return _some_of(ImageFolder(setup.data, crop, loader=partial(io.decode_image, mode="RGB")))


def _ours(setup: Setup) -> DataLoader[Any]:
    data = BandDataModule(setup.data, batch_size=_BATCH, limit=_IMAGES, workers=0)
    return data.train_dataloader()


def _array() -> tuple[np.ndarray, np.ndarray]:
    shape = (_ARRAY_IMAGES, _SIDE, _SIDE, 3)
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return images, np.arange(_ARRAY_IMAGES) % 10


def _mean_level(batches: Iterable[Sequence[Any]]) -> float:
    return float(np.mean([batch[0][:, 0, 0, 0].float().mean() for batch in batches])) / 255


def _indexing(setup: Setup) -> Work:
    """Pads once, and then crops and flips a batch with one gather."""
    torch.set_num_threads(1)
    images, labels = map(torch.from_numpy, _array())
    padded = F.pad(images.permute(0, 3, 1, 2), (_MARGIN,) * 4, "reflect").contiguous()
    windows = padded.unfold(2, _SIDE, 1).unfold(3, _SIDE, 1)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.randperm(_ARRAY_IMAGES).split(_ARRAY_BATCH):
            top, left = torch.randint(2 * _MARGIN + 1, (2, len(rows)))
            crops, mirrored = windows[rows, :, top, left], torch.rand(len(rows)) < 0.5
            crops[mirrored] = crops[mirrored].flip(3)
            yield crops, labels[rows]

    return lambda: _mean_level(batches())


def _ours_from_an_array(setup: Setup) -> Work:
    torch.set_num_threads(1)
    images, labels = _array()
    with TemporaryDirectory() as folder:
        file = Path(folder, "images.npz")
        np.savez(file, x_train=images, y_train=labels, x_test=images[:10], y_test=labels[:10])
        loader = BandDataModule(file, batch_size=_ARRAY_BATCH).train_dataloader()
    return lambda: _mean_level(loader)
