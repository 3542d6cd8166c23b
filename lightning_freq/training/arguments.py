"""From what a `BandModule` is given to its classifier, in agreement with its data."""

import multiprocessing
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from lightning_freq.data.datamodule import DEFAULT_SIZE, BandDataModule
from lightning_freq.errors import InputError
from lightning_freq.models.classifier import (
    Classifier,
    ModelSpec,
    fit_at_size,
)
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.load import classifier_to_train, with_declared_input
from lightning_freq.models.normalisation import NONE, per_channel
from lightning_freq.spectral import Band

_DEFAULT_CLASSES = 1000
_READING = ("seed", "val_fraction", "bit_depth", "alpha")


@dataclass
class Network:
    """The arguments of a `BandModule`. What is None is left to its data."""

    model: str | nn.Module
    band: Band | str | None
    num_classes: int | None
    size: int | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    pretrained: bool

    def build(self, classes: Sequence[str] = ()) -> Classifier:
        band, size = str(Band.parse(self.band or "full")), self.size or DEFAULT_SIZE
        mean, std = per_channel("mean", self.mean), per_channel("std", self.std)
        config = ModelConfig(None, None, self.pretrained, mean, std)
        if isinstance(self.model, Classifier):
            spec = with_declared_input(self.model.spec, config)
            spec = replace(spec, band=band if self.band else spec.band, size=self.size or spec.size)
            self.size = spec.size
            if spec.band != "full":
                self.band = spec.band
            return Classifier(self.model.backbone, spec)
        if isinstance(self.model, nn.Module):
            # It takes what its Trainer feeds it. Its outputs are known once it meets data.
            normalisation = config.declared_normalisation() or NONE
            known = {"outputs": self.num_classes or 0, "size": size, "crop_pct": 1.0, "band": band}
            return Classifier.wrap(self.model, normalisation, None, **known)
        config = replace(config, name=self.model)
        names = classes or [str(output) for output in range(self.num_classes or _DEFAULT_CLASSES)]
        classifier = classifier_to_train(config, names, size, band).train()
        classifier.spec = replace(classifier.spec, classes=tuple(classes) or None)
        return classifier

    def agree(self, classifier: Classifier, data: BandDataModule, *, training: bool) -> Classifier:
        """Each side takes from the other what it was not told. Training records its band."""
        if not isinstance(self.model, str | Classifier):
            size = data.config.size or self.size or data.size
            classifier.spec = replace(classifier.spec, size=size)
            fit_at_size(classifier)
        spec = classifier.spec
        is_trained = not training and (spec.reading or isinstance(self.model, Classifier))
        settings = spec.reading | {"crop_pct": spec.crop_pct} if is_trained else {}
        data.default_to(self.band, self.size, spec.fill_for(), settings)
        if not training:
            _check_classes(spec, data.classes)
            _check_split(spec, data)
            return classifier
        if self.band is not None and Band.parse(self.band) != data.band:
            raise InputError(
                f'the module has band "{self.band}", and its data module "{data.band}". '
                "Give both the same one, or only one of them a band."
            )
        lacks_head = isinstance(self.model, str) and self.num_classes is None
        if _is_spawned(data) and (lacks_head or spec.band != str(data.band)):
            raise InputError(
                "under ddp_spawn or ddp_fork, only weights come back to your process. Give "
                "BandModule its band, and a named model num_classes."
            )
        self.band, self.size = data.band, data.size
        if lacks_head:
            self.num_classes = len(data.classes)
            classifier = _with_weights_of(classifier, self.build(data.classes))
        val = data.splits[1]
        outputs = classifier.spec.outputs
        if len(data.classes) > outputs:
            raise InputError(
                f"the data has {len(data.classes):,} classes, and the model {outputs:,} outputs."
            )
        unused = [f"unused {output}" for output in range(len(data.classes), outputs)]
        classifier.spec = replace(
            classifier.spec,
            outputs=outputs,
            classes=(*data.classes, *unused),
            size=data.size,
            crop_pct=data.val_crop.crop_pct,
            band=str(data.band),
            reading={key: getattr(data.config, key) for key in _READING},
            held_out=None if val.is_validation else val.fingerprint(),
        )
        return classifier


def _check_classes(spec: ModelSpec, classes: Sequence[str]) -> None:
    """A data module's labels are positions among its own classes."""
    if spec.classes and spec.classes[: len(classes)] != classes:
        raise InputError(
            "the data module's classes are not the model's, so its labels would mean other "
            "outputs. Use `analyze` or `eval`, which match classes by name."
        )


def _check_split(spec: ModelSpec, data: BandDataModule) -> None:
    val = data.splits[1]
    if spec.held_out is not None and not val.is_validation and val.fingerprint() != spec.held_out:
        raise InputError(
            "the data module draws other validation images than the model's training held out, so "
            "they may be ones that it was trained on. Use `eval` on the run, which has its split."
        )


def _is_spawned(data: BandDataModule) -> bool:
    is_one_of_several = data.trainer is not None and data.trainer.world_size > 1
    return is_one_of_several and multiprocessing.parent_process() is not None


def _with_weights_of(old: Classifier, new: Classifier) -> Classifier:
    """All that fits stays as the user left it, frozen or not."""
    shapes = {name: value.shape for name, value in new.state_dict().items()}
    fitting = {k: v for k, v in old.state_dict().items() if shapes.get(k) == v.shape}
    new.load_state_dict(fitting, strict=False)
    frozen = {name for name, weight in old.named_parameters() if not weight.requires_grad}
    for name, weight in new.named_parameters():
        weight.requires_grad_(name not in frozen)
    return new
