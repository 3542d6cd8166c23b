"""The model and the images that `analyze` was given, made to fit each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.functional import rgb_to_grayscale

from lightning_freq.commands.eval_data import labelled_images
from lightning_freq.commands.eval_model import bare_spec, crop_for, data_size, prepare_model
from lightning_freq.config import Config
from lightning_freq.data.batches import CroppedImages, Loaded, default_workers, make_loader
from lightning_freq.data.classes import imagenet_classes, readable
from lightning_freq.data.external.dataloader import Reader
from lightning_freq.data.external.dataset import dataset_of, head_outputs, reader_of
from lightning_freq.data.sources.opening import data_name
from lightning_freq.data.transforms import evaluation_crop
from lightning_freq.errors import InputError, warn
from lightning_freq.models.classifier import Classifier, ModelSpec
from lightning_freq.models.optimise import copy_of
from lightning_freq.training.measurement import UserImages
from lightning_freq.training.module import BandModule
from lightning_freq.training.pixel_model import Normalisation, PixelModel

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Subject:
    """A model on its device."""

    model: PixelModel
    device: torch.device
    name: str
    normalisation: Normalisation | None
    spec: ModelSpec | None = None
    """What a classifier knows about itself. A bare module knows nothing."""

    @classmethod
    def of(
        cls, given: Any, config: Config, normalisation: Normalisation | None, device: Any
    ) -> "Subject":
        if not isinstance(given, nn.Module):
            raise InputError(
                f"the model is a {type(given).__name__}: expected an nn.Module. "
                "load_classifier makes one from a name, a weight file or a run."
            )
        model = given.classifier if isinstance(given, BandModule) else given
        own = next((one.device for one in chain(model.parameters(), model.buffers())), "cpu")
        device = torch.empty(0, device=device or own).device
        if isinstance(model, Classifier):
            if normalisation is not None:
                mean, std = list(normalisation.mean), list(normalisation.std)
                config = replace(config, model=replace(config.model, mean=mean, std=std))
            frozen, spec, _ = prepare_model(config, device, model)
            used = Normalisation(spec.mean, spec.std)
            return cls(PixelModel(frozen), device, spec.name, used, spec)
        if normalisation is None:
            _doubt_missing_normalisation(model)
        placed = model if device == torch.device(own) else copy_of(model).to(device)
        return cls(PixelModel(placed, normalisation), device, type(model).__name__, normalisation)

    def outputs(self, pixels: Tensor) -> int:
        return self.model.check_runs(pixels[:2].to(self.device))

    def takes(self, pixels: Tensor) -> bool:
        try:
            self.outputs(pixels)
        except InputError:
            return False
        return True

    def head(self, outputs: int) -> tuple[str, ...] | None:
        """The names of the outputs, if they are known."""
        if self.spec is not None:
            return self.spec.classes
        return imagenet_classes() if outputs == len(imagenet_classes()) else None


@dataclass(frozen=True)
class Material:
    images: UserImages
    name: str
    classes: Sequence[str]
    """A readable name for each output, or none."""


def stored_images(subject: Subject, config: Config) -> Material:
    """A folder or a file, read and cropped as `eval` does it."""
    spec, is_grey = subject.spec, False
    if spec is None:
        size = data_size(config)
        probe = torch.full((2, 3, size, size), 0.5)
        is_grey = not subject.takes(probe) and subject.takes(probe[:, :1])
        try:
            outputs = subject.outputs(probe[:, :1] if is_grey else probe)
        except InputError as error:
            raise InputError(f"{error} If it needs another size of image, give size=.") from error
        spec = bare_spec(subject.name, outputs, size)
    config, found = labelled_images(config, spec)
    data = config.data
    dataset = (_GreyImages if is_grey else CroppedImages)(
        found, evaluation_crop(data, found, crop_for(spec)), spec.size, data.seed, data.skip_damaged
    )
    on_cpu = subject.device.type == "cpu"
    workers = default_workers(1, on_cpu) if data.workers is None else data.workers
    loader = make_loader(dataset, workers, batch_size=data.batch_size or _BATCH_SIZE)
    images = UserImages.of(Reader(loader), data.seed, None)
    return Material(images, data_name(data), readable(found.classes))


def given_images(subject: Subject, data: Any, config: Config) -> Material:
    """Arrays, a data set or a loader, at the size that they have."""
    reader = reader_of(data, config.data.batch_size or _BATCH_SIZE, config.data.workers or 0)
    first = next(reader.read(), None)
    if first is None:
        raise InputError("the data holds no images.")
    pixels, scale = first[0], reader.finish
    if pixels.shape[1] == 1 and _wants_colour(subject, pixels):
        reader = replace(reader, finish=lambda images: scale(images).repeat(1, 3, 1, 1))
        pixels = pixels.repeat(1, 3, 1, 1)
    outputs, dataset = subject.outputs(pixels), dataset_of(reader.loader)
    head = subject.head(outputs)
    reader = replace(reader, outputs=head_outputs(dataset, head))
    names = head or [str(name) for name in getattr(dataset, "classes", ())]
    kind = type(data if dataset is None else dataset).__name__
    return Material(
        UserImages.of(reader, config.data.seed, subject.normalisation),
        "images in memory" if isinstance(data, list | tuple) else kind,
        readable(names) if len(names) == outputs else (),
    )


def _wants_colour(subject: Subject, grey: Tensor) -> bool:
    if subject.normalisation is not None and len(subject.normalisation.mean) == 3:
        return True
    return not subject.takes(grey) and subject.takes(grey.repeat(1, 3, 1, 1))


class _GreyImages(CroppedImages):
    """Files are decoded to RGB, also for a model that takes one channel."""

    def __getitems__(self, keys: Sequence[Any]) -> list[Loaded]:
        return [
            one._replace(pixels=rgb_to_grayscale(one.pixels.float()).round().to(torch.uint8))
            for one in super().__getitems__(keys)
        ]


def _doubt_missing_normalisation(model: nn.Module) -> None:
    library = type(model).__module__.partition(".")[0]
    if library in ("timm", "torchvision", "transformers"):
        warn(
            f"The model gets pixels in [0, 1], but {library}'s models are usually trained on "
            "normalised images. Give its mean and std, or mean=0 and std=1 if it takes pixels."
        )
