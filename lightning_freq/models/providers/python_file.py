"""`FILE.py:FACTORY`: a function or class of the user's that builds a network."""

import inspect
import traceback
from pathlib import Path
from typing import Any

from torch import nn

from lightning_freq.errors import InputError, nearest, quoted
from lightning_freq.models.classifier import first_line
from lightning_freq.models.providers.base import Loader, Options
from lightning_freq.models.user_code import SourceFiles

_OUTPUT_PARAMETERS = ("num_classes", "n_classes")


class UserCode(Loader):
    knows_input = False
    channels_last = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        file, _, self._factory = name.rpartition(":")
        self._path = Path(file).expanduser()
        if not self._path.is_file():
            raise InputError(f'model "{name}": there is no file {self._path}.')
        self._sources = SourceFiles(self._path)

    @staticmethod
    def takes(name: str) -> bool:
        return name.rpartition(":")[0].endswith(".py")

    def build(self, options: Options) -> nn.Module:
        try:
            with self._sources.running() as names:
                factory = self._find_factory(names)
                backbone = factory(**self._arguments(factory, options))
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f'model "{self.name}" failed{self._explain(error)}') from error
        if not isinstance(backbone, nn.Module):
            raise InputError(
                f'model "{self.name}" returned a {type(backbone).__name__}: expected an nn.Module.'
            )
        if isinstance(backbone, nn.DataParallel):
            backbone = backbone.module
        return backbone.cpu()

    def short_name(self) -> str:
        return f"{self._path.name}:{self._factory}"

    def digest(self) -> str:
        return self._sources.digest()

    def identity(self) -> str:
        return self._factory

    def _find_factory(self, names: dict[str, Any]) -> Any:
        factory = names.get(self._factory)
        if callable(factory) and not isinstance(factory, nn.Module):
            return factory
        own = [
            name
            for name, value in names.items()
            if (inspect.isfunction(value) or inspect.isclass(value))
            and value.__module__ == names["__name__"]
        ]
        hint = nearest(self._factory, own) or (f" It has {quoted(own, 8)}." if own else "")
        raise InputError(f'{self._path} has no function or class called "{self._factory}".{hint}')

    def _arguments(self, factory: Any, options: Options) -> dict[str, Any]:
        signature = inspect.signature(factory)
        counts = [key for key in _OUTPUT_PARAMETERS if key in signature.parameters]
        arguments = {**dict.fromkeys(counts if options.outputs else (), options.outputs)}
        arguments |= options.args
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise InputError(
                f'model "{self.name}": {error}. It takes {self._factory}{signature}. '
                "Give each argument as model.args.KEY=VALUE."
            ) from error
        return arguments

    def _explain(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename) in self._sources.files]
        where = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
        if isinstance(error, SystemExit):
            return f'{where}: it exits. Put a script\'s work under `if __name__ == "__main__":`.'
        return f"{where}: {type(error).__name__}: {first_line(error)}"
