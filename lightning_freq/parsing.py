"""Reads settings as people type them, in YAML files and on the command line.

Values stay text until the type of their key is known. YAML's own rules would turn `no` into
False, `010` into 8 and `1.10` into 1.1, and would leave `2/255` and `1e-4` as text.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import InitVar, dataclass
from fractions import Fraction
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin

import yaml

from lightning_freq.errors import InputError

MAX_FILE_BYTES = 1_000_000
_MAX_NODES = 20_000
_NULL = ("null", "~", "")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
ARGS = "model.args."
"""Any key may follow this, so the type of its value is read from how that is written."""
_WORDS = {word: value for word, value in _BOOLEANS.items() if word.isalpha()}
_NUMBER = r"[-+]?(\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?"


class Setting(NamedTuple):
    key: str
    value: Any
    """Text, or a list of texts."""
    source_file: str = ""
    """The file that it comes from, or "" for the command line."""


@dataclass(frozen=True, kw_only=True)
class Section:
    """A section of settings that knows which of its keys the user has set."""

    # As an InitVar it is not stored with the settings, and `dataclasses.replace` keeps it.
    given: InitVar[frozenset[str]] = frozenset()

    def __post_init__(self, given: frozenset[str]) -> None:
        object.__setattr__(self, "given", given)

    @property
    def keys_given(self) -> frozenset[str]:
        return frozenset(vars(self)["given"])

    def is_set(self, key: str) -> bool:
        """Also true of a key that was set to its default."""
        return key in self.keys_given or getattr(self, key) != getattr(type(self)(), key)


def shipped(folder: str) -> Path:
    """conf/ or experiments/: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def read_yaml(path: Path) -> dict[str, Any]:
    """Nested mappings and lists of text."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} has over {MAX_FILE_BYTES:,} bytes, the limit for settings.")
    try:
        root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
        content = {} if root is None else _plain(root, path, iter(range(_MAX_NODES)))
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        reason = getattr(error, "problem", None) or "it is not UTF-8 text, or is nested too deeply"
        raise InputError(f"{where}: not valid YAML: {reason}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of `key: value`.")
    return content


def flatten(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def from_file(path: Path) -> list[Setting]:
    settings = [Setting(key, value, str(path)) for key, value in flatten(read_yaml(path))]
    keys = [setting.key for setting in settings]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise InputError(f'{path}: "{twice}" is set twice.')
    return settings


def from_argument(argument: str) -> Setting:
    key, equals, value = argument.partition("=")
    if not equals or not key:
        example = f"data.path={argument}" if os.path.isdir(argument) else "band=lp65"
        raise InputError(f'"{argument}": expected key=value, as in {example}.')
    return Setting(key.strip(), value)


def as_list(value: Any) -> list[Any]:
    """A list as it is, or one typed with or without brackets."""
    if isinstance(value, list):
        return value
    items = value.strip().removeprefix("[").removesuffix("]").split(",")
    return [item for item in (item.strip().strip("'\"") for item in items) if item]


def convert(value: Any, kind: Any) -> Any:
    """Text as a value of the annotated type. A ValueError says what was expected."""
    if get_origin(kind) is UnionType:
        if isinstance(value, str) and (value == "None" or value.strip().lower() in _NULL):
            return None
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if get_origin(kind) is list:
        (item_kind,) = get_args(kind)
        if item_kind is float and isinstance(value, str) and re.match(r"\s*0,\d+\s*$", value):
            raise ValueError("expected a decimal point, not a comma")
        return [convert(item, item_kind) for item in as_list(value)]
    if not isinstance(value, str):
        raise ValueError("expected one value")
    if kind is bool:
        if value.strip().lower() not in _BOOLEANS:
            raise ValueError("expected true or false")
        return _BOOLEANS[value.strip().lower()]
    return _number(value, kind) if kind in (int, float) else value


def untyped(text: str) -> Any:
    """Text as the number, truth value, None or list that it looks like. Quotes keep it text."""
    text = text.strip()
    if re.fullmatch(r"""(?s)"(\\.|[^"\\])*"|'[^']*'""", text):
        return text[1:-1] if text[0] == "'" else json.loads(text)
    items = _split(text)
    if len(items) > 1:
        return [untyped(item) for item in items if item.strip()]
    if text[:1] + text[-1:] in ("[]", "()"):
        return [untyped(item) for item in _split(text[1:-1]) if item.strip()]
    if text == "None" or text.lower() in _NULL:
        return None
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return _number(text, float) if "/" in text else float(text.replace(".inf", "inf"))
    return text


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    items, depth = [""], 0
    for token in re.findall(r"""(?s)"(?:\\.|[^"\\])*"|'[^']*'|.""", text):
        depth += (token in ("[", "(")) - (token in ("]", ")"))
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items


def _number(text: str, kind: type) -> float:
    parts = [part.strip() for part in text.split("/")]
    if len(parts) <= 2 and all(re.fullmatch(_NUMBER, part) for part in parts):
        top, bottom = (Fraction(part.replace("_", "")) for part in [*parts, "1"][:2])
        if bottom and (kind is float or (top / bottom).denominator == 1):
            return kind(top / bottom)
    raise ValueError(
        "expected a whole number" if kind is int else "expected a number, such as 0.5 or 2/255"
    )


def _plain(node: yaml.Node, path: Path, budget: Iterator[int], keys: str = "") -> Any:
    """A value under `ARGS` becomes the text that means the same on a command line."""
    if next(budget, None) is None:
        raise InputError(f"{path} has over {_MAX_NODES:,} values, the limit for settings.")
    if isinstance(node, yaml.SequenceNode):
        items = [_plain(item, path, budget, keys) for item in node.value]
        if ARGS not in keys:
            return items
        if not all(isinstance(item, str) for item in items):
            raise InputError(f"{path}: {keys[1:]}: a list may not hold lines of `key: value`.")
        return f"[{', '.join(json.dumps(i) if _split(i)[1:] else i for i in items)}]"
    if not isinstance(node, yaml.MappingNode):
        is_quoted = ARGS in keys and getattr(node, "style", None)
        return json.dumps(node.value) if is_quoted and _needs_quotes(node.value) else node.value
    content = {}
    for key, value in node.value:
        name = str(key.value)
        if name in content:
            raise InputError(f'{path}, line {key.start_mark.line + 1}: "{name}" is set twice.')
        content[name] = _plain(value, path, budget, f"{keys}.{name}")
    return content


def _needs_quotes(text: str) -> bool:
    """A study's "{item}" stays bare, since it may stand for a number."""
    return not re.fullmatch(r"[\w{}./-]+", text) or untyped(text) != text
