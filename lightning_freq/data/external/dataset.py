"""Data as it lies about in a notebook, as a loader: arrays, a data set, or batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.datasets import DatasetFolder

from lightning_freq.data.classes import match_to_head
from lightning_freq.data.external.batches import as_tensor, collate_samples
from lightning_freq.data.external.dataloader import Reader
from lightning_freq.data.sources.arrays import class_labels
from lightning_freq.errors import InputError


@dataclass(frozen=True)
class _Arrays(Dataset[tuple[np.ndarray, int]]):
    images: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.images[index], int(self.targets[index])


def reader_of(data: Any, batch_size: int, workers: int) -> Reader:
    """`batch_size` and `workers` are for data that is not in batches yet."""

    def batched(dataset: Any) -> DataLoader[Any]:
        return DataLoader(dataset, batch_size, num_workers=workers, collate_fn=collate_samples)

    if isinstance(data, Iterator):
        data = list(data)
    if isinstance(data, Tensor | np.ndarray):
        raise InputError("the data is one array: expected (images, labels).")
    if _is_pair_of_arrays(data):
        return Reader(batched(_arrays(*data)))
    if isinstance(data, list | tuple):
        return Reader(data if data and _is_batch(data[0]) else batched(data))
    if isinstance(data, Dataset) or (hasattr(data, "__getitem__") and hasattr(data, "features")):
        return Reader(batched(data))
    if isinstance(data, Iterable) and not hasattr(data, "keys"):
        return Reader(data)
    raise InputError(
        f"the data is a {type(data).__name__}: expected a folder, a Dataset, a DataLoader, or "
        "(images, labels) as tensors or arrays."
    )


def dataset_of(loader: Any) -> Any:
    """The data set under a loader and its subsets, or None."""
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def head_outputs(dataset: Any, head: Sequence[str] | None) -> list[int] | None:
    """The model's output for each label of an ImageFolder, where their names tell it.

    An ImageFolder numbers the folders that it finds, which may be a few of the model's classes.
    """
    classes = getattr(dataset, "classes", ())
    if not head or not len(classes) or getattr(dataset, "target_transform", None):
        return None
    if isinstance(dataset, DatasetFolder):
        is_untouched = dataset.class_to_idx == {name: label for label, name in enumerate(classes)}
        if not is_untouched or max(label for _, label in dataset.samples) >= len(classes):
            return None
        with suppress(InputError):
            return match_to_head(classes, head, len(head))
    if len(classes) != len(head):
        raise InputError(
            f"the data set's {len(classes):,} classes cannot be matched by name to the model's "
            f"{len(head):,} outputs. Give the data set a target_transform that returns the output."
        )
    return None


def _is_pair_of_arrays(data: Any) -> bool:
    """Two samples or two batches are a pair too, but each of those holds a label."""
    if not isinstance(data, list | tuple) or len(data) != 2:
        return False
    labels = data[1]
    return hasattr(labels, "shape") or (
        isinstance(labels, list | tuple | range) and all(np.ndim(one) == 0 for one in labels)
    )


def _is_batch(item: Any) -> bool:
    parts = item.values() if hasattr(item, "values") and callable(item.values) else item
    tensors = map(as_tensor, parts) if isinstance(parts, Iterable) else ()
    return any(tensor is not None and tensor.ndim == 4 for tensor in tensors)


def _arrays(images: Any, labels: Any) -> _Arrays:
    images, labels = _array(images, "images"), _array(labels, "labels")
    if images.ndim not in (3, 4) or not images.size or images.dtype.kind not in "buif":
        raise InputError(
            f"the images are {images.dtype} of shape {images.shape}: expected numbers as "
            "N×C×H×W, N×H×W×C or N×H×W."
        )
    targets = class_labels(labels, len(images), "the array of labels")
    if targets.dtype.kind == "U":
        raise InputError("the labels are names: expected the number of each class's output.")
    return _Arrays(images, targets)


def _array(values: Any, name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        is_half = values.is_floating_point() and values.element_size() == 2
        return (values.float() if is_half else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"the {name} differ in shape: expected one array.") from error
