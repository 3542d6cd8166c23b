"""The classifier that `eval` and `show` work on, and the crop that goes with it."""

import hashlib
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_freq.attacks.checks import check_model
from lightning_freq.attacks.forward import evaluating, predict
from lightning_freq.config import Config
from lightning_freq.data.classes import as_wordnet_ids, imagenet_classes
from lightning_freq.data.datamodule import DEFAULT_SIZE
from lightning_freq.data.sources.opening import native_size
from lightning_freq.data.transforms import RECIPE_CROP_PCT, CenterCrop
from lightning_freq.errors import InputError, warn
from lightning_freq.models.classifier import Classifier, ModelSpec, check_runs_at
from lightning_freq.models.load import load_configured
from lightning_freq.models.optimise import copy_of, frozen_copy
from lightning_freq.spectral import IMAGENET_MEAN


def prepare_model(
    config: Config, device: torch.device, given: nn.Module | None = None
) -> tuple[nn.Module, ModelSpec, str]:
    """The model on the device, its spec under these settings, and its weights' fingerprint."""
    model = given
    if model is None:
        model = load_configured(config.model, config.data.size, lambda: data_size(config))
    spec = model.spec if isinstance(model, Classifier) else _describe(model, config)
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
        **config.model.normalisation(),
    )
    fingerprint = _fingerprint(model, spec.size)
    if isinstance(model, Classifier):
        classifier = Classifier(copy_of(model.backbone), spec).to(device)
        check_runs_at(classifier, spec.size)
        return frozen_copy(classifier), spec, fingerprint
    is_there = all(tensor.device == device for tensor in model.parameters())
    return model if is_there else copy_of(model).to(device), spec, fingerprint


def crop_for(spec: ModelSpec) -> CenterCrop:
    return CenterCrop(spec.size, spec.crop_pct, spec.interpolation, spec.squash)


def data_size(config: Config) -> int:
    """The size for a model that has none of its own."""
    has_data = config.data.path or config.data.builtin
    return config.data.size or (has_data and native_size(config.data)) or DEFAULT_SIZE


def bare_spec(name: str, outputs: int, size: int) -> ModelSpec:
    """A bare module normalises for itself, so the mean only serves as the filter's fill."""
    return ModelSpec(
        name=name,
        outputs=outputs,
        classes=imagenet_classes() if outputs == len(imagenet_classes()) else None,
        size=size,
        mean=IMAGENET_MEAN,
        std=(1.0, 1.0, 1.0),
        crop_pct=RECIPE_CROP_PCT,
        interpolation="bilinear",
    )


def _describe(module: nn.Module, config: Config) -> ModelSpec:
    if config.model.std:
        warn(
            "A module that is given in memory gets pixels in [0, 1], so model.mean and model.std "
            "do not normalise them. Put that in the module, or use analyze(…, mean=…, std=…)."
        )
    size = data_size(config)
    with evaluating(module):
        outputs = check_model(module, _probe(module, size))
    return bare_spec(config.model.name or type(module).__name__, outputs, size)


def _probe(module: nn.Module, size: int) -> Tensor:
    pixels = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    return pixels.to(next((parameter.device for parameter in module.parameters()), None))


def _fingerprint(model: nn.Module, size: int) -> str:
    digest = hashlib.sha256()
    if not isinstance(model, Classifier):
        # Two modules with the same weights may differ in their code, or in a filter.
        with evaluating(model):
            spread, mean = torch.std_mean(predict(model, _probe(model, size)))
        digest.update(f"{model} {spread:.3g} {mean:.3g}".encode())
    elif model.spec.code or model.spec.args:
        digest.update(f"{model.spec.code} {sorted(model.spec.args.items())}".encode())
    for tensor in filter(torch.is_tensor, model.state_dict().values()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:10]
