"""Starts a study's run as a process of its own, on its share of the machine."""

import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lightning_freq.distributed import signals
from lightning_freq.distributed.config import TrainerConfig
from lightning_freq.distributed.gpus import choose_accelerator
from lightning_freq.errors import EXIT_FAILED, InputError, first_line

# A study that is a sweep's trial has many runs, and they cannot all be that trial.
_OF_A_TRIAL = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")


@dataclass(frozen=True)
class Share:
    """The part of the machine that one job gets. By default, all of it."""

    cores: list[int] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


class Ending(NamedTuple):
    status: int
    cause: str = ""


def shares(count: int, trainer: TrainerConfig) -> list[Share]:
    """Divide the cores and the GPUs among `count` jobs.

    Each keeps the number of threads that it would have alone, since that decides the order of
    torch's sums, and so the last bits of a result.
    """
    if count == 1:
        return [Share()]
    devices = trainer.devices or 1
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    # More threads than cores must sleep while they wait, and not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    variables: list[dict[str, str]] = [{} for _ in range(count)]
    if choose_accelerator(trainer.accelerator) == "cuda":
        for own, gpus in zip(variables, _gpus(count, devices), strict=True):
            own["CUDA_VISIBLE_DEVICES"] = gpus
    if devices > 1 and cores and "OMP_NUM_THREADS" not in os.environ:
        # What Lightning would choose on the whole machine.
        for own in variables:
            own["OMP_NUM_THREADS"] = str(max(1, len(cores) // devices))
    parts = np.array_split(cores, count) if len(cores) >= count else [np.array([])] * count
    return [Share(part.tolist(), own) for part, own in zip(parts, variables, strict=True)]


def _gpus(count: int, devices: int) -> list[str]:
    found = torch.cuda.device_count()
    if count * devices > found:
        raise InputError(
            f"--parallel {count} with trainer.devices={devices} needs {count * devices} GPUs, and "
            f"torch finds {found}. Lower one of them."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(found)))
    return [",".join(names[job * devices : (job + 1) * devices]) for job in range(count)]


def launch(words: list[str], share: Share, log: Path | None) -> Ending:
    """Run a command in a process that is forked from a server which has loaded the libraries.

    Its output is added to `log`, or without one goes where ours does.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning_freq.commands.resume", "torch._dynamo"])
    ours, theirs = context.Pipe()
    variables = {name: value for name, value in os.environ.items() if name not in _OF_A_TRIAL}
    child = context.Process(target=_run_command, args=(words, variables, share, theirs))
    # A scheduler's signal ends the server too, which then cannot say when the run has saved and
    # ended. So the run reports for itself.
    with ours, ExitStack() as files, suppress(EOFError, ConnectionError):
        with theirs:
            child.start()
        outputs = [files.enter_context(log.open("ab")).fileno()] * 2 if log else [1, 2]
        for descriptor in outputs:
            send_handle(ours, descriptor, child.pid)
        while not ours.poll(0.2):
            if signals.stop_requested():
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGTERM)  # type: ignore[arg-type]
                break
        ending: Ending = ours.recv()
        child.join()
        return ending
    if child.pid is not None:
        child.join(1)
    return Ending(max(child.exitcode or 0, EXIT_FAILED), "its process was killed")


def _run_command(
    words: list[str], variables: dict[str, str], share: Share, study: Connection
) -> None:
    """As `python -m lightning_freq`, which is also how Lightning starts further processes."""
    os.environ.clear()
    os.environ.update(variables | share.variables)
    if share.cores:
        threads = torch.get_num_threads()
        os.sched_setaffinity(0, share.cores)
        torch.set_num_threads(int(share.variables.get("OMP_NUM_THREADS", threads)))
    for descriptor in (1, 2):
        os.dup2(recv_handle(study), descriptor)
    # Loader workers may outlive a run that is killed, and must not keep the study waiting.
    os.set_inheritable(study.fileno(), False)
    os.register_at_fork(after_in_child=study.close)
    sys.argv[1:] = words
    try:
        runpy.run_module("lightning_freq", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else EXIT_FAILED
        study.send(Ending(status, first_line(getattr(sys, "last_value", ""))))
    except Exception as error:
        study.send(Ending(EXIT_FAILED, f"{type(error).__name__}: {first_line(error)}"))
        raise
