"""Finds a network's weights in what a training script saved, and fills a backbone with them."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import Tensor, nn

from lightning_freq.errors import InputError, quoted, warn
from lightning_freq.models.classifier import RECIPE_SIZE
from lightning_freq.models.providers.base import (
    ODD_OUTPUTS,
    Loader,
    Options,
    other_shapes,
)

Weights = dict[str, Tensor]

_MAX_DEPTH = 3
_MAX_MODULES = 100_000
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_AVERAGED = re.compile(r"(?i)(^|[^a-z])(ema|swa|avg|averaged?)([^a-z]|$|model|net)|modelema")
_BOOKKEEPING = re.compile(
    r"(num_batches_tracked|n_averaged|total_ops|total_params)$|^(criterion|loss|loss_\w+)\."
)
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """The tensors under one prefix of one dictionary in a file."""

    entry: str
    prefix: str
    tensors: Weights
    """The whole dictionary."""
    prefixes: Sequence[str]
    """Those of all its candidates. A network may hold an averaged copy of itself."""

    @property
    def name(self) -> str:
        return f"{self.entry}.{self.prefix}".strip(".")

    @property
    def weights(self) -> Weights:
        inner = tuple(other for other in self.prefixes if len(other) > len(self.prefix))
        return {
            key.removeprefix(self.prefix): value
            for key, value in self.tensors.items()
            if key.startswith(self.prefix) and not key.startswith(inner)
        }


def unwrapped(key: str) -> str:
    """Without what torch.compile and the like put in, which may be anywhere in a key."""
    return _WRAPPERS.sub("", key)


def needed(keys: Collection[str]) -> list[str]:
    return [key for key in keys if not _BOOKKEEPING.search(key)]


def choose_weights(content: Any, keys: Collection[str], wanted: str | None, file: str) -> Weights:
    """The weights for a network with these keys, or the nearest if none has them all."""
    keys = needed(keys)
    if isinstance(content, list | tuple):
        content = {str(place): item for place, item in enumerate(content)}
    entries = dict(_dictionaries(content, "", _MAX_DEPTH))
    if not entries:
        raise InputError(
            f"{file} holds no state dict. Python objects in it are not safe to load, and were "
            "left out. Save the model's state_dict()."
        )
    found = []
    for entry, tensors in entries.items():
        if not any(".module." in key for key in keys):
            # DataParallel may have wrapped only a part, as PyTorch's ImageNet script does for VGG.
            tensors = {key.replace(".module.", "."): value for key, value in tensors.items()}
        prefixes = _prefixes(tensors, keys)
        found += [Candidate(entry, prefix, tensors, prefixes) for prefix in prefixes]
    whole = [each for each in found if each.weights.keys() >= set(keys)]
    options = whole or found
    if wanted is not None:
        named = [each for each in options if each.name == wanted]
        options = named or [each for each in options if f".{wanted}." in f".{each.name}."]
        if not options:
            names = quoted([each.name for each in whole or found], 8)
            raise InputError(f'model.weights="{wanted}", but the weights in {file} are {names}.')
    if not whole:
        return max(options, key=lambda each: len(each.weights.keys() & set(keys))).weights
    taken = options[0] if len(options) == 1 else _preferred(options, file)
    log.info(f"Weights: {taken.name or 'all'} of {file}.")
    if wanted is None:
        _mention_others(taken, whole, content, file)
    _mention_leftovers(taken, file)
    return taken.weights


def _dictionaries(content: Any, name: str, depth: int) -> Iterator[tuple[str, Weights]]:
    if not isinstance(content, dict):
        return
    if "_modules" in content:
        content = dict(_pickled_module(content))
    items = {key: value for key, value in content.items() if isinstance(key, str)}
    if tensors := {unwrapped(k): v for k, v in items.items() if isinstance(v, Tensor)}:
        yield name, tensors
    for key, value in items.items() if depth else ():
        yield from _dictionaries(value, f"{name}.{key}".lstrip("."), depth - 1)


def _pickled_module(root: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """The state dict of a module that was saved whole, from its placeholder."""
    modules = [("", root)]
    for prefix, module in islice(modules, _MAX_MODULES):
        transient = module.get("_non_persistent_buffers_set", ())
        for key, value in {**module.get("_parameters", {}), **module.get("_buffers", {})}.items():
            if key not in transient:
                yield prefix + key, value
        children = module.get("_modules", {}).items()
        modules += [(f"{prefix}{key}.", child) for key, child in children if child]


def _prefixes(tensors: Weights, keys: Collection[str]) -> list[str]:
    """The prefixes under which the most of these keys are found."""
    wanted = set(keys)
    counts = Counter(
        key[:start]
        for key in tensors
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in wanted
    )
    return [prefix for prefix, count in counts.items() if count == max(counts.values())] or [""]


def _preferred(options: list[Candidate], file: str) -> Candidate:
    """The averaged weights, as timm takes them, or else those under the usual key."""
    # Lightning's WeightAveraging leaves its average in state_dict, which is a usual key.
    averaged = [each for each in options if _AVERAGED.search(each.name)]
    usual = [each for each in options if each.entry in _USUAL_KEYS]
    for few in (averaged, usual, options):
        if few and all(_are_equal(few[0].weights, each.weights) for each in few[1:]):
            return few[0]
    raise InputError(
        f"{file} holds several sets of weights for this network: "
        f"{quoted([each.name for each in options], 8)}. Choose one, as in "
        f"model.weights={options[0].name}."
    )


def _are_equal(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def _mention_others(taken: Candidate, whole: list[Candidate], content: Any, file: str) -> None:
    others = [each.name for each in whole if not _are_equal(each.weights, taken.weights)]
    if others:
        is_average = _AVERAGED.search(taken.name) or "current_model_state" in content
        warn(
            f"{file} holds several sets of weights. Taking {'the averaged ' if is_average else ''}"
            f'"{taken.name}", not {quoted(others)}. To change that, set model.weights={others[0]}.'
        )
    unusable = list(_averages(content, _MAX_DEPTH))
    if unusable and not any(_AVERAGED.search(each.name) for each in whole):
        warn(
            f'{file} has "{unusable[0]}", which is not a whole state dict. Taking "{taken.name}". '
            "To use averaged weights, copy them into the network and save its state_dict()."
        )


def _averages(content: Any, depth: int) -> Iterator[str]:
    """The keys of what seem to be averaged weights. A lone tensor, like Adam's exp_avg, is not."""
    for key, value in _items(content) if depth else ():
        if _AVERAGED.search(str(key)) and _holds_matrices(value, _MAX_DEPTH):
            yield key
        yield from _averages(value, depth - 1)


def _holds_matrices(content: Any, depth: int) -> bool:
    """Unlike a history of average losses."""
    return depth > 0 and any(
        value.ndim > 1 if isinstance(value, Tensor) else _holds_matrices(value, depth - 1)
        for _, value in _items(content)
    )


def _items(content: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(content, dict):
        return content.items()
    return enumerate(content) if isinstance(content, list | tuple) else ()


def _mention_leftovers(taken: Candidate, file: str) -> None:
    """A wrapper may hold a normalisation or a head, without which the results are wrong."""
    prefixes = tuple(taken.prefixes)
    if left := [key for key in needed(taken.tensors) if not key.startswith(prefixes)]:
        warn(
            f'{file} also holds {quoted(left, 3)}, outside "{taken.prefix}". They are not used. If '
            "they act on images or logits, give the whole network as model.name=FILE.py:FACTORY."
        )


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
        sides = [f"only the file has {quoted(extra, 3)}"] if extra else []
        sides += [f"only the network has {quoted(missing, 3)}"] if missing else []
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
