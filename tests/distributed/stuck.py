"""Two processes, of which the second meets the fate named in the first argument.

The first then waits where no exception reaches it, as it does for a GPU under NCCL.
"""

import os
import signal
import sys
import time

import torch

from lightning_freq.distributed import ranks
from lightning_freq.distributed.config import TrainerConfig
from lightning_freq.distributed.launch import launched
from lightning_freq.errors import RunError

fate, accelerator = sys.argv[1:]
# The patient timeout must not be what ends the run.
config = TrainerConfig(accelerator, devices=2, timeout_minutes=0.75 if fate == "SIGSTOP" else 30)
try:
    with launched(config) as cluster:
        ones = torch.ones(1, device=cluster.device)
        torch.distributed.all_reduce(ones)
        assert ranks.gather(ones.item()) == [2, 2]
        if ranks.rank() == 1 and fate == "error":
            raise KeyError
        if ranks.rank() == 1 and fate != "none":
            os.kill(os.getpid(), signal.Signals[fate])
        if accelerator == "cuda":
            torch.distributed.all_reduce(ones)
            ones.item()
        else:
            time.sleep(15 if fate == "none" else 1000)
except RunError as error:
    sys.exit(f"error: {error}")
