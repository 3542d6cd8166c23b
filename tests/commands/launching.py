"""Cheap launches of the real commands, in this process."""

import os
import shlex
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch import Callback
from PIL import Image, ImageOps

from lightning_freq import cli, evaluate, load_config, train
from lightning_freq.errors import Interrupted
from lightning_freq.studies import runner
from lightning_freq.studies.runner import Ending
from tests import tiny

CHEAP = (
    *("model.name=sprintnet_4", "train.epochs=1", "attack.method=none", "eval.bands=lp10"),
    "eval.gradient_limit=0",
)
NETWORK = """
from torch import nn

def build(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, num_classes))
"""


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def training(data, *more, out="run", stop_at=None):
    config = load_config(*tiny.settings(data, out), *CHEAP, *more)
    if stop_at is None:
        return train(config)
    with pytest.raises(Interrupted):
        train(config, callbacks=StopAt(stop_at))
    return None


def evaluation(run, *more, out="eval"):
    return evaluate(
        load_config(f"model.checkpoint={run}", "eval.gradient_limit=0", f"out={out}", *more)
    )


def paste(message):
    """Run the command that ends a message."""
    return cli.main(shlex.split(str(message).rpartition("lightning-freq ")[2]))


def in_this_process(monkeypatch):
    """Have a study start its runs here. Returns the list of their commands."""
    started = []

    def launch(words, *_):
        started.append(words)
        return Ending(cli.main(words))

    monkeypatch.setattr(runner, "launch", launch)
    return started


def measured(folder):
    return set(pd.read_parquet(Path(folder) / "records.parquet")["image"])


def copy_of(folder, name="data"):
    """With new times and inodes, as after a download."""
    return Path(shutil.copytree(folder, name, copy_function=shutil.copy))


def repaint(file):
    """Other pixels, under the old name and the old modification time."""
    before = file.stat()
    ImageOps.invert(Image.open(file)).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
