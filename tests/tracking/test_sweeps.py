import json
import os
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

from lightning_freq import cli, load_config
from tests import tiny
from tests.commands.launching import CHEAP

SWEEP = yaml.safe_load((tiny.CHECKOUT / "conf/sweeps/recipe.yaml").read_text())
# It sends a scheduler's signal once, in the fourth step of the second trial.
PREEMPTION = """
import os, signal

def Once():
    steps = []
    def augment(pixels, labels):
        steps.append(1)
        if os.environ["WANDB_RUN_ID"] == "second" and len(steps) == 4:
            if not os.path.exists("preempted"):
                open("preempted", "w").close()
                os.kill(os.getpid(), signal.SIGTERM)
        return pixels, labels
    return augment
"""


def small(stripes):
    return [one for one in (*tiny.settings(stripes, ""), *CHEAP) if not one.startswith("out=")]


def test_the_shipped_sweep_varies_real_settings():
    assert set(SWEEP["parameters"]) <= set(load_config().flat())


def test_trials_that_differ_in_one_setting_have_their_own_folders_and_ids(stripes, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    for trial, rate in (("first", 0.01), ("second", 0.02)):
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        assert cli.main(["train", *small(stripes), f"--train.lr={rate}", "--train.limit=None"]) == 0
        (folder,) = Path("runs").glob(f"*-{trial}")
        assert json.loads((folder / "run.json").read_text())["trial"] == trial
        assert yaml.safe_load((folder / "config.yaml").read_text())["train"]["lr"] == rate


@pytest.mark.cluster
def test_the_real_agent_runs_three_trials_and_resumes_the_one_that_was_preempted(server, stripes):
    Path("my.py").write_text(PREEMPTION)
    *start, arguments = SWEEP["command"]
    command = [*start, *small(stripes), "train.augment=my.py:Once", arguments]
    server.sweep = yaml.safe_dump(SWEEP | {"command": command})
    rates = {"first": 0.01, "second": 0.02, "third": 0.04}
    # The service hands out a preempted trial again, under its old id.
    order = ["first", "second", "third", "second"]
    server.trials = [(one, {"train.lr": rates[one], "train.weight_decay": 0}) for one in order]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    agent = "wandb", "agent", "--count=4", "team/project/sweep"
    done = tiny.succeed(*agent, command=[sys.executable, "-m"], env=os.environ | {"PATH": path})

    assert "Resuming" in done.stdout + done.stderr
    assert set(server.runs) == {("project", trial) for trial in rates}
    assert len(list(Path("runs").iterdir())) == 3
    for trial, rate in rates.items():
        run, (folder,) = server.runs["project", trial], Path("runs").glob(f"*-{trial}")
        assert run.details["sweep"] == "sweep"
        assert run.endings == (["preempting", 143, 0] if trial == "second" else [0])
        assert yaml.safe_load((folder / "config.yaml").read_text())["train"]["lr"] == rate
        metric = SWEEP["metric"]["name"]
        local = pd.read_csv(folder / "metrics.csv").set_index("metric").loc[[metric], "value"]
        assert [row[metric] for row in run.history if metric in row] == local.tolist()
