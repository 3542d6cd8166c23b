"""Finds what a stored setting's relative path meant, from any working folder."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PATHS = ("data.path", "data.labels", "data.class_map", "model.checkpoint")
_MAY_HOLD_PATHS = ("model.name", "train.augment", "train.objective", "eval.corruptions")
_PATH_IN_NAME = re.compile(r"(?s)(exported:|transformers:|)(.+?\.py(?=:)|.+)(.*)")


def with_absolute_paths(
    settings: Mapping[str, Any], folder: Path, working_folder: str | None
) -> dict[str, Any]:
    """The settings of the run in `folder`, which was launched in `working_folder`.

    A path is looked for there, then where that folder would be if it had moved with the run, and
    then here. The caller checks what it finds against what the run has stored.
    """
    places = [Path(working_folder)] if working_folder else []
    folder, out = folder.absolute(), Path(settings.get("out") or "/")
    if not out.is_absolute() and folder.parts[-len(out.parts) :] == out.parts:
        places.append(folder.parents[len(out.parts) - 1])
    places.append(Path.cwd())

    def found(path: str) -> str | None:
        candidates = (place / Path(path).expanduser() for place in places)
        return next((str(candidate) for candidate in candidates if candidate.exists()), None)

    def located(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [located(key, item) for item in value]
        if not value or not isinstance(value, str):
            return value
        if key in _PATHS:
            return found(value) or value
        if key in _MAY_HOLD_PATHS and (name := _PATH_IN_NAME.fullmatch(value)):
            return name[1] + (found(name[2]) or name[2]) + name[3]
        return value

    return {key: located(key, value) for key, value in settings.items()}
