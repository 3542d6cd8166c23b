"""Finds a network's stages, and reads their features as N×C×H×W maps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_freq.attacks.forward import predict
from lightning_freq.errors import InputError, nearest, quoted
from lightning_freq.models.classifier import Classifier

AUTO = "auto"
_MOST_EXTRA_TOKENS = 16


def features_of(model: nn.Module, names: Sequence[str], pixels: Tensor) -> dict[str, Tensor]:
    """What these modules, or with `auto` the stages, give for one small batch.

    A feature that has a grid comes as N×C×H×W, and any other as N×D. No hook is left behind.
    """
    is_auto = list(names) == [AUTO]
    network = _network_in(model, [] if is_auto else names)
    layers = _stages(network) if is_auto else names
    outputs: dict[str, list[Tensor]] = defaultdict(list)
    with ExitStack() as hooks:
        for name in layers:
            keep = partial(_keep, outputs[name])
            hooks.enter_context(network.get_submodule(name).register_forward_hook(keep))
        predict(model, pixels)
    found = {
        name: _on_grid(own[0], network, pixels) for name, own in outputs.items() if len(own) == 1
    }
    if is_auto:
        found = {name: one for name, one in found.items() if one.ndim == 4}
    elif unclear := [name for name in names if name not in found]:
        raise InputError(
            f"eval.layers has {quoted(unclear)}, which does not give one tensor in one pass of the "
            "model. Name the module around it."
        )
    if not found:
        raise InputError("eval.layers=auto finds no stage with feature maps. Name the modules.")
    return found


def _keep(outputs: list[Tensor], _layer: nn.Module, _inputs: Any, output: Any) -> None:
    tensor = output[0] if isinstance(output, tuple | list) else output
    if isinstance(tensor, Tensor):
        # A copy, since the next layer may work in place.
        outputs.append(tensor.detach().to(copy=True).float())


def _network_in(model: nn.Module, names: Sequence[str]) -> nn.Module:
    """The user's network, inside our wrappers and any of theirs, to which the names belong."""
    classifiers = [module for module in model.modules() if isinstance(module, Classifier)]
    outermost = classifiers[-1].backbone if classifiers else model
    if isinstance(outermost, torch.jit.ScriptModule):
        raise InputError("eval.layers needs hooks, which a TorchScript model does not take.")
    if not names:
        return next((one for one in outermost.modules() if hasattr(one, "feature_info")), outermost)
    for module in outermost.modules():
        if set(names) <= dict(module.named_modules()).keys():
            return module
    known = [name for name, _ in outermost.named_modules() if name]
    unknown = [name for name in names if name not in known]
    raise InputError(
        f"eval.layers has {quoted(unknown)}: expected auto alone, or modules of the network, such "
        f"as {quoted(_stages(outermost))}.{nearest(unknown[0], known)}"
    )


def _stages(network: nn.Module) -> list[str]:
    """Those that timm lists, or else the network's own parts, with its containers opened."""
    listed: Any = getattr(network, "feature_info", None)
    modules = dict(network.named_modules())
    if listed and (names := [one["module"] for one in listed if one["module"] in modules]):
        return list(dict.fromkeys(names))
    names = []
    for name, child in network.named_children():
        blocks = [inner for inner, block in child.named_children() if list(block.children())]
        is_list = isinstance(child, nn.ModuleList | nn.Sequential) and len(blocks) > 1
        if len(list(network.children())) == 1 and list(child.children()):
            names += [f"{name}.{inner}" for inner in _stages(child)]
        elif is_list and not name[-1].isdigit():
            names += [f"{name}.{inner}" for inner in blocks]
        else:
            names.append(name)
    return names


def _on_grid(features: Tensor, network: nn.Module, pixels: Tensor) -> Tensor:
    """Tokens are laid back on the grid of their patches, without the class and register tokens."""
    aspect = pixels.shape[-1] / pixels.shape[-2]
    if features.ndim == 4:
        _, first, second, third = features.shape
        looks_last = second == round(first * aspect) and third != round(second * aspect)
        is_last = looks_last or (getattr(network, "output_fmt", "") == "NHWC" and first == third)
        return features.permute(0, 3, 1, 2) if is_last else features
    if features.ndim == 3:
        tokens = features.shape[1] - getattr(network, "num_prefix_tokens", 0)
        height = math.isqrt(round(tokens / aspect))
        width = round(height * aspect)
        if height > 1 and 0 <= features.shape[1] - height * width <= _MOST_EXTRA_TOKENS:
            return features[:, -height * width :].unflatten(1, (height, width)).permute(0, 3, 1, 2)
    return features.reshape(len(pixels), -1)
