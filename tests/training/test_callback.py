import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_freq import FPGD, BandEvaluation, BandFilter, BandModule
from lightning_freq.training.config import TrainConfig
from lightning_freq.training.optim import make_optimizer, peak_rate, rate_factor
from tests import tiny

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "accelerator": "cpu",
}


class Own(LightningModule):
    """A user's module, with state and randomness that the callback must not touch."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.2), tiny.network()).train()

    def forward(self, pixels):
        return self.net(pixels)

    def training_step(self, batch, _):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("own", float(len(batch)))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loader(**options):
    images, _ = tiny.labelled(tiny.network(), 40)
    return DataLoader(TensorDataset(images, torch.arange(40) // 10), batch_size=7, **options)


def callback(**settings):
    attack = {"eps": 0.002, "steps": 3}
    return BandEvaluation(band="lp6", bands=["hp3"], attack=attack, fill=0.5, **settings)


def test_turning_it_on_does_not_change_the_trained_weights_by_one_bit():
    states, evaluation = [], callback()
    for callbacks in ([], [evaluation]):
        module = Own()
        Trainer(max_epochs=3, callbacks=callbacks, **QUIET).fit(
            module, loader(shuffle=True), loader()
        )
        states.append(module.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert evaluation.results["epoch"].tolist() == [2] * 4


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_it_attacks_under_lightnings_inference_mode(stage):
    module, (images, labels) = Own().eval(), loader().dataset.tensors
    logged = getattr(Trainer(callbacks=[callback()], **QUIET), stage)(module, loader())[0]
    high = module(BandFilter("hp3", 0.5)(images)).argmax(1) == labels
    robust = FPGD("lp6", 0.002, 3)(module, BandFilter("lp6")(images), labels).robust
    assert logged["band/hp3"] == pytest.approx(high.float().mean())
    assert logged["attack/fpgd/lp6"] == pytest.approx(robust.float().mean())
    assert 0 < logged["attack/fpgd/lp6"] < logged["val/top1"]


def test_its_subset_is_fixed_and_class_balanced_however_the_loader_shuffles():
    evaluation = callback(limit=12, out="out")
    trainer = Trainer(max_epochs=2, callbacks=[evaluation], **QUIET)
    trainer.fit(Own(), loader(), loader(shuffle=True))
    records = pd.read_parquet("out/records.parquet")
    assert evaluation.metrics["val/images"] == 12
    assert records.groupby("label")["image"].nunique().tolist() == [3] * 4
    assert records["epoch"].unique().tolist() == [0, 1]


def test_the_default_recipe_is_the_papers():
    config, model = TrainConfig(), nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    assert [peak_rate(config, 512), peak_rate(config, 256)] == [0.2, 0.1]
    factors = [
        rate_factor(step, 10 * config.warmup_epochs, 1000) for step in (0, 49, 50, 525, 1000)
    ]
    assert factors == pytest.approx([1 / 50, 1, 1, 0.5, 0])
    assert rate_factor(9, 10 * config.warmup_epochs, 100) == 1
    decayed, others = make_optimizer(model, config, 0.2).param_groups
    assert (len(decayed["params"]), decayed["weight_decay"], decayed["momentum"]) == (1, 1e-4, 0.9)
    assert (len(others["params"]), others["weight_decay"]) == (3, 0)


@pytest.mark.parametrize("make", [Own, lambda: BandModule(tiny.network().train(), "lp6")])
def test_training_keeps_tf32_and_every_pass_of_the_callback_is_without_it(make):
    module, seen = make(), set()
    (convolution,) = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    convolution.register_forward_hook(
        lambda layer, *_: seen.add((layer.training, torch.backends.cudnn.allow_tf32))
    )
    trainer = Trainer(max_epochs=1, callbacks=[callback(loader=loader())], **QUIET)
    trainer.fit(module, loader())
    assert seen == {(True, True), (False, False)}
