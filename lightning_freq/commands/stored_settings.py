"""A run's settings on their way into run.json and back, and the command that resumes it."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_freq.config import Config
from lightning_freq.models.user_code import is_code
from lightning_freq.parsing import ARGS, Section, Setting, as_list
from lightning_freq.store.run_folder import RunFolder


def to_manifest(config: Config) -> dict[str, Any]:
    """`given` names the settings that the user chose, since one may equal its default."""
    given = [
        f"{name}.{key}"
        for name, section in vars(config).items()
        if isinstance(section, Section)
        for key in sorted(section.keys_given)
    ]
    return {"settings": config.flat(), "given": given, "working_folder": str(Path.cwd())}


def from_manifest(folder: RunFolder) -> list[Setting]:
    """The settings of the run's last launch. Code that they name is not trusted."""
    defaults, given = Config().flat(), folder.read_manifest().get("given", ())
    chosen = {
        key: value
        for key, value in folder.settings().items()
        if key.startswith(ARGS) or (key in defaults and (key in given or value != defaults[key]))
    }
    return as_settings(chosen, folder.manifest)


def as_settings(values: Mapping[str, Any], file: Path) -> list[Setting]:
    return [Setting(key, typed(key, value), str(file)) for key, value in values.items()]


def typed(key: str, value: Any) -> str:
    """A stored value as it is typed in a command."""
    if key.startswith(ARGS):
        return json.dumps(value, default=str)
    if isinstance(value, list | tuple):
        return ",".join(typed(key, item) for item in value)
    return value if isinstance(value, str) else json.dumps(value)


def resume_command(folder: RunFolder, config: Config) -> str:
    """With what `config` has and the stored settings cannot give: code, and data that has moved."""
    stored = folder.settings()
    words = ["lightning-freq", "resume", str(folder.path)]
    for key, value in config.flat().items():
        is_gone = key == "data.path" and not Path(stored.get(key) or ".").exists()
        if value and (is_gone or (_names_code(stored.get(key)) and _names_code(value))):
            words.append(f"{key}={typed(key, value)}")
    return shlex.join(words)


def _names_code(value: Any) -> bool:
    return isinstance(value, str | list) and any(is_code(str(item)) for item in as_list(value))
