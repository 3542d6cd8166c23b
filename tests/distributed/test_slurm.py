import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests import tiny

pytestmark = pytest.mark.slurm

CONF = """
ClusterName=private
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdSpoolDir={home}/spool-%n
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName=first NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=16
NodeName=second NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=16
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, output("scontrol", "show", "job")
        time.sleep(0.2)


@pytest.fixture
def _cluster(monkeypatch):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs root, and slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack:
        # A short path, since sockets live in it.
        home = Path(stack.enter_context(TemporaryDirectory()))
        (home / "munge.key").write_bytes(os.urandom(128))
        ports = [tiny.free_port() for _ in range(3)]
        (home / "slurm.conf").write_text(CONF.format(home=home, ports=ports))
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        log = stack.enter_context(Path("daemons.log").open("w"))

        def daemon(*command):
            stack.callback(stack.enter_context(subprocess.Popen(command, stderr=log)).terminate)

        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        daemon("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_for((home / "munge.socket").exists, 20)
        daemon("slurmctld", "-D")
        for node in ("first", "second"):
            daemon("slurmd", "-D", "-N", node)
        wait_for(lambda: output("sinfo", "-h", "-o", "%D %t").strip() == "2 idle", 60)
        stack.callback(output, "scancel", "--full", "--signal=KILL", "--partition=all")
        yield


@pytest.mark.usefixtures("_cluster")
def test_the_script_requeues_a_signalled_job_which_then_finishes(stripes):
    long = "train.epochs=25"
    tiny.succeed("train", *tiny.settings(stripes, "unbroken"), long, "trainer.devices=2")
    job = tiny.succeed(
        *("--parsable", "--nodes=2", "--ntasks-per-node=1", "--output=job.log"),
        *(tiny.CHECKOUT / "conf/train.sbatch", "train", *tiny.settings(stripes, "run"), long),
        command=["sbatch"],
        # The made-up node names do not resolve.
        env=os.environ | {"PYTHON": sys.executable, "MASTER_ADDR": "127.0.0.1"},
    ).stdout.strip()
    wait_for(Path("run/checkpoints/previous.ckpt").exists)
    output("scancel", "--signal=USR1", job)
    wait_for(lambda: "JobState=COMPLETED" in output("scontrol", "show", "job", job))
    assert "Restarts=1" in output("scontrol", "show", "job", job)
    assert "Resuming run in epoch" in Path("job.log").read_text()
    tiny.assert_same_run("run", "unbroken")


# It stands in for the command. The nodes claim more cores than this machine may have, so the
# task also claims the affinity mask that it would get where SLURM binds tasks, and where not.
COUNT_WORKERS = f"""#!{sys.executable}
import os
from lightning_freq.distributed import ranks
from lightning_freq.data.workers import default_workers
from lightning_freq.distributed.launch import launched
from lightning_freq.distributed.config import TrainerConfig

with launched(TrainerConfig("cpu")) as cluster:
    workers = []
    for cores in (int(os.environ["SLURM_CPUS_PER_TASK"]), 16):
        os.sched_getaffinity = lambda _: set(range(cores))
        workers.append(default_workers(cluster.devices, on_cpu=False))
    print("workers:", ranks.gather(workers))
"""


@pytest.mark.usefixtures("_cluster")
def test_each_task_gets_a_worker_for_each_of_its_own_cores_but_one():
    script = Path("count_workers").resolve()
    script.write_text(COUNT_WORKERS)
    script.chmod(0o755)
    tiny.succeed(
        *("--wait", "--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=6", "--output=job.log"),
        tiny.CHECKOUT / "conf/train.sbatch",
        command=["sbatch"],
        env=os.environ | {"PYTHON": str(script), "MASTER_ADDR": "127.0.0.1"},
    )
    assert "workers: [[5, 5], [5, 5]]" in Path("job.log").read_text()
