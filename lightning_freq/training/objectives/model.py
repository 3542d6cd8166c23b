"""The model that an objective is given."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_freq.attacks.forward import evaluating
from lightning_freq.models.classifier import Classifier
from lightning_freq.spectral import Band

Terms = dict[str, Tensor]


class TrainingModel(nn.Module):
    """The network during one training step: N×C×H×W pixels in, fp32 logits out, and no filter.

    Args:
        classifier: The network behind its normalisation.
        forward: Runs it.
        compiled: The same through `torch.compile`, if that was asked for.
        label_smoothing: The run's, which `cross_entropy` applies.
        inputs: The batch's inputs, whose logits are kept for the logged accuracy.
    """

    def __init__(
        self,
        classifier: Classifier,
        forward: Callable[[Tensor], Tensor],
        compiled: Callable[[Tensor], Tensor] | None = None,
        label_smoothing: float = 0.0,
        inputs: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.classifier, self.label_smoothing = classifier, label_smoothing
        self._forward, self._compiled, self._inputs = forward, compiled or forward, inputs
        self.logits_of_inputs: Tensor | None = None

    @property
    def backbone(self) -> nn.Module:
        """The network itself, for its layers and their hooks."""
        return self.classifier.backbone

    @property
    def band(self) -> Band:
        """The training band."""
        return Band.parse(self.classifier.spec.band)

    def forward(self, pixels: Tensor) -> Tensor:
        # Attacks change their batch's size, and compiled code has no second derivative.
        run = self._compiled if self.training and not pixels.requires_grad else self._forward
        logits = run(pixels.to(self.classifier.mean.dtype)).float()
        if pixels is self._inputs:
            self.logits_of_inputs = logits.detach()
        return logits

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The usual training loss: the mean cross-entropy, with the run's label smoothing."""
        return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)

    def evaluating(self) -> AbstractContextManager[None]:
        """Eval mode for a while, for a pass that must not move BatchNorm's statistics."""
        return evaluating(self)


def top1(logits: Tensor, labels: Tensor) -> Tensor:
    """Whether each image is right. With soft labels, their weight on the predicted class."""
    predicted = logits.argmax(1)
    return predicted == labels if labels.ndim == 1 else labels.gather(1, predicted[:, None])[:, 0]


def without_fp16(device: torch.device) -> AbstractContextManager[Any]:
    """For gradients of the input: they have no loss scaling, so fp16 would round them to 0."""
    kind = device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    in_bf16 = is_on and torch.get_autocast_dtype(kind) == torch.bfloat16
    return torch.autocast(kind, torch.bfloat16, enabled=in_bf16)
