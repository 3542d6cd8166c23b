"""Runs a study, each run as a process of its own: a failure or a launcher stays inside it."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from queue import SimpleQueue

import pandas as pd

from lightning_freq.commands.status import runs_in, summary, time_left
from lightning_freq.config import build
from lightning_freq.distributed import signals
from lightning_freq.distributed.launch import outside_launcher
from lightning_freq.errors import (
    EXIT_CANCELLED,
    EXIT_UNFINISHED,
    InputError,
    Interrupted,
    RunError,
    check_range,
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
from lightning_freq.studies.processes import Share, launch, shares
from lightning_freq.studies.summary import conclude_study

_MAX_PARALLEL, _SECONDS_BETWEEN_LOOKS = 256, 5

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
