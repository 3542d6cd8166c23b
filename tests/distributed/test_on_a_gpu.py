"""What only a real GPU can show. tests/test_devices.py counts the waits for it."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_freq import FPGD
from lightning_freq.distributed import ranks, watchdog
from lightning_freq.fp32 import disable_tf32
from tests import forked, tiny
from tests.commands.test_resuming import launch
from tests.distributed.test_watchdog import TWO_GPUS

pytestmark = pytest.mark.cuda


def rounding_of(layer, inputs):
    """The error of the layer on the GPU, relative to its result in double precision."""
    exact = layer.double().cpu()(inputs.double())
    found = layer.float().cuda()(inputs.cuda()).cpu()
    return float(((found - exact).norm() / exact.norm()).detach())


@pytest.mark.parametrize("kind", ["convolution", "product"])
def test_tf32_is_off_while_measuring_and_on_again_after(kind, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 64, 3) if kind == "convolution" else nn.Linear(64, 256)
    inputs = torch.randn(8, 64, 64, 64)
    with disable_tf32():
        assert rounding_of(layer, inputs) < 2e-5
    assert rounding_of(layer, inputs) > 5e-5


def test_an_attack_in_a_users_project_runs_without_tf32():
    model, seen = tiny.network(), set()
    images, labels = tiny.labelled(model)
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.allow_tf32))
    FPGD("lp4", steps=1)(model.cuda(), images.cuda(), labels.cuda())
    assert seen == {False}
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("devices", "precision"), [(1, "16-mixed"), pytest.param(2, "auto", marks=TWO_GPUS)]
)
def test_a_killed_run_ends_bit_identical_with_deterministic_kernels(stripes, devices, precision):
    settings = ("trainer.accelerator=cuda", "trainer.deterministic=true")
    settings += (f"trainer.devices={devices}", f"trainer.precision={precision}")
    launch(stripes, "unbroken", *settings)
    launch(stripes, "run", *settings, fault="step 17 SIGKILL 0", expect=-signal.SIGKILL)
    assert "Resuming" in launch(stripes, "run", *settings)
    tiny.assert_same_run("run", "unbroken")


def main(arguments):
    """A world of one, which makes every kind of exchange and then fails."""
    backend, device = arguments
    address = f"tcp://127.0.0.1:{tiny.free_port()}"
    dist.init_process_group(backend, init_method=address, rank=0, world_size=1)

    def exchange():
        ones = torch.ones(3, device=device)
        dist.all_reduce(ones)
        assert ranks.gather(ones.tolist()) == [[1, 1, 1]]
        assert ranks.any_of(True, False) == [True, False]
        assert ranks.on_first(lambda: 7) == 7
        assert dist.get_backend(ranks.gloo_group("values")) == "gloo"

    with watchdog.abort_if_a_rank_dies(timedelta(minutes=1)):
        exchange()
    with pytest.raises(KeyError), watchdog.abort_if_a_rank_dies(timedelta(minutes=1)):  # noqa: PT012
        exchange()
        raise KeyError
    assert "GLOO_SOCKET_IFNAME" not in os.environ
    assert dist.is_initialized() == (backend != "nccl")


def test_gloo_works_beside_nccl_which_a_failure_shuts_down_at_once(tmp_path):
    log = tmp_path / "log"
    status = forked.run(
        "tests.distributed.test_on_a_gpu", ["nccl", "cuda"], log, NCCL_SOCKET_IFNAME="=lo"
    )
    assert status == 0, log.read_text()
