import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_freq import evaluate, load_config, train
from lightning_freq.data.batches import CroppedImages
from lightning_freq.store.checkpoints import Checkpoints
from lightning_freq.training import loader_wait
from tests import tiny

WARNING = "waits for images"


@pytest.fixture
def takes(monkeypatch):
    """Stops the clock, but for the seconds that chosen functions are said to take."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(loader_wait, "time", clock)

    def slow_down(owner, name, seconds):
        original = getattr(owner, name)

        def slow(*arguments, **options):
            clock.now += seconds
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, slow)

    return slow_down


@pytest.mark.parametrize(("step_seconds", "warnings"), [(2, 1), (9, 0)])
def test_training_warns_once_if_loading_takes_longer_than_the_step(
    stripes, takes, caplog, step_seconds, warnings
):
    takes(CroppedImages, "__getitem__", 1)
    takes(torch.Tensor, "backward", step_seconds)
    if not warnings:
        # What happens between two steps, and is not the loader's fault.
        takes(Checkpoints, "save", 100)
    more = ("data.workers=0", "train.checkpoint_steps=2", "attack.method=none")
    train(load_config(*tiny.settings(stripes, "run"), *more))
    assert caplog.text.count(f"{WARNING} 80% of the time. Raise data.workers from 0") == warnings
    assert caplog.text.count(WARNING) == warnings


@pytest.mark.parametrize(("pass_seconds", "warnings"), [(0.1, 1), (5, 0)])
def test_eval_warns_if_loading_takes_longer_than_measuring(
    stripes, takes, caplog, pass_seconds, warnings
):
    takes(CroppedImages, "__getitem__", 1)
    takes(torch.nn.Tanh, "forward", pass_seconds)
    Path("map.csv").write_text("across,0\ndown,1\nslanted,2\n")
    data = (f"data.path={stripes}", "data.size=32", "data.class_map=map.csv", "data.batch_size=3")
    more = ("data.workers=0", "eval.bands=lp4", "attack.method=none", "trainer.accelerator=cpu")
    evaluate(load_config(*data, *more), tiny.network(classes=3))
    assert caplog.text.count(WARNING) == warnings


@pytest.mark.cuda
@pytest.mark.parametrize(("gpu_is_busy", "warnings"), [(False, 1), (True, 0)])
def test_a_host_that_waits_while_its_gpu_works_is_no_cause_for_a_warning(
    caplog, gpu_is_busy, warnings
):
    def batches():
        for _ in range(40):
            time.sleep(0.08)
            yield

    for _ in loader_wait.LoaderWait(torch.device("cuda", 0), 1).over(batches()):
        # In clock cycles: about 0.1 s, or none.
        torch.cuda._sleep(200_000_000 * gpu_is_busy)
    torch.cuda.synchronize()
    assert caplog.text.count(WARNING) == warnings
