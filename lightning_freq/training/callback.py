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

from lightning_freq.data.batch_source import BatchSource
from lightning_freq.data.external.batches import check_inputs
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError
from lightning_freq.evaluation.conditions import Condition, training_conditions
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.evaluation.measure import measure, measuring, rehearse
from lightning_freq.models.classifier import per_channel
from lightning_freq.models.config import ModelConfig
from lightning_freq.report import pictures
from lightning_freq.report.result import Result
from lightning_freq.spectral import Band, Fill
from lightning_freq.store.records import RecordInfo, Records
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.validation import weights
from lightning_freq.training.validation.source import ValidationSource
from lightning_freq.training.validation_loop import as_in_validation, check_trainer, has_loop


class BandEvaluation(Callback):
    """Measures accuracy through each band and under attack, whenever the trainer validates.

    It measures `forward` on the images, preprocessing and weights of the trainer's own validation.
    Without a validation loop it measures after each epoch. The numbers go to the trainer's
    loggers, and to `records`, `results` and `metrics`. Weights, buffers and random state are left
    as they were.

    Args:
        loader: A loader to measure in the place of the trainer's, or the index of one among the
            trainer's several.
        band: The training band. By default that of the `BandDataModule` or `BandModule`, or `full`.
        attack: A dict of `attack.*` settings. `{"method": "none"}` turns attacks off.
        fill: The grey that a high-passed image sits on. By default the model's mean.
        mean: The mean that `forward` expects its input to be normalised with. Without it,
            `forward` takes what the trainer feeds it, which must be pixels.
        std: The deviation that goes with `mean`.
        normalisation: In the place of those: "none" or "imagenet".
        inputs: Whether the batches hold "pixels" or "normalised" images. By default what `forward`
            is given tells, or else their range.
        seed: Seeds the subsets and the attacks.
        out: A folder for the records.
        **settings: `eval.*` settings such as `bands` and `limit`.

    Example:
        >>> bands = BandEvaluation(bands=["lp8", "hp8"], mean=0.5, std=0.25)
        >>> trainer = Trainer(callbacks=[bands], logger=False)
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
        normalisation: str | None = None,
        inputs: str | None = None,
        seed: int = 0,
        out: str | PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        check_inputs(inputs)
        model = ModelConfig.from_keywords(mean, std, normalisation)
        self._source = ValidationSource(
            loader,
            None if band is None else Band.parse(band),
            per_channel("fill", fill),
            model.declared_normalisation(),
            inputs,
            seed,
            fold=not settings.get("layers"),
        )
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
        self._source = replace(self._source)
        self._in_loop, self._measured_epoch, self._validated = True, None, None
        if self._attack.save and self.folder is None:
            raise InputError("saving attacked images needs a folder. Give BandEvaluation out=.")
        if stage != "predict":
            check_trainer(trainer, pl_module, stage, self._source.has_own_loader)
        # What a module caches in inference mode could not be used for the attacks' gradients.
        trainer.validate_loop.inference_mode = trainer.test_loop.inference_mode = False

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """What the source has found holds on to the trainer, and cannot be pickled."""
        self._source = replace(self._source)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A rehearsal on two images, so that nothing is refused an epoch later."""
        with self._measuring(trainer, pl_module, None):
            classifier, images = self._source.find(trainer)
            ranks.on_every(lambda: rehearse(classifier, images, self._conditions(trainer, images)))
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
        if batch_idx == 0 and dataloader_idx == (self._source.index or 0):
            self._source.before_step(trainer, batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._source.after_step("test_step" if trainer.testing else "validation_step")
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
        self._source.stop_watching()

    def _evaluate(self, trainer: Trainer, module: LightningModule, hook: str) -> None:
        validated, self._validated = self._validated, None
        with self._measuring(trainer, module, validated):
            classifier, images = self._source.find(trainer)
            self.records, self.picture = measure(
                classifier,
                images.first(self._settings.limit),
                self._conditions(trainer, images),
                self.info,
                seed=self._seed,
                run=self.folder.path.resolve().name if self.folder else "",
                epoch=trainer.current_epoch,
                attacked=self.folder.attacked if self.folder and self._attack.save else None,
            )
        self._measured_epoch = trainer.current_epoch
        result = Result(self.records)
        self.results, self.metrics = result.results, result.metrics()
        if (folder := self.folder) is not None:
            ranks.on_first(lambda: self._store(result, folder, trainer.current_epoch))
        self._log.log(trainer, module, hook, self.metrics)

    @contextmanager
    def _measuring(
        self, trainer: Trainer, module: LightningModule, validated: weights.Weights | None
    ) -> Iterator[None]:
        with (
            weights.in_place(module, validated),
            as_in_validation(trainer),
            measuring(module, self._seed),
        ):
            yield

    def _conditions(self, trainer: Trainer, images: BatchSource) -> list[Condition]:
        band = self._source.training_band(trainer)
        return training_conditions(
            band, images.size, self._settings, self._attack, self._seed, images.highest_radius
        )

    def _store(self, result: Result, folder: RunFolder, epoch: int) -> None:
        self.records.append_to(folder.records, epoch)
        result.write_tables(folder)
        if self.picture is not None:
            pictures.save(self.picture, folder.examples)


class YieldingLog:
    def __init__(self) -> None:
        self._logged: dict[str, float] = {}

    def log(
        self, trainer: Trainer, module: LightningModule, hook: str, metrics: Mapping[str, float]
    ) -> None:
        """Log as soon as the module's own `hook` has run, which follows the callbacks' hooks.

        Two values logged under one name in one hook would be averaged. Until then, the numbers
        stand in `callback_metrics`, where any of the user's own replace them.
        """
        shown = trainer.callback_metrics
        free = [name for name in metrics if name not in shown or self._is_ours(name, shown[name])]
        provisional = {name: torch.tensor(metrics[name]) for name in free}
        shown.update(provisional)
        patched, run_hook = vars(module).get(hook), getattr(module, hook)

        def then_log() -> None:
            if patched is None:
                delattr(module, hook)
            else:
                setattr(module, hook, patched)
            run_hook()
            now = trainer.callback_metrics
            kept = {name for name in free if now.get(name) is provisional[name]}
            kept = kept.intersection(*ranks.gather(kept))
            self._logged = {name: metrics[name] for name in free if name in kept}
            # All processes hold the same numbers, so their maximum is exact.
            module.log_dict(self._logged, sync_dist=True, reduce_fx="max")

        setattr(module, hook, then_log)

    def _is_ours(self, name: str, shown: torch.Tensor) -> bool:
        return name in self._logged and bool(shown == self._logged[name])
