"""Prints settings.md from the config classes and their docstrings. `make docs` saves it."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import is_dataclass
from itertools import pairwise
from typing import Any

from lightning_freq.config import Config

INTRODUCTION = """\
# Settings

<!-- Written by `make docs`. Edit the config classes, not this page. -->

Settings layer as defaults, preset, file, command line:

```sh
lightning-freq train -c imagenet -c mine.yaml band=lp65 attack.eps=2/255
```

The presets in [conf/](../conf) are `demo`, `cifar10`, `imagenette` and `imagenet`. A file may nest
its keys or write them with dots. Numbers may be typed as `2/255` or `1e-4`, lists with or without
brackets. `null` restores a default of none. Paths are relative to the working folder and may
start with `~`.
"""


def describe(section: Any, prefix: str = "") -> Iterator[str]:
    (definition,) = ast.parse(inspect.getsource(type(section))).body
    yield f"\n## {prefix.rstrip('.') or 'The run'}\n\n| Key | Default | Meaning |\n|---|---|---|"
    for field, following in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign):
            default = getattr(section, field.target.id)
            if not is_dataclass(default):
                meaning = " ".join(following.value.value.split())
                key = prefix + field.target.id + (".<KEY>" if default == {} else "")
                yield f"| `{key}` | {shown(default)} | {meaning} |"
    for name, value in vars(section).items():
        if is_dataclass(value):
            yield from describe(value, f"{prefix}{name}.")


def shown(value: Any) -> str:
    if value in (None, {}):
        return "none"
    values = value if isinstance(value, list) else [value]
    text = ",".join("1/255" if item == 1 / 255 else str(item).lower() for item in values)
    return f"`{text}`" if text else "none"


if __name__ == "__main__":
    print(INTRODUCTION + "\n".join(describe(Config())))
