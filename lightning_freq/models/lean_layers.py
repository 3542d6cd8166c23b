"""Layers that compute what torch's do, with less memory or time."""

from typing import Any

import torch
from torch import Tensor, nn


def use_lean_layers(backbone: nn.Module) -> None:
    for layer in backbone.modules():
        if type(layer) is nn.Conv2d and layer.groups > 1 and max(layer.stride) > 1:
            layer.__class__ = _StridedDepthwise
        if type(layer) is nn.ReLU6 and layer.inplace:
            layer.__class__ = _LeanReLU6
        if isinstance(layer, nn.ReLU6):
            layer.inplace = False  # In place, it copies its input for the backward pass.


class _LeanReLU6(nn.ReLU6):
    """In training it stores only its output, which the next convolution stores anyway.

    Torch's stores its input too, which is a third of MobileNet's activations.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a lone test.)
            if self.training and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
                return _ClampInPlace.apply(input)
        return nn.functional.relu6(input)


class _ClampInPlace(torch.autograd.Function):
    """The output lies strictly between 0 and 6 exactly where the input does."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.mark_dirty(input)
        ctx.save_for_backward(nn.functional.relu6(input, inplace=True))
        return input

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return torch.ops.aten.hardtanh_backward(gradients[0], ctx.saved_tensors[0], 0, 6)


class _StridedDepthwise(nn.Conv2d):
    """Runs in fp32 on a CPU, where oneDNN's bf16 input gradient is 10 to 100 times slower."""

    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(input)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float()).to(input.dtype)
