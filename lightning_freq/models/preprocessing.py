"""Checks that a published model is given the input that its own processor would give it."""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_freq.errors import InputError
from lightning_freq.models.classifier import ModelSpec

Processor = Callable[[Image.Image], Tensor]
"""From an image to the C×H×W input of a backbone."""

_MAX_GREY_LEVELS = 1.0


def check_preprocessing(spec: ModelSpec, processor: Processor) -> None:
    """Refuse a model whose processor does more than the spec's resize, crop and normalisation."""
    # Coloured noise that is twice as wide as high shows each of scale, aspect, colour and filter.
    noise = np.random.default_rng(0).integers(0, 256, (300, 600, 3), dtype=np.uint8)
    probe = Image.fromarray(noise)
    inputs = processor(probe)
    if spec.bgr:
        inputs = inputs.flip(0)
    theirs = 255 * spec.normalisation.undo(inputs[None].float())[0]
    differences = [
        float((ours - theirs).abs().mean())
        for ours in _centre_crops(probe, spec, theirs.shape[-1])
        if ours.shape == theirs.shape
    ]
    if min(differences, default=math.inf) > _MAX_GREY_LEVELS:
        raise InputError(
            f'model "{spec.name}" has preprocessing that is not a resize, a square centre crop and '
            "a normalisation, so it would be measured on other input than it was made for. In "
            "Python, prepare the images with its own processor, and give them to analyze with the "
            "network."
        )


def _centre_crops(probe: Image.Image, spec: ModelSpec, size: int) -> list[Tensor]:
    """Where a margin is odd, libraries differ in the side that gets the spare pixel."""
    height = math.floor(size / spec.crop_pct + 1e-9)
    width = height if spec.squash else 2 * height
    resized = probe.resize((width, height), Image.Resampling[spec.interpolation.upper()])
    pixels = torch.from_numpy(np.array(resized)).permute(2, 0, 1)
    tops, lefts = ({(side - size) // 2, (side - size + 1) // 2} for side in (height, width))
    return [pixels[:, top : top + size, left : left + size] for top, left in product(tops, lefts)]
