"""The versions, commit and hardware that each launch of a run records."""

import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lightning_freq.distributed.launch import Cluster

_PACKAGES = ("lightning_freq", "torch", "torchvision", "lightning", "timm", "numpy", "pillow")


def describe_launch(cluster: Cluster, precision: str) -> dict[str, Any]:
    on_gpu = cluster.accelerator == "cuda"
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "commit": _commit(),
        "hardware": torch.cuda.get_device_name() if on_gpu else cpu,
        "nodes": cluster.nodes,
        "devices": cluster.devices,
        "threads": torch.get_num_threads(),
        "precision": precision,
    }


def _commit() -> str | None:
    """The checkout's commit, or None for an installed wheel."""
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        output = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        return None
    return output.stdout.strip() or None
