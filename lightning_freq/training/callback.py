"""The callback that measures a model through each band and under attack."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image
from torch import nn

from lightning_freq.data.external.dataloader import seeded
from lightning_freq.distributed import ranks
from lightning_freq.errors import capture_warnings, warn
from lightning_freq.evaluation.conditions import training_conditions
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.fp32 import disable_tf32
from lightning_freq.models.optimise import frozen_copy
from lightning_freq.report import pictures
from lightning_freq.report.tables import write_results
from lightning_freq.results.aggregate import summarise
from lightning_freq.results.metrics import named_metrics
from lightning_freq.spectral import Band, BandFilter, Fill
from lightning_freq.store.records import RecordInfo, Records
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.measurement import UserImages, draw_examples
from lightning_freq.training.module import BandModule
from lightning_freq.training.pixel_model import Normalisation
from lightning_freq.training.validation import weights
from lightning_freq.training.validation.data import as_in_validation, has_loop
from lightning_freq.training.validation.follower import Follower
from lightning_freq.training.validation.limits import check_trainer
from lightning_freq.training.validation.logs import YieldingLog


class BandEvaluation(Callback):
    """Accuracy through each band and under attack, whenever the trainer validates or tests.

    It measures the images, preprocessing and weights of the trainer's own validation. Without a
    validation loop it measures after each epoch. `loader` is one to use instead, or the index of
    one among the trainer's several.

    The module's `forward` must map pixels in [0, 1] to logits, or images normalised with `mean`
    and `std` if those are given. `band` is the training band, and `fill` the model's
    normalisation mean. Both are by default those of the trainer's `BandDataModule`, or else
    `full` and `mean` or ImageNet's mean. `attack` holds `attack.*` settings, and further keywords
    are `eval.*` settings such as `bands` and `limit`.

    The numbers go to the trainer's loggers, to `records`, `results` and `metrics`, and to the
    folder `out` if there is one. Weights, buffers and random state are left as they were.
    """

    def __init__(
        self,
        loader: Iterable[Any] | int | None = None,
        band: Band | str | None = None,
        *,
        attack: AttackConfig | Mapping[str, Any] | None = None,
        fill: Fill | None = None,
        mean: Fill | None = None,
        std: Fill | None = None,
        seed: int = 0,
        out: str | PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        band = None if band is None else Band.parse(band)
        self._follower = Follower(loader, band, fill, Normalisation.of(mean, std), seed)
        self._seed = seed
        self._attack = attack if isinstance(attack, AttackConfig) else AttackConfig(**attack or {})
        self._settings = EvalConfig(**settings)
        self.folder = None if out is None else RunFolder(fspath(out))
        if self.folder is not None:
            self.folder.check_free_for_callback()
        self._log = YieldingLog()
        self._in_loop = True
        self._measured_epoch: int | None = None
        self._validated: weights.Weights | None = None
        self.info = RecordInfo()
        """What the records are to say of the model and the data."""
        self.records = Records()
        self.results = pd.DataFrame()
        self.metrics: dict[str, float] = {}
        self.picture: Image.Image | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._follower = replace(self._follower)
        self._in_loop, self._measured_epoch, self._validated = True, None, None
        if stage != "predict":
            check_trainer(trainer, pl_module, stage, self._follower.has_own_loader)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """What the follower has found holds on to the trainer, and cannot be pickled."""
        self._follower = replace(self._follower)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A rehearsal on two images, so that nothing is refused an epoch later."""
        with self._measuring(trainer, pl_module, None):
            images = self._follower.images(trainer, pl_module)
            ranks.on_every(lambda: self._rehearse(trainer, images))
        # A process with an empty loader skips the whole loop, and the others must not wait there.
        skips = not has_loop(trainer) or set(trainer.num_val_batches) == {0}
        self._in_loop = not ranks.any_of(skips)[0]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch, every = trainer.current_epoch, trainer.check_val_every_n_epoch
        if self._in_loop:
            # An epoch that max_steps or a resumption has cut short ends without its validation.
            is_owed = every and trainer.val_check_interval == 1 and self._measured_epoch != epoch
        else:
            is_owed = True
        if is_owed and (epoch + 1) % (every or 1) == 0:
            self._validated = weights.averaged(trainer, pl_module) or self._validated
            self._evaluate(trainer, pl_module, "on_train_epoch_end")

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        is_ours = dataloader_idx == (self._follower.index or 0)
        if batch_idx == 0 and is_ours and type(pl_module) is not BandModule:
            self._follower.start_watching(trainer, batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._follower.judge_step("test_step" if trainer.testing else "validation_step")
        # By the end of the loop, another callback may have swapped averaged weights out again.
        if self._validated is None and not trainer.sanity_checking:
            self._validated = weights.copy_of(pl_module)

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._in_loop and not trainer.sanity_checking:
            self._evaluate(trainer, pl_module, "on_validation_epoch_end")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluate(trainer, pl_module, "on_test_epoch_end")

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._follower.stop_watching()

    def _evaluate(self, trainer: Trainer, module: LightningModule, hook: str) -> None:
        validated, self._validated = self._validated, None
        with self._measuring(trainer, module, validated):
            images = self._follower.images(trainer, module)
            evaluator, band_filter = self._evaluator(trainer, images, self._model(trainer))
            info = replace(self.info, band=str(band_filter.band))
            # The survey draws random numbers, and runs only the first time.
            with seeded(self._seed):
                self.records = images.measure(evaluator, self._settings.limit, info, module.device)
            if trainer.is_global_zero:
                examples, conditions = images.examples(module.device), list(evaluator.conditions)
                self.picture = draw_examples(evaluator.model, examples, band_filter, conditions)
        self._measured_epoch = trainer.current_epoch
        self.results = summarise(self.records)
        self.metrics = named_metrics(self.records, self.results)
        if trainer.is_global_zero:
            for doubt in self.records.info.warnings:
                warn(doubt)
        if (folder := self.folder) is not None:
            ranks.on_first(lambda: self._store(folder, trainer.current_epoch))
        self._log.log(trainer, module, hook, self.metrics)

    @contextmanager
    def _measuring(
        self, trainer: Trainer, module: LightningModule, validated: weights.Weights | None
    ) -> Iterator[None]:
        with (
            seeded(self._seed),
            weights.in_place(module, validated),
            as_in_validation(trainer, module),
            # Compiled code would be compiled again for each size of batch, and for gradients.
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(False),
            disable_tf32(),
        ):
            yield

    def _model(self, trainer: Trainer) -> nn.Module:
        module = trainer.lightning_module
        is_plain = type(module).forward is BandModule.forward and module.dtype == torch.float32
        if is_plain and isinstance(module, BandModule):
            return frozen_copy(module.classifier)
        return self._follower.model(trainer)

    def _evaluator(
        self, trainer: Trainer, images: UserImages, model: nn.Module
    ) -> tuple[Evaluator, BandFilter]:
        band, fill = self._follower.band_and_fill(trainer, images.channels)
        seed, epoch = self._seed, trainer.current_epoch
        conditions = training_conditions(band, images.size, self._settings, self._attack, seed)
        run = self.folder.path.resolve().name if self.folder else ""
        return Evaluator(model, conditions, fill, seed, run, epoch), BandFilter(band, fill)

    def _rehearse(self, trainer: Trainer, images: UserImages) -> None:
        model = self._follower.model(trainer)
        examples = images.examples(trainer.strategy.root_device)
        with capture_warnings():
            evaluator, _ = self._evaluator(trainer, images, model)
            if examples.ids:
                model.check_runs(examples.pixels)
            # One condition of each family. The clean one takes a gradient, as an attack would,
            # and a search for shortcuts cannot be tried on two images.
            kinds = {one.columns()["family"]: one for one in reversed(evaluator.conditions)}
            few = [kinds[name] for name in kinds if name not in ("attack", "control", "shortcuts")]
            list(replace(evaluator, conditions=few, source=images.source).records(examples))

    def _store(self, folder: RunFolder, epoch: int) -> None:
        self.records.append_to(folder.records, epoch)
        write_results(folder, self.records, self.results)
        if self.picture is not None:
            pictures.save(self.picture, folder.examples)
