import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from lightning_freq import analyze, cli
from lightning_freq.evaluation import time_left
from lightning_freq.training import logging
from tests import forked, tiny
from tests.commands.launching import CHEAP, copy_of, training


def status(folder, capsys):
    capsys.readouterr()
    assert cli.main(["status", str(folder)]) == 0
    *rows, summary = capsys.readouterr().out.splitlines()
    return {row.split()[0]: " ".join(row.split()[1:]) for row in rows}, summary


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


def test_it_tells_finished_stopped_and_failed_runs_apart_and_changes_nothing(stripes, capsys):
    training(stripes, out="runs/done")
    training(stripes, out="runs/deeper/stopped", stop_at=3)
    diverging = *tiny.settings(stripes, "runs/diverged"), *CHEAP, "train.objective=my.py:Bad"
    Path("my.py").write_text("def Bad(): return lambda model, batch: model(batch.inputs).sum() / 0")
    assert cli.main(["train", *diverging])
    shutil.copytree(tiny.CHECKOUT / "tests/runs/format-1", "runs/old")
    before = stamps("runs")
    rows, summary = status("runs", capsys)
    assert rows["done"].startswith("finished in ")
    assert rows["deeper/stopped"].startswith("stopped by a signal; epoch 1/1, step 3 of 6; about")
    assert rows["diverged"].startswith("failed")
    assert "my.py:Bad" in rows["diverged"]
    assert rows["old"].split()[0] in ("finished", "stopped")
    assert summary.endswith("1 failed.")
    assert stamps("runs") == before


@pytest.mark.slow
def test_a_live_run_is_running_and_a_killed_one_is_not(stripes, capsys):
    words = ["train", *tiny.settings(stripes, "run"), *CHEAP, "train.epochs=10000"]
    process = forked.start("lightning_freq.cli", words, Path("log"))
    try:
        file = Path("run/.status.json")
        forked.wait_for(lambda: file.exists() and "step" in file.read_text(), process, pause=0.2)
        rows, summary = status("run", capsys)
    finally:
        os.kill(process.pid, signal.SIGKILL)
        forked.finish(process)
    assert rows["run"].startswith("running epoch ")
    assert "of 60,000; about" in rows["run"]
    assert summary.startswith("1 running. About ")
    assert status("run", capsys)[0]["run"].startswith("stopped it was killed")

    # From another node, whose file system may keep its locks to itself.
    for age, state in ((10, "running"), (1000, "stopped")):
        written = {"host": "node7", "written_at": time.time() - age}
        file.write_text(json.dumps(json.loads(file.read_text()) | written))
        assert status("run", capsys)[0]["run"].startswith(state)


def test_it_does_not_load_torch(trained):
    script = "import sys; from lightning_freq import cli; cli.main(); print(*sys.modules)"
    words = tiny.succeed("-c", script, "status", trained, command=[sys.executable]).stdout.split()
    assert "finished" in words
    assert not {"torch", "lightning", "pandas"} & set(words)


@pytest.mark.parametrize("folder", ["missing", "data"])
def test_a_folder_without_runs_is_refused(stripes, folder, capsys):
    copy_of(stripes)
    assert cli.main(["status", folder]) == 2
    assert folder in capsys.readouterr().err


def test_a_long_evaluation_says_once_how_long_it_will_take_and_what_shortens_it(monkeypatch):
    """On a clock of the test's own, by which each pass of one image takes a second."""
    model, now = tiny.network(), [0.0]
    images, labels = tiny.labelled(model, count=600)

    def tick(_, given, __):
        now[0] += len(given[0])

    model.register_forward_hook(tick)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    said = []
    monkeypatch.setattr(time_left.ranks, "say", lambda text: said.append((text, now[0])))
    analyze(model, (images, labels), ["lp4", "hp4"], batch_size=20, gradient_limit=0)
    ((text, when),) = [one for one in said if "will take" in one[0]]
    assert when < now[0] / 10
    assert f"about {(now[0] - when) / 60:.0f} minutes more" in text
    assert "eval.limit" in text


def test_a_long_training_says_so_early(stripes, monkeypatch):
    said = []
    monkeypatch.setattr(logging, "LONG_SECONDS", 0)
    monkeypatch.setattr(logging.ranks, "say", said.append)
    training(stripes, "train.epochs=1000", stop_at=25)
    assert " ".join(said).count("This training will take about") == 1
