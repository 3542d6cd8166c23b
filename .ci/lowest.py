"""Prints each dependency of pyproject.toml at its lower bound, as pip's requirements."""

import re
import tomllib
from pathlib import Path

# These stay as they are installed: older builds of the first two are gigabytes, and the extra
# `transformers` needs a recent safetensors.
_KEPT = ("torch", "torchvision", "safetensors")

for requirement in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
    name, lowest = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    if name not in _KEPT:
        print(f"{name}=={lowest}")
