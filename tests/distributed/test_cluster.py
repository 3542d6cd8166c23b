import ctypes
import os
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._inductor import config as inductor

from lightning_freq import InputError, evaluate, load_config, train
from lightning_freq.distributed import interfaces, launch, ranks
from tests import tiny

OLD_DRIVER = (
    "CUDA initialization: The NVIDIA driver on your system is too old (found version 11040)"
)


@pytest.fixture
def auto(stripes, monkeypatch):
    """A run with accelerator=auto, on a machine with no trace of a GPU."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(launch, "_DEVICE_FILES", Path.cwd())
    monkeypatch.setenv("PATH", str(Path.cwd()))
    return load_config(*tiny.settings(stripes, "run"), "trainer.accelerator=auto")


@pytest.mark.parametrize(
    "variable", ["SLURM_JOB_GPUS=0,1", "SLURM_GPUS_ON_NODE=4", "CUDA_VISIBLE_DEVICES=0"]
)
def test_a_gpu_that_was_allocated_and_cannot_be_used_stops_the_run(auto, monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    with pytest.raises(InputError, match=f"{variable}.*trainer.accelerator=cpu"):
        train(auto)
    assert not Path("run").exists()


def test_an_old_driver_is_named(auto, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(OLD_DRIVER, stacklevel=1))
    with pytest.raises(InputError, match="driver on your system is too old"):
        train(auto)


def test_a_gpu_that_torch_counts_and_cannot_run_on_is_named(auto, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with DSA")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(InputError, match=r"GPU 0 cannot be used.*no kernel image"):
        train(auto)


@pytest.mark.usefixtures("auto")
@pytest.mark.parametrize("trace", ["nvidia0", "nvidia-smi"])
def test_the_cpu_is_taken_only_if_no_gpu_is_there_or_meant_for_this_process(monkeypatch, trace):
    assert launch.choose_accelerator("auto") == "cpu"
    Path(trace).write_text("#!/bin/sh\necho GPU 0: Tesla T4")
    Path(trace).chmod(0o755)
    with pytest.raises(InputError, match="this machine has a GPU"):
        launch.choose_accelerator("auto")
    assert launch.choose_accelerator("cpu") == "cpu"
    for name, value in (("CUDA_VISIBLE_DEVICES", ""), ("SLURM_JOB_ID", "7")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert launch.choose_accelerator("auto") == "cpu"


@pytest.mark.parametrize(
    ("rule", "chosen"),
    [
        ("ib", "ib10"),
        ("=ib1", "ib1"),
        ("=ib", None),
        ("bond,eth", "eth0"),
        ("^docker", "eth0"),
        ("^docker,eth", "ib10"),
        ("^=docker0,eth0,ib10", "ib1"),
        ("lo", "lo"),
    ],
)
def test_gloo_gets_the_interface_that_nccls_rule_names(rule, chosen):
    assert interfaces.chosen_by(rule, ["lo", "docker0", "eth0", "ib10", "ib1"]) == chosen


def test_the_interface_is_set_only_while_a_group_is_made_and_never_over_the_users(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "l")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with interfaces.gloo_on_a_reachable_interface():
        assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    assert "GLOO_SOCKET_IFNAME" not in os.environ
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "mine")
    with interfaces.gloo_on_a_reachable_interface():
        assert os.environ["GLOO_SOCKET_IFNAME"] == "mine"


def test_gloo_itself_looks_for_the_interface_that_nccl_was_given(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        monkeypatch.delenv("GLOO_SOCKET_IFNAME")
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "absent")
        monkeypatch.setattr(interfaces, "interfaces", lambda: ["lo", "absent0"])
        with pytest.raises(RuntimeError, match="absent0"):
            ranks.gather(1)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("array", "job"), [({}, "7"), ({"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, "7_3")]
)
def test_the_sbatch_script_requeues_its_own_task_and_not_a_whole_array(array, job):
    for name, line in (("srun", "exit 143"), ("scontrol", 'echo "$@"')):
        Path(name).write_text(f"#!/bin/sh\n{line}")
        Path(name).chmod(0o755)
    variables = {"PATH": str(Path.cwd()), "SLURM_JOB_ID": "7", **array}
    script = ["/bin/bash", tiny.CHECKOUT / "conf/train.sbatch"]
    done = subprocess.run(script, env=variables, capture_output=True, text=True)
    assert done.stdout == f"requeue {job}\n"


def maps_large_blocks():
    """Whether glibc gives a large tensor pages of its own, which it returns when that is freed."""

    class Info(ctypes.Structure):
        _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

    info = ctypes.CDLL(None).mallinfo2
    info.restype = Info
    before = info()
    # Larger than all that is free in the heap.
    _block = torch.empty(before.field8 + 2**27, dtype=torch.uint8)
    return info().field4 > before.field4


def process_state():
    return (
        dict(os.environ),
        torch.are_deterministic_algorithms_enabled(),
        inductor.deterministic,
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.allow_tf32,
        torch.get_rng_state().tolist(),
        maps_large_blocks(),
    )


def test_deterministic_reaches_eval_and_nothing_outlasts_a_call(stripes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, seen = tiny.network(classes=3), set()
    model.register_forward_hook(
        lambda *_: seen.add(
            (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark)
        )
    )
    before = process_state()
    assert before[-1]
    shared = ("trainer.deterministic=true", "trainer.accelerator=cpu")
    Path("map.csv").write_text("across,0\ndown,1\nslanted,2\n")
    data = (f"data.path={stripes}", "data.size=32", "data.class_map=map.csv")
    evaluate(load_config(*data, "eval.bands=lp4", "model.normalisation=none", *shared), model)
    assert seen == {(True, False)}
    assert process_state() == before
    train(load_config(*tiny.settings(stripes, "run"), "train.epochs=1", *shared))
    assert process_state() == before
