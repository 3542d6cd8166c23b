"""Lightning's Trainer settings, and the choices that follow from the hardware."""

import ctypes
import math
import os
import platform
from dataclasses import dataclass

from lightning_freq.effects import NoEffect, TrainingOnly
from lightning_freq.errors import InputError, check_choice, check_range
from lightning_freq.fp32 import has_bf16

MAX_DEVICE_BATCH = 256
_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


@dataclass(frozen=True)
class TrainerConfig:
    accelerator: NoEffect[str] = "auto"
    """`cpu`, or `cuda` (also `gpu`). `auto` takes a GPU if there is one, and stops if that
    cannot be used."""
    devices: NoEffect[int | None] = None
    """Processes on each node. By default what torchrun or srun started, and otherwise 1."""
    num_nodes: NoEffect[int | None] = None
    """By default what torchrun or srun started, and otherwise 1."""
    precision: str = "auto"
    """`32-true`, `bf16-mixed` or `16-mixed`. `auto` trains in the fastest that the hardware
    has, and evaluates in `32-true`. Evaluation during training is always `32-true`."""
    accumulate_grad_batches: NoEffect[int | None] = None
    """Parts to cut each process's batch into. By default the fewest of at most 256 images."""
    sync_batchnorm: TrainingOnly[bool] = False
    """Take BatchNorm statistics over all GPUs."""
    gradient_clip_val: TrainingOnly[float | None] = None
    """Clip the gradient to this norm."""
    deterministic: NoEffect[bool] = False
    """Use deterministic GPU kernels only, which are slower, in `train` and in `eval`."""
    log_every_n_steps: NoEffect[int] = 50
    """Optimiser steps between two rows of training metrics."""
    compile: NoEffect[bool] = False
    """Train through `torch.compile`. A run may be resumed with it on or off."""
    timeout_minutes: NoEffect[float] = 30
    """How long a process waits for another that is silent, before it ends the run."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", _PRECISIONS.get(self.precision, self.precision))
        check_choice("trainer.accelerator", self.accelerator, ("auto", "cpu", "cuda", "gpu"))
        check_choice("trainer.precision", self.precision, ("auto", *_PRECISIONS.values()))
        check_range("trainer.devices", self.devices, 1, 256)
        check_range("trainer.num_nodes", self.num_nodes, 1, 4096)
        check_range("trainer.accumulate_grad_batches", self.accumulate_grad_batches, 1, 100_000)
        check_range("trainer.gradient_clip_val", self.gradient_clip_val, 0, 1_000_000)
        check_range("trainer.log_every_n_steps", self.log_every_n_steps, 1, 1_000_000_000)
        check_range("trainer.timeout_minutes", self.timeout_minutes, 0.05, 10_000)


def training_precision(asked: str, accelerator: str) -> str:
    """`auto` takes bf16 only if the hardware has it, since emulating it is slower than fp32."""
    if asked == "16-mixed" and accelerator == "cpu":
        raise InputError("trainer.precision=16-mixed needs a GPU. Use bf16-mixed or 32-true.")
    if asked != "auto":
        return asked
    if has_bf16(accelerator):
        return "bf16-mixed"
    return "16-mixed" if accelerator == "cuda" else "32-true"


def accumulation(batch_size: int, world_size: int, asked: int | None) -> int:
    """The number of equal passes that a process's share of a batch is cut into."""
    share, parts = batch_size // world_size, asked or 1
    if batch_size % (world_size * parts):
        raise InputError(
            f"data.batch_size={batch_size} cannot be split evenly among {world_size} processes "
            f"with {parts} accumulated batches each. Choose a multiple of {world_size * parts}."
        )
    if asked is None:
        fewest = math.ceil(share / MAX_DEVICE_BATCH)
        parts = next(count for count in range(fewest, share + 1) if share % count == 0)
    if share == parts:
        raise InputError(
            f"data.batch_size={batch_size} leaves one image for each pass of each process, and "
            "BatchNorm needs two. Choose a larger or rounder batch size."
        )
    return parts


def keep_freed_memory() -> None:
    """Make glibc reuse the memory of large tensors, which saves page faults on every step."""
    if libc := _untuned_glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Undo `keep_freed_memory`, with the thresholds that glibc would have adapted to."""
    if libc := _untuned_glibc():
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)


def _untuned_glibc() -> ctypes.CDLL | None:
    """glibc, unless the user has tuned its allocator, whose settings we could not restore."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not is_tuned else None
