"""Builds the backbone that some weights were trained in, and fills it with them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_freq.errors import InputError, some
from lightning_freq.models.providers.base import (
    ODD_OUTPUTS,
    RECIPE_SIZE,
    Loader,
    Options,
    other_shapes,
)
from lightning_freq.models.weights import Weights, choose_weights, needed, unwrapped

_MAX_PREFIX_TOKENS = 8


def fitted(
    loader: Loader, options: Options, content: Any, wanted: str | None, file: str
) -> tuple[nn.Module, Options]:
    """The filled backbone, and its options: the shapes tell the outputs, channels and size."""
    expected = tensors_of(loader.with_odd_head(options))
    weights = choose_weights(content, expected, wanted, file)
    outputs, grey = None, False
    for key in other_shapes(expected, weights):
        ours, theirs = expected[key].shape, weights[key].shape
        if len(ours) == len(theirs) and ODD_OUTPUTS in ours:
            outputs = theirs[ours.index(ODD_OUTPUTS)]
        grey |= ours[1:2] == (3,) and theirs[1:2] == (1,)
    options = replace(options, outputs=outputs, grey=grey)
    backbone = loader.build(options)
    if misfits := other_shapes(expected := tensors_of(backbone), weights):
        ours, theirs = expected[misfits[0]].shape, weights[misfits[0]].shape
        own_size = getattr(backbone, "pretrained_cfg", {}).get("input_size", [RECIPE_SIZE])[-1]
        for size in _training_sizes(ours, theirs, options.size or own_size):
            with suppress(InputError):
                other = loader.build(replace(options, size=size))
                if not other_shapes(tensors_of(other), weights):
                    backbone, options = other, replace(options, size=size)
                    break
    fill(backbone, weights, f'{file} does not fit "{loader.name}"')
    return backbone, options


def tensors_of(backbone: nn.Module) -> Weights:
    state = backbone.state_dict(keep_vars=True)
    return {unwrapped(key): value for key, value in state.items() if isinstance(value, Tensor)}


def fill(backbone: nn.Module, weights: Weights, problem: str) -> None:
    """Load all the weights into all of the backbone, or show how the two differ."""
    expected = tensors_of(backbone)
    # Earlier versions of a network saved buffers that it now computes for itself.
    computed = {unwrapped(name) for name, _ in backbone.named_buffers()}
    missing = [key for key in needed(expected) if key not in weights]
    extra = [key for key in needed(weights) if key not in expected and key not in computed]
    if missing or extra:
        sides = [f"only the file has {some(extra, 3)}"] if extra else []
        sides += [f"only the network has {some(missing, 3)}"] if missing else []
        raise InputError(
            f"{problem}: {', and '.join(sides)}. Check model.name and model.args. Many networks "
            "have one name and other keys in timm and as torchvision:NAME."
        )
    if misfits := other_shapes(expected, weights):
        key = misfits[0]
        more = f", and {len(misfits) - 1:,} more differ" if misfits[1:] else ""
        raise InputError(
            f'{problem}: "{key}" is {_shape(weights[key])} in the file and {_shape(expected[key])} '
            f"in the network{more}. Set data.size to the size that it was trained at, or give "
            "its width, channels or number of classes as model.args.KEY=VALUE."
        )
    state = backbone.state_dict()
    state.update({key: weights[unwrapped(key)] for key in state if unwrapped(key) in weights})
    backbone.load_state_dict(state)


def _training_sizes(ours: tuple[int, ...], theirs: tuple[int, ...], size: int) -> Iterator[int]:
    """The sizes at which a position embedding, which is `ours` at `size`, would be `theirs`."""
    lengths = [pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]]
    if not lengths:
        return
    here, there = lengths[0]
    # A grid of patches, or a row of them after some class tokens.
    sides = [(here, there)] if lengths[1:] else []
    for tokens in range(min(_MAX_PREFIX_TOKENS + 1, here, there)):
        side, other = math.isqrt(here - tokens), math.isqrt(there - tokens)
        if (side**2, other**2) == (here - tokens, there - tokens):
            sides.append((side, other))
    yield from (size // side * other for side, other in sides)


def _shape(tensor: Tensor) -> str:
    return "×".join(map(str, tensor.shape)) or "a number"
