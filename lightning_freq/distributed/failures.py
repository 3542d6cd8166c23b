"""Says what torch's errors about memory, workers and the network mean, and what helps."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_freq.distributed import watchdog
from lightning_freq.errors import InputError, RunError

_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|Cannot allocate memory|std::bad_alloc|not enough memory"
    r"|could not create a (primitive|memory)|out of memory"
)
_LESS_MEMORY = (
    "the device ran out of memory. In train, raise trainer.accumulate_grad_batches; in eval, "
    "lower data.batch_size. A lower data.size helps in both."
)
_NO_SHARED_MEMORY = re.compile(r"Bus error|shared memory|unable to (write to|resize) file </torch")
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid[^\n]*|Too many open files\. Communication")


@contextmanager
def explained() -> Iterator[None]:
    """An error that is not known here passes unchanged."""
    try:
        yield
    except InputError as error:
        # A sound model or file fails its check too, if there is no memory for it. And torch
        # raises a worker's death from a signal handler, in whatever code is then running.
        if isinstance(error.__cause__, Exception) and (plain := _explanation(error.__cause__)):
            raise plain from error
        raise
    except RunError:
        raise
    except Exception as error:
        if plain := _explanation(error):
            raise plain from error
        raise


def _explanation(error: Exception) -> Exception | None:
    text = str(error).strip()
    if watchdog.is_lost_connection(error):
        return RunError(watchdog.describe_loss(error))
    if watchdog.is_from_an_exchange(error):
        return RunError(
            "the processes of this run could not exchange data. For NCCL's own account, repeat "
            f"the command with NCCL_DEBUG=INFO. Torch says: {text}"
        )
    if isinstance(error, RuntimeError) and _NO_SHARED_MEMORY.search(text):
        return RunError(
            "a loader worker could not write its batch to shared memory. Make /dev/shm larger, "
            "or lower data.workers. With data.workers=0 none is needed."
        )
    if isinstance(error, RuntimeError) and (found := _DEAD_WORKER.search(text)):
        return RunError(
            "a loader worker has ended. Most often the system killed it for lack of memory, or it "
            "ran out of open files (see `ulimit -n`). Lower data.workers, or set data.workers=0, "
            f"and repeat the command. Torch says: {found[0].strip()}"
        )
    if _is_out_of_memory(error):
        return RunError(_LESS_MEMORY)
    if text == "can't start new thread":
        return RunError(
            "the system refused a new thread. Raise the job's limit on memory (`ulimit -v`) or on "
            "processes (`ulimit -u`), or lower data.size and data.workers."
        )
    kernel, found_kernel, _ = text.partition(" does not have a deterministic implementation")
    if found_kernel:
        return InputError(
            f"torch has no deterministic version of {kernel}, which this run needs. "
            "Set trainer.deterministic=false."
        )
    return None


def _is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
