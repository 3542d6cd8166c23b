import os
import subprocess
import sys

import pytest

from benchmarks.contest import EXPERT, OURS, USUAL, Race, Result
from benchmarks.first_gpu import run_tests
from benchmarks.rows import Row, markdown
from tests import tiny


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=tiny.CHECKOUT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


def test_a_row_names_a_failure_and_a_wrong_answer_and_keeps_its_other_figures():
    results = {USUAL: Result(error="a | b"), EXPERT: Result([4, 6], 1), OURS: Result([2, 2], 0)}
    row = Row(Race("work", {}, lambda ours, theirs: ours == theirs), results)
    assert row.faults() == ["usual code FAILED: a | b.", "expert DISAGREES with ours."]
    assert row.cells()["Speed-up on expert"] == "2.50 [2.00, 3.00]"
    assert r"a \| b" in markdown([row.cells()])


@pytest.mark.slow
def test_every_benchmark_runs_and_its_contenders_agree():
    parts = ["filter", "attacks", "strict", "sweep", "training", "step", "loading"]
    parts += ["augmentations"]
    done = run("benchmarks", "--quick", "--only", *parts)
    assert done.returncode == 0, done.stderr
    assert "| early stopping |" in done.stdout
    assert "Random weights" in done.stdout


@pytest.mark.slow
def test_the_gpu_checks_fail_without_a_gpu():
    done = run("benchmarks.first_gpu")
    assert (done.returncode, done.stdout) == (1, "")
    assert "need a GPU" in done.stderr


@pytest.mark.slow
def test_the_gpu_checks_report_each_test(tmp_path):
    (file := tmp_path / "test_three.py").write_text(
        "import pytest\n"
        "def test_a(): pass\n"
        "def test_b(): pytest.skip('one GPU')\n"
        "def test_c(): raise ValueError('no')\n"
    )
    assert dict(run_tests([str(file)])) == {
        "test_a": "passed",
        "test_b": "skipped: one GPU",
        "test_c": "FAILED: ValueError: no",
        "pytest": "FAILED with exit status 1",
    }
