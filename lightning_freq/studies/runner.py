"""Runs a study, each run as a process of its own: a failure or a launcher stays inside it."""

import logging
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

import pandas as pd

from lightning_freq.config import build
from lightning_freq.distributed import signals
from lightning_freq.distributed.launch import outside_launcher
from lightning_freq.errors import (
    EXIT_FAILED,
    EXIT_UNFINISHED,
    InputError,
    Interrupted,
    RunError,
    check_range,
    quoted,
)
from lightning_freq.report.terminal import print_table
from lightning_freq.studies.definition import PlannedRun, Study
from lightning_freq.studies.manifest import (
    FINISHED,
    note_accepted,
    resume_command,
    state_of,
    with_requests,
    write_manifest,
)
from lightning_freq.studies.summary import conclude_study

log = logging.getLogger(__name__)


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


def run_study(study: Study, index: int | None = None) -> None:
    """Run what is not finished, of the whole study or of one job, and draw what there is."""
    if launcher := outside_launcher():
        raise InputError(
            f"a study starts its own processes, so it cannot run as several tasks of {launcher}. "
            "Use one task with trainer.devices=N, and a job array with --index."
        )
    check_range("--index", index, 0, len(study.jobs) - 1)
    data = build(study.settings).data
    if data.is_demo:
        log.info("The study runs on the synthetic demo. Give data.path=FOLDER for real images.")
    study = with_requests(study)
    write_manifest(study)
    failed: list[str] = []
    jobs = study.jobs if index is None else [study.jobs[index]]
    with signals.deferred():
        for run in chain.from_iterable(jobs):
            if run.model in failed or not _complete(study, run):
                failed.append(run.name)
    is_whole = all(_state(study, run) == FINISHED for run in study.runs)
    conclude_study(study, with_wandb=index is None or is_whole)
    if failed:
        raise RunError(
            f"{len(failed)} of the study's runs failed, as said above: {quoted(failed)}. The "
            f"report shows the others. To try them again: {resume_command(study)}"
        )


def _complete(study: Study, run: PlannedRun) -> bool:
    """A run made from other arguments, data or weights is started, to accept or refuse them."""
    if _state(study, run) == FINISHED:
        log.info(f"== {run.name} is finished.")
        return True
    log.info(f"== {run.name}")
    status = _launch([run.command, *run.arguments])
    if signals.stop_requested() or status == EXIT_UNFINISHED:
        raise Interrupted(resume_command(study))
    if status == 0:
        note_accepted(study.folder / run.name, run.request, run.model)
    return status == 0


def _launch(words: list[str]) -> int:
    """Run a command in a process that is forked from a server which has loaded the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning_freq.commands.resume", "torch._dynamo"])
    ours, theirs = context.Pipe()
    child = context.Process(target=_run_command, args=(words, dict(os.environ), theirs))
    child.start()
    theirs.close()
    # A scheduler's signal ends the server too, which then cannot say when the run has saved and
    # ended. So the run reports for itself.
    with ours, suppress(EOFError, ConnectionError):
        for descriptor in (1, 2):
            send_handle(ours, descriptor, child.pid)
        while not ours.poll(0.2):
            if signals.stop_requested():
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGTERM)  # type: ignore[arg-type]
                break
        status: int = ours.recv()
        child.join()
        return status
    return EXIT_FAILED


def _run_command(words: list[str], environment: dict[str, str], study: Connection) -> None:
    """As `python -m lightning_freq`, which is also how Lightning starts further processes."""
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(recv_handle(study), descriptor)
    # Loader workers may outlive a run that is killed, and must not keep the study waiting.
    os.set_inheritable(study.fileno(), False)
    os.register_at_fork(after_in_child=study.close)
    sys.argv[1:] = words
    try:
        runpy.run_module("lightning_freq", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        study.send(end.code)


def _state(study: Study, run: PlannedRun) -> str:
    return state_of(study.folder / run.name, run.request, run.model)
