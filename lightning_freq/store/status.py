"""A hidden file in which a run says how far it is, or why it ended. Any node can read it."""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lightning_freq.errors import Interrupted, first_line
from lightning_freq.store.files import PARTIAL

WAITING, RUNNING, STOPPED, FAILED, FINISHED = "waiting", "running", "stopped", "failed", "finished"
LOCK = ".lock"
LONG_SECONDS = 60
"""Work that takes longer than this says so."""
_SECONDS_BETWEEN_WRITES, _SECONDS_OF_SILENCE = 5, 120


@dataclass(frozen=True)
class Status:
    state: str = WAITING
    progress: str = ""
    cause: str = ""
    host: str = ""
    seconds_spent: float = 0
    """In all launches."""
    seconds_left: float | None = None
    written_at: float = 0


class StatusFile:
    """Nothing depends on this file, so a failure to write or read it is passed over."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / ".status.json"
        self._status = Status()

    def read(self) -> Status:
        """A run that says it is running, and is not, has been killed."""
        status = Status()
        with suppress(OSError, ValueError, TypeError):
            status = Status(**json.loads(self.path.read_bytes()))
        is_recent = time.time() - status.written_at < _SECONDS_OF_SILENCE
        # Some file systems keep a lock to the node that took it.
        is_elsewhere = status.state == RUNNING and status.host != socket.gethostname()
        if self._is_locked() or (is_elsewhere and is_recent):
            return replace(status, state=RUNNING, cause="")
        if status.state == RUNNING:
            return replace(status, state=STOPPED, cause="it was killed, or its node went down")
        return status

    @contextmanager
    def running(self) -> Iterator[None]:
        """A thread keeps the file fresh, also through an attack that takes an hour."""
        with suppress(OSError, ValueError, TypeError):
            self._status = Status(**json.loads(self.path.read_bytes()))
        began, ended = time.monotonic() - self._status.seconds_spent, threading.Event()

        def write(state: str, cause: str = "") -> None:
            spent = time.monotonic() - began
            self._write(replace(self._status, state=state, cause=cause, seconds_spent=spent))

        def beat() -> None:
            while not ended.wait(_SECONDS_BETWEEN_WRITES):
                write(RUNNING)

        write(RUNNING)
        thread = threading.Thread(target=beat, name="status", daemon=True)
        thread.start()
        ending = FINISHED, ""
        try:
            yield
        except BaseException as error:
            ending = _ending(error)
            raise
        finally:
            ended.set()
            thread.join()
            write(*ending)

    def progress(self, text: str, seconds_left: float | None) -> None:
        self._status = replace(self._status, progress=text, seconds_left=seconds_left)

    def note_failure(self, cause: str) -> None:
        """For a study, whose run may have failed before it could say so."""
        if (status := self.read()).state != RUNNING:
            self._write(replace(status, state=FAILED, cause=cause))

    def _write(self, status: Status) -> None:
        status = replace(status, host=socket.gethostname(), written_at=time.time())
        partial = self.path.with_name(f"{self.path.name}.{os.getpid()}{PARTIAL}")
        with suppress(OSError):
            self.path.parent.mkdir(exist_ok=True)
            partial.write_text(json.dumps(asdict(status)))
            partial.replace(self.path)

    def _is_locked(self) -> bool:
        """Never call this in the process that holds the lock, which closing the file would drop."""
        with suppress(OSError), self.path.with_name(LOCK).open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
        return False


def _ending(error: BaseException) -> tuple[str, str]:
    if isinstance(error, KeyboardInterrupt) or (isinstance(error, Interrupted) and error.by_user):
        return STOPPED, "by Ctrl-C or W&B's Stop button"
    if isinstance(error, Interrupted):
        return STOPPED, "by a signal"
    return FAILED, first_line(error)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"
