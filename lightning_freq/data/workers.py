"""Loader workers: how many there are, and how they start and end.

A scheduler signals every process of a job, and the run's last step still needs its images. So a
worker is deaf to those signals from its first moment, and its parent ends it by another.
"""

import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing import context, popen_fork, queues
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader, Dataset

from lightning_freq.distributed.signals import SIGNALS

_DISMISSAL = signal.SIGUSR2


def make_loader(
    dataset: Dataset[Any], workers: int, device: torch.device, **options: Any
) -> DataLoader[Any]:
    """A loader of batches that are bound for `device`."""
    return DataLoader(
        dataset,
        num_workers=workers,
        # Forked workers share the index; any other kind gets a copy of it.
        multiprocessing_context=_Context() if workers and sys.platform == "linux" else None,
        # Pinning starts CUDA, which a run on the CPU must not do.
        pin_memory=device.type == "cuda",
        # Its own generator, so that making a loader leaves torch's global one alone.
        generator=torch.Generator(),
        **options,
    )


def default_workers(processes: int, on_cpu: bool) -> int:
    """Loader workers for each of a node's `processes`."""
    share = _cores_of_a_process(processes)
    if not on_cpu:
        return max(1, share - 1)
    # On a CPU with few cores, a worker only stalls the threads of the model. Off Linux, each one
    # would import torch anew, and run the user's script again.
    return share // 4 if sys.platform == "linux" else 0


def _cores_of_a_process(processes: int) -> int:
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Where SLURM does not bind its tasks, the affinity mask holds other jobs' cores too.
    of_the_job = int(os.environ.get("SLURM_CPUS_ON_NODE", usable))
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 0))
    of_a_task = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) if tasks else 0
    if tasks > 1 and not TorchElasticEnvironment.detect():
        # Each process is a task of srun, and a bound task's mask is already its own share.
        is_bound = usable < of_the_job or "SLURM_CPUS_ON_NODE" not in os.environ
        return min(usable, of_a_task or (usable if is_bound else of_the_job // processes))
    return min(usable, of_a_task or of_the_job) // processes


class _Popen(popen_fork.Popen):
    def terminate(self) -> None:
        self._send_signal(_DISMISSAL)  # type: ignore[attr-defined]


class _Worker(context.ForkProcess):
    @staticmethod
    def _Popen(process: BaseProcess) -> _Popen:
        # A child inherits the mask, which outlasts the handlers that torch puts in.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, (*SIGNALS, _DISMISSAL))
        try:
            return _Popen(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def run(self) -> None:
        signal.signal(_DISMISSAL, lambda *_: os._exit(0))
        threading.Thread(target=_end_with_parent, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_DISMISSAL])
        super().run()


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)


class _Queue(queues.Queue):  # type: ignore[type-arg]
    def _on_queue_feeder_error(self, error: Exception, batch: object) -> None:
        """By default the batch is dropped, and the loader waits for it for ever."""
        print(f"error: a loader worker cannot hand over its batch: {error}", file=sys.stderr)
        if isinstance(multiprocessing.current_process(), _Worker):
            os._exit(1)


class _Context(context.ForkContext):
    Process = _Worker

    def Queue(self, maxsize: int = 0) -> _Queue:
        return _Queue(maxsize, ctx=self)
