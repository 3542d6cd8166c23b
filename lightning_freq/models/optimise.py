"""Changes that make a network faster or smaller, and leave what it computes."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from lightning_freq.fp32 import disable_tf32
from lightning_freq.models.classifier import Classifier, probe_images, weight_dtype

Module = TypeVar("Module", bound=nn.Module)


def frozen_copy(classifier: Classifier, *, fold: bool = True) -> Classifier:
    """An eval-mode copy without weight gradients, channels last and with BatchNorm folded.

    Each of the two changes is kept only if a probe gives the same logits after it: a network may
    call `view`, give a convolution's output a second use, or standardise its weights on the fly.
    Without `fold`, each layer also gives what it gave before.
    """
    frozen = copy_of(classifier).eval().requires_grad_(False)
    # In half precision a change cannot be told from rounding, and folding adds to that.
    if weight_dtype(frozen.backbone) not in (torch.float32, torch.float64):
        return frozen
    if not frozen.channels_last:
        frozen = _changed_if_same(frozen, _to_channels_last)
    return _changed_if_same(frozen, _fold_norms) if fold else frozen


@torch.no_grad()  # Or the weights of a TorchScript copy would be computed from the original's.
def copy_of(module: Module) -> Module:
    """A deep copy, also of computed tensors such as weight_norm's, which deepcopy refuses."""
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)


@torch.no_grad()
@disable_tf32()  # TF32 alone would make the two differ.
def _changed_if_same(
    plain: Classifier, change: Callable[[Classifier, Tensor], Tensor]
) -> Classifier:
    """A changed copy if it gives the same logits on a probe, and otherwise `plain`.

    `change` alters a classifier in place, and returns the logits that it gave before.
    """
    changed, probe = copy_of(plain), probe_images(plain, plain.spec.size)
    try:
        expected = change(changed, probe)
        agrees = (changed(probe) - expected).abs().max() <= 1e-4 * expected.abs().max()
    # A user's network may raise anything once it is changed.
    except Exception:
        return plain
    return changed.eval().requires_grad_(False) if agrees else plain


def _to_channels_last(classifier: Classifier, probe: Tensor) -> Tensor:
    before = classifier(probe)
    classifier.to_channels_last()
    # A backward pass may have a `view` of its own.
    with torch.enable_grad():
        pixels = probe.clone().requires_grad_()
        torch.autograd.grad(classifier(pixels).sum(), pixels)
    return before


def _fold_norms(classifier: Classifier, probe: Tensor) -> Tensor:
    before, pairs = _trace_pairs(classifier, probe)
    for conv_name, norm_name in pairs:
        _fold(classifier, conv_name, norm_name)
    return before


def _trace_pairs(model: nn.Module, probe: Tensor) -> tuple[Tensor, list[tuple[str, str]]]:
    """The logits, and each BatchNorm that is given the very output of a convolution."""
    names = {layer: name for name, layer in model.named_modules()}
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda layer, args, out: calls.append((layer, args[0], out)))
        for layer in names
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)
    ]
    logits = model(probe)
    for hook in hooks:
        hook.remove()
    convolutions = {id(out): layer for layer, _, out in calls if isinstance(layer, nn.Conv2d)}
    pairs = [
        (names[convolutions[id(given)]], names[layer])
        for layer, given, _ in calls
        if type(layer) in (nn.BatchNorm2d, BatchNormAct2d)
        and layer.track_running_stats
        and id(given) in convolutions
    ]
    return logits, list({norm: (conv, norm) for conv, norm in pairs}.values())


def _fold(model: nn.Module, conv_name: str, norm_name: str) -> None:
    conv: Any = model.get_submodule(conv_name)
    norm: Any = model.get_submodule(norm_name)
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    model.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))


def use_lean_layers(backbone: nn.Module) -> None:
    """Swap in layers that train with less memory or time, and keep the same weights and keys."""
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
