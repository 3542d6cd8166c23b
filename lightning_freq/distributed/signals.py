"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a flag that loops read at a safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# Not a threading.Event: a second signal can interrupt the handler while it holds that one's lock.
_received: set[int] = set()


def stop_requested() -> bool:
    return bool(_received)


def listen() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, lambda received, _: _received.add(received))


@contextmanager
def deferred() -> Iterator[None]:
    """Within this block a signal only sets the flag."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    listen()
    try:
        yield
    finally:
        _received.clear()
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


def ignore_in_worker(_worker: int) -> None:
    """A scheduler signals every process of a job, and the last step still needs its images."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
