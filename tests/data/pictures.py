"""Image files for tests of data, and what a model is shown of them."""

import re
import shlex
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from lightning_freq import BandDataModule, analyze


def noise(name, side=32):
    generator = np.random.default_rng(zlib.crc32(str(name).encode()))
    return generator.integers(1, 256, (side, side, 3), dtype=np.uint8)


def save(path, pixels=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(path) if pixels is None else pixels).save(path, **options)


def fill(*folders, count=2):
    """Each folder gets images that are like no others."""
    for folder in folders:
        for index in range(count):
            save(f"data/{folder}/{index}.png")


def validation(path="data", **settings):
    """The validation images by their ids, as H×W×3 levels, and their classes."""
    data = BandDataModule(path, **settings)
    batch = next(iter(data.val_dataloader()))
    pixels = dict(zip(batch.ids, batch.pixels.permute(0, 2, 3, 1).numpy(), strict=True))
    return pixels, [data.classes[label] for label in batch.labels]


def choices(message):
    """The settings that a refusal offers, each as the words to paste."""
    return [shlex.split(typed) for typed in re.findall(r"(?m)^  (.+?)  \(in Python", str(message))]


class Recorder(torch.nn.Module):
    """Keeps each input, and answers with the brightness."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, pixels):
        self.seen.extend(pixels.detach().permute(0, 2, 3, 1).numpy().copy())
        level = pixels.mean((1, 2, 3)) - 0.5
        return torch.stack([-level, level], 1)

    def saw(self, pixels, atol=1e-6):
        alike = (image for image in self.seen if image.shape == pixels.shape)
        return any(np.allclose(image, pixels, rtol=0, atol=atol) for image in alike)


def measured(path="data", **settings):
    """A `Recorder` that has been through `analyze`."""
    model = Recorder()
    analyze(model, path, "full", normalisation="none", workers=0, gradient_limit=0, **settings)
    return model
