"""Runs a study, each run as a process of its own: a failure or a launcher stays inside it."""

import logging
import subprocess
import sys
from contextlib import suppress
from itertools import chain

import pandas as pd

from lightning_freq.config import build
from lightning_freq.distributed import signals
from lightning_freq.distributed.launch import outside_launcher
from lightning_freq.errors import (
    EXIT_UNFINISHED,
    InputError,
    Interrupted,
    RunError,
    check_range,
    quoted,
)
from lightning_freq.report.terminal import print_table
from lightning_freq.studies.definition import PlannedRun, Study
from lightning_freq.studies.receipts import FINISHED, state_of, with_sources, write_receipt
from lightning_freq.studies.summary import conclude_study, write_manifest

log = logging.getLogger(__name__)


def list_runs(study: Study) -> None:
    if study.folder.exists():
        study = with_sources(study)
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
    study = with_sources(study)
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
            "report shows the others. Repeat the command to try them again."
        )


def _complete(study: Study, run: PlannedRun) -> bool:
    """A run made from other arguments, data or weights is started, to accept or refuse them."""
    if _state(study, run) == FINISHED:
        log.info(f"== {run.name} is finished.")
        return True
    log.info(f"== {run.name}")
    status = _launch([run.command, *run.arguments])
    if signals.stop_requested() or status == EXIT_UNFINISHED:
        raise Interrupted
    if status == 0:
        write_receipt(study.folder / run.name, run.arguments, run.model, run.sources)
    return status == 0


def _launch(words: list[str]) -> int:
    with subprocess.Popen([sys.executable, "-m", "lightning_freq", *words]) as child:
        while child.poll() is None and not signals.stop_requested():
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.2)
        child.terminate()
    return child.returncode


def _state(study: Study, run: PlannedRun) -> str:
    return state_of(study.folder / run.name, run.arguments, run.model, run.sources)
