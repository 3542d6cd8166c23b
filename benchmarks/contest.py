"""Times contenders in turns, each in a process of its own, so that none shares another's heap."""

import gc
import logging
import multiprocessing
import os
import resource
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

USUAL, EXPERT, OURS = "usual code", "expert", "ours"


@dataclass(frozen=True)
class Setup:
    data: Path
    """Class folders of JPEG files, named by WordNet id."""
    is_real: bool
    """Whether those are photographs with their true labels."""
    weights: Path | None
    device: str
    rounds: int
    quick: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def amount(self, *, cpu: int, gpu: int) -> int:
        """How much work gives a steady figure here."""
        return 2 if self.quick else gpu if self.on_gpu else cpu

    def batch(self, *, cpu: int) -> int:
        """On a GPU, the images of which all the contenders can hold a batch at once."""
        if not self.on_gpu:
            return self.amount(cpu=cpu, gpu=0)
        gigabytes = torch.cuda.get_device_properties(0).total_memory / 1e9
        return self.amount(cpu=cpu, gpu=256 if gigabytes > 70 else 64 if gigabytes > 20 else 16)


class Timed(NamedTuple):
    """The answer of work that times itself, to leave out its start-up."""

    answer: Any
    seconds: float


Work = Callable[[], Any]
Contender = Callable[[Setup], Work]


class Race(NamedTuple):
    work: str
    contenders: Mapping[str, Contender]
    """In rising order: each adds one source of gain to the one before it."""
    agree: Callable[[Any, Any], bool] | None
    aim: float | None = None
    """The least ratio of the expert's time to ours that we aim for."""
    note: str = ""
    expert: str = EXPERT
    """Which contender is the expert."""


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    answer: Any = None
    megabytes: float = 0
    error: str = ""


def contest(setup: Setup, contenders: Mapping[str, Contender]) -> dict[str, Result]:
    """A contender that fails has an `error`, and the others go on."""
    # Otherwise an import that asks for a GPU would make CUDA unusable in the forked processes.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.parts", "lightning_freq.commands.train"])
    results = {name: Result() for name in contenders}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in contenders}
        starts = {name: pools[name].submit(_prepare, contenders[name], setup) for name in pools}
        for name, start in starts.items():
            _wait(start, results[name])
        for _ in range(setup.rounds):
            for name, result in results.items():
                if not result.error and (found := _wait(pools[name].submit(_time, setup), result)):
                    result.answer, seconds, result.megabytes = found
                    result.seconds.append(seconds)
        for name, result in results.items():
            if not result.error:
                _wait(pools[name].submit(_stop_loaders), result)
    return results


def clock() -> float:
    """Seconds, once the GPU has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _wait(future: Future[Any], result: Result) -> Any:
    try:
        return future.result()
    except Exception as error:
        traceback.print_exception(error)
        result.error = describe_error(error)
        return None


_work: list[Work] = []


def _prepare(contender: Contender, setup: Setup) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    _work.append(contender(setup))
    if setup.on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()


def _time(setup: Setup) -> tuple[Any, float, float]:
    start = clock()
    answer = _work[0]()
    timed = answer if isinstance(answer, Timed) else Timed(answer, clock() - start)
    megabytes = torch.cuda.max_memory_allocated() / 1e6 if setup.on_gpu else peak_megabytes()
    return timed.answer, timed.seconds, megabytes


def _stop_loaders() -> None:
    _work.clear()
    gc.collect()
