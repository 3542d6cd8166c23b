import multiprocessing
from operator import attrgetter

import pytest
import torch

from lightning_freq.fp32 import disable_tf32

KERNELS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")
OLDER = ("cuda.matmul.allow_tf32", "cudnn.allow_tf32")


def switches():
    readers = [attrgetter(f"backends.{kernel}.fp32_precision") for kernel in KERNELS]
    readers += [attrgetter(f"backends.{name}") for name in OLDER]
    found = []
    for read in [*readers, lambda torch: torch.get_float32_matmul_precision()]:
        try:
            found.append(read(torch))
        except RuntimeError:
            found.append("unreadable")
    return found


def around_a_failed_measurement(users_line, send):
    exec(users_line)
    before = switches()
    try:
        with disable_tf32():
            with disable_tf32():
                pass
            inside = switches()
            raise KeyError
    except KeyError:
        send((before, inside, switches()))


@pytest.mark.parametrize(
    "users_line",
    [
        "pass",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'ieee'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_both_of_torchs_interfaces_say_exact_inside_and_what_the_user_set_after(users_line):
    # In a child, since torch has no way back to its first state.
    forking = multiprocessing.get_context("fork")
    ours, childs = forking.Pipe()
    forking.Process(target=around_a_failed_measurement, args=(users_line, childs.send)).start()
    childs.close()
    before, inside, after = ours.recv()
    assert inside == ["ieee"] * len(KERNELS) + [False, False, "highest"]
    assert after == before
