"""Exchanges small Python values among the processes of a run. With one process it does nothing."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_freq.distributed import signals
from lightning_freq.distributed.interfaces import gloo_on_a_reachable_interface
from lightning_freq.errors import InputError, Interrupted, RunError

T = TypeVar("T")
log = logging.getLogger(__name__)

_groups: dict[tuple[object, str], Any] = {}
_is_alone = ContextVar("is_alone", default=False)


def is_distributed() -> bool:
    return not _is_alone.get() and dist.is_available() and dist.is_initialized()


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this process works by itself, whatever group a user's script has put it in."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def gather(value: T) -> list[T]:
    """Every process's value, on every process."""
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=gloo_group("values"))
    return values


def any_of(*flags: bool) -> list[bool]:
    """For each flag, whether any process raised it."""
    votes = torch.tensor(flags, dtype=torch.int32)
    if is_distributed():
        dist.all_reduce(votes, group=gloo_group("values"))
    return [vote > 0 for vote in votes.tolist()]


def stop_if_requested() -> None:
    """Raise `Interrupted` on every process, if any has had a signal."""
    stop, by_user = any_of(signals.stop_requested(), signals.is_by_user())
    if stop:
        raise Interrupted(by_user=by_user)


def on_every(action: Callable[[], T]) -> T:
    """Run on every process. An error on one is raised on all, so that none is left waiting."""
    result, error = _attempt(action)
    _raise_shared(next(filter(None, gather(error)), None), error)
    return result


def on_first(action: Callable[[], T]) -> T:
    """Run on the first process alone, and give all of them its result or its error."""
    outcome: list[Any] = [_attempt(action) if rank() == 0 else (None, None)]
    own_error = outcome[0][1]
    if is_distributed():
        dist.broadcast_object_list(outcome, 0, group=gloo_group("values"))
    result, error = outcome[0]
    _raise_shared(error, own_error)
    return result


def is_shared(error: BaseException) -> bool:
    """Whether every process raised this error, so that one message is enough."""
    return getattr(error, "_shared", False)


def gloo_group(purpose: str, timeout: timedelta | None = None) -> dist.ProcessGroup:
    """A gloo group. Unlike NCCL, gloo never waits for a GPU, and fails at once when a peer dies.

    The first call for a purpose makes the group, and every process must take part in it.
    """
    key = dist.group.WORLD, purpose
    if key not in _groups:
        with gloo_on_a_reachable_interface():
            _groups[key] = dist.new_group(backend="gloo", timeout=timeout)
    return _groups[key]


def _attempt(action: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return action(), None
    except (InputError, RunError, OSError) as error:
        return None, error


def _raise_shared(first: Exception | None, own: Exception | None) -> None:
    if error := own or first:
        vars(error)["_shared"] = True
        raise error


def say(message: str) -> None:
    """Log a line, from the first process only."""
    if rank() == 0:
        log.info(message)
