"""Measures a perturbation from the images alone, without trusting the attack that made it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_freq.spectral import Band, leak


@dataclass(frozen=True)
class Audit:
    """One value for each image. Sizes are on the pixel scale of [0, 1]."""

    linf: Tensor
    l2: Tensor
    leak: Tensor
    """The share of the perturbation's energy outside the attack band."""
    out_of_range: Tensor
    """The count of values outside [min(0, x₀), max(1, x₀)]."""


def audit(clean: Tensor, perturbed: Tensor, band: Band) -> Audit:
    delta = perturbed - clean
    outside = (perturbed < clean.clamp(max=0)) | (perturbed > clean.clamp(min=1))
    return Audit(
        linf=delta.abs().flatten(1).amax(1),
        l2=torch.linalg.vector_norm(delta.flatten(1), dim=1),
        leak=leak(delta, band),
        out_of_range=outside.flatten(1).sum(1),
    )
