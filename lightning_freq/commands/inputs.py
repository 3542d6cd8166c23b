"""The classifier and the batches that settings ask for. `eval`, `analyze` and `show` share them."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_freq.config import Config
from lightning_freq.data.batch_source import StoredImages
from lightning_freq.data.batches import CroppedImages
from lightning_freq.data.classes import as_wordnet_ids
from lightning_freq.data.datamodule import DEFAULT_SIZE
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.opening import native_size
from lightning_freq.data.transforms import CenterCrop, evaluation_crop
from lightning_freq.data.workers import default_workers
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError
from lightning_freq.models.classifier import (
    NO_NORMALISATION,
    Classifier,
    ModelSpec,
    Normalisation,
    ask_for_normalisation,
    device_of,
    fit_at_size,
)
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.load import load_configured, with_declared_input
from lightning_freq.models.optimise import copy_of, frozen_copy
from lightning_freq.training.module import BandModule

PROCESS_BATCH = 64


def unwrapped(model: nn.Module) -> nn.Module:
    """The classifier of a `BandModule`, and the module inside DDP, which would wait for others."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"the model is a {type(model).__name__}: expected an nn.Module. "
            "load_classifier makes one from a name, a weight file or a run."
        )
    if isinstance(model, DistributedDataParallel):
        model = model.module
    if not isinstance(model, BandModule):
        return model
    if type(model).forward is BandModule.forward:
        return model.classifier
    # A subclass's own forward takes pixels, and normalises them through its classifier.
    spec = model.classifier.spec
    return model.classifier.rebuilt(model, spec.with_input(NO_NORMALISATION, spec.fill_for()))


def normalisation_of(model: nn.Module, config: ModelConfig) -> Normalisation | None:
    """What the settings declare, or else what a classifier records."""
    if isinstance(model, Classifier):
        return with_declared_input(model.spec, config).normalisation
    return config.declared_normalisation(published=_published(model))


def prepare_model(
    config: Config, device: torch.device, model: nn.Module | None = None, *, pixels: bool = False
) -> Classifier:
    """The configured model, or the one given, as a classifier on the device.

    A bare module needs its normalisation declared, unless its user has handed it floats that are
    `pixels` already. The model that was given is left as it is.
    """
    model = load_model(config) if model is None else unwrapped(model)
    if isinstance(model, Classifier):
        return _frozen(model, config, device)
    name = config.model.name or type(model).__name__
    normalisation = normalisation_of(model, config.model)
    if normalisation is None and not pixels:
        raise ask_for_normalisation(name, _published(model))
    placed = model if device_of(model) == device else copy_of(model).to(device)
    classifier = Classifier.wrap(
        placed, NO_NORMALISATION, device, name=name, band=config.band or "full"
    )
    spec = classifier.spec.with_input(normalisation or NO_NORMALISATION, config.model.fill)
    classifier = Classifier(placed, spec, device)
    if config.data.path or config.data.builtin:
        classifier.spec = replace(spec, size=data_size(config))
        fit_at_size(classifier)
    return classifier


def load_model(config: Config) -> Classifier:
    return load_configured(config.model, config.data.size, lambda: data_size(config))


def data_size(config: Config) -> int:
    """The size for a model that has none of its own."""
    has_data = config.data.path or config.data.builtin
    return config.data.size or (has_data and native_size(config.data)) or DEFAULT_SIZE


def stored_batches(
    config: Config,
    spec: ModelSpec,
    images: ImageSet,
    device: torch.device,
    local_processes: int = 1,
) -> StoredImages:
    """`images` are all the data has. The batches hold the subset that `eval.limit` asks for."""
    data = config.data
    crop = evaluation_crop(data, images, CenterCrop.of(spec))
    workers = data.workers
    if workers is None:
        workers = default_workers(local_processes, device.type == "cpu")
    batch_size = max(1, data.batch_size // ranks.world_size()) if data.batch_size else PROCESS_BATCH
    dataset = CroppedImages(images, crop, spec.size, data.seed, data.skip_damaged)
    return StoredImages.of(dataset, batch_size, workers).first(config.eval.limit)


def _frozen(model: Classifier, config: Config, device: torch.device) -> Classifier:
    spec = with_declared_input(model.spec, config.model)
    if config.band not in (None, spec.band) and spec.band != "full":
        raise InputError(
            f"band={config.band}, but the model was trained on {spec.band}. "
            f"To see it through another band, set eval.bands={config.band}."
        )
    spec = replace(
        spec,
        band=config.band or spec.band,
        size=config.data.size or spec.size,
        classes=spec.classes and tuple(as_wordnet_ids(spec.classes)),
    )
    classifier = model.rebuilt(copy_of(model.backbone), spec).to(device)
    fit_at_size(classifier)
    return frozen_copy(classifier, fold=not config.eval.layers)


def _published(module: nn.Module) -> Normalisation | None:
    """timm's modules carry the settings of their architecture's published weights."""
    settings = getattr(module, "pretrained_cfg", None) or {}
    return Normalisation(settings["mean"], settings["std"]) if "mean" in settings else None
