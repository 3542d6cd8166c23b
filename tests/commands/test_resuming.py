import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lightning_freq import InputError, load_config, train
from tests import forked, tiny
from tests.tracking.wandb_file import read_history

FAULTY = str(Path(__file__).with_name("faulty.py"))
# Everything that holds state or draws random numbers is on.
BUSY = (
    *("band=full", "train.random_bands=full,lp8,hp3", "attack.bands=lp8", "data.workers=1"),
    *("train.adversarial.method=fpgd", "train.adversarial.steps=1", "train.checkpoint_steps=2"),
    *("train.adversarial.random_start=true", "trainer.accumulate_grad_batches=2"),
    "train.ema_decay=0.9",
)
KILLS = ["step 8 SIGKILL 0", "save 2 SIGKILL 0", "attack 1 SIGKILL 0"]


def start(data, out, *more, fault="", launcher=(), **variables):
    command = [sys.executable, *launcher, FAULTY, "train", *tiny.settings(data, out), *BUSY, *more]
    with Path(f"{out}.log").open("w") as log:
        environment = os.environ | {"FAULT": fault, "OMP_NUM_THREADS": "1"} | variables
        return subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )


def finish(process, seconds=600):
    try:
        return process.wait(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def launch(data, out, *more, fault="", expect=0):
    if any(setting.startswith("trainer.devices=2") for setting in more):
        status = finish(start(data, out, *more, fault=fault))
    else:
        words = ["train", *tiny.settings(data, out), *BUSY, *more]
        status = forked.run("tests.commands.faulty", words, Path(f"{out}.log"), FAULT=fault)
    log = Path(f"{out}.log").read_text()
    assert status == expect, log
    assert "Traceback" not in log or expect < 0, log
    return log


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_killed_in_a_step_a_save_and_an_attack_ends_bit_identical(stripes, processes):
    devices = f"trainer.devices={processes}"
    launch(stripes, "unbroken", devices)
    for fault in KILLS:
        launch(stripes, "run", devices, fault=fault, expect=-signal.SIGKILL)
    assert "in epoch 1, after step 6" in launch(stripes, "run", devices)
    tiny.assert_same_run("run", "unbroken")
    assert not list(Path("run").rglob("*.partial"))


@pytest.mark.slow
def test_signals_save_at_the_next_step_and_a_moved_run_stays_one_wandb_run(stripes):
    muon = "train.optimizer=muon"
    launch(stripes, "unbroken", muon)
    offline = muon, "wandb.mode=offline"
    for fault, step in (("step 5 SIGTERM 0", 3), ("step 3 SIGUSR1 0", 5), ("step 3 SIGINT 0", 7)):
        launch(stripes, "run", *offline, fault=fault, expect=130 if "SIGINT" in fault else 143)
        assert torch.load("run/checkpoints/last.ckpt")["global_step"] == step
    shutil.move("run", "moved")
    launch(shutil.copytree(stripes, "elsewhere"), "moved", *offline)
    tiny.assert_same_run("moved", "unbroken")
    segments = sorted(Path("moved/wandb").glob("offline-run-*/*.wandb"))
    assert len(segments) == 4
    assert len({segment.name for segment in segments}) == 1
    losses = [row["step"] for row in read_history(segments[-1]) if "train/loss" in row]
    assert losses == [4, 6, 8, 12]


@pytest.mark.slow
def test_a_run_signalled_on_one_rank_resumes_on_another_number_of_processes(stripes):
    # Without BatchNorm or a random start, only the order of sums depends on the processes.
    plain = (
        "model.name=test_vit",
        "train.optimizer=sgd",
        "train.lr=1",
        "train.adversarial.method=none",
    )
    train(load_config(*tiny.settings(stripes, "unbroken"), *BUSY, *plain))
    launch(stripes, "run", *plain, "trainer.devices=2", fault="step 5 SIGTERM 1 alone", expect=143)
    train(load_config(*tiny.settings(stripes, "run"), *BUSY, *plain))
    torch.testing.assert_close(tiny.weights("run"), tiny.weights("unbroken"), atol=1e-5, rtol=1e-3)


def stopped_process():
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        for child in multiprocessing.active_children():
            if Path(f"/proc/{child.pid}/stat").read_text().rpartition(") ")[2].startswith("T"):
                return child.pid
        time.sleep(0.05)
    raise TimeoutError(Path("run.log").read_text())


@pytest.mark.slow
def test_a_live_run_is_locked_and_a_dead_one_is_not(stripes):
    words = ["train", *tiny.settings(stripes, "run"), *BUSY]
    config = load_config(*words[1:])
    with ThreadPoolExecutor() as pool:
        fault = {"FAULT": "step 7 SIGSTOP 0"}
        pool.submit(forked.run, "tests.commands.faulty", words, Path("run.log"), **fault)
        process = stopped_process()
        try:
            with pytest.raises(InputError, match="still going"):
                train(config)
        finally:
            os.kill(process, signal.SIGKILL)
    assert train(config)["epoch"].max() == 1


@pytest.mark.cluster
def test_when_one_rank_dies_or_meets_a_damaged_image_the_others_end(stripes):
    assert finish(start(stripes, "run", "trainer.devices=2", fault="step 3 SIGKILL 1 alone"), 120)
    shutil.copytree(stripes, "data")
    # In this epoch's order, one of these two goes to each rank.
    for index in (0, 1):
        damaged = Path(f"data/train/down/train_down_0{index}.png")
        damaged.write_bytes(b"")
        assert finish(start("data", f"bad{index}", "trainer.devices=2"), 120)
        assert damaged.name in Path(f"bad{index}.log").read_text()
        shutil.copytree(stripes, "data", dirs_exist_ok=True)


def two_nodes(data, out, fault=""):
    """Under torchrun. Node 1 has a folder of its own, as it would without a shared disk."""
    rendezvous = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={tiny.free_port()}")
    nodes = [
        start(
            data,
            folder,
            fault=fault,
            launcher=("-m", "torch.distributed.run", *rendezvous, f"--node-rank={node}"),
        )
        for node, folder in enumerate([out, "node1"])
    ]
    return [finish(node, 120) for node in nodes]


@pytest.mark.cluster
def test_two_nodes_end_bit_identical_when_only_the_first_has_the_folder(stripes):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(tiny.free_port())}
    nodes = [
        start(stripes, out, "trainer.num_nodes=2", NODE_RANK=str(node), **place)
        for node, out in enumerate(["unbroken", "node1"])
    ]
    assert [finish(node) for node in nodes] == [0, 0], Path("unbroken.log").read_text()
    for fault in KILLS:
        assert all(two_nodes(stripes, "run", fault))
    assert two_nodes(stripes, "run") == [0, 0], Path("run.log").read_text()
    tiny.assert_same_run("run", "unbroken")
    assert not Path("node1").exists()
