"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a flag that loops read at a safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_stop = threading.Event()


def stop_requested() -> bool:
    return _stop.is_set()


def listen() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, lambda *_: _stop.set())


@contextmanager
def deferred() -> Iterator[None]:
    """Within this block a signal only sets the flag."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    listen()
    try:
        yield
    finally:
        _stop.clear()
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


def ignore_in_worker(_worker: int) -> None:
    """A scheduler signals every process of a job, and the last step still needs its images."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
