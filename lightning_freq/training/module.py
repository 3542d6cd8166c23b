"""The LightningModule."""

import math
from collections.abc import Callable, Mapping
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

from lightning_freq.data.datamodule import BandDataModule, Batch
from lightning_freq.errors import InputError
from lightning_freq.fp32 import disable_tf32
from lightning_freq.models.load import from_checkpoint, weights_file
from lightning_freq.spectral import Band, BandFilter
from lightning_freq.store.checkpoints import VERSION_KEY, read_torch_file
from lightning_freq.store.files import FORMAT_VERSION
from lightning_freq.store.masks import arrays_in
from lightning_freq.training.arguments import Network
from lightning_freq.training.config import recipe_from, recipe_of
from lightning_freq.training.metrics import RunningMeans, without_padding
from lightning_freq.training.optim import make_optimizer, peak_rate, rate_factor
from lightning_freq.training.validation.loop import loop_loader
from lightning_freq.training.weight_names import store_backbone_keys


class BandModule(LightningModule):
    """Trains, validates and predicts with a classifier that sees its images through one band.

    `model` is a name, as in `model.name`, or any module that gives logits. It gets pixels that
    are normalised with `mean` and `std`; a module given without them gets pixels in [0, 1].
    Further keywords are the recipe's `train.*` settings: `optimizer`, `lr`, `momentum`,
    `weight_decay`, `warmup_epochs`, `label_smoothing`, `ema_decay` and `adversarial`.

    A batch is unfiltered (pixels, labels), or comes from a `BandDataModule`. That also gives the
    band, the size and the classes, where they are left out here.
    """

    def __init__(
        self,
        model: str | nn.Module = "mobilenetv1_100",
        band: Band | str | None = None,
        *,
        num_classes: int | None = None,
        size: int | None = None,
        mean: float | list[float] | tuple[float, ...] | None = None,
        std: float | list[float] | tuple[float, ...] | None = None,
        pretrained: bool = False,
        compile: bool = False,
        **recipe: Any,
    ) -> None:
        super().__init__()
        self.recipe = recipe_from(recipe)
        self.save_hyperparameters(recipe_of(asdict(self.recipe)))
        self._network = Network(model, band, num_classes, size, mean, std, pretrained)
        self.classifier = self._network.build()
        store_backbone_keys(self)
        self.train_means = RunningMeans("loss", "top1")
        self.held_out_means = RunningMeans("loss", "top1", "top5")
        self._compile = compile
        self._compiled: Callable[[Tensor], Tensor] | None = None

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
        is run. So a network of your own must be given again, as `model`.
        """
        path = weights_file(Path(checkpoint_path))
        checkpoint = read_torch_file(path)
        if not isinstance(checkpoint, dict) or VERSION_KEY not in checkpoint:
            raise InputError(
                f"{path} was not saved from a BandModule. For other weights, use "
                "BandModule(load_classifier(FILE, ARCHITECTURE))."
            )
        recipe = recipe_of(checkpoint.get("hyper_parameters") or checkpoint["config"]["train"])
        return cls(from_checkpoint(checkpoint, model).train(), **recipe | settings).to(map_location)

    @property
    def band(self) -> Band:
        return Band.parse(self.classifier.spec.band)

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits for N×C×H×W pixels in [0, 1]. No filter is applied."""
        return self.classifier(pixels)

    def agree_with(self, data: BandDataModule, *, training: bool) -> None:
        """Give this module and its data module one band, size and fill."""
        self.classifier = self._network.agree(self.classifier, data, training=training)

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
        optimizer = make_optimizer(self.classifier.backbone, self.recipe, peak)
        warmup = self.recipe.warmup_epochs * (total / epochs if epochs > 0 else total)
        schedule = LambdaLR(optimizer, partial(rate_factor, warmup=warmup, total=int(total)))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_start(self) -> None:
        schedule: Any = self.lr_schedulers()
        if schedule.last_epoch != self.global_step:
            # A checkpoint of format 1 holds the step, and no schedule.
            schedule.last_epoch = self.global_step - 1
            schedule.step()
        # Only the training pass: attacks change their batch's size at every step.
        self._compiled = torch.compile(self.classifier.forward) if self._compile else None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = self._inputs(batch), self._labels(batch)
        if attack := self.recipe.adversarial.attack(self.band, inputs.shape[-1]):
            seeds = torch.randint(2**31, (len(labels),)).tolist()
            # Without loss scaling, fp16 would round small gradients to 0.
            in_bf16 = self.trainer.precision == "bf16-mixed"
            with torch.autocast(self.device.type, torch.bfloat16, enabled=in_bf16):
                inputs = attack.run(
                    self.classifier, inputs, labels, seeds=seeds, training=True
                ).images
        logits = (self._compiled or self.classifier)(inputs.to(self.dtype)).float()
        if batch_idx == 0:
            seen: dict[str, Any] = {"size": inputs.shape[-1], "outputs": logits.shape[1]}
            if inputs.shape[1] == 1:
                seen["grey"] = True
            self.classifier.spec = replace(self.classifier.spec, **seen)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.recipe.label_smoothing)
        self.train_means.add(loss=loss, top1=logits.argmax(1) == labels)
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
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
            return self(self._inputs(batch).to(self.dtype)).float()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[VERSION_KEY] = FORMAT_VERSION
        checkpoint["model"] = asdict(self.classifier.spec)
        checkpoint["masks"] = list(arrays_in(f"{self.band} {self.recipe}").values())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A Trainer's `ckpt_path` brings only weights, which must suit what this module is."""
        stored, spec = checkpoint.get("model", {}), self.classifier.spec
        for key in ("band", "mean", "std"):
            # One mean stands for the same in every channel.
            if np.any(np.asarray(stored.get(key, getattr(spec, key))) != getattr(spec, key)):
                raise InputError(
                    f"the checkpoint has {key} {stored[key]}, and this module "
                    f"{getattr(spec, key)}. Make it with BandModule.load_from_checkpoint."
                )
        kept = {key: stored[key] for key in ("reading", "held_out") if key in stored}
        if self.trainer.state.fn != "fit" and kept:
            self.classifier.spec = replace(spec, **kept)
            if isinstance(data := getattr(self.trainer, "datamodule", None), BandDataModule):
                self.agree_with(data, training=False)

    def _measure(self, batch: Any, batch_idx: int) -> None:
        loader, _ = loop_loader(self.trainer, None)
        logits, labels = self.predict_step(batch), self._labels(batch)
        logits, labels = (without_padding(rows, batch_idx, loader) for rows in (logits, labels))
        valid = ~logits.isnan().any(1)
        top5 = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        self.held_out_means.add(
            loss=F.cross_entropy(logits, labels, reduction="none"),
            top1=(logits.argmax(1) == labels) & valid,
            top5=top5.any(1) & valid,
        )

    def _log_training(self) -> None:
        """The means since the last row, and the rate of the last step."""
        if means := self.train_means.compute_and_reset("train/"):
            schedule: Any = self.lr_schedulers()
            rate = schedule.base_lrs[0] * schedule.lr_lambdas[0](self.global_step - 1)
            self.log_dict(means | {"train/lr": torch.tensor(rate, dtype=torch.float64)})

    def _inputs(self, batch: Any) -> Tensor:
        if isinstance(batch, Batch):
            return batch.inputs
        pixels = batch if isinstance(batch, Tensor) else _pair(batch)[0]
        return BandFilter(self.band, self.classifier.spec.fill_for(pixels.shape[1]))(pixels)

    def _labels(self, batch: Any) -> Tensor:
        return batch.labels if isinstance(batch, Batch) else _pair(batch)[1].long()


def is_logged_step(trainer: Any, batch_idx: int) -> bool:
    """Whether Lightning hands its loggers a row after this batch."""
    has_stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
    every = trainer.log_every_n_steps
    return bool(has_stepped and every and trainer.global_step % every == 0)


def _pair(batch: Any) -> Any:
    if isinstance(batch, Mapping | Tensor):
        raise InputError(f"the loader gives a {type(batch).__name__}: expected (pixels, labels).")
    return batch
