import os
import signal
from pathlib import Path

import pytest
import torch

from lightning_freq import InputError, cli
from lightning_freq.distributed.config import TrainerConfig
from lightning_freq.studies import runner
from tests import forked, tiny

STUDY = """
study: {bands: [lp10, hp3, full]}
runs:
  train: {each: bands, train: {band: "{item}"}}
  test: {model: train, eval: {eval.bands: lp3}}
"""
BANDS = ("lp10", "hp3", "full")


def words(stripes, out, *more):
    Path("own.yaml").write_text(STUDY)
    settings = [one for one in tiny.settings(stripes, out) if not one.startswith("band=")]
    return ["study", "own.yaml", *settings, "model.name=test_resnet", *more]


def start(*arguments):
    return forked.start("lightning_freq.cli", words(*arguments), Path("log"))


@pytest.mark.cluster
def test_one_signal_stops_all_jobs_and_they_end_as_they_would_one_by_one(stripes, capsys):
    longer = "train.epochs=8"
    assert forked.finish(start(stripes, "alone", longer)) == 0, Path("log").read_text()
    process = start(stripes, "out", longer, "--parallel", "2")
    saved = [Path(f"out/train-{band}-seed0/checkpoints/last.ckpt") for band in BANDS[:2]]
    forked.wait_for(lambda: all(file.exists() for file in saved), process)
    os.kill(process.pid, signal.SIGTERM)
    assert forked.finish(process, 120) == 143, Path("log").read_text()
    cli.main(["status", "out"])
    assert capsys.readouterr().out.endswith("4 waiting, 2 stopped.\n")

    assert forked.finish(start(stripes, "out", longer, "--parallel", "3")) == 0
    assert "Epoch" not in Path("log").read_text()
    for band in BANDS:
        run = f"train-{band}-seed0"
        tiny.assert_same_run(f"out/{run}", f"alone/{run}")
        assert "Epoch 8/8" in Path(f"out/logs/{run}.log").read_text()
        results = (Path(out, f"test-{band}-seed0/results.csv") for out in ("out", "alone"))
        assert len({file.read_text().replace("alone", "out") for file in results}) == 1


@pytest.fixture
def eight_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "7,6,5,4,3,2,1,0"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    monkeypatch.setattr(runner, "choose_accelerator", lambda _: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)


@pytest.mark.usefixtures("eight_gpus")
def test_each_job_gets_its_own_gpus_and_cores():
    shares = runner.shares(3, TrainerConfig(devices=2))
    assert [one.variables["CUDA_VISIBLE_DEVICES"] for one in shares] == ["7,6", "5,4", "3,2"]
    assert [one.cores for one in shares] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    with pytest.raises(InputError, match="needs 10 GPUs, and torch finds 8"):
        runner.shares(5, TrainerConfig(devices=2))
