"""A user's own augmentations, objectives and modules in `train`: resuming, identity and logging."""

import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from lightning_freq import BandModule, InputError, evaluate, load_config, resume, train
from lightning_freq.errors import RunError
from lightning_freq.store.run_folder import RunFolder
from tests import forked, tiny
from tests.commands.test_resuming import finish, start
from tests.tracking.wandb_file import read_history

OWN_FILE = """
import random
from pathlib import Path

import numpy as np
import torch

Path("ran").touch()
STEPS = 0

class Jitter:
    def __init__(self, size):
        self.size, self.pattern, self.drift = size, np.random.rand(), 0.0

    def __call__(self, pixels, labels):
        self.drift += random.random() / 100
        noise = torch.randn_like(pixels) * np.random.rand() + self.pattern + self.drift
        return pixels + self.size * noise, labels

class Tempered(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.scale = torch.nn.Parameter(1 + torch.rand(num_classes))

    def forward(self, model, batch):
        global STEPS
        STEPS += 1
        logits = self.scale * model(batch.inputs)
        penalty = (logits * torch.rand_like(logits)).square().mean() * random.random() / STEPS
        return {"loss": model.cross_entropy(logits, batch.labels) + penalty, "penalty": penalty}
"""
OWN = "train.augment=mixup,my.py:Jitter:0.1", "train.objective=my.py:Tempered"
QUICK = "model.name=test_resnet", "attack.method=none", "eval.bands=lp4"


@pytest.fixture(autouse=True)
def _own_file(_own_folder):
    Path("my.py").write_text(OWN_FILE)


def config(stripes, *more, out="run"):
    return load_config(*tiny.settings(stripes, out), *QUICK, *more)


class Crash(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 7:
            raise ZeroDivisionError


def stopped(config, **parts):
    with pytest.raises(ZeroDivisionError):
        train(config, callbacks=Crash(), **parts)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.cluster)])
def test_a_killed_run_with_a_users_random_ideas_ends_bit_for_bit(stripes, processes):
    more = *QUICK, *OWN, f"trainer.devices={processes}", "train.adversarial.method=none"
    more += "train.checkpoint_steps=2", "trainer.accumulate_grad_batches=2", "train.ema_decay=0.9"

    def launch(out, fault=""):
        if processes > 1:
            return finish(start(stripes, out, *more, fault=fault))
        words = ["train", *tiny.settings(stripes, out), *more]
        return forked.run("tests.commands.faulty", words, Path(f"{out}.log"), FAULT=fault)

    assert launch("unbroken") == 0, Path("unbroken.log").read_text()
    assert launch("run", "step 8 SIGKILL 0") == -signal.SIGKILL
    assert launch("run") == 0
    assert "in epoch 1, after step 2" in Path("run.log").read_text()
    tiny.assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_an_edit_is_not_resumed_over_and_stored_names_run_no_code(stripes):
    stopped(config(stripes, *OWN, "wandb.mode=offline"))
    Path("ran").unlink()
    with pytest.raises(InputError, match=r"add train\.augment=mixup,.*my\.py:Jitter:0\.1"):
        resume("run")
    with pytest.raises(InputError, match=r"add train\.objective=.*my\.py:Tempered"):
        train(load_config(OWN[0], files=["run/config.yaml"]))
    Path("my.py").write_text(OWN_FILE.replace("/ 100", "/ 200"))
    with pytest.raises(InputError, match="the code of your augmentations and objective"):
        resume("run", *OWN)
    assert not Path("ran").exists()

    Path("moved.py").write_text(OWN_FILE)
    results = resume("run", *(setting.replace("my.py", "moved.py") for setting in OWN))
    logged = pd.read_csv("run/metrics.csv").query("metric == 'train/penalty'")
    history = read_history(sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))[-1])
    sent = [row["train/penalty"] for row in history if "train/penalty" in row]
    assert logged["step"].tolist() == [4, 6, 8, 12]
    assert sent == pytest.approx(logged["value"].tolist())

    Path("ran").unlink()
    again = evaluate(load_config("model.checkpoint=run"))
    assert again["top1"].item() == results.query("band == 'lp10'")["top1"].item()
    assert not Path("ran").exists()


def darken(pixels, labels, share):
    return pixels * (1 - share * torch.rand(())), labels


def test_a_callables_values_are_part_of_the_identity(stripes):
    stopped(config(stripes), augment=partial(darken, share=0.5))
    for other in ({}, {"augment": partial(darken, share=0.6)}):
        with pytest.raises(InputError, match="other settings"):
            train(config(stripes), **other)
    stopped(config(stripes), augment=partial(darken, share=0.5))
    assert len(RunFolder("run").read_manifest()["launches"]) == 2


class WithExtraHead(BandModule):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.fc = nn.Linear(3, 3)  # The backbone has an `fc` too.

    def training_step(self, batch, index):
        extra = self.fc(self(self.training_batch(batch).inputs)).square().mean()
        return super().training_step(batch, index) + extra

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), 0.05)


@pytest.mark.slow
def test_a_subclass_is_trained_resumed_and_evaluated(stripes):
    results = train(config(stripes, out="unbroken"), module=WithExtraHead)
    stopped(config(stripes), module=WithExtraHead)
    with pytest.raises(InputError, match="WithExtraHead"):
        train(config(stripes))
    resume("run", module=WithExtraHead)
    tiny.assert_same_run("run", "unbroken")
    stored = torch.load("run/checkpoints/last.ckpt")
    assert "sum" in stored["optimizer_states"][0]["state"][0]
    assert Path("run/report.html").exists()
    again = evaluate(load_config("model.checkpoint=run"))
    assert again["top1"].item() == results.query("band == 'lp10'")["top1"].item()


class WithOwnForward(BandModule):
    def forward(self, pixels):
        return super().forward(pixels.flip(3))


@pytest.mark.parametrize(
    ("settings", "parts", "message"),
    [
        ([], {"module": WithOwnForward}, "its own forward"),
        ([], {"module": nn.Linear}, "a subclass of BandModule"),
        (["train.objective=paired"], {"objective": "trades"}, "Leave one of them out"),
        (["train.augment=noise:hp30"], {}, "empty at 32×32"),
        (["train.augment=gone.py:Mix"], {}, "no file gone.py"),
        (["band=full", "train.objective=trades:out"], {}, "nothing is outside"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_a_folder_is_made(
    stripes, settings, parts, message
):
    with pytest.raises(InputError, match=message):
        train(config(stripes, *settings), **parts)
    assert not Path("run").exists()


def test_an_idea_that_could_not_be_resumed_is_refused_after_one_step(stripes):
    generator = np.random.default_rng(0)
    with pytest.raises(InputError, match='changes "generator" as it runs'):
        train(config(stripes), augment=lambda x, y: (x * generator.random(), y))


def test_a_gradient_that_is_not_finite_names_the_objective_and_is_not_saved(stripes):
    def root_of_zero(model, batch):
        return (0 * model(batch.inputs)).sqrt().mean()

    with pytest.raises(RunError, match='by step 1, with the objective "root_of_zero"'):
        train(config(stripes, "train.checkpoint_steps=1"), objective=root_of_zero)
    assert not Path("run/checkpoints/last.ckpt").exists()
