"""Under each Trainer option, the callback measures when and what the user's validation does."""

import copy
import functools

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import Subset, SubsetRandomSampler, default_collate

from lightning_freq import InputError, ResultWarning
from tests.training.projects import (
    DATA,
    MEAN,
    STD,
    Project,
    answers,
    assert_measured,
    callback,
    clean,
    loader,
    normalised,
    trainer,
)
from tests.training.test_users_loaders import Stream


class Counting(Callback):
    """The steps at which validation ran, and those at which the callback measured."""

    def __init__(self, bands):
        self.bands, self.last, self.validated, self.measured = bands, bands.records, [], []

    def on_validation_end(self, trainer, module):
        self.validated += [trainer.global_step] * (not trainer.sanity_checking)
        self.on_train_epoch_end(trainer, module)

    def on_train_epoch_end(self, trainer, module):
        self.measured += [trainer.global_step] * (self.bands.records is not self.last)
        self.last = self.bands.records


@pytest.mark.parametrize(
    "options",
    [
        {"limit_val_batches": 2},
        {"limit_val_batches": 0.3},
        {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0, "max_epochs": 3},
        {"val_check_interval": 0.5},
        {"val_check_interval": 3, "check_val_every_n_epoch": None, "max_epochs": 2},
        {"fast_dev_run": True},
        {"overfit_batches": 2},
        {"precision": "64-true"},
        {"precision": "bf16-true"},
        {"precision": "16-true"},
        {"precision": "bf16-mixed"},
    ],
    ids=str,
)
def test_it_measures_whenever_and_whatever_validation_does(options):
    module, bands = Project(), callback(attack={"steps": 1})
    trainer(bands, counting := Counting(bands), **options).fit(module, loader(), loader())
    assert counting.measured == counting.validated != []
    if options.get("precision") == "bf16-mixed":
        module.seen = answers(module)
    assert_measured(bands, module.seen, 2e-3 if "16-true" in str(options) else 1e-5)
    assert torch.get_default_dtype() == torch.float32


def test_without_a_loop_it_keeps_to_check_val_every_n_epoch():
    bands = callback(loader(), out="out")
    trainer(bands, max_epochs=4, check_val_every_n_epoch=2).fit(Project(), loader())
    assert pd.read_parquet("out/records.parquet")["epoch"].unique().tolist() == [1, 3]


@pytest.mark.parametrize("limit", [1.0, 0])
def test_it_follows_a_loader_that_is_reloaded(limit):
    class Growing(Project):
        def val_dataloader(self):
            return loader(Subset(DATA, range(8 + 4 * self.current_epoch)))

    module, bands = Growing(), callback()
    options = {"reload_dataloaders_every_n_epochs": 1, "limit_val_batches": limit}
    trainer(bands, max_epochs=2, **options).fit(module, loader())
    assert_measured(bands, answers(module, slice(12)))


def test_validate_after_fit_takes_its_own_loader():
    module, bands = Project(), callback()
    (both := trainer(bands)).fit(module, loader(), loader())
    both.validate(module, loader(sampler=range(3, 9)), verbose=False)
    assert_measured(bands, module.seen)


@pytest.mark.parametrize("loop", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_are_the_measured_ones(order, loop):
    module, bands = Project(nn.BatchNorm2d(3)), callback(None if loop else loader())
    callbacks = [bands, WeightAveraging(avg_fn=get_ema_avg_fn(0.9))][::order]
    trainer(*callbacks, max_epochs=2).fit(module, loader(), loader() if loop else None)
    assert_measured(bands, answers(module))


def test_weights_that_the_module_swaps_in_itself_are_the_measured_ones():
    class Swapping(Project):
        def on_validation_epoch_start(self):
            self.net[-1].weight.data.neg_()

        on_validation_epoch_end = on_validation_epoch_start

    module, bands = Swapping(), callback()
    trainer(bands).fit(module, loader(), loader())
    assert_measured(bands, module.seen)


def test_swa_is_measured_in_its_last_epoch_or_else_named():
    module, bands = Project(nn.BatchNorm2d(3)), callback()
    trainer(bands, StochasticWeightAveraging(0.1, 1), max_epochs=2).fit(module, loader(), loader())
    assert_measured(bands, answers(module))
    with pytest.warns(ResultWarning, match="after the last validation"):
        trainer(bands, StochasticWeightAveraging(0.1, 1)).fit(Project(), loader(), loader())


def stepping(step):
    module = Project()
    module.twin = copy.deepcopy(module.net)
    module.answer = lambda batch: (step(module, batch[0]), batch[1])
    return module


@pytest.mark.parametrize(
    "step",
    [
        lambda module, x: module.net(x),
        lambda module, x: module.forward(x),
        lambda module, x: torch.cat([module(part) for part in x.split(3)]),
        lambda module, x: 0 * module.twin(1 - x) + module(x),
        lambda module, x: module(x) + 0 * module(x.flip(3)),
    ],
)
def test_a_step_need_not_call_the_module_itself(step):
    module, bands = stepping(step), callback()
    trainer(bands).fit(module, loader(), loader())
    assert_measured(bands, module.seen)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda module, x: module(normalised(x)), "preprocesses the images"),
        (lambda module, x: module.net(x.flip(3)), "preprocesses the images"),
        (lambda module, x: module.twin(x), "runs another network"),
    ],
)
def test_a_step_that_differs_from_forward_is_refused_before_training(step, cause):
    fitting = trainer(callback())
    with pytest.raises(InputError, match=cause):
        fitting.fit(stepping(step), loader(), loader())
    assert fitting.global_step == 0
    with pytest.raises(InputError, match=cause):
        trainer(callback(loader())).validate(stepping(step), loader(), verbose=False)
    bands = callback(loader(), normalisation="none")
    trainer(bands).validate(stepping(step), loader(), verbose=False)
    assert_measured(bands, answers(Project()))


def test_a_step_that_normalises_is_followed_with_mean_and_std():
    module, bands = stepping(lambda module, x: module(normalised(x))), callback(mean=MEAN, std=STD)
    trainer(bands).fit(module, loader(), loader())
    assert_measured(bands, module.seen)


def test_a_loader_of_pixels_is_refused_for_a_forward_that_takes_normalised_images():
    theirs = loader([(normalised(image), label) for image, label in DATA])
    with pytest.raises(InputError, match="forward is given values from"):
        trainer(callback(loader())).fit(Project(), theirs, theirs)


def test_a_module_that_caches_a_tensor_in_forward_is_attacked_under_validate():
    ones = functools.cache(torch.ones)
    module, bands = Project(), callback(attack={"steps": 1})
    module.forward = lambda pixels: module.net(pixels * ones(12))
    trainer(bands).validate(module, loader(), verbose=False)
    assert_measured(bands, module.seen)
    assert "val/attack_in" in bands.metrics


@pytest.mark.slow
def test_a_compiled_module_is_measured_and_its_step_is_still_checked():
    module, bands = Project(), callback(attack={"steps": 1})
    trainer(bands, max_epochs=2).fit(torch.compile(module, backend="eager"), loader(), loader())
    assert_measured(bands, module.seen)
    flipping = torch.compile(stepping(lambda module, x: module(x.flip(3))), backend="eager")
    with pytest.raises(InputError, match="preprocesses the images"):
        trainer(callback()).fit(flipping, loader(), loader())


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_validation_epoch_end"])
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_a_users_own_key_is_left_alone(hook, stage):
    own = {hook: lambda self, *_: self.log("val/top1", 7.0, batch_size=1)}
    module, bands = type("Logging", (Project,), own)(), callback()
    running = trainer(bands, max_epochs=2, logger=CSVLogger("logs"))
    getattr(running, stage)(module, *[loader()] * (2 if stage == "fit" else 1))
    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")
    assert set(logged["val/top1"].dropna()) == {7}
    assert running.callback_metrics["val/top1"] == 7
    assert logged["band/full"].dropna().iloc[-1] == bands.metrics["val/top1"] <= 1
    assert "on_validation_epoch_end" not in vars(module)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 8), ({"val_check_interval": 0.5}, 4), ({"limit_val_batches": 0}, 8)],
)
def test_early_stopping_and_checkpoints_can_monitor_its_keys(options, steps):
    stopping = EarlyStopping("band/lp3", min_delta=2, patience=1, mode="max")
    saving = ModelCheckpoint("saved", monitor="val/top1", mode="max")
    bands = callback(loader())
    fitting = trainer(stopping, saving, bands, max_epochs=5, enable_checkpointing=True, **options)
    fitting.fit(Project(), loader(), loader())
    assert fitting.global_step == steps
    best = Project()
    best.load_state_dict(torch.load(saving.best_model_path)["state_dict"])
    assert saving.best_model_score == sum(row[1] == row[2] for row in answers(best)) / 32


def test_a_sharded_model_is_refused():
    sharded = trainer()
    sharded._accelerator_connector.strategy = ModelParallelStrategy()
    with pytest.raises(InputError, match="ModelParallelStrategy"):
        callback().setup(sharded, Project(), "fit")


def on_two(*callbacks, **options):
    return trainer(*callbacks, devices=2, strategy="ddp_fork", **options)


def test_two_processes_measure_the_samplers_images_with_the_first_ones_batch_norm():
    """Without a validation loop nothing else shares the buffers, which follow each one's images."""
    module, chosen = Project(nn.BatchNorm2d(3, momentum=1)), SubsetRandomSampler(range(21, 32))
    on_two(callback(loader(sampler=chosen), out="out")).fit(module, loader(batch_size=2))
    assert_measured("out", answers(module, slice(21, 32)))


def test_two_processes_measure_a_sampler_that_lightning_has_wrapped():
    module, chosen = Project(), SubsetRandomSampler(range(23, 32))
    on_two(callback(out="out")).fit(module, loader(), loader(sampler=chosen))
    assert sorted(map(int, clean("out")["image"])) == list(range(23, 32))
    assert_measured("out", answers(module, slice(23, 32)))


SHARES = {
    "padded": lambda rank: loader(sampler=range(11), collate_fn=lambda x: default_collate(x)),
    "whole stream on each": lambda rank: loader(Stream(range(11))),
    "split stream": lambda rank: loader(Stream(range(rank, 11, 2))),
    "stream on the second": lambda rank: loader(Stream(range(11 * rank))),
    "own shards": lambda rank: loader(Subset(DATA, range(5 * rank, 5 * rank + 6))),
    "none on the second": lambda rank: loader(Subset(DATA, range(11 - 11 * rank))),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SHARES)
def test_two_processes_count_each_image_once(kind):
    class Sharing(Project):
        def val_dataloader(self):
            return SHARES[kind](self.global_rank)

    module, averaging = Sharing(), WeightAveraging(avg_fn=get_ema_avg_fn(0.9))
    module.allow_zero_length_dataloader_with_multiple_devices = True
    options = {"use_distributed_sampler": kind == "padded"}
    on_two(averaging, callback(out="out"), **options).fit(module, loader())
    assert_measured("out", answers(module, slice(11)))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
def test_on_a_gpu_a_step_is_accepted_and_its_images_are_measured(precision):
    module, bands = Project(nn.BatchNorm2d(3)), callback(attack={"steps": 1})
    images = loader(collate_fn=lambda samples: default_collate(samples))
    options = {"accelerator": "gpu", "devices": 1, "precision": precision}
    trainer(bands, WeightAveraging(), **options).fit(module, loader(), images)
    own = sorted(row[3] for row in module.seen)
    assert sorted(clean(bands)["confidence"]) == pytest.approx(own, abs=0.02)
