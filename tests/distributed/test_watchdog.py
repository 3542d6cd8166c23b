import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

STUCK = str(Path(__file__).with_name("stuck.py"))
MESSAGE = "error: another process of this run has ended or cannot be reached"
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def survivor(fate, accelerator):
    with Path("log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, STUCK, fate, accelerator],
            stderr=log,
            env=os.environ | {"NCCL_SOCKET_IFNAME": "=lo"},
            start_new_session=True,
        )
    try:
        return process.wait(240), Path("log").read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("fate", "accelerator"),
    [
        *(
            pytest.param(f, "cpu", marks=pytest.mark.cluster)
            for f in ("SIGKILL", "SIGSTOP", "error")
        ),
        pytest.param("SIGKILL", "cuda", marks=[pytest.mark.cuda, TWO_GPUS]),
    ],
)
def test_a_stuck_process_ends_with_our_message_when_its_peer_is_gone(fate, accelerator):
    status, log = survivor(fate, accelerator)
    assert (status, log.count(MESSAGE)) == (1, 1), log


@pytest.mark.cluster
def test_processes_that_are_only_busy_are_left_alone():
    status, log = survivor("none", "cpu")
    assert status == 0, log
