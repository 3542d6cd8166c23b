"""Reads other people's weight files without running code from them.

Training scripts save objects beside their weights: a Namespace, a NumPy score, a config class.
`weights_only` refuses such a file whole. Here each class or function that the file names is
replaced by a placeholder, so nothing is imported or called but what rebuilds a tensor.

Torch's `safe_globals` cannot do this for us: it needs the names in advance, which torch lists only
for its zip format, and `weights_only` does not read pickle protocol 4.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from lightning_freq.errors import InputError
from lightning_freq.models.providers.exported import PREFIX, program_kind
from lightning_freq.store.checkpoints import VERSION_KEY, read_torch_file
from lightning_freq.store.files import DamagedFile, check_version
from lightning_freq.store.migrations import upgrade_checkpoint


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
