"""Real signals to real processes, at the moments at which they are least welcome."""

import os
import signal
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

from lightning_freq import analyze, cli
from lightning_freq.distributed import signals
from tests import forked, tiny
from tests.commands.launching import CHEAP, training

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# It sends the signal itself, in the pass that STOP names, and it counts its passes in a file.
NETWORK = """
import os, signal, time, torch

class Net(torch.nn.Module):
    def forward(self, pixels):
        with open("passes", "a") as file:
            file.write(".")
        if str(os.path.getsize("passes")) == os.environ.get("STOP"):
            os.kill(os.getpid(), signal.Signals[os.environ["SIGNAL"]])
            time.sleep(float(os.environ.get("STUCK", 0)))
        spectrum = torch.fft.fft2(pixels.mean(1)).abs()
        return spectrum[:, [0, 5, 4], [5, 0, 4]] / 20
"""


def evaluation(stripes, *more, out="run"):
    Path("net.py").write_text(NETWORK)
    model = "model.name=net.py:Net", "model.normalisation=none", "data.size=32"
    return ["eval", *model, f"data.path={stripes}", "eval.bands=lp8", f"out={out}", *more]


def command(words, **variables):
    return forked.start("lightning_freq.cli", words, Path("log"), **variables)


def said():
    text = Path("log").read_text()
    assert "Traceback" not in text, text
    return text


@pytest.mark.parametrize(
    ("setting", "name", "status"),
    [
        ("attack.method=square", "SIGTERM", 143),
        ("attack.method=thorough", "SIGUSR1", 143),
        ("attack.method=min_norm", "SIGINT", 130),
        ("eval.perturbations=shortcuts:5:6", "SIGTERM", 143),
    ],
)
def test_a_signal_in_an_attack_or_a_search_ends_it_within_a_pass(stripes, setting, name, status):
    words = evaluation(stripes, setting, *(["attack.bands=full"] if "attack" in setting else []))
    assert forked.finish(command(words, STOP="45", SIGNAL=name), 120) == status, said()
    assert Path("passes").stat().st_size == 45
    assert "To continue: lightning-freq resume run" in said()


def test_a_second_ctrl_c_ends_a_pass_that_does_not_return(stripes):
    words = evaluation(stripes, "attack.method=square", "attack.bands=full")
    process = command(words, STOP="45", SIGNAL="SIGINT", STUCK="600")
    forked.wait_for(
        lambda: Path("passes").exists() and Path("passes").stat().st_size == 45, process
    )
    time.sleep(0.5)
    assert process.is_alive()
    os.kill(process.pid, signal.SIGINT)
    assert forked.finish(process, 60) == 130, said()


def test_analyze_leaves_a_scripts_signals_alone_also_after_a_training(stripes):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    before = [signal.getsignal(number) for number in signals.SIGNALS]
    training(stripes, stop_at=1)
    model, passes = tiny.network(), []
    images, labels = tiny.labelled(model)

    def count(*_):
        passes.append([signal.getsignal(number) for number in signals.SIGNALS])
        if len(passes) == 40:
            signal.raise_signal(signal.SIGINT)

    model.register_forward_hook(count)
    with pytest.raises(KeyboardInterrupt):
        analyze(model, (images, labels), ["lp4"], attack={"method": "square", "eps": 1e-5})
    assert passes == [before] * 40


def catches(pid, number):
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (number - 1) & 1


def test_a_signal_to_the_group_as_a_worker_starts_saves_the_run(stripes):
    settings = [*tiny.settings(stripes, "run"), *CHEAP, "train.epochs=20", "data.workers=2"]
    process, seen = command(["train", *settings]), []
    forked.wait_for(Path("run/run.json").exists, process)

    def has_four_workers():
        """Two load the training images, and the next two the first evaluation's."""
        seen.extend(pid for pid in forked.children(process.pid) if pid not in seen)
        return len(seen) >= 4

    forked.wait_for(has_four_workers, process, pause=0.0005)
    # torch puts in its own handlers, among them one for SIGBUS, before it calls any code of ours.
    forked.wait_for(lambda: catches(seen[-1], signal.SIGBUS), process, pause=0.0002)
    os.killpg(process.pid, signal.SIGTERM)
    assert forked.finish(process, 120) == 143, said()
    assert "To continue" in said()
    assert Path("run/checkpoints/last.ckpt").exists()


def test_a_killed_worker_ends_the_command_with_its_cause_and_the_same_command_finishes(stripes):
    words = evaluation(stripes, "data.workers=2", "data.batch_size=1", "eval.gradient_limit=0")
    process = command(words, STOP="12", SIGNAL="SIGSTOP")
    state = Path(f"/proc/{process.pid}/stat")
    forked.wait_for(lambda: state.read_text().rpartition(") ")[2].startswith("T"), process)
    os.kill(forked.children(process.pid)[0], signal.SIGKILL)
    os.kill(process.pid, signal.SIGCONT)
    assert forked.finish(process, 120) == 1, said()
    assert "a loader worker has ended" in said()
    assert "data.workers=0" in said()
    assert cli.main(words) == 0
    assert pd.read_csv("run/results.csv")[["images", "top1"]].to_numpy().tolist() == [[12, 1]] * 2


def test_a_worker_that_dies_while_the_model_is_checked_is_not_blamed_on_the_model(stripes, capsys):
    words = evaluation(stripes)
    # As torch's handler of SIGCHLD raises it, in the code that happens to be running.
    death = "raise RuntimeError('DataLoader worker (pid 7) is killed by signal: Killed.')"
    Path("net.py").write_text(NETWORK.replace("spectrum = ", f"{death}; spectrum = "))
    assert cli.main(words) == 1
    assert "a loader worker has ended" in capsys.readouterr().err


def test_a_worker_that_cannot_write_its_batch_ends_the_command_with_a_remedy(stripes):
    words = evaluation(stripes, "data.workers=1", "data.size=128")
    # A batch is a file in shared memory, so a limit on files stands for a full /dev/shm.
    assert forked.run("tests.commands.limited", words, Path("log"), LIMIT="files") == 1, said()
    assert "data.workers=0" in said()
