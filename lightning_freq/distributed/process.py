"""The process-wide settings of a run, which are the caller's own again when it ends."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from lightning_freq.distributed.config import keep_freed_memory, release_freed_memory

# Lightning sets these. Its rendezvous variables stay, like the processes that they describe.
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS")


@contextmanager
def process_settings(*, on_cpu: bool, deterministic: bool) -> Iterator[None]:
    with ExitStack() as undo:
        for name in _VARIABLES:
            undo.callback(_set_variable, name, os.environ.get(name))
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.backends.cudnn.benchmark = False
            torch.set_deterministic_debug_mode("error")
        if on_cpu:
            keep_freed_memory()
            undo.callback(release_freed_memory)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
