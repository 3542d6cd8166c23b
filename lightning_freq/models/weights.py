"""Reads other people's weight files without running their code, and fills a backbone from them.

Training scripts save objects beside their weights: a Namespace, a NumPy score, a config class.
`weights_only` refuses such a file whole. Here each class or function that the file names is
replaced by a placeholder, so nothing is imported or called but what rebuilds a tensor.

Torch's `safe_globals` cannot do this for us: it needs the names in advance, which torch lists only
for its zip format, and `weights_only` does not read pickle protocol 4.
"""

import logging
import math
import pickle
import re
import shlex
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_freq.errors import InputError, ask, quoted, warn
from lightning_freq.models.classifier import RECIPE_SIZE, Normalisation
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.providers.base import ODD_OUTPUTS, Loader, Options, other_shapes
from lightning_freq.models.providers.exported import PREFIX, program_kind
from lightning_freq.store.checkpoints import VERSION_KEY, read_torch_file
from lightning_freq.store.files import DamagedFile, check_version
from lightning_freq.store.migrations import upgrade_checkpoint

Weights = dict[str, Tensor]

_MAX_DEPTH = 3
_MAX_MODULES = 100_000
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_AVERAGED = re.compile(r"(?i)(^|[^a-z])(ema|swa|avg|averaged?)([^a-z]|$|model|net)|modelema")
_BOOKKEEPING = re.compile(
    r"(num_batches_tracked|n_averaged|total_ops|total_params)$|^(criterion|loss|loss_\w+)\."
)
_MAX_PREFIX_TOKENS = 8
_MAX_CHOICES = 8
_TOP_LEVEL = "."
"""What `model.weights` calls the tensors that are under no entry and no prefix."""

log = logging.getLogger(__name__)


def read_weight_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Expected a run folder or a file of weights.")
    if path.suffix.lower() == ".safetensors":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}.") from error
    if kind := program_kind(path):
        raise InputError(
            f"{path} is a {kind} program, and loading one can run any code. If you trust it, "
            f"give it as model.name={PREFIX}{path}, without model.checkpoint."
        )
    try:
        return read_torch_file(path)
    except DamagedFile as refusal:
        # Only then is it known not to be TorchScript, which the second attempt would run.
        if not isinstance(refusal.__cause__, pickle.UnpicklingError):
            raise
        try:
            content = torch.load(path, "cpu", _INERT_PICKLE, weights_only=False)
        except Exception:
            raise refusal from None
    if isinstance(content, dict) and VERSION_KEY in content:
        check_version(content[VERSION_KEY], path)
        return upgrade_checkpoint(content, content[VERSION_KEY], path)
    return content


class Placeholder(dict[Any, Any]):
    """Stands for any object. It keeps the items and attributes that were saved, as its items."""

    dump_patches = False  # torch.load reads this from the class of a module in a non-zip file.

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        pass

    def __call__(self, *_arguments: Any) -> "Placeholder":
        return Placeholder()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def extend(self, _items: Any) -> None:
        pass

    append = extend


class _Sealed:
    """A function that a file may call, and whose attributes it cannot set."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, _state: Any) -> None:
        pass


_ALLOWED = {
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "__builtin__.set": set,
    "torch._utils._rebuild_tensor": _Sealed(torch._utils._rebuild_tensor),
    "torch._utils._rebuild_tensor_v2": _Sealed(torch._utils._rebuild_tensor_v2),
    "torch._utils._rebuild_parameter": _Sealed(lambda data, *_: data),
    "torch._utils._rebuild_parameter_with_state": _Sealed(lambda data, *_: data),
}


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED.get(f"{module}.{name}", Placeholder)


_INERT_PICKLE = SimpleNamespace(
    __name__="pickle",
    Unpickler=_InertUnpickler,
    load=lambda file, **options: _InertUnpickler(file, **options).load(),
)


@dataclass(frozen=True)
class Candidate:
    """The tensors under one prefix of one dictionary in a file."""

    entry: str
    prefix: str
    tensors: Weights
    """The whole dictionary."""
    prefixes: Sequence[str]
    """The prefixes of all candidates in the dictionary. One may lie inside another."""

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
    """The key without the parts that torch.compile, FSDP and the like insert."""
    return _WRAPPERS.sub("", key)


def needed(keys: Collection[str]) -> list[str]:
    """The keys without those of counters and losses, which do not act on the logits."""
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
        named = [each for each in options if (each.name or _TOP_LEVEL) == wanted]
        options = named or [each for each in options if f".{wanted}." in f".{each.name}."]
        if not options:
            names = quoted([each.name or _TOP_LEVEL for each in whole or found], _MAX_CHOICES)
            raise InputError(f'model.weights="{wanted}", but the weights in {file} are {names}.')
    if not whole:
        return max(options, key=lambda each: len(each.weights.keys() & set(keys))).weights
    if wanted is None and "current_model_state" in content:
        # Lightning's WeightAveraging records the model as state_dict, and this only for resuming.
        options = [each for each in options if each.entry == "state_dict"] or options
    taken = _only_one(options, file)
    if not (wanted and taken.name.endswith(wanted)):
        _check_nothing_outside(taken, file)
    if wanted is None and (average := _unusable_average(content, whole)):
        warn(
            f'These are the weights "{taken.name}" of {file}, and not its average "{average}", '
            "which is not a whole state dict. To measure that, copy it into the network and save "
            "its state_dict()."
        )
    log.info(f"Weights: {taken.name or 'all'} of {file}.")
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


def _only_one(options: list[Candidate], file: str) -> Candidate:
    first = options[0].weights
    for other in (each.weights for each in options[1:]):
        if first.keys() != other.keys() or not all(first[key].equal(other[key]) for key in first):
            raise ask(
                f"{file} holds several sets of weights for this network.",
                {_choice(each): "use these" for each in options[:_MAX_CHOICES]},
            )
    return options[0]


def _check_nothing_outside(taken: Candidate, file: str) -> None:
    """A wrapper may hold a normalisation or a head, without which the results are wrong."""
    prefixes = tuple(taken.prefixes)
    if left := [key for key in needed(taken.tensors) if not key.startswith(prefixes)]:
        raise ask(
            f'{file} holds {quoted(left, 3)} outside the network "{taken.prefix}". If they act on '
            "images or logits, name the whole network as model.name=FILE.py:FACTORY.",
            {_choice(taken): "use the network without them"},
        )


def _choice(candidate: Candidate) -> str:
    return shlex.quote(f"model.weights={candidate.name or _TOP_LEVEL}")


def _unusable_average(content: Any, whole: list[Candidate]) -> str | None:
    """The key of averaged weights that cannot be loaded, such as a bare list of parameters."""
    if any(_AVERAGED.search(each.name) for each in whole):
        return None
    for keys in _matrices(content, (), 2 * _MAX_DEPTH):
        # The last key names one tensor, as Adam's exp_avg does.
        if averaged := [key for key in keys[:-1] if _AVERAGED.search(key)]:
            return averaged[0]
    return None


def _matrices(content: Any, keys: tuple[str, ...], depth: int) -> Iterator[tuple[str, ...]]:
    """The keys that lead to each tensor of two or more dimensions."""
    if isinstance(content, Tensor) and content.ndim > 1:
        yield keys
    elif depth and isinstance(content, dict | list | tuple):
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from _matrices(value, (*keys, str(key)), depth - 1)


def recorded_normalisation(content: Any) -> Normalisation | None:
    """The `--mean` and `--std` that timm's training script saves with its weights."""
    arguments = content.get("args") if isinstance(content, dict) and "arch" in content else None
    if isinstance(arguments, dict) and "version" in content:
        mean, std = arguments.get("mean"), arguments.get("std")
        if mean and std:
            return ModelConfig(mean=mean, std=std).declared_normalisation()
    return None


def fitted(
    loader: Loader, options: Options, content: Any, wanted: str | None, file: str
) -> tuple[nn.Module, Options]:
    """The filled backbone, and its options, with the outputs, channels and size of the weights."""
    loader.check_arguments_for_file(options.args)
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
    load_weights(backbone, weights, f'{file} does not fit "{loader.name}"')
    return backbone, options


def tensors_of(backbone: nn.Module) -> Weights:
    state = backbone.state_dict(keep_vars=True)
    return {unwrapped(key): value for key, value in state.items() if isinstance(value, Tensor)}


def load_weights(backbone: nn.Module, weights: Weights, problem: str) -> None:
    """Load all the weights into all of the backbone, or show how the two differ."""
    expected = tensors_of(backbone)
    # Earlier versions of a network saved buffers that it now computes for itself.
    computed = {unwrapped(name) for name, _ in backbone.named_buffers()}
    missing = [key for key in needed(expected) if key not in weights]
    extra = [key for key in needed(weights) if key not in expected and key not in computed]
    if missing or extra:
        only = {"file": extra, "network": missing}
        sides = [f"only the {side} has {quoted(keys, 3)}" for side, keys in only.items() if keys]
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
