"""Runs W&B's client in a process of its own, which a run never has to wait for.

Inside ours, the client would wait for its server while it logs a table, keep the id of a run
that failed to start, and share one session with the user's code: its settings, its copy of the
environment, and its active run, which the user's `wandb.init()` would be handed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning_freq.distributed import signals
from lightning_freq.tracking import wandb_writer

# The client prints this when the server refuses its rows, and then finishes as if all were well.
_ROWS_REFUSED = "Fatal error while uploading"


class ClientFailed(Exception):
    """W&B's client has failed, or has not finished in time."""


class WandbProcess:
    """Messages wait in a file without a name, so that a second client can be given them all."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        with ExitStack() as files:
            with tempfile.NamedTemporaryFile() as named:
                self._sent = files.enter_context(open(named.name, "ab"))
                self._unread = files.enter_context(open(named.name, "rb", buffering=0))
            self._output = files.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            self._files = files.pop_all()
        self._process: Any = None

    def start(self, mode: str) -> None:
        """Start a client, in place of any earlier one, at the first message."""
        self._kill()
        self._mode = mode
        self._unread.seek(0)
        self._output.truncate(0)
        # With -P, the writer's neighbours do not hide the modules of the same names.
        command = [sys.executable, "-P", wandb_writer.__file__, mode, str(os.getpid())]
        self._process = subprocess.Popen(
            command,
            stdin=self._unread,
            stdout=self._output,
            stderr=self._output,
            env=self._variables,
        )

    def send(self, message: Mapping[str, Any]) -> None:
        self._sent.write(json.dumps(message, default=str).encode() + b"\n")
        self._sent.flush()

    def check(self) -> None:
        if self._has_ended() and self._process.returncode:
            self._reply()

    def wait(self, seconds: float, once_stopped: float) -> dict[str, str]:
        """The run's `url`, or its offline `folder`. A signal shortens the wait."""
        began = time.monotonic()
        deadline = began + seconds
        while not self._has_ended():
            if signals.stop_requested():
                deadline = min(deadline, time.monotonic() + once_stopped)
            if time.monotonic() > deadline:
                raise ClientFailed(f"it had not taken everything after {deadline - began:.0f} s")
            time.sleep(0.05)
        return self._reply()

    def close(self) -> None:
        self._kill()
        self._files.close()

    def _has_ended(self) -> bool:
        """Whether the client has exited. One that a scheduler's signal ended is restarted."""
        status = self._process.poll()
        if status is not None and -status in wandb_writer.SIGNALS:
            self.start(self._mode)
            return False
        return status is not None

    def _reply(self) -> dict[str, str]:
        self._output.seek(0)
        output = self._output.read().decode(errors="replace").strip()
        if _ROWS_REFUSED in output:
            raise ClientFailed("the server refused some rows")
        _, replied, rest = output.rpartition(wandb_writer.REPLY)
        if not replied:
            raise ClientFailed(f"its client ended early. {output[-200:]}".strip())
        reply: dict[str, str] = json.loads(rest.partition("\n")[0])
        if "error" in reply:
            raise ClientFailed(reply["error"])
        return reply

    def _kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
