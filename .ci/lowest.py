"""Prints each dependency of pyproject.toml at its lower bound, as pip's requirements."""

import re
import tomllib
from pathlib import Path

# Their older builds are gigabytes, so they stay as they are installed.
_KEPT = ("torch", "torchvision")

for requirement in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
    name, lowest = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    if name not in _KEPT:
        print(f"{name}=={lowest}")
