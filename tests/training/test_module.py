import shutil
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_freq import (
    BandDataModule,
    BandEvaluation,
    BandModule,
    InputError,
    analyze,
    evaluate,
    load_classifier,
    load_config,
)
from tests import reference, tiny


def own_top1(run):
    results = pd.read_csv(Path(run) / "results.csv")
    return results.query("band == 'lp10' and attack == 'none'")["top1"].item()


@pytest.mark.parametrize("given", [{}, {"band": "lp10", "size": 32, "batch_size": 5}])
def test_a_stock_trainer_gives_a_runs_own_top1(stripes, trained, given):
    module = BandModule.load_from_checkpoint(trained / "checkpoints/last.ckpt")
    trainer, data = Trainer(**tiny.QUIET), BandDataModule(stripes, **given)
    assert trainer.validate(module, datamodule=data)[0]["val/top1"] == own_top1(trained)
    assert trainer.test(module, datamodule=data)[0]["test/top1"] == own_top1(trained)
    predicted = torch.cat(trainer.predict(module, datamodule=data)).softmax(1).amax(1)
    records = pd.read_parquet(trained / "records.parquet").query(
        "epoch == 7 and band == 'lp10' and attack == 'none'"
    )
    assert predicted.tolist() == pytest.approx(records.sort_values("image")["confidence"], abs=1e-4)


def test_the_data_modules_own_band_replaces_the_trained_one(stripes, trained):
    data = BandDataModule(stripes, "lp2")
    found = Trainer(**tiny.QUIET).validate(
        BandModule.load_from_checkpoint(trained), datamodule=data
    )
    assert found[0]["val/top1"] < 0.7 < own_top1(trained)


def test_data_with_other_classes_is_refused(stripes, trained):
    for split in ("train", "val"):
        shutil.copytree(stripes / split, f"data/{split}", ignore=shutil.ignore_patterns("across"))
    with pytest.raises(InputError, match="classes are not the model's"):
        Trainer(**tiny.QUIET).validate(
            BandModule.load_from_checkpoint(trained), datamodule=BandDataModule("data")
        )


def test_a_checkpoint_of_format_1_loads_and_its_weights_keep_timms_keys(trained):
    old = tiny.CHECKOUT / "tests/runs/format-1/checkpoints/last.ckpt"
    module = BandModule.load_from_checkpoint(old)
    assert (str(module.band), module.hparams["optimizer"]) == ("lp10", "adamw")
    torch.testing.assert_close(module.state_dict(), torch.load(old)["state_dict"])
    network = timm.create_model("test_resnet", num_classes=3)
    assert not network.load_state_dict(tiny.weights(trained), strict=False).missing_keys


def test_a_named_model_takes_its_head_from_the_data_and_its_checkpoint_is_evaluated(stripes):
    torch.manual_seed(0)
    module = BandModule("test_resnet", optimizer="adamw", lr=0.05, ema_decay=0.5)
    trainer = Trainer(
        **tiny.QUIET | {"logger": CSVLogger("logs", version=0), "enable_checkpointing": True},
        max_epochs=8,
        log_every_n_steps=6,
    )
    trainer.fit(module, BandDataModule(stripes, "lp10", size=32, batch_size=8, min_crop_area=0.8))
    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")
    assert logged["train/loss"].count() == 8
    saved = f"model.checkpoint={trainer.checkpoint_callback.best_model_path}"
    (row,) = evaluate(load_config(saved, f"data.path={stripes}")).to_dict("records")
    assert (row["band"], row["top1"]) == ("lp10", logged["val/top1"].dropna().iloc[-1])
    assert row["top1"] > 0.7


def test_any_module_is_trained_through_its_band_on_plain_batches():
    images, labels = tiny.labelled(tiny.network())
    network, seen = tiny.network(1), []
    network.register_forward_pre_hook(lambda _, given: seen.append(given[0].detach()))
    before, trainer = network[0].weight.clone(), Trainer(max_steps=2, **tiny.QUIET)
    trainer.fit(BandModule(network, "lp4"), DataLoader(TensorDataset(images, labels), 8))
    assert abs(seen[-1].numpy() - reference.band_filter(images, "lp4")).max() < 1e-5
    assert not torch.equal(network[0].weight, before)
    trainer.save_checkpoint("own.ckpt")
    with pytest.raises(InputError):
        BandModule.load_from_checkpoint("own.ckpt")
    loaded = BandModule.load_from_checkpoint("own.ckpt", model=tiny.network(2))
    torch.testing.assert_close(loaded(images), network(images))


def test_validation_on_two_processes_counts_each_image_once():
    images, labels = tiny.labelled(tiny.network(), 5)
    labels[1:] = (labels[1:] + 1) % 4
    trainer = Trainer(devices=2, strategy="ddp_fork", **tiny.QUIET)
    found = trainer.validate(
        BandModule(tiny.network()), DataLoader(TensorDataset(images, labels), 2)
    )
    assert found[0]["val/top1"] == pytest.approx(1 / 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"band": "hp4"}, 'band "hp4", and its data module "lp10"'),
        ({"epoch": 3}, 'keyword "epoch"'),
    ],
)
def test_arguments_that_would_be_ignored_are_refused(stripes, options, message):
    data = BandDataModule(stripes, "lp10", size=32, batch_size=8)
    with pytest.raises(InputError, match=message):
        Trainer(max_epochs=1, **tiny.QUIET).fit(BandModule(nn.Linear(1, 3), **options), data)


def test_half_precision_weights_do_not_round_the_accuracy():
    images, labels = torch.rand(4000, 3, 2, 2), (torch.arange(4000) >= 2000).long()
    network = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    network[1].bias.data = torch.tensor([100.0, 0.0])
    trainer = Trainer(precision="bf16-true", **tiny.QUIET)
    found = trainer.validate(BandModule(network), DataLoader(TensorDataset(images, labels), 25))
    assert found[0]["val/top1"] == 0.5


def test_a_data_module_forgets_the_model_before(stripes, trained):
    data, narrow = BandDataModule(stripes), BandModule(load_classifier(trained), "lp2")
    assert Trainer(**tiny.QUIET).validate(narrow, datamodule=data)[0]["val/top1"] < 0.7
    Trainer(**tiny.QUIET).validate(BandModule("test_resnet", num_classes=3), datamodule=data)
    assert str(data.band) == "full"


def test_a_checkpoint_of_another_band_is_not_loaded_into_a_module(stripes, trained):
    with pytest.raises(InputError, match="has band lp10, and this module full"):
        Trainer(**tiny.QUIET).validate(
            BandModule("test_resnet", num_classes=3),
            datamodule=BandDataModule(stripes),
            ckpt_path=trained / "checkpoints/last.ckpt",
        )


def test_layers_stay_frozen_when_the_head_is_fitted_to_the_data(stripes):
    module = BandModule("test_resnet")
    before = next(module.parameters()).requires_grad_(False).clone()
    Trainer(max_steps=2, **tiny.QUIET).fit(module, BandDataModule(stripes, batch_size=8))
    assert module.classifier.spec.outputs == 3
    assert torch.equal(next(module.parameters()), before)


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: [loader]])
def test_the_repeat_that_is_dropped_is_that_of_the_loader_in_use(wrap):
    def second_share(count):
        images = TensorDataset(torch.rand(count, 3, 2, 2), (torch.arange(count) < 4).long())
        return DataLoader(images, 2, sampler=DistributedSampler(images, 2, 1, shuffle=False))

    network = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    network[1].bias.data = torch.tensor([0.0, 100.0])
    module, trainer = BandModule(network, lr=1e-9), Trainer(max_epochs=1, **tiny.QUIET)
    trainer.fit(module, second_share(4), second_share(4))
    # Images 1, 3, 5, 7 and 9, of which two are right, and the repeat of image 0.
    assert trainer.validate(module, wrap(second_share(11)))[0]["val/top1"] == pytest.approx(2 / 5)


def test_a_module_that_was_validated_can_then_be_fitted():
    module, trainer = BandModule(tiny.network().train()), Trainer(max_epochs=1, **tiny.QUIET)
    loader = DataLoader(TensorDataset(*tiny.labelled(tiny.network())), 4)
    before = trainer.validate(module, loader)[0]["val/loss"]
    trainer.fit(module, loader, loader)
    assert trainer.callback_metrics["val/loss"] < before


def grey_network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(4), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 3))


def watch_inputs(network):
    seen = []
    network.register_forward_pre_hook(lambda _, given: seen.append(given[0].detach().clone()))
    return seen


def loader_of(images, labels=None, batch_size=4):
    labels = torch.arange(len(images)) % 3 if labels is None else labels
    return DataLoader(TensorDataset(images, labels), batch_size)


@pytest.mark.parametrize("source", ["loader", "data module"])
def test_a_grey_network_is_trained_reloaded_and_measured_in_one_channel(stripes, source):
    network, images = grey_network(), torch.rand(8, 1, 32, 32)
    bands = BandEvaluation(bands=["hp8"], attack={"steps": 1, "bands": ["full"]})
    trainer = Trainer(max_epochs=1, callbacks=[bands], **tiny.QUIET)
    module = BandModule(network, "hp2", mean=0.13, std=0.31)
    if source == "loader":
        trainer.fit(module, loader_of(images), loader_of(images))
    else:
        trainer.fit(module, BandDataModule(stripes, batch_size=24))
    assert bands.metrics["val/top1"] == pytest.approx(trainer.callback_metrics["val/top1"])
    assert bands.records.info.band == "hp2"
    trainer.save_checkpoint("grey.ckpt")
    loaded = BandModule.load_from_checkpoint("grey.ckpt", model=grey_network(1))
    assert loaded.classifier.spec.grey
    filtered = torch.tensor(reference.band_filter(images, "hp2", 0.13)).float()
    expected = network((filtered - 0.13) / 0.31)
    (found,) = Trainer(**tiny.QUIET).predict(loaded, loader_of(images, batch_size=8))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_colour_network_gets_three_channels_of_grey_images_in_every_batch():
    seen = watch_inputs(network := tiny.network())
    module = BandModule(network, "hp2", normalisation="imagenet")
    Trainer(max_epochs=1, **tiny.QUIET).fit(module, loader_of(torch.rand(12, 1, 16, 16)))
    assert {inputs.shape[1] for inputs in seen} == {3}
    assert not module.classifier.spec.grey


@pytest.mark.parametrize("given_to", ["module", "data"])
def test_the_fill_of_training_is_that_of_every_later_measurement(stripes, given_to):
    fills = {given_to: {"fill": 0.2}}
    module = BandModule(tiny.network(classes=3), "hp4", **fills.get("module", {}))
    trainer = Trainer(max_steps=1, **tiny.QUIET)
    trainer.fit(module, BandDataModule(stripes, batch_size=8, **fills.get("data", {})))
    trainer.save_checkpoint("own.ckpt")
    seen = watch_inputs(network := tiny.network(classes=3))
    loaded = BandModule.load_from_checkpoint("own.ckpt", model=network)
    for later, file in ((loaded, None), (BandModule(network, "hp4"), "own.ckpt")):
        Trainer(**tiny.QUIET).validate(later, BandDataModule(stripes), ckpt_path=file)
        assert seen[-1].mean() == pytest.approx(0.2, abs=1e-5)
    seen.clear()
    analyze(loaded, stripes, bands=["hp4"])
    measured = [inputs for inputs in seen if len(inputs) == 12]
    assert torch.cat(measured).mean() == pytest.approx(0.2, abs=1e-5)


def test_two_different_fills_are_refused(stripes):
    data = BandDataModule(stripes, batch_size=8, fill=0.3)
    with pytest.raises(InputError, match=r"fill \(0.2,\), and its data module \(0.3,\)"):
        Trainer(max_steps=1, **tiny.QUIET).fit(BandModule(tiny.network(), fill=0.2), data)


def test_a_checkpoint_records_how_its_data_was_read(stripes):
    data = BandDataModule(stripes, batch_size=8, size=16, crop_pct=0.5, alpha="white", seed=3)
    trainer = Trainer(max_steps=1, **tiny.QUIET)
    trainer.fit(BandModule(tiny.network(classes=3)), data)
    trainer.save_checkpoint("own.ckpt")
    later = BandDataModule(stripes)
    loaded = BandModule.load_from_checkpoint("own.ckpt", model=tiny.network(classes=3))
    Trainer(**tiny.QUIET).validate(loaded, later)
    assert (later.config.alpha, later.config.seed, later.val_crop) == ("white", 3, data.val_crop)


def test_outputs_without_names_are_not_matched_to_fewer_classes(stripes):
    with pytest.raises(InputError, match="3 classes, and the model 4 outputs"):
        Trainer(**tiny.QUIET).validate(BandModule(tiny.network()), BandDataModule(stripes))


LEVELS = torch.randint(256, (8, 3, 8, 8), generator=torch.Generator().manual_seed(0)).byte()
HALF = {"mean": 0.5, "std": 0.5}


@pytest.mark.parametrize(
    ("images", "options"),
    [
        (LEVELS, HALF),
        (LEVELS / 255, HALF),
        (LEVELS / 127.5 - 1, HALF | {"inputs": "normalised"}),
    ],
)
def test_each_form_of_the_same_images_is_normalised_once(images, options):
    seen = watch_inputs(network := tiny.network())
    module = BandModule(network, "hp2", **options)
    Trainer(max_steps=1, **tiny.QUIET).fit(module, loader_of(images, batch_size=8))
    expected = (reference.band_filter(LEVELS / 255, "hp2", 0.5) - 0.5) / 0.5
    assert abs(seen[-1].numpy() - expected).max() < 1e-5


@pytest.mark.parametrize("stage", ["fit", "validate", "predict"])
@pytest.mark.parametrize(
    ("images", "options", "message", "choice"),
    [
        (LEVELS, {}, 'normalisation="none"', {"normalisation": "none"}),
        (LEVELS / 127.5 - 1, {}, 'inputs="normalised", mean=', HALF | {"inputs": "normalised"}),
        (LEVELS / 250, HALF, 'inputs="pixels"', {"inputs": "pixels"}),
        # Bright images, of which only the last batch shows that they are normalised.
        (torch.cat([LEVELS / 255, LEVELS / 255 - 0.3]), HALF, "unknown", {"inputs": "normalised"}),
        (LEVELS.float(), HALF, "Divide them by 255", None),
    ],
)
def test_images_of_unknown_meaning_are_refused(stage, images, options, message, choice):
    def run(**options):
        trainer = Trainer(max_epochs=1, **tiny.QUIET)
        getattr(trainer, stage)(BandModule(tiny.network(), **options), loader_of(images))

    with pytest.raises(InputError, match=message):
        run(**options)
    if choice:
        run(**options | choice)
