"""Times contenders in turns, each in a process of its own, so that none shares another's heap."""

import logging
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch


@dataclass(frozen=True)
class Setup:
    data: Path
    """Class folders of JPEG files, named by WordNet id."""
    pretrained: bool
    device: str
    rounds: int

    @property
    def scale(self) -> int:
        """How many times more work a GPU needs for a steady figure."""
        return 1 if self.device == "cpu" else 8


class Timed(NamedTuple):
    """The answer of work that times itself, to leave out its start-up."""

    answer: Any
    seconds: float


Work = Callable[[], Any]
Contender = Callable[[Setup], Work]


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    answer: Any = None
    megabytes: float = 0


class Row(NamedTuple):
    work: str
    peer: str
    target: float
    """The least ratio of the peer's time to ours that we aim for on two CPU cores."""
    ours: Result
    theirs: Result
    agree: bool | None

    def cells(self) -> dict[str, str]:
        ratios = np.divide(self.theirs.seconds, self.ours.seconds)
        return {
            "work": self.work,
            "beside": self.peer,
            "ours s": f"{np.median(self.ours.seconds):.3g}",
            "theirs s": f"{np.median(self.theirs.seconds):.3g}",
            "speed-up [range]": f"{np.median(ratios):.2f} [{min(ratios):.2f}, {max(ratios):.2f}]",
            "target": f"{self.target:.3g}",
            "ours MB": f"{self.ours.megabytes:.0f}",
            "theirs MB": f"{self.theirs.megabytes:.0f}",
            "agree": {True: "yes", False: "NO", None: ""}[self.agree],
        }


def contest(
    setup: Setup, contenders: Mapping[str, Contender], rounds: int = 0
) -> dict[str, Result]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.evaluating", "lightning_freq.runs.train"])
    results = {name: Result() for name in contenders}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in contenders}
        for name, pool in pools.items():
            pool.submit(_prepare, contenders[name], setup).result()
        for _ in range(rounds or setup.rounds):
            for name, pool in pools.items():
                result = results[name]
                result.answer, seconds, result.megabytes = pool.submit(_time).result()
                result.seconds.append(seconds)
    return results


def peak_megabytes() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


_work: list[Work] = []


def _prepare(contender: Contender, setup: Setup) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    _work.append(contender(setup))


def _time() -> tuple[Any, float, float]:
    start = time.perf_counter()
    answer = _work[0]()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    timed = answer if isinstance(answer, Timed) else Timed(answer, time.perf_counter() - start)
    return timed.answer, timed.seconds, peak_megabytes()
