"""`status FOLDER`: which runs are finished, running, stopped or failed. It must not load torch."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from lightning_freq.errors import InputError
from lightning_freq.store.files import DamagedFile, read_json
from lightning_freq.store.status import (
    FAILED,
    FINISHED,
    RUNNING,
    STOPPED,
    WAITING,
    Status,
    StatusFile,
    duration,
)

_DEEPEST = 4


class RunStatus(NamedTuple):
    name: str
    status: Status
    kind: str = ""
    """Runs of one kind, in a study, take about as long as each other."""


def print_status(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    runs = runs_in(folder)
    if not runs:
        raise InputError(f"{folder} holds no run and no study.")
    width = max(len(run.name) for run in runs)
    for name, status, _ in runs:
        print(f"{name:{width}}  {status.state:8}  {_details(status)}".rstrip())
    print(summary(runs))


def runs_in(folder: Path, name: str = "", depth: int = 0) -> list[RunStatus]:
    """Of a run, of a study with its runs that have not begun, or of a folder of those."""
    if study := read_json(folder / "study.json"):
        return [
            RunStatus(
                str(Path(name, run["name"])),
                _status_of(folder / run["name"], run.get("request")),
                f"{name}/{run['group']}",
            )
            for run in study["runs"]
        ]
    if (folder / "run.json").exists():
        return [RunStatus(name or folder.resolve().name, _status_of(folder))]
    inner = sorted(folder.glob("[!.]*/")) if depth < _DEEPEST else []
    return [run for one in inner for run in runs_in(one, str(Path(name, one.name)), depth + 1)]


def summary(runs: list[RunStatus]) -> str:
    counts = Counter(run.status.state for run in runs)
    states = (FINISHED, RUNNING, WAITING, STOPPED, FAILED)
    line = ", ".join(f"{counts[state]} {state}" for state in states if counts[state]) + "."
    seconds, is_whole = time_left(runs)
    if counts[RUNNING] and seconds:
        line += f" {'About' if is_whole else 'At least'} {duration(seconds)} left."
    return line


def time_left(runs: list[RunStatus]) -> tuple[float, bool]:
    """The seconds, with as many running as now, and whether every unfinished run is counted."""
    lengths = defaultdict(list)
    for _, status, kind in runs:
        if status.state == FINISHED and status.seconds_spent:
            lengths[kind].append(status.seconds_spent)
        elif status.state != FINISHED and status.seconds_left is not None:
            lengths[kind].append(status.seconds_spent + status.seconds_left)
    left = []
    for _, status, kind in runs:
        # A study comes back to its stopped runs. One that stands alone waits for its user.
        if status.state == RUNNING or (kind and status.state in (WAITING, STOPPED)):
            usual = mean(lengths[kind]) if kind and lengths[kind] else None
            left.append(usual if status.seconds_left is None else status.seconds_left)
    known = [seconds for seconds in left if seconds is not None]
    at_once = max(1, sum(run.status.state == RUNNING for run in runs))
    return max([sum(known) / at_once, *known]), len(known) == len(left)


def _status_of(folder: Path, request: str | None = None) -> Status:
    status = StatusFile(folder).read()
    try:
        manifest: dict[str, Any] = read_json(folder / "run.json")
    except DamagedFile as error:
        return Status(FAILED, cause=str(error))
    is_accepted = request is None or manifest.get("request", [request])[0] == request
    if manifest.get("finished") and is_accepted:
        return replace(status, state=FINISHED)
    if status.state not in (WAITING, FINISHED):
        return status
    if manifest.get("finished"):
        return Status(WAITING, cause="it was made from other settings, data or weights")
    return Status(STOPPED if manifest else WAITING)


def _details(status: Status) -> str:
    if status.state == FINISHED:
        return f"in {duration(status.seconds_spent)}" if status.seconds_spent else ""
    parts = [status.cause, status.progress]
    if status.seconds_left is not None and status.state != FAILED:
        parts.append(f"about {duration(status.seconds_left)} left")
    if status.state == RUNNING and status.host:
        parts.append(f"on {status.host}")
    return "; ".join(filter(None, parts))
