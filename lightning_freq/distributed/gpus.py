"""Chooses between GPU and CPU. A GPU that cannot be used never means a silent run on the CPU."""

import os
import shutil
import subprocess
import warnings
from pathlib import Path

import torch

from lightning_freq.errors import InputError

_DEVICE_FILES = Path("/dev")
_ALLOCATIONS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")
_HIDDEN = ("", "-1", "NoDevFiles")


def choose_accelerator(asked: str) -> str:
    if asked == "cpu":
        return "cpu"
    # Torch gives its reason, such as an old driver, only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
    complaints = [str(w.message) for w in caught if "CUDA initialization" in str(w.message)]
    sign = _sign_of_a_gpu(bool(complaints)) if asked == "auto" else f"trainer.accelerator={asked}"
    if sign is None:
        return "cpu"
    cause = complaints[0] if complaints else _why_cuda_fails()
    raise InputError(f"{sign}, but torch finds no GPU that it can use. {_advice(cause)}")


def check_gpu(index: int, processes: int) -> None:
    """Torch also counts a GPU that is taken, or that its build or the driver is wrong for."""
    if processes > torch.cuda.device_count():
        raise InputError(
            f"{processes} processes on this node need a GPU each, but torch finds "
            f"{torch.cuda.device_count()}. Lower trainer.devices, or give SLURM --gpus-per-node."
        )
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"GPU {index} cannot be used. {_advice(str(error))}") from error


def _sign_of_a_gpu(driver_answered: bool) -> str | None:
    variables = os.environ
    if variables.get("CUDA_VISIBLE_DEVICES") in _HIDDEN:
        return None
    for name in _ALLOCATIONS:
        if variables.get(name):
            return f"{name}={variables[name]} gives this process a GPU"
    if (count := variables.get("SLURM_GPUS_ON_NODE", "0")) != "0":
        return f"SLURM_GPUS_ON_NODE={count} gives this process a GPU"
    # A job that was given no GPU may still run on a node that has some.
    if "SLURM_JOB_ID" not in variables and (driver_answered or _machine_has_a_gpu()):
        return "this machine has a GPU"
    return None


def _machine_has_a_gpu() -> bool:
    if any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    # Under WSL, and before a driver's first use, there is no device file.
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU 0" in subprocess.run([tool, "-L"], capture_output=True).stdout


def _why_cuda_fails() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return str(error)
    return "No device is visible"


def _advice(cause: str) -> str:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    first_line = cause.strip().partition("\n")[0].rstrip(".")
    return (
        f'Torch {torch.__version__}, built {build}, says: "{first_line}". Check that the GPU is '
        "free and that this build suits it and its driver (see nvidia-smi), or set "
        "trainer.accelerator=cpu."
    )
