"""The LightningModule that trains a classifier through a band.

A checkpoint's `state_dict` has the backbone's own keys and no others, so that it also loads without
this package. The weights of a subclass or of an objective are stored beside it.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lightning_freq.data.datamodule import BandDataModule, Batch, TrainingBatch
from lightning_freq.errors import InputError
from lightning_freq.fp32 import disable_tf32
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.load import from_checkpoint, weights_file
from lightning_freq.models.user_code import as_untrusted
from lightning_freq.spectral import Band, BandFilter, Fill
from lightning_freq.store.checkpoints import VERSION_KEY, read_torch_file
from lightning_freq.store.files import FORMAT_VERSION
from lightning_freq.store.masks import arrays_in
from lightning_freq.training.arguments import ClassifierArguments
from lightning_freq.training.batches import LoaderBatches, labels_of
from lightning_freq.training.config import one_objective, recipe_from, recipe_of
from lightning_freq.training.ideas import Given, Ideas, listed
from lightning_freq.training.metrics import (
    RunningMeans,
    check_finite,
    is_logged_step,
    without_padding,
)
from lightning_freq.training.objectives.model import TrainingModel
from lightning_freq.training.optim import make_optimizer, peak_rate, rate_factor
from lightning_freq.training.validation_loop import loop_loader

# What a checkpoint knows of its model's data, beside the band and the normalisation.
_LEARNT_FROM_DATA = ("classes", "crop_pct", "interpolation", "squash", "reading", "held_out")
_BACKBONE, _EXTRA = "classifier.backbone.", "band_module."
# Lightning's WeightAveraging stores the average under the first, and adds the second.
_STATES = ("state_dict", "current_model_state")


class BandModule(LightningModule):
    """Trains, validates and predicts with a classifier that sees its images through one band.

    A batch is an unfiltered `(images, labels)`, or comes from a `BandDataModule`. That also gives
    the band, the size and the classes, where they are left out here.

    Args:
        model: A name, as in `model.name`, or any module that returns logits.
        band: The filter that training, validation, testing and prediction go through.
        num_classes: The outputs of a named model.
        size: The side of the images.
        mean: The mean that the network's input is normalised with, after the filter. A module
            that is given without a normalisation gets pixels in [0, 1].
        std: The deviation that goes with `mean`.
        normalisation: In the place of those: "none" or "imagenet".
        fill: The grey that a high-passed image sits on. By default the model's mean.
        inputs: Whether your loader's floats are "pixels" or "normalised" with `mean` and `std`.
            Floats within [0, 1] and uint8 images need no such word.
        augment: Augmentations, in order and before the filter. Each is a name as in
            `train.augment`, or a callable `(pixels, labels) -> (pixels, labels)`.
        objective: What is minimised: a name as in `train.objective`, or a callable
            `(model, batch) -> loss`. By default the cross-entropy.
        pretrained: Start a named model from its published weights.
        compile: Train through `torch.compile`.
        **recipe: The `train.*` settings `optimizer`, `lr`, `momentum`, `weight_decay`,
            `warmup_epochs`, `label_smoothing`, `ema_decay` and `adversarial`.

    Example:
        >>> import torch
        >>> from lightning.pytorch import Trainer
        >>> network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16 * 16, 2))
        >>> images = torch.utils.data.TensorDataset(torch.rand(8, 1, 16, 16), torch.arange(8) % 2)
        >>> module = BandModule(network, "lp4", mean=0.13, std=0.31, optimizer="adamw")
        >>> trainer = Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(module, torch.utils.data.DataLoader(images, batch_size=4))
    """

    def __init__(
        self,
        model: str | nn.Module = "mobilenetv1_100",
        band: Band | str | None = None,
        *,
        num_classes: int | None = None,
        size: int | None = None,
        mean: Fill | None = None,
        std: Fill | None = None,
        normalisation: str | None = None,
        fill: Fill | None = None,
        inputs: str | None = None,
        augment: Given | Sequence[Given] = (),
        objective: Given | None = None,
        pretrained: bool = False,
        compile: bool = False,
        **recipe: Any,
    ) -> None:
        super().__init__()
        self.recipe = recipe_from(recipe)
        config = ModelConfig.from_keywords(mean, std, normalisation, fill, pretrained=pretrained)
        self._arguments = ClassifierArguments(model, config, band, num_classes, size)
        self.classifier = self._arguments.build()
        self.loader_batches = LoaderBatches(
            inputs, knows_normalisation=self._arguments.knows_normalisation
        )
        self.ideas = Ideas(listed(augment), one_objective(objective, self.recipe.adversarial))
        self.ideas.build(self.classifier.spec)
        names = {
            "augment": [str(idea.name) for idea in self.ideas.augmentations],
            "objective": None if objective is None else str(self.ideas.all[-1].name),
        }
        self.save_hyperparameters(recipe_of(asdict(self.recipe)) | names)
        use_backbone_keys(self)
        self.train_means, self.held_out_means = RunningMeans(), RunningMeans()
        self._compile = compile
        self._compiled: Callable[[Tensor], Tensor] | None = None
        self._schedule: Any = None
        """The schedule, unless a subclass has its own."""

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | PathLike[str],
        map_location: torch.device | str | None = None,
        *,
        model: str | nn.Module | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **settings: Any,
    ) -> Self:
        """The module of a checkpoint or a run folder, with the averaged weights if it has any.

        Whatever `strict` and `weights_only` say, every weight must fit, and no code in the file
        is run. So a network of your own must be given again, as `model`, and to train on,
        your own `augment` and `objective` too.
        """
        path = weights_file(Path(checkpoint_path))
        checkpoint = read_torch_file(path)
        if not isinstance(checkpoint, dict) or VERSION_KEY not in checkpoint:
            raise InputError(
                f"{path} was not saved from a BandModule. For other weights, use "
                "BandModule(load_classifier(FILE, ARCHITECTURE))."
            )
        recipe = recipe_of(checkpoint.get("hyper_parameters") or checkpoint["config"]["train"])
        recipe = {key: as_untrusted(f"train.{key}", value) for key, value in recipe.items()}
        module = cls(from_checkpoint(checkpoint, model).train(), **recipe | settings)
        module.classifier.source = path.resolve()
        join_extras(checkpoint, only=module.state_dict())
        module.load_state_dict(checkpoint["state_dict"], strict=False)
        return module.to(map_location)

    @property
    def band(self) -> Band:
        return Band.parse(self.classifier.spec.band)

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits for N×C×H×W pixels in [0, 1]. No filter is applied."""
        return self.classifier(pixels)

    def match_data(self, data: BandDataModule, *, training: bool) -> None:
        """Give this module and its data module one band, size and fill. The latter calls this."""
        if training:
            self.classifier = self._arguments.match_for_training(self.classifier, data)
            self.ideas.build(self.classifier.spec)
            data.augment = self.ideas.augment if self.ideas.augmentations else None
        else:
            self._arguments.match_for_evaluation(self.classifier, data)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.ideas.check_given()
        self.loader_batches.reset()
        self.train_means, self.held_out_means = RunningMeans(), RunningMeans()

    def configure_callbacks(self) -> list[Callback]:
        decay = self.recipe.ema_decay
        if decay and self.trainer.precision in ("bf16-true", "16-true"):
            raise InputError("ema_decay needs 32-bit weights. Use a mixed precision.")
        return [WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(decay))] if decay else []

    def configure_optimizers(self) -> Any:
        trainer = self.trainer
        total, epochs = trainer.estimated_stepping_batches, trainer.max_epochs or -1
        if not 0 < total < math.inf:
            raise InputError("the cosine schedule needs an end: give the Trainer max_steps.")
        batch_size = getattr(trainer.train_dataloader, "batch_size", None) or 512
        batch_size *= trainer.world_size * trainer.accumulate_grad_batches
        peak = peak_rate(self.recipe, batch_size)
        optimizer = make_optimizer(self.classifier.backbone, self.recipe, peak, self.parameters())
        warmup = self.recipe.warmup_epochs * (total / epochs if epochs > 0 else total)
        factor = partial(rate_factor, warmup=warmup, total=int(total))
        self._schedule = LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": self._schedule, "interval": "step"}]

    def on_train_start(self) -> None:
        if not any(one.scheduler is self._schedule for one in self.trainer.lr_scheduler_configs):
            self._schedule = None
        if self._schedule is not None and self._schedule.last_epoch != self.global_step:
            # The rate is a function of the step, so a checkpoint need not hold a schedule.
            self._schedule.last_epoch = self.global_step - 1
            self._schedule.step()
        self._compiled = torch.compile(self.forward) if self._compile else None

    def training_batch(self, batch: Any) -> TrainingBatch:
        """A batch of `training_step` as an objective gets it: augmented, and then filtered."""
        if isinstance(batch, TrainingBatch):
            return batch
        if isinstance(batch, Batch):
            inputs, pixels, labels, ids = batch
            return TrainingBatch(inputs, labels, pixels, labels, ids, self._filter(inputs))
        pixels, clean_labels = self.loader_batches.pixels(batch, self.classifier), labels_of(batch)
        if pixels.shape[-1] != self._arguments.size:
            self._arguments.size = pixels.shape[-1]
            self.classifier.spec = replace(self.classifier.spec, size=pixels.shape[-1])
        inputs, labels = pixels, clean_labels
        with _outside_the_trainers_precision(pixels.device):
            self.ideas.build(self.classifier.spec, has_begun=True)
            if self.ideas.augmentations:
                inputs, labels = self.ideas.augment(inputs, labels)
        band_filter = self._filter(inputs)
        return TrainingBatch(band_filter(inputs), labels, pixels, clean_labels, (), band_filter)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch, smoothing = self.training_batch(batch), self.recipe.label_smoothing
        model = TrainingModel(
            self.classifier, self.forward, self._compiled, smoothing, batch.inputs
        )
        terms = self.ideas.terms(model, batch)
        loss = terms.pop("loss")
        self.train_means.add(terms)
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            for idea in self.ideas.all:
                idea.check_first_step(self)
        # From Lightning, since a subclass's step may add to the loss.
        if isinstance(outputs, Mapping) and "loss" in outputs:
            self.train_means.add({"loss": outputs["loss"] * self.trainer.accumulate_grad_batches})
        if is_logged_step(self.trainer, batch_idx):
            self._log_training()

    def on_train_epoch_end(self) -> None:
        self._log_training()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._measure(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.held_out_means.compute_and_reset("val/"))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._measure(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.held_out_means.compute_and_reset("test/"))

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Logits through the band, in full precision also where training is mixed."""
        with torch.autocast(self.device.type, enabled=False), disable_tf32():
            inputs = self._inputs(batch)
            self.loader_batches.check(self.classifier.spec.normalisation)
            return self(inputs.to(self.dtype)).float()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[VERSION_KEY] = FORMAT_VERSION
        checkpoint["model"] = asdict(self.classifier.spec)
        named = " ".join([str(self.band), *(idea.name for idea in self.ideas.all)])
        checkpoint["masks"] = list(arrays_in(named).values())
        if variables := self.ideas.variables():
            checkpoint["idea_variables"] = variables
        split_extras(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuse a `ckpt_path` whose weights were trained behind another filter or input."""
        stored, spec = checkpoint.get("model", {}), self.classifier.spec
        fill = spec.fill or stored.get("fill")
        for key, own in {
            "band": spec.band,
            "mean": spec.mean,
            "std": spec.std,
            "fill": fill,
        }.items():
            # One mean stands for the same in every channel.
            if np.any(np.asarray(stored.get(key, own)) != own):
                raise InputError(
                    f"the checkpoint has {key} {stored[key]}, and this module {own}. Make it with "
                    "BandModule.load_from_checkpoint."
                )
        self.classifier.spec = spec = replace(spec, fill=fill)
        is_fitting = self.trainer.state.fn == "fit"
        join_extras(checkpoint, only=None if is_fitting else self.state_dict())
        if is_fitting:
            self.ideas.restore_variables(checkpoint.get("idea_variables", []))
        else:
            learnt = {key: stored[key] for key in _LEARNT_FROM_DATA if key in stored}
            self.classifier.spec = replace(spec, **learnt)
            self._arguments.size = self._arguments.size or stored.get("size")
        if isinstance(data := getattr(self.trainer, "datamodule", None), BandDataModule):
            self.match_data(data, training=is_fitting)

    def _measure(self, batch: Any, batch_idx: int) -> None:
        loader, _ = loop_loader(self.trainer, None)
        logits, labels = self.predict_step(batch), self._labels(batch)
        logits, labels = (without_padding(rows, batch_idx, loader) for rows in (logits, labels))
        loss = F.cross_entropy(logits, labels, reduction="none")
        classes = labels if labels.ndim == 1 else labels.argmax(1)
        valid = ~logits.isnan().any(1)
        top1 = logits.argmax(1) == classes
        top5 = (logits.topk(min(5, logits.shape[1])).indices == classes[:, None]).any(1)
        self.held_out_means.add({"loss": loss, "top1": top1 & valid, "top5": top5 & valid})

    def _log_training(self) -> None:
        """Log the means since the last row, and the rate of the last step."""
        means = self.train_means.compute_and_reset("train/")
        self.loader_batches.check(self.classifier.spec.normalisation)
        if self.ideas.all:
            check_finite(float(means.get("train/loss", 0)), self.global_step, self.ideas.all)
        if means and self._schedule is not None:
            rate = self._schedule.base_lrs[0] * self._schedule.lr_lambdas[0](self.global_step - 1)
            means["train/lr"] = torch.tensor(rate, dtype=torch.float64)
        self.log_dict(means)

    def _inputs(self, batch: Any) -> Tensor:
        if isinstance(batch, Batch):
            return batch.inputs
        pixels = self.loader_batches.pixels(batch, self.classifier)
        return self._filter(pixels)(pixels)

    def _filter(self, pixels: Tensor) -> BandFilter:
        return BandFilter(self.band, self.classifier.spec.fill_for(pixels.shape[1]))

    def _labels(self, batch: Any) -> Tensor:
        return batch.labels if isinstance(batch, Batch) else labels_of(batch)


@contextmanager
def _outside_the_trainers_precision(device: torch.device) -> Iterator[None]:
    """Within a step, Lightning turns autocast on or changes the default type."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)


def use_backbone_keys(module: nn.Module) -> None:
    module.register_state_dict_post_hook(_to_stored)
    module.register_load_state_dict_pre_hook(_from_stored)


def split_extras(checkpoint: dict[str, Any]) -> None:
    """Move the weights that are not the backbone's out of a checkpoint's state dicts."""
    for name in filter(checkpoint.get, _STATES):
        state = checkpoint[name]
        if extras := {key: state.pop(key) for key in list(state) if key.startswith(_EXTRA)}:
            checkpoint.setdefault("extra_weights", {})[name] = extras


def join_extras(checkpoint: dict[str, Any], only: Collection[str] | None = None) -> None:
    """Move them back: all of them, or those whose keys are in `only`."""
    for name, extras in checkpoint.pop("extra_weights", {}).items():
        checkpoint[name].update({k: v for k, v in extras.items() if only is None or k in only})


def _to_stored(_module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, value in _taken(state, prefix).items():
        stored = key.removeprefix(_BACKBONE) if key.startswith(_BACKBONE) else _EXTRA + key
        state[prefix + stored] = value


def _from_stored(_module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, value in _taken(state, prefix).items():
        own = key.removeprefix(_EXTRA) if key.startswith(_EXTRA) else _BACKBONE + key
        state[prefix + own] = value


def _taken(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}
