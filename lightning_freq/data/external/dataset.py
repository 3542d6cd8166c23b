"""Data as it lies about in a notebook, as a loader: arrays, a data set, or batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_freq.data.classes import BACKGROUND, Naming, as_wordnet_ids
from lightning_freq.data.config import DataConfig
from lightning_freq.data.external.batches import as_tensor, collate_samples
from lightning_freq.data.external.dataloader import Reader
from lightning_freq.data.head import Matching, is_imagenet, output_names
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


def loader_outputs(
    dataset: Any,
    labels: Sequence[int],
    head: Sequence[str] | None,
    outputs: int,
    config: DataConfig,
) -> list[int] | None:
    """The model's output for each label up to the highest, or None where the labels stand.

    `labels` are those that the loader gives, and `head` holds the names of the outputs. A data set
    numbers the classes that it has, which may be a few of the model's, or in another order.
    """
    if min(labels) < 0:
        return None  # Refused with every other label that is not an output.
    names = _label_names(dataset, max(labels))
    naming = Naming(tuple(names[label] if names else str(label) for label in labels), names)
    matching = Matching(naming, output_names(head, outputs, config), outputs, config)
    found = matching.declared()
    if found is None and config.first_label:
        found = matching.numeric()
    elif found is None:
        found = _by_class_names(matching, labels) if names else None
    if found is None:
        if 0 in labels and is_imagenet(matching.head) and BACKGROUND in (matching.head or ()):
            raise matching.question(
                "the loader gives the label 0, and the model's output 0 is a background class."
            )
        return None
    output_of = dict(zip(labels, found, strict=True))
    return [output_of.get(label, 0) for label in range(max(labels) + 1)]


def _by_class_names(matching: Matching, labels: Sequence[int]) -> list[int] | None:
    """The outputs that a data set's names settle. None leaves its labels as they are."""
    names = matching.naming.stored_order
    if matching.head is None:
        if matching.outputs in (1000, 1001):
            config = replace(matching.config, class_order="imagenet")
            head = output_names(None, matching.outputs, config)
            if replace(matching, head=head).by_name() not in (None, list(labels)):
                raise matching.question(
                    "the data set's classes have ImageNet's names and other labels, and the "
                    "model's outputs have no names."
                )
        return None
    if found := matching.by_name():
        return found
    if matching.are_numbers and (is_imagenet(matching.head) or matching.stores_its_numbers):
        return replace(matching, naming=Naming(matching.naming.written)).settle()
    if len(names) != matching.outputs or matching.names_contradict(names):
        raise matching.question(matching.unmatched())
    return None


def _label_names(dataset: Any, highest: int) -> tuple[str, ...]:
    """The name of each label, where the data set has names and its labels are places among them."""
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", ())
    features = getattr(dataset, "features", None)
    if isinstance(features, dict):
        lists = [feature.names for feature in features.values() if hasattr(feature, "names")]
        names = lists[0] if len(lists) == 1 else names
    if not hasattr(names, "__len__") or getattr(dataset, "target_transform", None):
        return ()
    places = getattr(dataset, "class_to_idx", None) or {}
    is_renumbered = any(places.get(name, label) != label for label, name in enumerate(names))
    if is_renumbered or highest >= len(names):
        return ()
    return tuple(as_wordnet_ids([str(name) for name in names]))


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
