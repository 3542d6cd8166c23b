"""A command in a real process of its own, forked from one that has already loaded the libraries."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["lightning_freq.commands.train", "torch._dynamo"])


def run(module, arguments, log, **variables):
    """The exit status of the module's `main(arguments)`, whose output goes to the file `log`."""
    process = CONTEXT.Process(
        target=_child, args=(module, arguments, log.resolve(), dict(os.environ) | variables)
    )
    process.start()
    try:
        process.join(600)
        return process.exitcode
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _child(module, arguments, log, environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.exit(importlib.import_module(module).main(arguments))
