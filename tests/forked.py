"""A command in a real process of its own, forked from one that has already loaded the libraries."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["lightning_freq.commands.train", "torch._dynamo"])


def start(module, arguments, log, **variables):
    """Start the module's `main(arguments)` in a group of its own. Its output goes to `log`."""
    process = CONTEXT.Process(
        target=_child, args=(module, arguments, log.resolve(), dict(os.environ) | variables)
    )
    process.start()
    return process


def finish(process, seconds=600):
    """The exit status, or None for a process that hangs. Nothing of its group is left."""
    try:
        process.join(seconds)
        return process.exitcode
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run(module, arguments, log, **variables):
    return finish(start(module, arguments, log, **variables))


def wait_for(condition, process, pause=0.02):
    """What `condition()` gives once it is true, which must be before the process ends."""
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process.is_alive()
        assert time.monotonic() < deadline
        time.sleep(pause)
    return found


def children(pid):
    found = []
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").glob("*/children"):
            found += map(int, task.read_text().split())
    return found


def _child(module, arguments, log, environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.exit(importlib.import_module(module).main(arguments))
