"""The callback that measures a model through each band and under attack."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from lightning_freq import ranks
from lightning_freq.data.evaluation_images import EvaluationBatch, EvaluationImages
from lightning_freq.data.module import BandDataModule
from lightning_freq.errors import InputError, warn
from lightning_freq.evaluation.conditions import Condition, attacks_in, training_conditions
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.examples import attack_examples
from lightning_freq.evaluation.sharing import measure, own_share
from lightning_freq.models.freezing import frozen_copy
from lightning_freq.reporting import pictures
from lightning_freq.reporting.metrics import named_metrics
from lightning_freq.reporting.results import summarise
from lightning_freq.reporting.tables import write_results
from lightning_freq.reporting.terminal import Progress
from lightning_freq.spectral import IMAGENET_MEAN, Band, BandFilter, Fill
from lightning_freq.store.records import RecordInfo, Records
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.module import BandModule

_EXAMPLE_IMAGES, _EXAMPLE_ATTACKS = 2, 2


class BandEvaluation(Callback):
    """Accuracy through each band and under attack: after each epoch, and in validate and test.

    The module's `forward` must map pixels in [0, 1] to logits. `loader` gives unfiltered
    (pixels, labels), and is by default the trainer's validation or test loader. `band` is the
    training band, and `fill` the model's normalisation mean. Both are by default those of the
    trainer's `BandDataModule`, or else `full` and ImageNet's mean. `attack` holds `attack.*`
    settings, and further keywords are `eval.*` settings such as `bands` and `limit`.

    The numbers go to the trainer's loggers, to `records`, `results` and `metrics`, and to the
    folder `out` if there is one. Weights, buffers and random state are left as they were.
    """

    def __init__(
        self,
        loader: DataLoader[Any] | None = None,
        band: Band | str | None = None,
        *,
        attack: AttackConfig | Mapping[str, Any] | None = None,
        fill: Fill | None = None,
        seed: int = 0,
        out: str | PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self._loader, self._fill, self._seed = loader, fill, seed
        self._band = None if band is None else Band.parse(band)
        self._attack = attack if isinstance(attack, AttackConfig) else AttackConfig(**attack or {})
        self._settings = EvalConfig(**settings)
        self._folder = None if out is None else RunFolder(fspath(out))
        self._images: EvaluationImages | None = None
        self.info = RecordInfo()
        """What the records are to say of the model and the data."""
        self.records = Records()
        self.results = pd.DataFrame()
        self.metrics: dict[str, float] = {}
        self.picture: Image.Image | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._images = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluate(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.VALIDATING:
            self._evaluate(trainer, pl_module)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluate(trainer, pl_module)

    def _evaluate(self, trainer: Trainer, module: LightningModule) -> None:
        with isolate_rng(module.device.type == "cuda"), _first_process_buffers(module):
            # Whatever a module's forward draws must not depend on what ran before.
            torch.manual_seed(self._seed)
            if self._images is None:
                self._images = EvaluationImages.from_loader(self._find_loader(trainer), self._seed)
            with torch.inference_mode(False):
                self._measure(trainer, module, self._images)
        self.results = summarise(self.records)
        self.metrics = named_metrics(self.records, self.results)
        module.log_dict(self.metrics)
        if trainer.is_global_zero:
            for doubt in self.records.info.warnings:
                warn(doubt)
        if (folder := self._folder) is not None:
            ranks.on_first(lambda: self._store(folder, trainer.current_epoch))

    def _measure(self, trainer: Trainer, module: LightningModule, images: EvaluationImages) -> None:
        head = range(min(_EXAMPLE_IMAGES, len(images)))
        first = ranks.on_every(
            lambda: next(
                replace(images, batch_size=len(head)).batches(head, module.device, workers=0)
            )
        )
        band, fill = self._band_and_fill(trainer, first.pixels.shape[1])
        size = (first.pixels.shape[-2], first.pixels.shape[-1])
        conditions = training_conditions(band, size, self._settings, self._attack, self._seed)
        model = frozen_copy(module.classifier) if isinstance(module, BandModule) else module
        run = self._folder.path.resolve().name if self._folder else ""
        evaluator = Evaluator(model, conditions, fill, self._seed, run, trainer.current_epoch)
        positions = range(len(images))[: self._settings.limit]
        progress = Progress("Evaluating", len(positions), "images", shown=trainer.is_global_zero)
        info = replace(self.info, band=str(band), size=size)
        parts = []
        with closing(images.batches(own_share(positions), module.device)) as own, closing(progress):
            for part, count in measure(evaluator, own, info):
                parts.append(part)
                progress.advance(count)
        self.records = Records.join(parts)
        if not len(self.records.table):
            raise InputError("every validation image is damaged.")
        if trainer.is_global_zero and first.ids and first.pixels.shape[1] in (1, 3):
            self.picture = _draw_examples(model, first, BandFilter(band, fill), conditions)

    def _store(self, folder: RunFolder, epoch: int) -> None:
        self.records.append_to(folder.records, epoch)
        write_results(folder, self.records, self.results)
        if self.picture is not None:
            pictures.save(self.picture, folder.examples)

    def _find_loader(self, trainer: Trainer) -> DataLoader[Any]:
        loader: Any = self._loader
        if loader is None:
            loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        if loader is None and (data := getattr(trainer, "datamodule", None)) is not None:
            loader = data.val_dataloader()
        if not isinstance(loader, DataLoader):
            raise InputError("BandEvaluation needs one DataLoader of unfiltered images: pass it.")
        return loader

    def _band_and_fill(self, trainer: Trainer, channels: int) -> tuple[Band, Fill]:
        data = getattr(trainer, "datamodule", None)
        if isinstance(data, BandDataModule):
            band, fill = data.band, data.fill
        else:
            band, fill = Band.parse("full"), IMAGENET_MEAN if channels == 3 else 0.5
        return self._band or band, fill if self._fill is None else self._fill


@contextmanager
def _first_process_buffers(module: nn.Module) -> Iterator[None]:
    """BatchNorm statistics differ between processes, and a checkpoint holds the first one's."""
    buffers = list(module.buffers()) if ranks.world_size() > 1 else []
    own = [buffer.clone() for buffer in buffers]
    shared = ranks.on_first(lambda: [buffer.cpu() for buffer in own])
    for buffer, value in zip(buffers, shared, strict=True):
        buffer.data.copy_(value)
    try:
        yield
    finally:
        for buffer, value in zip(buffers, own, strict=True):
            buffer.data.copy_(value)


def _draw_examples(
    model: nn.Module, batch: EvaluationBatch, band_filter: BandFilter, conditions: list[Condition]
) -> Image.Image:
    inputs = band_filter(batch.pixels)
    attacks = attacks_in(conditions)[:_EXAMPLE_ATTACKS]
    attacked = attack_examples(model, inputs, batch.labels, attacks)
    return pictures.draw(
        [
            [
                pictures.Tile("unfiltered", batch.pixels[row]),
                pictures.Tile(f"through {band_filter.band}", inputs[row]),
                *pictures.attack_tiles(inputs[row], {name: x[row] for name, x in attacked.items()}),
            ]
            for row in range(len(inputs))
        ]
    )
