"""A user's Python file with the local modules that it imports: their digest, and running them."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from lightning_freq.errors import InputError

_NEVER_LOCAL = {*sys.stdlib_module_names, "torch", "lightning_freq"}


class SourceFiles:
    """A module is local if it lies beside the file or its package, or in the working folder."""

    def __init__(self, path: Path) -> None:
        self._path = path = path.resolve()
        top = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
        self._roots = [top, Path.cwd(), path.parent]
        self._module = ".".join(path.relative_to(top).with_suffix("").parts)
        self._in_package = top != path.parent
        self.files = {path: self._module}
        """Each file with its module's name, in the order in which the imports lead to them."""
        self._follow([self._module] if self._in_package else [])
        self._follow(_imports(path, self._module))

    def digest(self) -> str:
        """It covers the files' text, and neither their places nor their line endings."""
        texts = [path.read_bytes().replace(b"\r\n", b"\n") for path in self.files]
        return hashlib.sha256(b"\0".join(texts)).hexdigest()[:10]

    @contextmanager
    def running(self) -> Iterator[dict[str, Any]]:
        """The file's globals, from the text as it is now, whatever was imported before."""
        imported = list(self.files.values())[0 if self._in_package else 1 :]
        packages = {name.partition(".")[0] for name in imported}
        earlier = {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name.partition(".")[0] in packages
        }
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
            yield vars(module)
        finally:
            sys.path, sys.argv, sys.dont_write_bytecode = settings
            sys.modules.update(earlier)

    def _import(self) -> ModuleType:
        if self._in_package:
            return importlib.import_module(self._module)
        # Under a name of its own, since the file may be called `timm.py` or `my-net.py`.
        name = f"user_model_{self.digest()}"
        spec: Any = importlib.util.spec_from_file_location(name, self._path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _follow(self, modules: Iterable[str]) -> None:
        for module in modules:
            if module.partition(".")[0] in _NEVER_LOCAL:
                continue
            for name in accumulate(module.split("."), "{}.{}".format):
                if (path := self._find(name)) and path not in self.files:
                    self.files[path] = name
                    self._follow(_imports(path, name))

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
            base += [node.module] if node.module else []
            yield from (".".join([*base, alias.name]) for alias in node.names)
