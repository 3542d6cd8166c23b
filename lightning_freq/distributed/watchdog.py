"""Ends a process when another process of its run has gone.

NCCL does not notice. A survivor waits for its GPU, where no exception can reach it, and holds
its allocation until the timeout. So a thread of each process keeps in touch with the others.
It also tells them of a signal, which they would otherwise hear of only after a long attack.
"""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_freq.distributed import ranks, signals
from lightning_freq.errors import EXIT_FAILED, Interrupted, first_line

_SECONDS_BETWEEN_BEATS = 1
_SECONDS_TO_NOTICE = 10
_RUNNING, _DONE, _FAILED = range(3)
_SIGNS_OF_A_LOSS = re.compile(
    r"Connection (closed|reset)|Broken pipe|ncclRemoteError|remote process exited|Timed out waiting"
)


def is_lost_connection(error: BaseException) -> bool:
    """Whether this is torch's way of saying that another process broke off an exchange."""
    return is_from_an_exchange(error) and bool(_SIGNS_OF_A_LOSS.search(str(error)))


def is_from_an_exchange(error: BaseException) -> bool:
    """Gloo raises a plain RuntimeError."""
    is_plain = type(error) is RuntimeError and re.search("gloo|NCCL|by peer", str(error))
    return isinstance(error, dist.DistError) or bool(is_plain)


def describe_loss(cause: BaseException | str) -> str:
    return (
        "another process of this run has ended or cannot be reached; its own output says "
        "why. Repeat the command to resume, or run `lightning-freq resume FOLDER`. "
        f"({first_line(cause)[:200]})"
    )


def is_raised_by_all(error: BaseException) -> bool:
    """Whether every process raises this error, so that none is left waiting."""
    return isinstance(error, Interrupted) or ranks.is_shared(error)


@contextmanager
def abort_if_a_rank_dies(timeout: timedelta) -> Iterator[None]:
    heartbeat = _Heartbeat(ranks.gloo_group("heartbeat", timeout))
    heartbeat.start()
    try:
        yield
    except BaseException as error:
        heartbeat.leave(_DONE if is_raised_by_all(error) else _FAILED)
        if not is_raised_by_all(error) and dist.get_backend() == "nccl":
            # NCCL's orderly shutdown at exit would wait for the others.
            dist.distributed_c10d._abort_process_group()
        raise
    heartbeat.leave(_DONE)


class _Heartbeat(threading.Thread):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._group, self._state = group, _RUNNING
        self._left = threading.Event()

    def leave(self, state: int) -> None:
        self._state = state
        self._left.set()
        self.join()

    def run(self) -> None:
        cause = self._beat()
        # Unless it is stuck, the main thread meets the loss too, and ends in good order.
        if cause and not self._left.wait(_SECONDS_TO_NOTICE):
            print(f"error: {describe_loss(cause)}", file=sys.stderr, flush=True)
            os._exit(EXIT_FAILED)

    def _beat(self) -> str | None:
        """Exchange states until a process leaves. If it failed or died, return the cause."""
        while True:
            self._left.wait(_SECONDS_BETWEEN_BEATS)
            news = torch.tensor([self._state, signals.stop_requested()])
            try:
                dist.all_reduce(news, dist.ReduceOp.MAX, self._group)
            except RuntimeError as error:
                return str(error)
            worst, stop = news.tolist()
            if stop:
                signals.request_stop()
            if worst != _RUNNING:
                return "it raised an error" if worst == _FAILED else None
