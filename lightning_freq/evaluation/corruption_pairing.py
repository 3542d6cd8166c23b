"""Finds each clean image in a stored set of corruptions, or refuses a set that is not theirs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_freq.data.batch_source import BatchSource, StoredImages
from lightning_freq.data.external.dataloader import LoaderImages
from lightning_freq.data.transforms import CenterCrop
from lightning_freq.errors import InputError, quoted
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.evaluation.corruptions.base import SPECTRUM_IMAGES, as_pixels
from lightning_freq.evaluation.corruptions.stored import (
    FileSet,
    Pairing,
    StoredCorruption,
    StoredSet,
)

_IMAGENET_CLASSES, _IMAGENET_SIZE = 1000, (224, 224)
# ImageNet-C was made from Resize(256) and CenterCrop(224), and CIFAR-10-C from whole images.
_USUAL_CROPS = (224 / 256, 1.0)
_THUMBNAIL_SIDE = 16
# A copy is nearer its own image than another one nearly always, and by chance half of the time.
_LEAST_AGREEMENT, _TIE = 0.75, 0.01


def with_pairings(
    conditions: Sequence[Condition], images: BatchSource, device: torch.device
) -> list[Condition]:
    """The conditions, with each stored corruption paired with these images."""
    asked = [
        (one.perturbation, one.limit)
        for one in conditions
        if isinstance(one.perturbation, StoredCorruption)
    ]
    if not asked:
        return list(conditions)
    # One setting names them all, so they share a set and a limit.
    (first, limit), names = asked[0], list(dict.fromkeys(one.name for one, _ in asked))
    pairing = _pair(first.stored, names, images.first(limit), device)
    return [
        replace(one, perturbation=replace(one.perturbation, pairing=pairing))
        if isinstance(one.perturbation, StoredCorruption)
        else one
        for one in conditions
    ]


def _pair(
    stored: StoredSet, names: Sequence[str], images: BatchSource, device: torch.device
) -> Pairing:
    ids = _ids_as_stored(images)
    labels = {
        image: label
        for batch in images.batches(range(len(images)), device)
        for image, label in zip(batch.ids, batch.labels.tolist(), strict=True)
    }
    if isinstance(stored, FileSet) and PurePosixPath(ids[0]).suffix:
        rows = _by_name(stored, list(labels))
    else:
        rows = _by_position(stored, ids)
    _check_labels(stored, rows, labels, images)
    for name in names:
        stored.require(name, [rows[image] for image in labels])
    originals = _originals(stored, names, rows, labels, images, device)
    is_imagenet_c = (
        isinstance(stored, FileSet)
        and images.size == _IMAGENET_SIZE
        and len(images.classes) == len(set(stored.labels)) == _IMAGENET_CLASSES
        and all(name.startswith("ILSVRC2012_val_") for _, name in stored.files)
    )
    return Pairing(rows, originals, is_imagenet_c)


def _ids_as_stored(images: BatchSource) -> list[str]:
    """The ids of the whole split in its own order, also those that are not measured."""
    if isinstance(images, StoredImages):
        return list(images.dataset.images.whole.ids.to_pylist())
    assert isinstance(images, LoaderImages)
    if images.order is None:
        raise InputError(
            "a stored set of corruptions is paired with the clean images by their index, which "
            "this loader does not tell. Use a DataLoader over a data set with indices."
        )
    return list(map(str, range(len(images.reader.loader.dataset))))


def _by_position(stored: StoredSet, ids: Sequence[str]) -> dict[str, int]:
    if len(ids) != len(stored.labels):
        raise stored.refusal(
            f"it has {len(stored.labels):,} images at each severity, and the clean data has "
            f"{len(ids):,}. They are paired by position, so give the whole test set that it was "
            "made from. For a part of it, set eval.limit."
        )
    return {image: row for row, image in enumerate(ids)}


def _by_name(stored: FileSet, ids: Sequence[str]) -> dict[str, int]:
    """By the file's name without its suffix, and by its class folder too where names repeat."""
    keys = [(folder, PurePosixPath(name).stem) for folder, name in stored.files]
    in_folder = {key: row for row, key in enumerate(keys)}
    counts = Counter(stem for _, stem in keys)
    alone = {stem: row for row, (_, stem) in enumerate(keys) if counts[stem] == 1}
    rows, missing = {}, []
    for image in ids:
        path = PurePosixPath(image)
        row = in_folder.get((path.parent.name, path.stem), alone.get(path.stem))
        if row is None:
            missing.append(image)
        else:
            rows[image] = row
    if missing:
        raise stored.refusal(
            f"it has no copy of {len(missing):,} of the clean images: {quoted(missing, 3)}. They "
            "are paired by file name, so give the images that it was made from."
        )
    return rows


def _check_labels(
    stored: StoredSet, rows: Mapping[str, int], labels: Mapping[str, int], images: BatchSource
) -> None:
    theirs = {image: stored.labels[rows[image]] for image in labels}
    # Each stored class must be one class of ours, whatever output of the model that is.
    ours = {theirs[image]: label for image, label in labels.items()}
    if not isinstance(stored, FileSet) and list(images.classes) == sorted(set(stored.labels)):
        # Both number the same classes: as the model does, or by their sorted names.
        names = images.dataset.images.classes if isinstance(images, StoredImages) else ()
        by_name = dict(enumerate(sorted(range(len(names)), key=names.__getitem__)))
        ours = ours if ours.items() <= by_name.items() else {label: label for label in ours}
    if wrong := [image for image, label in labels.items() if ours[theirs[image]] != label]:
        raise stored.refusal(
            f"its labels are not those of the clean images, as for {quoted(wrong, 3)}."
            + _order_advice(stored)
        )


def _order_advice(stored: StoredSet) -> str:
    if isinstance(stored, FileSet):
        return ""
    return (
        " CIFAR-10-C and CIFAR-100-C are in the order of the original archives, which class "
        "folders do not keep. Give the archive as data.path, or use data.builtin."
    )


def _originals(
    stored: StoredSet,
    names: Sequence[str],
    rows: Mapping[str, int],
    labels: Mapping[str, int],
    images: BatchSource,
    device: torch.device,
) -> dict[str, Tensor]:
    """The first images in the crop that the set was made from. It must look like them."""
    ids = list(labels)[:SPECTRUM_IMAGES]
    if not ids:
        return {}
    first = range(min(len(images), SPECTRUM_IMAGES))
    crops = []
    for source in _in_usual_crops(images):
        batches = list(source.batches(first, device, workers=0))
        crops.append(torch.cat([batch.pixels for batch in batches]))
    ids = ids[: len(crops[0])]

    def mildest(name: str) -> Tensor:
        return as_pixels(stored.read(name, 1, [rows[image] for image in ids]), crops[0])

    distances = [
        torch.stack([(x - crop).square().mean() for crop in crops]) for x in map(mildest, names)
    ]
    clean = crops[int(torch.stack(distances).sum(0).argmin())]
    classes = torch.tensor([labels[image] for image in ids], device=device)
    for name in names:
        if _agreement(mildest(name), clean, classes) < _LEAST_AGREEMENT:
            raise stored.refusal(
                f"the images of {name} at severity 1 do not look like the clean images that they "
                "are paired with. It was made from other images, or in another order."
                + _order_advice(stored)
            )
    return dict(zip(ids, clean, strict=True))


def _in_usual_crops(images: BatchSource) -> Iterator[BatchSource]:
    yield images
    if isinstance(images, StoredImages):
        for share in _USUAL_CROPS:
            crop = CenterCrop(images.size[0], share)
            yield replace(images, dataset=replace(images.dataset, crop=crop))


def _agreement(corrupted: Tensor, clean: Tensor, labels: Tensor) -> float:
    """How often a copy correlates with its own image as much as with another of that class."""

    def pattern(images: Tensor) -> Tensor:
        size = [min(side, _THUMBNAIL_SIDE) for side in images.shape[-2:]]
        small = F.interpolate(images, size, mode="area").flatten(1).double().cpu()
        return F.normalize(small - small.mean(1, keepdim=True))

    likeness = (pattern(corrupted) @ pattern(clean).T).abs()
    others = ~torch.eye(len(labels), dtype=torch.bool)
    rivals = others & (labels[:, None] == labels).cpu()
    # An image that is alone in its class is set against all the others.
    rivals |= others & ~rivals.any(1, keepdim=True)
    wins = likeness.diagonal()[:, None] >= likeness - _TIE
    return float((wins & rivals).sum(1).div(rivals.sum(1)).nan_to_num(1).mean())
