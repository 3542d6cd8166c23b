"""Data, models and commands that are small enough to use for real in a test."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

CHECKOUT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "lightning_freq"]
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}
WAVES = {"across": (0, 5), "down": (5, 0), "slanted": (4, 4)}


def write_stripes(root, train=16, val=4):
    """32×32 images whose class is the direction of a wave of radius 5 to 6."""
    generator = np.random.RandomState(0)
    y, x = np.mgrid[:32, :32] / 32
    for split, count in (("train", train), ("val", val)):
        for name, (ky, kx) in WAVES.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                wave = np.cos(2 * np.pi * (ky * y + kx * x + generator.rand()))
                pixels = 128 + 60 * wave[..., None] + generator.randint(-30, 30, (32, 32, 3))
                path = root / split / name / f"{split}_{name}_{index:02}.png"
                Image.fromarray(pixels.astype(np.uint8)).save(path)
    return root


def settings(data, out):
    """Six steps an epoch, and two epochs."""
    return [
        f"data.path={data}",
        f"out={out}",
        *("band=lp10", "data.size=32", "data.batch_size=8", "data.min_crop_area=0.8"),
        *("model.name=mobilenetv1_005", "train.epochs=2", "train.optimizer=adamw", "train.lr=0.05"),
        *("attack.steps=2", "attack.eps=8/255", "eval.bands=lp4,hp8"),
        *("trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.log_every_n_steps=4"),
    ]


def run(*arguments, command=COMMAND, **options):
    words = [*command, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=1800, **options)


def succeed(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def weights(folder):
    return torch.load(Path(folder) / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


def assert_same_run(first, second):
    """Bit-identical weights, and the same rows but for the speed."""
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    metrics = [pd.read_csv(Path(folder) / "metrics.csv") for folder in (first, second)]
    metrics = [rows[rows["metric"] != "train/images_per_second"] for rows in metrics]
    pd.testing.assert_frame_equal(*metrics, rtol=1e-12, atol=0)
    records = [pd.read_parquet(Path(folder) / "records.parquet") for folder in (first, second)]
    pd.testing.assert_frame_equal(*(rows.drop(columns="run") for rows in records), check_exact=True)


def network(seed=0, classes=4):
    """Smooth, so that float32 and float64 agree on the sign of its gradient."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 6, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(7), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(6 * 49, classes, bias=False)).eval()


def labelled(model, count=8, size=16, seed=0):
    """Random pixels, some of them saturated, which the model gets right."""
    generator = torch.Generator().manual_seed(seed)
    images = (torch.rand(count, 3, size, size, generator=generator) * 1.2 - 0.1).clamp(0, 1)
    return images, model(images).argmax(1)


def records_of(result, band, attack="none"):
    """A result's records under one condition, indexed by image."""
    frame = result.records.frame().set_index("image")
    return frame[(frame["band"] == band) & (frame["attack"] == attack)]
