"""The real client against a stand-in server."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import wandb

from lightning_freq import load_config, train
from lightning_freq.distributed import signals
from lightning_freq.errors import Interrupted
from lightning_freq.store.metrics import Logged
from lightning_freq.tracking.tracker import Tracker, WandbConfig
from tests import tiny
from tests.tracking.wandb_file import read_history

STEPS = [1, 2, 3]


def wait_for(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def started(**settings):
    tracker = Tracker(WandbConfig(**settings), Path("run"))
    tracker.start("abc", "train", {}, tags=["lp10"])
    return tracker


def log_steps(tracker, steps=STEPS):
    for step in steps:
        tracker.log(Logged(0, step, {"train/loss": 1 / step}))


def steps_in(history):
    return [row["step"] for row in history if "train/loss" in row]


def offline_file():
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    return file


def assert_holds_each_row_once(run):
    local = pd.read_csv("run/metrics.csv")
    names = set(local["metric"])
    sent = [(row["step"], k, v) for row in run.history for k, v in row.items() if k in names]
    sent = pd.DataFrame(sent, columns=["step", "metric", "value"])
    # A step that is run again has another speed, and the same numbers otherwise.
    for rows in (local, sent):
        rows.loc[rows["metric"] == "train/images_per_second", "value"] = 0
    order = ["step", "metric"]
    pd.testing.assert_frame_equal(
        *(rows[sent.columns].sort_values(order, ignore_index=True) for rows in (local, sent))
    )


def test_wandbs_variables_count_and_what_is_past_its_limits_is_cut_to_fit(server, monkeypatch):
    variables = {"PROJECT": "theirs", "ENTITY": "lab", "NAME": "first", "RUN_GROUP": "ignored"}
    for name, value in (variables | {"TAGS": f"a,,{'b' * 70}1,{'b' * 70}2"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    tracker = started(group="given")
    log_steps(tracker)
    mixed = pd.DataFrame({0: [1.5, "text", None], "count": [1, 2, 3]})
    tracker.log_summary({"a: b/" + "é" * 300: mixed}, [])
    tracker.finish()
    run = server.runs["theirs", "abc"]
    details = [run.details[key] for key in ("entity", "displayName", "groupName")]
    assert details == ["lab", "first", "given"]
    assert [len(tag) for tag in set(run.details["tags"])].count(64) == 2
    assert steps_in(run.history) == STEPS
    assert [v["nrows"] for k, v in run.history[-1].items() if k.startswith("tables/")] == [3]
    assert run.endings == [0]


def test_a_setting_comes_first_then_the_runs_own_project_then_the_variable(monkeypatch):
    released = tiny.CHECKOUT / "tests/runs/format-1/config.yaml"
    assert WandbConfig().placed().project == "lightning-freq"
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    assert WandbConfig().placed(Path("config.yaml")).project == "theirs"
    assert WandbConfig().placed(released).project == "lightning-freq"
    assert WandbConfig(project="given").placed(released).project == "given"


@pytest.mark.slow
def test_a_stopped_run_is_preempted_and_goes_on_in_its_own_project(server, stripes, monkeypatch):
    config = load_config(*tiny.settings(stripes, "run"))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):  # noqa: PT012
        patch.setattr(signals, "stop_requested", lambda: Path("run/checkpoints/last.ckpt").exists())
        train(config)
    monkeypatch.setenv("WANDB_PROJECT", "elsewhere")
    train(config)
    ((place, run),) = server.runs.items()
    assert place == ("lightning-freq", json.loads(Path("run/run.json").read_text())["id"])
    assert run.endings == ["preempting", 143, 0]
    assert_holds_each_row_once(run)


@pytest.mark.slow
@pytest.mark.parametrize("outage", [503, 401, "silence"])
def test_a_server_that_fails_at_the_start_leaves_a_whole_offline_log(server, monkeypatch, outage):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    server.outage = outage
    tracker = started()
    log_steps(tracker)
    tracker.finish()
    assert server.refused
    assert steps_in(read_history(offline_file())) == STEPS


@pytest.mark.slow
@pytest.mark.parametrize(("outage", "only"), [("silence", ""), (400, "file_stream")])
def test_a_server_that_goes_away_holds_nothing_up_and_a_sync_completes_it(
    server, monkeypatch, caplog, outage, only
):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "10")
    caplog.set_level("INFO", "lightning_freq")
    tracker = started()
    log_steps(tracker, STEPS[:1])
    wait_for(lambda: any(run.lines for run in list(server.runs.values())))
    server.outage, server.only = outage, only
    log_steps(tracker, STEPS[1:])
    tracker.log_summary({"table": pd.DataFrame({"a": [1]})}, [])
    tracker.finish()
    (run,) = server.runs.values()
    assert steps_in(run.history) == STEPS[:1]
    server.outage = None
    command = caplog.text.partition("To upload: ")[2].splitlines()[0]
    tiny.succeed(*command.split(), command=[sys.executable, "-m"])
    assert steps_in(run.history) == STEPS
    assert "tables/table" in run.history[-1]


@pytest.mark.slow
def test_a_run_that_is_killed_resumed_and_cut_off_ends_with_every_row_once(server, stripes):
    settings = (*tiny.settings(stripes, "run"), "train.epochs=6", "trainer.log_every_n_steps=1")

    def launch():
        return subprocess.Popen([*tiny.COMMAND, "train", *settings], start_new_session=True)

    def rows():
        return Path("run/metrics.csv").read_text().count("train/loss")

    def freeze(process, after):
        """Only the training stands still, while its client catches up."""
        wait_for(lambda: Path("run/metrics.csv").exists() and rows() >= after)
        process.send_signal(signal.SIGSTOP)

    def arrived():
        return sum(len(steps_in(run.history)) for run in list(server.runs.values()))

    with launch() as process:
        try:
            # Two steps past a checkpoint, so that the server has rows which will be logged again.
            freeze(process, after=8)
            wait_for(lambda: arrived() >= 7)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    before = rows()
    with launch() as process:
        try:
            freeze(process, after=before + 2)
            wait_for(lambda: arrived() > before)
            server.outage = 503
            process.send_signal(signal.SIGCONT)
            wait_for(lambda: rows() >= 31 and server.refused >= 3)
            assert arrived() < 30
            server.outage = None
            assert process.wait(200) == 0
        finally:
            process.kill()
    (run,) = server.runs.values()
    assert_holds_each_row_once(run)
    assert sum("results" in row for row in run.history) >= 5
    assert run.endings == [0]
    assert not list(Path("run/wandb").glob("offline-*"))


@pytest.mark.slow
def test_the_users_own_runs_before_during_and_after_ours_are_their_own(server, monkeypatch, capfd):
    def users_run(project):
        monkeypatch.setenv("WANDB_PROJECT", project)
        return wandb.init(id="users")

    def end(run):
        assert wandb.run is run
        assert not run.settings.silent
        assert run.settings.console != "off"
        run.log({"theirs": 1})
        run.finish()

    def ours(project, meanwhile=lambda: None):
        shutil.rmtree("run", ignore_errors=True)
        tracker = started(project=project)
        log_steps(tracker)
        wait_for(lambda: (project, "abc") in server.runs)
        theirs = meanwhile()
        tracker.finish()
        assert steps_in(server.runs[project, "abc"].history) == STEPS
        return theirs

    wandb.teardown()
    try:
        ours("first")
        after_and_before = users_run("after")
        ours("second")
        end(after_and_before)
        wandb.teardown()
        end(ours("third", meanwhile=lambda: users_run("during")))
    finally:
        wandb.teardown()
    for project in ("after", "during"):
        assert [row["theirs"] for row in server.runs[project, "users"].history] == [1]
    assert capfd.readouterr().err.count("Run summary") == 2


def descendants(pid):
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in task.read_text().split():
            yield from (int(child), *descendants(child))


@pytest.mark.slow
def test_the_client_outlives_a_schedulers_signals_and_an_outage_at_its_first_table(server):
    others = set(descendants(os.getpid()))
    tracker = started()
    log_steps(tracker, STEPS[:1])
    wait_for(lambda: any(run.lines for run in list(server.runs.values())))
    server.outage = 401
    server.only = "graphql"
    tracker.log_summary({"table": pd.DataFrame({"a": [1]})}, [])
    wait_for(lambda: server.refused >= 2)
    server.outage = None
    clients = set(descendants(os.getpid())) - others
    assert clients
    for pid in clients:
        os.kill(pid, signal.SIGUSR1)
        os.kill(pid, signal.SIGTERM)
    tracker.finish(Interrupted())
    (run,) = server.runs.values()
    assert "tables/table" in run.history[-1]
    assert run.endings[-2:] == ["preempting", 143]
