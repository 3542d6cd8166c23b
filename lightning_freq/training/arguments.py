"""Builds a `BandModule`'s classifier from its arguments, and matches it to its data module."""

import multiprocessing
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from torch import nn

from lightning_freq.data.datamodule import DEFAULT_SIZE, BandDataModule
from lightning_freq.data.transforms import CenterCrop
from lightning_freq.errors import InputError
from lightning_freq.models.classifier import NO_NORMALISATION, Classifier, ModelSpec, fit_at_size
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.load import classifier_to_train, with_declared_input
from lightning_freq.spectral import Band

_DEFAULT_CLASSES = 1000
# The `data.*` settings that a later measurement needs in order to read the images as training did.
_READING = (
    *("seed", "val_fraction", "subsets", "bit_depth", "alpha", "quantise"),
    *("augmentation", "crop_pct"),
)


@dataclass
class ClassifierArguments:
    """What a `BandModule` was told about its classifier. What is None is left to its data."""

    model: str | nn.Module
    config: ModelConfig
    """The normalisation, the fill, and whether to start from published weights."""
    band: Band | str | None
    num_classes: int | None
    size: int | None

    @property
    def is_bare_module(self) -> bool:
        return not isinstance(self.model, str | Classifier)

    @property
    def knows_normalisation(self) -> bool:
        return not self.is_bare_module or self.config.declared_normalisation() is not None

    def build(self, classes: Sequence[str] = ()) -> Classifier:
        band, size = str(Band.parse(self.band or "full")), self.size or DEFAULT_SIZE
        if isinstance(self.model, Classifier):
            spec = with_declared_input(self.model.spec, self.config)
            spec = replace(spec, band=band if self.band else spec.band, size=self.size or spec.size)
            self.size = spec.size
            if spec.band != "full":
                self.band = spec.band
            return self.model.rebuilt(self.model.backbone, spec)
        if isinstance(self.model, nn.Module):
            # It takes what its Trainer feeds it. Its outputs are known once it meets data.
            return Classifier.wrap(
                self.model,
                self.config.declared_normalisation() or NO_NORMALISATION,
                outputs=self.num_classes or 0,
                size=size,
                crop_pct=1.0,
                band=band,
                fill=tuple(self.config.fill) if self.config.fill else None,
            )
        names = classes or [str(output) for output in range(self.num_classes or _DEFAULT_CLASSES)]
        config = replace(self.config, name=self.model)
        classifier = classifier_to_train(config, names, size, band).train()
        classifier.spec = replace(classifier.spec, classes=tuple(classes) or None)
        return classifier

    def match_for_evaluation(self, classifier: Classifier, data: BandDataModule) -> None:
        """Where the data module was given nothing else, let it read images as training did."""
        self._count_outputs(classifier, data)
        spec = classifier.spec
        crop = None
        if spec.reading or isinstance(self.model, Classifier):
            crop = CenterCrop.of(spec)
        data.default_to(self.band, self.size, spec.fill_for(), spec.reading, crop)
        _check_classes(spec, data.classes)
        _check_split(spec, data)

    def match_for_training(self, classifier: Classifier, data: BandDataModule) -> Classifier:
        """Give both one band, size and fill, and record in the spec how the data is read.

        A named model without `num_classes` comes back with a new head for the data's classes.
        """
        data.default_to(self.band, self.size, classifier.spec.fill_for())
        self._check_same_filter(classifier.spec, data)
        self._count_outputs(classifier, data)
        lacks_head = isinstance(self.model, str) and self.num_classes is None
        fill = data.own_fill or classifier.spec.fill
        is_told = (classifier.spec.band, classifier.spec.fill) == (str(data.band), fill)
        if _is_spawned(data) and (lacks_head or not is_told):
            raise InputError(
                "under ddp_spawn or ddp_fork, only weights come back to your process. Give "
                "BandModule the data module's band and fill, and a named model num_classes."
            )
        self.band, self.size = data.band, data.size
        if lacks_head:
            self.num_classes = len(data.classes)
            classifier = _with_weights_of(classifier, self.build(data.classes))
        classifier.spec = _trained_on(replace(classifier.spec, fill=fill), data)
        data.fill = classifier.spec.fill_for()
        return classifier

    def _count_outputs(self, classifier: Classifier, data: BandDataModule) -> None:
        """Run a bare module once, to learn its outputs and whether it takes grey images."""
        if self.is_bare_module:
            size = data.config.size or self.size or data.size
            classifier.spec = replace(classifier.spec, size=size)
            fit_at_size(classifier)

    def _check_same_filter(self, spec: ModelSpec, data: BandDataModule) -> None:
        if self.band is not None and Band.parse(self.band) != data.band:
            raise InputError(
                f'the module has band "{self.band}", and its data module "{data.band}". '
                "Give both the same one, or only one of them a band."
            )
        if spec.fill and data.own_fill and spec.fill != data.own_fill:
            raise InputError(
                f"the module has fill {spec.fill}, and its data module {data.own_fill}. "
                "Give both the same one, or only one of them a fill."
            )


def _trained_on(spec: ModelSpec, data: BandDataModule) -> ModelSpec:
    if len(data.classes) > spec.outputs:
        raise InputError(
            f"the data has {len(data.classes):,} classes, and the model {spec.outputs:,} outputs."
        )
    unused = [f"unused {output}" for output in range(len(data.classes), spec.outputs)]
    val, crop = data.splits[1], data.val_crop
    return replace(
        spec,
        classes=(*data.classes, *unused),
        size=data.size,
        crop_pct=crop.crop_pct,
        interpolation=crop.interpolation,
        squash=crop.squash,
        band=str(data.band),
        reading={key: value for key, value in asdict(data.config).items() if key in _READING},
        held_out=None if val.is_validation else val.fingerprint(),
    )


def _check_classes(spec: ModelSpec, classes: Sequence[str]) -> None:
    """A data module's labels are positions among its own classes."""
    if spec.classes and spec.classes[: len(classes)] != classes:
        raise InputError(
            "the data module's classes are not the model's, so its labels would mean other "
            "outputs. Use `analyze` or `eval`, which match classes by name."
        )
    if not spec.classes and spec.outputs != len(classes):
        raise InputError(
            f"the data module has {len(classes):,} classes, and the model {spec.outputs:,} outputs "
            "without names, so it is unknown which output a label means. Use `analyze` or "
            "`eval`, which take a class map."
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
    """Copy each weight whose shape is unchanged, and keep frozen what the user has frozen."""
    shapes = {name: value.shape for name, value in new.state_dict().items()}
    fitting = {k: v for k, v in old.state_dict().items() if shapes.get(k) == v.shape}
    new.load_state_dict(fitting, strict=False)
    frozen = {name for name, weight in old.named_parameters() if not weight.requires_grad}
    for name, weight in new.named_parameters():
        weight.requires_grad_(name not in frozen)
    return new
