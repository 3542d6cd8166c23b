"""A hundred signals and kills at random moments, which must change no result and hang nothing."""

import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from tests import forked, tiny
from tests.commands.test_resuming import BUSY

pytestmark = pytest.mark.soak

STUDY = """
study: {bands: [lp10, hp3]}
runs:
  train: {each: bands, train: {band: "{item}"}}
  test: {model: train, eval: {eval.bands: lp3}}
"""
STATUS = {signal.SIGTERM: 143, signal.SIGUSR1: 143, signal.SIGINT: 130, signal.SIGKILL: -9}
WORKER = "a worker"
_SECONDS_TO_STOP = 60


class Process(subprocess.Popen):
    """As a scheduler starts one, with the methods of a process from `forked`."""

    def __init__(self, words):
        with Path("log").open("w") as log:
            super().__init__(
                [*tiny.COMMAND, *words], stdout=log, stderr=log, start_new_session=True
            )

    exitcode = property(subprocess.Popen.poll)

    def is_alive(self):
        return self.poll() is None

    def join(self, seconds):
        self.wait(seconds)


def start_forked(words):
    return forked.start("lightning_freq.cli", words, Path("log"))


def workers_of(pid):
    """A loader worker is the only kind of process that blocks SIGUSR1."""
    found = []
    for child in forked.children(pid):
        try:
            blocked = Path(f"/proc/{child}/status").read_text().partition("SigBlk:")[2].split()[0]
        except OSError:
            continue
        found += [child] if int(blocked, 16) >> (signal.SIGUSR1 - 1) & 1 else workers_of(child)
    return found


def is_running(out, since):
    try:
        return any(file.stat().st_mtime > since for file in Path(out).rglob(".status.json"))
    except OSError:
        return False


def disturb(start, words, generator, longest):
    """Start the command, and end it in a random way. Returns that way, or None if it finished."""
    began, process = time.time(), start(words)
    # From the start of its work on, so that few are wasted on Python's imports.
    while process.is_alive() and not is_running("run", began):
        time.sleep(0.02)
    time.sleep(generator.uniform(0, longest))
    way, whole_group = generator.choice([*STATUS, WORKER]), generator.random() < 0.5
    while way == WORKER and process.is_alive() and not (workers := workers_of(process.pid)):
        time.sleep(0.01)
    try:
        if way == WORKER and process.is_alive():
            os.kill(generator.choice(workers), signal.SIGKILL)
        elif way != WORKER:
            (os.killpg if whole_group or way == signal.SIGKILL else os.kill)(process.pid, way)
    except ProcessLookupError:
        pass
    status = forked.finish(process, 600 if way == WORKER else _SECONDS_TO_STOP)
    log = Path("log").read_text()
    assert status in (0, STATUS.get(way, 1)), (way, log)
    # torch raises a worker's death in any code. In a hook of `fork`, Python prints and drops it.
    dropped = log.count("Exception ignored in") if way == WORKER else 0
    assert log.count("Traceback") <= dropped or way == signal.SIGKILL, (way, log)
    assert status != 1 or "a loader worker has ended" in log, log
    return None if status == 0 else getattr(way, "name", way)


def soak(words, times, longest, compare, start=start_forked):
    """Whenever the disturbed command gets to its end, it is compared and begun anew."""
    generator, ways = random.Random(0), Counter()
    assert forked.finish(start([*words, "out=unbroken"])) == 0, Path("log").read_text()
    while ways.total() < times:
        if way := disturb(start, [*words, "out=run"], generator, longest):
            ways[way] += 1
        else:
            compare("run", "unbroken")
            shutil.rmtree("run")
    assert forked.finish(start([*words, "out=run"])) == 0, Path("log").read_text()
    compare("run", "unbroken")
    print(f"\n{words[0]}: the same results after {dict(ways)}")


def assert_same_records(*folders):
    tables = [pd.read_parquet(Path(one, "records.parquet")).drop(columns="run") for one in folders]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_a_training_on_one_process(stripes):
    words = ["train", *tiny.settings(stripes, "run"), *BUSY, "train.epochs=30"]
    soak(words, 35, 2, tiny.assert_same_run)


def test_a_training_on_two_processes(stripes):
    words = ["train", *tiny.settings(stripes, "run"), *BUSY, "train.epochs=20", "trainer.devices=2"]
    soak(words, 15, 3, tiny.assert_same_run, start=Process)


def test_an_evaluation_with_attacks(trained, tmp_path):
    data = tiny.write_stripes(tmp_path / "data", train=0, val=200) / "val"
    words = ["eval", f"model.checkpoint={trained}", f"data.path={data}", "data.workers=2"]
    words += ["data.batch_size=8", "attack.method=apgd", "attack.eps=2/255", "attack.limit=600"]
    soak([*words, "eval.training_images=keep"], 35, 2, assert_same_records)


def test_a_parallel_study(stripes):
    def compare(first, second):
        for band in ("lp10", "hp3"):
            tiny.assert_same_run(*(f"{one}/train-{band}-seed0" for one in (first, second)))
            assert_same_records(*(f"{one}/test-{band}-seed0" for one in (first, second)))

    Path("own.yaml").write_text(STUDY)
    settings = [one for one in tiny.settings(stripes, "run") if not one.startswith("band=")]
    words = ["study", "own.yaml", "--parallel=2", *settings, "train.epochs=12", "data.workers=1"]
    soak(words, 15, 4, compare, start=Process)
