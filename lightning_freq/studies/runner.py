"""Runs a study, each run as a process of its own: a failure or a launcher stays inside it."""

import logging
import multiprocessing
import os
import runpy
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from lightning_freq.commands.status import runs_in, summary, time_left
from lightning_freq.config import build
from lightning_freq.distributed import signals
from lightning_freq.distributed.config import TrainerConfig
from lightning_freq.distributed.launch import choose_accelerator, outside_launcher
from lightning_freq.errors import (
    EXIT_CANCELLED,
    EXIT_FAILED,
    EXIT_UNFINISHED,
    InputError,
    Interrupted,
    RunError,
    check_range,
    first_line,
    quoted,
)
from lightning_freq.report.terminal import Progress, print_table
from lightning_freq.store.status import FINISHED, LONG_SECONDS, StatusFile, duration
from lightning_freq.studies.definition import PlannedRun, Study
from lightning_freq.studies.manifest import (
    note_accepted,
    resume_command,
    state_of,
    with_requests,
    write_manifest,
)
from lightning_freq.studies.report import conclude_study

# A study that is a sweep's trial has many runs, and they cannot all be that trial.
_OF_A_TRIAL = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")
_MAX_PARALLEL, _SECONDS_BETWEEN_LOOKS = 256, 5

log = logging.getLogger(__name__)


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


def list_runs(study: Study) -> None:
    if study.folder.exists():
        study = with_requests(study)
    rows = [
        (index, run.name, run.command, _state(study, run))
        for index, job in enumerate(study.jobs)
        for run in job
    ]
    print_table(pd.DataFrame(rows, columns=["index", "run", "command", "state"]))
    print(f"For a job array: --array=0-{len(study.jobs) - 1}. Folder: {study.folder}")


def run_study(study: Study, index: int | None = None, parallel: int = 1) -> None:
    """Run what is not finished, of the whole study or of one job, and draw what there is."""
    if launcher := outside_launcher():
        raise InputError(
            f"a study starts its own processes, so it cannot run as several tasks of {launcher}. "
            "Use one task with trainer.devices=N, and a job array with --index."
        )
    check_range("--index", index, 0, len(study.jobs) - 1)
    check_range("--parallel", parallel, 1, _MAX_PARALLEL)
    config = build(study.settings)
    widest = max((build(run.settings).trainer for run in study.runs), key=lambda t: t.devices or 1)
    free = shares(min(parallel, len(study.jobs)) if index is None else 1, widest)
    if config.data.is_demo:
        log.info("The study runs on the synthetic demo. Give data.path=FOLDER for real images.")
    study = with_requests(study)
    write_manifest(study)
    jobs = study.jobs if index is None else [study.jobs[index]]
    try:
        with signals.deferred(), _showing_progress(study, len(free), is_whole=index is None):
            failed = _run_jobs(study, jobs, free)
    except Interrupted as stop:
        raise Interrupted(resume_command(study), by_user=stop.by_user) from None
    is_whole = all(_state(study, run) == FINISHED for run in study.runs)
    conclude_study(study, with_wandb=index is None or is_whole)
    if failed:
        raise RunError(
            f"{len(failed)} of the study's runs failed, as said above: {quoted(failed)}. The "
            f"report shows the others. To try them again: {resume_command(study)}"
        )


def _run_jobs(study: Study, jobs: list[list[PlannedRun]], free: list[Share]) -> list[str]:
    """Each share takes the next job until none is left. Returns the runs that failed."""
    queue, failed = SimpleQueue[list[PlannedRun] | None](), list[str]()
    for job in [*jobs, *(None for _ in free)]:
        queue.put(job)

    def work(share: Share) -> None:
        while (job := queue.get()) is not None:
            for run in job:
                if run.model in failed or not _complete(study, run, share, len(free) > 1):
                    failed.append(run.name)

    if len(free) == 1:
        work(free[0])
        return failed
    with ThreadPoolExecutor(len(free)) as pool:
        workers = [pool.submit(work, share) for share in free]
        # With a timeout, so that this thread gets to run the handler of a signal.
        while wait(workers, 0.2).not_done:
            pass
    for worker in workers:
        worker.result()
    return failed


def _complete(study: Study, run: PlannedRun, share: Share, has_log: bool) -> bool:
    """A run made from other arguments, data or weights is started, to accept or refuse them."""
    if signals.stop_requested():
        raise Interrupted(by_user=signals.is_by_user())
    if _state(study, run) == FINISHED:
        log.info(f"== {run.name} is finished.")
        return True
    folder, file = study.folder / run.name, study.folder / "logs" / f"{run.name}.log"
    if has_log:
        file.parent.mkdir(exist_ok=True)
    log.info(f"== {run.name}, with its output in {file}" if has_log else f"== {run.name}")
    status, cause = launch([run.command, *run.arguments], share, file if has_log else None)
    if status == 0:
        note_accepted(folder, run.request, run.model)
    elif signals.stop_requested() or status in (EXIT_UNFINISHED, EXIT_CANCELLED):
        signals.request_stop()
        raise Interrupted(by_user=signals.is_by_user() or status == EXIT_CANCELLED)
    else:
        StatusFile(folder).note_failure(cause)
        if has_log:
            log.warning(f"== {run.name} failed: {cause}")
    return status == 0


@contextmanager
def _showing_progress(study: Study, at_once: int, *, is_whole: bool) -> Iterator[None]:
    """Say early how long a long study will take. Side by side, also show how far its runs are."""
    ended = threading.Event()

    def show() -> None:
        has_said = False
        bar = Progress("Study", len(study.runs), "runs", shown=at_once > 1)
        with closing(bar):
            finished = 0
            while not ended.wait(_SECONDS_BETWEEN_LOOKS):
                runs = runs_in(study.folder)
                before, finished = finished, sum(run.status.state == FINISHED for run in runs)
                bar.advance(finished - before, summary(runs))
                seconds, is_all = time_left(runs)
                if seconds > LONG_SECONDS and not has_said:
                    has_said = True
                    log.info(
                        f"The study will take {'about' if is_all else 'at least'} "
                        f"{duration(seconds)} more. Fewer study.seeds, a lower train.epochs, "
                        "eval.limit or attack.limit, or --parallel N make it shorter."
                    )

    thread = threading.Thread(target=show, name="progress", daemon=True)
    if is_whole:
        thread.start()
    try:
        yield
    finally:
        ended.set()


def _state(study: Study, run: PlannedRun) -> str:
    return state_of(study.folder / run.name, run.request, run.model)
