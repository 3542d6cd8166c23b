"""Chooses between GPU and CPU. A GPU that cannot be used never means a silent run on the CPU."""

import os
import shutil
import subprocess
import warnings
from pathlib import Path

import torch

from lightning_freq.errors import InputError, first_line

_DEVICE_FILES = Path("/dev")
_OLDER_BUILD = (
    "pip install --force-reinstall torch torchvision "
    "--index-url https://download.pytorch.org/whl/cu126"
)
_ALLOCATIONS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")


def choose_accelerator(asked: str) -> str:
    if asked == "cpu":
        return "cpu"
    # Torch gives its reason, such as an old driver, only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
    cause = next((w.message for w in caught if "CUDA initialization" in str(w.message)), None)
    reason = (
        _reason_to_expect_a_gpu(bool(cause)) if asked == "auto" else f"trainer.accelerator={asked}"
    )
    if reason is None:
        return "cpu"
    raise InputError(f"{reason}, but torch finds no GPU that it can use. {_advice(cause)}")


def check_gpu(index: int, processes: int) -> None:
    """Run one kernel, since torch also counts a GPU that is taken or that its build cannot use."""
    if processes > torch.cuda.device_count():
        raise InputError(
            f"{processes} processes on this node need a GPU each, but torch finds "
            f"{torch.cuda.device_count()}. Lower trainer.devices, or give SLURM --gpus-per-node."
        )
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"GPU {index} cannot be used. {_advice(error)}") from error


def _reason_to_expect_a_gpu(driver_answered: bool) -> str | None:
    variables = os.environ
    if variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    for name in _ALLOCATIONS:
        if variables.get(name):
            return f"{name}={variables[name]} gives this process a GPU"
    if (count := variables.get("SLURM_GPUS_ON_NODE", "0")) != "0":
        return f"SLURM_GPUS_ON_NODE={count} gives this process a GPU"
    # A job that was given no GPU may still run on a node that has some.
    if "SLURM_JOB_ID" in variables:
        return None
    # Under WSL, and before a driver's first use, there is no device file.
    tool = shutil.which("nvidia-smi")
    is_listed = tool and b"GPU 0" in subprocess.run([tool, "-L"], capture_output=True).stdout
    has_gpu = driver_answered or is_listed or any(_DEVICE_FILES.glob("nvidia[0-9]*"))
    return "this machine has a GPU" if has_gpu else None


def _advice(cause: BaseException | str | None) -> str:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    says = f', and says: "{first_line(cause).rstrip(".")}"' if cause else ""
    return (
        f"Torch {torch.__version__} is built {build}{says}. Check that the GPU is free and that "
        "this build suits it and its driver (see nvidia-smi), or set trainer.accelerator=cpu. "
        f"For a driver before 580, or a V100, install another build: {_OLDER_BUILD}"
    )
