"""The thorough attack through each caller of the evaluator."""

import os
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_freq import (
    BandEvaluation,
    ResultWarning,
    ThoroughAttack,
    analyze,
    evaluate,
    load_config,
)
from lightning_freq.data.batches import CroppedImages
from lightning_freq.errors import Interrupted
from tests import tiny
from tests.attacks.test_guards import Apply
from tests.attacks.test_methods import linear
from tests.attacks.test_thorough import exactly_robust, mid_grey

ATTACK = {"method": "thorough", "bands": "lp3", "norm": "l2", "eps": 0.2}
NETWORK = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 3, bias=False))
"""


class Wrapped(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pixels):
        return self.network(pixels)

    def validation_step(self, batch, index):
        pass


@pytest.fixture
def known():
    model = linear(8, 10)
    images, labels = mid_grey(model, 24)
    return model, images, labels, int(exactly_robust(model, images, labels, "lp3", 0.2, 2)[0].sum())


@pytest.mark.parametrize("attack", [ATTACK, ThoroughAttack("lp3", 0.2, "l2")])
def test_analyze_gives_a_linear_models_exact_robust_accuracy(known, attack):
    model, images, labels, robust = known
    row = analyze(model, (images, labels), "full", attack=attack).results.iloc[-1]
    assert [row["attack"], row["norm"], row["correct"]] == ["thorough", "l2", robust]


def test_the_callback_gives_it_under_inference_mode(known):
    model, images, labels, robust = known
    callback = BandEvaluation(bands=["full"], attack=ATTACK)
    trainer = Trainer(callbacks=[callback], logger=False, accelerator="cpu")
    trainer.validate(Wrapped(model), DataLoader(TensorDataset(images, labels), 24))
    assert callback.records.frame().query("attack == 'thorough'")["correct"].sum() == robust


def test_a_sign_of_false_robustness_reaches_the_report(known):
    model, images, labels, _ = known
    misleading = nn.Sequential(Apply(lambda x: 2 * x.detach() - x), model)
    attack = {"method": "fpgd", "eps": [4 / 255, 8 / 255]}
    with pytest.warns(ResultWarning, match="does not fall"):
        analyze(misleading, (images, labels), "full", attack=attack, out="found")
    assert "does not fall" in Path("found/report.html").read_text()


@pytest.mark.slow
def test_eval_gives_the_same_records_on_two_processes_and_after_an_interruption(
    stripes, monkeypatch
):
    Path("net.py").write_text(NETWORK)
    torch.save(linear(32, 3).state_dict(), "net.pth")
    settings = "model.name=net.py:build", "model.checkpoint=net.pth", f"data.path={stripes}"
    settings += "model.mean=0.5,0.5,0.5", "model.std=0.25,0.25,0.25", "data.size=32"
    settings += "attack.method=thorough", "attack.bands=lp10", "attack.eps=0.0002,0.05"
    settings += "data.workers=0", "trainer.accelerator=cpu"
    evaluate(load_config(*settings, "out=whole"))
    tiny.succeed("eval", *settings, "trainer.devices=2", "out=shared")
    load = CroppedImages._load

    def interrupting(self, index, generator):
        if index == 8:
            os.kill(os.getpid(), signal.SIGTERM)
        return load(self, index, generator)

    with monkeypatch.context() as patch:
        patch.setattr(CroppedImages, "_load", interrupting)
        with pytest.raises(Interrupted):
            evaluate(load_config(*settings, "data.batch_size=6", "out=resumed"))
    evaluate(load_config(*settings, "data.batch_size=6", "out=resumed"))
    whole, *others = (
        pd.read_parquet(f"{name}/records.parquet")
        .query("attack == 'thorough'")
        .set_index(["image", "eps"])[["prediction", "stage", "passes"]]
        .sort_index()
        for name in ("whole", "shared", "resumed")
    )
    assert {"", "runner_up"} <= set(whole["stage"])
    for other in others:
        pd.testing.assert_frame_equal(other, whole)
