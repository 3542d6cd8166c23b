"""Starts or joins the processes of a run: under Lightning's launcher, torchrun or srun.

It also chooses their device. A GPU that cannot be used never means a silent run on the CPU.
"""

import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy

from lightning_freq.distributed import failures, interfaces, ranks, watchdog
from lightning_freq.distributed.config import TrainerConfig, keep_freed_memory, release_freed_memory
from lightning_freq.errors import InputError, RunError, first_line

DEFAULT_PORT = "29500"
_NCCL_MARGIN = timedelta(minutes=1)
_DEVICE_FILES = Path("/dev")
_OLDER_BUILD = (
    "pip install --force-reinstall torch torchvision "
    "--index-url https://download.pytorch.org/whl/cu126"
)
_ALLOCATIONS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Cluster:
    accelerator: str
    devices: int
    nodes: int
    environment: ClusterEnvironment
    device: torch.device

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes


@contextmanager
def launched(config: TrainerConfig) -> Iterator[Cluster]:
    """Start or join the run's processes, so that they can agree before any file is touched.

    A Trainer made inside joins the process group that is made here, and so has its timeout.
    """
    accelerator = choose_accelerator(config.accelerator)
    environment, devices, nodes = _find_launcher(config)
    local_rank = environment.local_rank() if devices > 1 else 0
    on_cpu = accelerator == "cpu"
    device = torch.device("cpu") if on_cpu else torch.device("cuda", local_rank)
    cluster = Cluster(accelerator, devices, nodes, environment, device)
    with ExitStack() as stack:
        stack.enter_context(_process_settings(on_cpu=on_cpu, deterministic=config.deterministic))
        if not on_cpu:
            check_gpu(local_rank, devices)
        stack.enter_context(torch.random.fork_rng([] if on_cpu else [local_rank]))
        stack.enter_context(failures.explained())
        stack.enter_context(_reported_once(local_rank))
        if cluster.world_size > 1:
            timeout = timedelta(minutes=config.timeout_minutes)
            _connect(cluster, timeout)
            stack.enter_context(watchdog.abort_if_a_rank_dies(timeout))
        yield cluster


def _connect(cluster: Cluster, timeout: timedelta) -> None:
    # NCCL's own watchdog aborts the process with a C++ trace, so ours must come first.
    margin = _NCCL_MARGIN if cluster.accelerator == "cuda" else timedelta(0)
    strategy = DDPStrategy(timeout=timeout + margin)
    fabric = Fabric(
        accelerator=cluster.accelerator,
        devices=cluster.devices,
        num_nodes=cluster.nodes,
        strategy=strategy,
        plugins=cluster.environment,
    )
    try:
        with interfaces.gloo_on_a_reachable_interface():
            fabric.launch()
        ranks.gloo_group("values", timeout)
    except RuntimeError as error:
        raise RunError(
            "the processes of this run could not connect. Check that every node has started, "
            "and can reach MASTER_ADDR and MASTER_PORT. NCCL_SOCKET_IFNAME chooses the network, "
            f"and NCCL_DEBUG=INFO says more. Torch says: {str(error).strip()}"
        ) from error
    # Lightning answers the death of a process that it started by killing the rest without a word.
    strategy.launcher.procs.clear()  # type: ignore[union-attr]


@contextmanager
def _reported_once(local_rank: int) -> Iterator[None]:
    """Of an error that all processes raise, only a node's first one says anything.

    A launcher that saw another one fail would kill the first before it has done so.
    """
    try:
        yield
    except Exception as error:
        if local_rank > 0 and watchdog.is_raised_by_all(error):
            raise SystemExit(0) from None
        raise


def outside_launcher() -> str | None:
    """The launcher of this process: torchrun or srun. A SLURM job of one task has neither."""
    if TorchElasticEnvironment.detect():
        return "torchrun"
    return "srun" if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else None


def _find_launcher(config: TrainerConfig) -> tuple[ClusterEnvironment, int, int]:
    """The environment, the processes on each node, and the nodes."""
    variables, name = os.environ, outside_launcher()
    environment: ClusterEnvironment
    if name == "torchrun":
        environment = TorchElasticEnvironment()
        devices = int(variables["LOCAL_WORLD_SIZE"])
        nodes = int(variables["WORLD_SIZE"]) // devices
    elif name == "srun":
        if "SLURM_NTASKS_PER_NODE" not in variables:
            raise InputError("give SLURM --ntasks-per-node, one for each GPU, and not --ntasks.")
        environment = SLURMEnvironment(auto_requeue=False)
        nodes = int(variables["SLURM_STEP_NUM_NODES"])
        devices = int(variables["SLURM_STEP_NUM_TASKS"]) // nodes
    else:
        nodes = config.num_nodes or 1
        if nodes > 1:
            _check_rendezvous(nodes)
        return LightningEnvironment(), config.devices or 1, nodes
    for key, asked, found in (
        ("devices", config.devices, devices),
        ("num_nodes", config.num_nodes, nodes),
    ):
        if asked not in (None, found):
            raise InputError(f"trainer.{key}={asked}, but {name} started {found}. Leave it out.")
    return environment, devices, nodes


def _check_rendezvous(nodes: int) -> None:
    node = os.environ.get("NODE_RANK", "")
    if "MASTER_ADDR" not in os.environ or not node.isdecimal() or int(node) >= nodes:
        raise InputError(
            f"trainer.num_nodes={nodes} needs MASTER_ADDR, the address of node 0, and on each "
            f"node its NODE_RANK from 0 to {nodes - 1}. Set them, or start with torchrun or srun."
        )
    # Lightning would pick a random port, and another on each node.
    os.environ.setdefault("MASTER_PORT", DEFAULT_PORT)


# Lightning sets these. Its rendezvous variables are kept, since the processes stay connected.
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS")


@contextmanager
def _process_settings(*, on_cpu: bool, deterministic: bool) -> Iterator[None]:
    """Set up torch and the allocator for a run, and restore the user's settings afterwards."""
    with ExitStack() as undo:
        for name in _VARIABLES:
            undo.callback(_set_variable, name, os.environ.get(name))
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.backends.cudnn.benchmark = False
            torch.set_deterministic_debug_mode("error")
        if on_cpu:
            keep_freed_memory()
            undo.callback(release_freed_memory)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def choose_accelerator(asked: str) -> str:
    if asked == "cpu":
        return "cpu"
    # Torch gives its reason, such as an old driver, only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
    cause = next((w.message for w in caught if "CUDA initialization" in str(w.message)), None)
    reason = (
        _reason_to_expect_a_gpu(bool(cause)) if asked == "auto" else f"trainer.accelerator={asked}"
    )
    if reason is None:
        return "cpu"
    raise InputError(f"{reason}, but torch finds no GPU that it can use. {_advice(cause)}")


def check_gpu(index: int, processes: int) -> None:
    """Run one kernel, since torch also counts a GPU that is taken or that its build cannot use."""
    if processes > torch.cuda.device_count():
        raise InputError(
            f"{processes} processes on this node need a GPU each, but torch finds "
            f"{torch.cuda.device_count()}. Lower trainer.devices, or give SLURM --gpus-per-node."
        )
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"GPU {index} cannot be used. {_advice(error)}") from error


def _reason_to_expect_a_gpu(driver_answered: bool) -> str | None:
    variables = os.environ
    if variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    for name in _ALLOCATIONS:
        if variables.get(name):
            return f"{name}={variables[name]} gives this process a GPU"
    if (count := variables.get("SLURM_GPUS_ON_NODE", "0")) != "0":
        return f"SLURM_GPUS_ON_NODE={count} gives this process a GPU"
    # A job that was given no GPU may still run on a node that has some.
    if "SLURM_JOB_ID" in variables:
        return None
    # Under WSL, and before a driver's first use, there is no device file.
    tool = shutil.which("nvidia-smi")
    is_listed = tool and b"GPU 0" in subprocess.run([tool, "-L"], capture_output=True).stdout
    has_gpu = driver_answered or is_listed or any(_DEVICE_FILES.glob("nvidia[0-9]*"))
    return "this machine has a GPU" if has_gpu else None


def _advice(cause: BaseException | str | None) -> str:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    says = f', and says: "{first_line(cause).rstrip(".")}"' if cause else ""
    return (
        f"Torch {torch.__version__} is built {build}{says}. Check that the GPU is free and that "
        "this build suits it and its driver (see nvidia-smi), or set trainer.accelerator=cpu. "
        f"For a driver before 580, or a V100, install another build: {_OLDER_BUILD}"
    )
