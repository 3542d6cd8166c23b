"""Objectives that make a model agree on two views of an image, or lean less on a band."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lightning_freq.data.datamodule import TrainingBatch
from lightning_freq.errors import check_range
from lightning_freq.spectral import Band, BandFilter
from lightning_freq.training.objectives.model import Terms, TrainingModel, top1, without_fp16


@dataclass(frozen=True)
class Paired:
    """(CE(clean) + CE(inputs)) / 2 + consistency · JS(p(clean), p(inputs)).

    Both halves go through the network as one batch, so BatchNorm is updated once, on their mix.
    """

    consistency: float = 0.0

    def __post_init__(self) -> None:
        check_range("consistency", self.consistency, 0, 1000)

    def __call__(self, model: TrainingModel, batch: TrainingBatch) -> Terms:
        clean, augmented = model(torch.cat([batch.clean, batch.inputs])).chunk(2)
        terms = {
            "clean": model.cross_entropy(clean, batch.clean_labels),
            "augmented": model.cross_entropy(augmented, batch.labels),
        }
        loss = (terms["clean"] + terms["augmented"]) / 2
        if self.consistency:
            terms["jensen_shannon"] = _jensen_shannon(clean, augmented)
            loss = loss + self.consistency * terms["jensen_shannon"]
        return terms | {"loss": loss, "top1": top1(augmented, batch.labels)}


def _jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """The mean KL divergence of the two predictions from their average, in nats."""
    both = torch.stack([first, second]).log_softmax(2)
    average = both.logsumexp(0) - math.log(2)
    return (both.exp() * (both - average)).sum(2).mean()


@dataclass(frozen=True)
class Sensitivity:
    """Krishnamachari et al. (2022): CE + weight · the band's share of the input gradient's power.

    The gradient is that of the cross-entropy, averaged over the channels. As in the authors' code,
    the share leaves out the mean (DC), and is taken for each image and then averaged.
    """

    band: str
    weight: float = 0.5

    def __post_init__(self) -> None:
        Band.parse(self.band).require_mask("the share of a gradient's power")
        check_range("weight", self.weight, 0, 1000)

    def __call__(self, model: TrainingModel, batch: TrainingBatch) -> Terms:
        inputs = batch.inputs.detach().requires_grad_()
        # Torch has no second derivative of fused attention, or of MobileNetV3's hard sigmoid.
        with without_fp16(inputs.device), sdpa_kernel(SDPBackend.MATH), _PlainHardSigmoid():
            logits = model(inputs)
        cross_entropy = model.cross_entropy(logits, batch.labels)
        (gradient,) = torch.autograd.grad(cross_entropy, inputs, create_graph=True)
        share = self._share(gradient.mean(1)).mean()
        return {
            "loss": cross_entropy + self.weight * share,
            "cross_entropy": cross_entropy,
            "band_share": share,
            "top1": top1(logits, batch.labels),
        }

    def _share(self, gradient: Tensor) -> Tensor:
        """For N×H×W gradients. It is 0 for an image without one."""
        plane = (1, 2)
        gradient = gradient - gradient.mean(plane, keepdim=True)
        # The share does not depend on the scale, and a confident image's squares would underflow.
        gradient = gradient / gradient.detach().abs().amax(plane, keepdim=True).clamp_min(1e-20)
        inside = BandFilter(self.band)(gradient).square().sum(plane)
        return inside / gradient.square().sum(plane).clamp_min(1e-6)


class _PlainHardSigmoid(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.hardsigmoid:
            return (args[0] / 6 + 0.5).clamp(0, 1)
        return func(*args, **kwargs or {})
