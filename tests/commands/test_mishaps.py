"""What goes wrong on an ordinary day gets the right outcome, or a true message."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_freq import cli, load_run
from lightning_freq.distributed import failures
from lightning_freq.errors import RunError
from tests import forked, tiny
from tests.commands.launching import CHEAP, copy_of, training

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")


def limited(limit, *words):
    status = forked.run("tests.commands.limited", words, Path("log"), LIMIT=limit)
    text = Path("log").read_text()
    assert "Traceback" not in text, text
    return status, text


@pytest.mark.slow
def test_a_batch_that_does_not_fit_in_memory_names_a_setting(stripes):
    large = "data.size=768", "data.batch_size=48"
    status, text = limited("memory", "train", *tiny.settings(stripes, "run"), *CHEAP, *large)
    assert status == 1
    assert "ran out of memory" in text
    assert "trainer.accumulate_grad_batches" in text


@pytest.mark.slow
def test_a_sound_array_that_cannot_be_mapped_is_not_called_damaged():
    np.lib.format.open_memmap("x.npy", "w+", np.uint8, (1_000_000, 32, 32, 3))
    np.save("y.npy", np.arange(1_000_000) % 4)
    status, text = limited("memory", "check", "data.path=x.npy", "data.labels=y.npy")
    assert status in (1, 2)
    assert "memory" in text
    assert "damaged" not in text


@pytest.mark.slow
def test_a_finished_run_that_is_read_only_prints_its_table(stripes):
    training(stripes)
    subprocess.run(["chmod", "-R", "a-w", "run"], check=True)
    try:
        status, text = limited("permissions", "train", *tiny.settings(stripes, "run"), *CHEAP)
    finally:
        subprocess.run(["chmod", "-R", "u+w", "run"], check=True)
    assert status == 0, text
    assert "lp10" in text
    assert "Report: run/report.html" in text


def test_rows_that_were_added_to_the_metrics_are_kept_and_change_nothing(stripes):
    training(stripes, out="unbroken")
    training(stripes, stop_at=5)
    header, rows = Path("run/metrics.csv").read_text().split("\n", 1)
    edited = f"{header}\n,,,\n{rows},,my mean,0.5\n"
    Path("run/metrics.csv").write_text(edited)
    training(stripes)
    assert Path("run/metrics.kept.csv").read_text() == edited
    tiny.assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_folders_whose_names_are_not_utf_8_work_like_any_other(stripes, monkeypatch):
    name = os.fsdecode(b"donn\xe9es")
    Path(name).mkdir()
    monkeypatch.chdir(name)
    data, run, other = copy_of(stripes, name), f"runs/{name}", f"runs/other {name}"
    training(data, "train.epochs=2", out=run, stop_at=8)
    for words in (
        ["resume", run],
        ["eval", f"model.checkpoint={run}", f"out={other}", "wandb.mode=offline"],
        ["compare", run, other, f"--out={name}.out"],
        ["report", "runs"],
        ["status", "runs"],
    ):
        status = forked.run("lightning_freq.cli", words, Path("log"))
        assert status == 0, ascii(Path("log").read_bytes())
    assert load_run(run).clean["top1"][0] == load_run(other).clean["top1"][0]


def test_check_mentions_a_class_that_train_would_refuse(stripes, capsys):
    copy_of(stripes / "val")
    for file in sorted(Path("data/down").iterdir())[1:]:
        file.unlink()
    cli.main(["check", "data.path=data"])
    assert 'class "down" has one image' in capsys.readouterr().out


def test_nccls_own_error_is_given_whole_and_not_blamed_on_another_process():
    error = torch.distributed.DistBackendError(
        "NCCL error in: NCCLUtils.cpp:93, unhandled system error\nncclSystemError: System call "
        "failed.\nLast error:\nError while creating shared memory segment /dev/shm/nccl-1"
    )
    with pytest.raises(RunError) as raised, failures.explained():
        raise error
    assert "/dev/shm/nccl-1" in str(raised.value)
    assert "NCCL_DEBUG=INFO" in str(raised.value)
    assert "another process" not in str(raised.value)
