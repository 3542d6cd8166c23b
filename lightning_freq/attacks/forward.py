"""How pixels pass through a model, forwards and backwards, whatever its floating-point type."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from lightning_freq.distributed import signals
from lightning_freq.errors import InputError
from lightning_freq.fp32 import has_bf16
from lightning_freq.spectral import BandFilter, chunk_size

_WEIGHTS_FOR_BF16 = 5_000_000


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each submodule gets its own mode back, as some may be frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def logits_of(model: nn.Module, pixels: Tensor) -> Tensor:
    """One differentiable pass: N×classes logits, in the model's own type.

    Pixels take that type only here, since half precision would lose an attack's small steps.
    """
    signals.check()
    if type(model) is nn.Sequential and len(model) == 2 and type(model[0]) is BandFilter:
        # The filter is ours and not the model's, so it gets the unrounded pixels.
        band_filter, model = model.children()
        pixels = band_filter(pixels)
    # The copy lets a model work in place on its input.
    output = model(pixels.to(input_type(model) or pixels.dtype, copy=True))
    if isinstance(output, Tensor) and output.ndim == 1 and len(pixels) == 1:
        # A model that ends in squeeze() drops the first axis of a batch of one.
        output = output[None]
    _check_output(output, len(pixels))
    return output


def input_type(model: nn.Module) -> torch.dtype | None:
    """The type of the first weights or constants that the model holds, if it holds any."""
    for module in model.modules():
        for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
            if tensor.is_floating_point():
                return tensor.dtype
    return None


@torch.no_grad()
def predict(model: nn.Module, images: Tensor) -> Tensor:
    """N×classes logits in fp32."""
    # No activations are kept for a backward pass, so more images fit.
    parts = images.split(2 * chunk_size(images))
    return torch.cat([logits_of(model, part).float() for part in parts])


def input_gradient(loss: Tensor, x: Tensor) -> Tensor:
    """The gradient of the summed loss, and 0 where the graph is cut or has no derivative."""
    if not loss.requires_grad:
        return torch.zeros_like(x)
    try:
        (gradient,) = torch.autograd.grad(loss, x, torch.ones_like(loss), materialize_grads=True)
    except RuntimeError as error:
        if not str(error).startswith("derivative for"):
            raise
        return torch.zeros_like(x)
    return gradient.contiguous()


def _check_output(output: object, images: int) -> None:
    expected = "expected one N×classes tensor of logits"
    if not isinstance(output, Tensor):
        raise InputError(
            f"the model returned a {type(output).__name__}: {expected}. "
            "Wrap it in a module that returns the logits alone."
        )
    if output.shape in ((images,), (images, 1)):
        raise InputError(
            f"the model returned one value for each image: {expected}, with two classes or more. "
            "If it is the logit z of a binary classifier, return torch.cat([-z, z], dim=1) / 2."
        )
    if output.ndim != 2 or len(output) != images or not output.is_floating_point():
        raise InputError(
            f"the model returned {output.dtype} of shape {tuple(output.shape)} for a batch of "
            f"{images}: {expected}."
        )


def for_searching(model: nn.Module, device: torch.device) -> nn.Module:
    """The model in bf16 where that is faster, and otherwise as it is. It cannot judge an image.

    bf16 gains nothing without instructions for it, in a small network, or in one of depthwise
    convolutions, such as MobileNet.
    """
    is_depthwise = any(getattr(layer, "groups", 1) > 1 for layer in model.modules())
    weights = [weight for weight in model.parameters() if weight.dtype == torch.float32]
    is_large = sum(weight.numel() for weight in weights) >= _WEIGHTS_FOR_BF16
    return _InBf16(model) if is_large and not is_depthwise and has_bf16(device.type) else model


class _InBf16(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, torch.bfloat16):
            return logits_of(self.model, pixels).float()
