"""`FILE.py:FACTORY`: a function or class of the user's, which builds a network or a training idea.

Code runs only when the user names it. A name that was read from a run's files is marked as an
`UntrustedName`, which is refused.
"""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from lightning_freq.errors import InputError, first_line, nearest, quoted
from lightning_freq.parsing import untyped

_FACTORY = re.compile(r"(?s)(.+\.py):(.*)")
_NEVER_LOCAL = {*sys.stdlib_module_names, "torch", "lightning_freq"}


class UntrustedName(str):
    """A name that would run code, and that was read from a stored file."""

    setting: str
    """What the user can type to allow it."""


def is_factory(name: str) -> bool:
    return bool(_FACTORY.fullmatch(name))


def is_code(name: str) -> bool:
    """Whether using this name runs what is in a file."""
    return is_factory(name) or name.startswith("exported:")


def as_untrusted(key: str, value: Any) -> Any:
    """A stored setting's value, with each name of code in it marked."""
    items = list(value) if isinstance(value, list) else [value]
    for place, item in enumerate(items):
        if isinstance(item, str) and is_code(item):
            items[place] = UntrustedName(item)
            items[place].setting = f"{key}={','.join(items)}"
    return items if isinstance(value, list) else items[0]


def check_named_by_user(name: str | None) -> None:
    if isinstance(name, UntrustedName):
        raise InputError(
            f"this run uses the code {name!r}, and code is not run just because a checkpoint or a "
            f"run's files name it. If you trust it, add {shlex.quote(name.setting)} to the "
            "command, with the path to your copy. In Python, pass that name in the call."
        )


class Factory:
    """`FILE.py:FACTORY`, or `FILE.py:FACTORY:A:B` with positional arguments.

    Only `build` runs any of the user's code.

    Args:
        name: The whole name, as the settings hold it.
        role: What it builds, for messages: "model", "augmentation".
    """

    def __init__(self, name: str, role: str) -> None:
        check_named_by_user(name)
        self._described = f'{role} "{name}"'
        if not (match := _FACTORY.fullmatch(name)):
            raise InputError(f"{self._described}: expected FILE.py:FACTORY.")
        self.path = Path(match[1]).expanduser()
        self.identity: str = match[2]
        """The name without the file, which may be moved or renamed."""
        function, *arguments = self.identity.split(":")
        self._function: str = function
        self._arguments: list[str] = arguments
        if not self.path.is_file():
            raise InputError(f"{self._described}: there is no file {self.path}.")
        self._sources = _SourceFiles(self.path)

    def digest(self) -> str:
        """A digest of the file's text, and of that of the local modules which it imports."""
        return self._sources.digest()

    def build(
        self, keywords: Mapping[str, Any] | None = None, offered: Mapping[str, Any] | None = None
    ) -> Any:
        """Run the file and call the factory. Of `offered`, it gets those that it has by name."""
        try:
            with self._sources.imported() as module:
                factory = self._find(module)
                call = self._bind(inspect.signature(factory), keywords or {}, offered or {})
                return factory(*call.args, **call.kwargs)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{self._described} failed{self._explain(error)}") from error

    def _find(self, module: ModuleType) -> Callable[..., Any]:
        factory = getattr(module, self._function, None)
        if callable(factory) and not isinstance(factory, torch.nn.Module):
            return factory
        own = [
            name
            for name, value in vars(module).items()
            if (inspect.isfunction(value) or inspect.isclass(value))
            and value.__module__ == module.__name__
        ]
        hint = nearest(self._function, own) or (f" It has {quoted(own, 8)}." if own else "")
        raise InputError(f'{self.path} has no function or class called "{self._function}".{hint}')

    def _bind(
        self, signature: inspect.Signature, keywords: Mapping[str, Any], offered: Mapping[str, Any]
    ) -> inspect.BoundArguments:
        wanted = {key: value for key, value in offered.items() if key in signature.parameters}
        try:
            return signature.bind(*map(untyped, self._arguments), **{**wanted, **keywords})
        except TypeError as error:
            how = "after a colon, as in FILE.py:FACTORY:0.5"
            if self._described.startswith("model"):
                how = "as model.args.KEY=VALUE"
            raise InputError(
                f"{self._described}: {error}. It takes {self._function}{signature}. "
                f"Give each argument {how}."
            ) from error

    def _explain(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename) in self._sources.modules]
        where = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
        if isinstance(error, SystemExit):
            return f'{where}: it exits. Put a script\'s work under `if __name__ == "__main__":`.'
        return f"{where}: {type(error).__name__}: {first_line(error)}"


class _SourceFiles:
    """A file and the local modules that it imports, directly or through each other.

    A module is local if it lies beside the file or its package, or in the working folder.
    """

    def __init__(self, path: Path) -> None:
        self._path = path = path.resolve()
        top = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
        self._roots = [top, Path.cwd(), path.parent]
        self._name = ".".join(path.relative_to(top).with_suffix("").parts)
        self._in_package = top != path.parent
        self.modules = {path: self._name}
        """Each file with its module's name, in the order in which the imports lead to them."""
        if self._in_package:
            self._add([self._name])
        self._add(_imports(path, self._name))

    def digest(self) -> str:
        """It covers the files' text, and neither their places nor their line endings."""
        texts = [path.read_bytes().replace(b"\r\n", b"\n") for path in self.modules]
        return hashlib.sha256(b"\0".join(texts)).hexdigest()[:10]

    @contextmanager
    def imported(self) -> Iterator[ModuleType]:
        """Import the files as they are now, so that the digest describes the code that runs."""
        packages = {
            name.partition(".")[0]
            for path, name in self.modules.items()
            if self._in_package or path != self._path
        }
        stale = [name for name in sys.modules if name.partition(".")[0] in packages]
        earlier = {name: sys.modules.pop(name) for name in stale}
        settings = sys.path, sys.argv, sys.dont_write_bytecode
        # Inside a package, a sibling called `timm.py` must not hide the library.
        *first, own_folder = map(str, self._roots)
        sys.path = [*first, *sys.path, own_folder]
        # A training script may parse its arguments on import, and ours are not meant for it.
        sys.argv = [str(self._path)]
        # Cached bytecode hides an edit of the same length that is made within a second.
        sys.dont_write_bytecode = True
        importlib.invalidate_caches()
        try:
            # A script that seeds torch on import would give every seed the same weights.
            with torch.random.fork_rng(devices=[]):
                module = self._import()
            yield module
        finally:
            sys.path, sys.argv, sys.dont_write_bytecode = settings
            sys.modules.update(earlier)

    def _import(self) -> ModuleType:
        if self._in_package:
            return importlib.import_module(self._name)
        # Under a name of its own, since the file may be called `timm.py` or `my-net.py`.
        name = f"user_code_{self.digest()}"
        spec: Any = importlib.util.spec_from_file_location(name, self._path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _add(self, imports: Iterable[str]) -> None:
        """Add those that are local, with the packages that hold them and all that they import."""
        for parts in (name.split(".") for name in imports):
            if parts[0] in _NEVER_LOCAL:
                continue
            for length in range(1, len(parts) + 1):
                name = ".".join(parts[:length])
                if (path := self._find(name)) and path not in self.modules:
                    self.modules[path] = name
                    self._add(_imports(path, name))

    def _find(self, module: str) -> Path | None:
        place = module.replace(".", "/")
        paths = (root / (place + end) for root in self._roots for end in ("/__init__.py", ".py"))
        return next((path for path in paths if path.is_file()), None)


def _imports(path: Path, module: str) -> Iterator[str]:
    """The full name of everything that the file imports, anywhere in it."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from error
    package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            if node.module:
                base.append(node.module)
            yield from (".".join([*base, alias.name]) for alias in node.names)
