"""What SIGTERM, SIGUSR1 and Ctrl-C do.

While a run has something to save, a signal sets a flag that its loops read at a safe point. At any
other time the command line exits at once, which is safe since every write is atomic.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from lightning_freq.errors import Interrupted

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# A wrapper such as `timeout` sends one signal twice within microseconds.
_SECONDS_BETWEEN_PRESSES = 0.05


@dataclass
class _State:
    # Not a threading.Event: a second signal can interrupt a handler that holds that one's lock.
    received: dict[int, float] = field(default_factory=dict)
    """When each signal first came."""
    is_deferred: bool = False
    is_interruptible: bool = False
    is_watched: bool = False


class _Abandoned(BaseException):
    """Not an Exception, so that no handler in a user's code takes it for a fault."""


_state = _State()


def stop_requested() -> bool:
    return bool(_state.received)


def is_by_user() -> bool:
    """Whether the stop came from Ctrl-C or W&B's Stop button, and not from a scheduler."""
    return signal.SIGINT in _state.received


def request_stop() -> None:
    """Act as if SIGTERM had come. Any thread may call it."""
    if _state.is_deferred:
        _state.received.setdefault(signal.SIGTERM, time.monotonic())


@contextmanager
def deferred() -> Iterator[None]:
    """Within this block a signal only sets the flag. A second Ctrl-C raises KeyboardInterrupt."""
    was_deferred, _state.is_deferred = _state.is_deferred, True
    try:
        with _handled():
            yield
    finally:
        _state.is_deferred = was_deferred
        # The command line goes on to draw a report, and has to know of a signal that came late.
        if not (was_deferred or _state.is_watched):
            _state.received.clear()
    if _state.is_watched and stop_requested():
        raise Interrupted(by_user=is_by_user())


@contextmanager
def interruptible() -> Iterator[None]:
    """Once a stop is requested, `check` leaves this block. The caller then reads the flag."""
    before, _state.is_interruptible = _state.is_interruptible, True
    try:
        with suppress(_Abandoned):
            yield
    finally:
        _state.is_interruptible = before


def check() -> None:
    """A point at which interruptible work can be abandoned, such as before a pass of the model."""
    if _state.is_interruptible and stop_requested():
        raise _Abandoned


@contextmanager
def exiting() -> Iterator[None]:
    """For the command line: a signal that is not deferred, or a second Ctrl-C, ends the process.

    A thread does that, since Python runs no handler while it waits for a GPU or another node.
    """
    if _state.is_watched or not _is_main_thread():
        yield
        return
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    watcher = threading.Thread(target=_watch, args=(ours,), name="signals", daemon=True)
    with ours, theirs:
        before = signal.set_wakeup_fd(theirs.fileno(), warn_on_full_buffer=False)
        _state.is_watched = True
        watcher.start()
        try:
            with _handled():
                yield
        finally:
            signal.set_wakeup_fd(before)
            theirs.shutdown(socket.SHUT_WR)
            watcher.join()
            _state.is_watched = False
            _state.received.clear()


def _watch(wakeups: socket.socket) -> None:
    pressed_at = None
    while woken := wakeups.recv(1):
        number, now = woken[0], time.monotonic()
        is_repeat = False
        if number == signal.SIGINT:
            pressed_at = pressed_at or now
            is_repeat = now - pressed_at > _SECONDS_BETWEEN_PRESSES
        if is_repeat or (number in SIGNALS and not _state.is_deferred):
            stop = Interrupted(by_user=pressed_at is not None)
            with suppress(OSError):
                print(stop.farewell, file=sys.stderr, flush=True)
            os._exit(stop.status)


@contextmanager
def _handled() -> Iterator[None]:
    numbers = SIGNALS if _is_main_thread() else ()
    before = {number: signal.signal(number, _handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _handle(number: int, _frame: object) -> None:
    now = time.monotonic()
    is_repeat = now - _state.received.setdefault(number, now) > _SECONDS_BETWEEN_PRESSES
    if number == signal.SIGINT and is_repeat and not _state.is_watched:
        raise KeyboardInterrupt


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _reset_in_child() -> None:
    """A signal to a forked process, such as one in a user's pool, is not a signal to the run."""
    if _state.is_watched:
        signal.set_wakeup_fd(-1)
    for number in SIGNALS:
        if signal.getsignal(number) is _handle:
            signal.signal(number, signal.SIG_DFL)
    vars(_state).update(vars(_State()))


os.register_at_fork(after_in_child=_reset_in_child)
