"""Looks inside a user's Python callable: what it is made of, and what it changes as it runs."""

import dis
import hashlib
import inspect
import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def digest_of(value: Any) -> str:
    """A digest of an object's code and values, and of the user's own code and globals it uses."""
    return hashlib.sha256(_described(value, ()).encode()).hexdigest()[:10]


def describe_class(kind: type) -> str:
    """Its name and, for a class of the user's, a digest of its code and that of its bases."""
    return f"{kind.__name__} {digest_of(kind)}" if is_users(kind.__module__) else kind.__name__


def _described(value: Any, outer: tuple[int, ...]) -> str:
    if id(value) in outer:
        return "…"
    parts = _parts(value)
    if isinstance(parts, str):
        return parts
    texts = [_described(part, (*outer, id(value))) for part in parts]
    return f"({','.join(sorted(texts) if isinstance(value, set | frozenset) else texts)})"


def _parts(value: Any) -> Any:
    """The things that a value is made of, or a text that is the same in every process."""
    if isinstance(value, Tensor):
        return value.shape, value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, CodeType):
        # Not the source text, which a notebook's class lacks and an edit changes after the import.
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, ModuleType):
        file = getattr(value, "__file__", None)
        return (Path(file).read_bytes(),) if file and is_users(value.__name__) else value.__name__
    if inspect.isclass(value):
        return (value.__bases__, _members(value)) if is_users(value.__module__) else value.__name__
    if inspect.isroutine(value):
        function = inspect.unwrap(value)
        if not (inspect.isfunction(function) and is_users(function.__module__)):
            return str(getattr(function, "__name__", ""))
        defaults = function.__defaults__, function.__kwdefaults__
        return function.__code__, defaults, _closure(function), _globals(function)
    has_repr = type(value).__repr__ is not object.__repr__ and not is_users(type(value).__module__)
    if hasattr(value, "__dict__") and (isinstance(value, nn.Module) or not has_repr):
        return type(value), vars(value)
    return re.sub(r" at 0x\w+", "", repr(value))


class Variables:
    """Saves and restores the variables of a callable that have changed since this was made.

    Those are its attributes, or for a function its closure, and the globals that its code names.
    An object with `state_dict` and `load_state_dict` is asked for its own state. A module's
    parameters and buffers are not among them, since they are saved with the weights.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._first = {name: _checksum(_saved(value)) for name, value in self.values().items()}

    def values(self) -> dict[str, Any]:
        return {
            f"{prefix}{name}": value
            for prefix, scope in _scopes(self._function).items()
            for name, value in scope.values.items()
            if not (inspect.isroutine(value) or isinstance(value, type | ModuleType))
        }

    def changed(self) -> dict[str, bytes | None]:
        """Each changed variable as torch saves it, or None if that could not be loaded safely."""
        changed: dict[str, bytes | None] = {}
        for name, value in self.values().items():
            saved = _saved(value)
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                changed[name] = None
            elif _checksum(saved) != self._first.get(name):
                changed[name] = saved if _loads_safely(saved) else None
        return changed

    def restore(self, changed: Mapping[str, Any], device: torch.device) -> None:
        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=device)

        scopes = _scopes(self._function)
        for key, saved in changed.items():
            value = torch.load(io.BytesIO(saved), place, weights_only=True)
            name = key.rpartition(".")[2]
            scope = scopes[key.removesuffix(name)]
            if _has_state_dict(current := scope.values.get(name)):
                current.load_state_dict(value)  # type: ignore[union-attr]
            else:
                scope.assign(name, value)


class _Scope(NamedTuple):
    values: Mapping[str, Any]
    assign: Callable[[str, Any], None]


def _scopes(target: Any) -> dict[str, _Scope]:
    """The places in which a callable can keep something, each by the prefix of its names."""
    if isinstance(target, partial):
        keywords = _Scope(target.keywords, target.keywords.__setitem__)
        return _scopes(target.func) | {"keywords.": keywords}
    owner = getattr(target, "__self__", target)
    if inspect.isfunction(owner):
        return _function_scopes(inspect.unwrap(owner))
    if _has_state_dict(owner) and not isinstance(owner, nn.Module):
        return {"": _Scope({"self": owner}, partial(setattr, owner))}
    scopes = {}
    parts = (
        owner.named_modules(prefix="self") if isinstance(owner, nn.Module) else [("self", owner)]
    )
    for prefix, part in parts:
        own = {
            k: v for k, v in getattr(part, "__dict__", {}).items() if k not in _MODULE_ATTRIBUTES
        }
        scopes[f"{prefix}."] = _Scope(own, partial(object.__setattr__, part))
    for kind in (kind for kind in type(owner).__mro__ if is_users(kind.__module__)):
        scopes[f"{kind.__name__}."] = _Scope(_members(kind), partial(setattr, kind))
        for method in filter(inspect.isfunction, _members(kind).values()):
            scopes |= _function_scopes(inspect.unwrap(method))
    return scopes


def _function_scopes(function: Any) -> dict[str, _Scope]:
    def assign(name: str, value: Any) -> None:
        function.__closure__[function.__code__.co_freevars.index(name)].cell_contents = value

    name = function.__name__
    return {
        f"{name}.nonlocal.": _Scope(_closure(function), assign),
        f"{name}.global.": _Scope(_globals(function), function.__globals__.__setitem__),
    }


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _globals(function: Any) -> dict[str, Any]:
    names = _global_names(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL"))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)


def _members(kind: type) -> dict[str, Any]:
    """A class's methods and attributes, without those that Python adds."""
    members = vars(kind).items()
    return {k: v for k, v in members if inspect.isfunction(v) or not re.fullmatch(r"__\w+__", k)}


def is_users(module: str | None) -> bool:
    """Whether a module is the user's own code, and not an installed library."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_known = package in (*sys.stdlib_module_names, "lightning_freq")
    return not (is_known or re.search(r"(site|dist)-packages", file))


def _has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _saved(value: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(value.state_dict() if _has_state_dict(value) else value, buffer)
    # Pickling raises many kinds of error, for such things as an open file or a lambda.
    except Exception:
        return b""
    return buffer.getvalue()


def _checksum(saved: bytes) -> bytes:
    return hashlib.sha256(saved).digest()


def _loads_safely(saved: bytes) -> bool:
    return bool(saved) and not torch.serialization.get_unsafe_globals_in_checkpoint(
        io.BytesIO(saved)
    )
