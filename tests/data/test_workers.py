import os
import sys

import pytest

from lightning_freq import BandDataModule
from lightning_freq.data.workers import default_workers

SRUN = {"SLURM_STEP_NUM_TASKS": 8, "SLURM_CPUS_ON_NODE": 24}
ONE_TASK_A_NODE = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_CPUS_PER_TASK": 24, "SLURM_CPUS_ON_NODE": 24}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none"}
LAUNCHES = {
    "srun binds each task": (6, SRUN | {"SLURM_CPUS_PER_TASK": 6}),
    "srun binds, without --cpus-per-task": (6, SRUN),
    "srun does not bind": (128, SRUN | {"SLURM_CPUS_PER_TASK": 6}),
    "srun does not bind, without --cpus-per-task": (128, SRUN),
    "srun binds all tasks to the job's cores": (24, SRUN),
    "Lightning's launcher": (24, {}),
    "Lightning's launcher in sbatch": (128, {"SLURM_CPUS_PER_TASK": 6, "SLURM_CPUS_ON_NODE": 24}),
    "Lightning's launcher in a task": (128, ONE_TASK_A_NODE | {"SLURM_STEP_NUM_TASKS": 1}),
    "torchrun": (24, TORCHRUN),
    "torchrun under srun": (24, ONE_TASK_A_NODE | TORCHRUN),
}


@pytest.mark.skipif(sys.platform != "linux", reason="no affinity mask")
@pytest.mark.parametrize("launch", LAUNCHES)
def test_four_processes_on_24_cores_get_five_workers_each(launch, monkeypatch):
    mask, variables = LAUNCHES[launch]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(mask)))
    for name in [name for name in os.environ if name.startswith(("SLURM_", "TORCHELASTIC_"))]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert default_workers(4, on_cpu=False) == 5
    assert default_workers(4, on_cpu=True) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="no affinity mask")
def test_a_gpu_with_many_cores_gets_them_all_and_a_given_number_stands(stripes, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    assert default_workers(2, on_cpu=False) == 31
    data = BandDataModule(stripes, size=32, batch_size=8, workers=40)
    assert data.train_dataloader().num_workers == data.val_dataloader().num_workers == 40
