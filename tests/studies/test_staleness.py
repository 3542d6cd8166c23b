import shutil
from pathlib import Path

import pytest

from lightning_freq import cli
from lightning_freq.studies.report import study_page
from tests import tiny
from tests.commands.launching import CHEAP, NETWORK, copy_of, in_this_process, repaint

TRAINING = "runs: {train: {train: {}}, test: {model: train, eval: {eval.bands: lp3}}}"


@pytest.fixture
def launches(monkeypatch):
    return in_this_process(monkeypatch)


def study(*settings):
    return cli.main(["study", "own.yaml", *settings])


def covered():
    return study_page(Path("out")).facts["Runs"]


@pytest.mark.slow
def test_a_study_follows_its_images_and_its_trainings_settings(stripes, launches, capsys):
    Path("own.yaml").write_text(TRAINING)
    settings = [*tiny.settings(copy_of(stripes / "train"), "out"), *CHEAP]
    assert study(*settings) == study(*settings) == 0
    assert len(launches) == 2
    settings.append(f"data.path={shutil.move('data', 'moved')}")
    assert study(*settings) == 0
    assert covered() == "2 of 2 finished"

    assert study(*settings, "train:train.lr=0.01") == 1
    assert covered() == "0 of 2 finished"
    assert study(*settings) == 0
    repaint(Path("moved/down/train_down_05.png"))
    assert study(*settings) == 1
    assert 'other content: "down/train_down_05.png"' in capsys.readouterr().err
    assert covered() == "0 of 2 finished"


@pytest.mark.usefixtures("launches")
def test_a_study_follows_weights_that_are_replaced_under_their_name(stripes, trained, capsys):
    Path("own.yaml").write_text("runs: {test: {eval: {model.name: theirs}}}")
    checkpoints = Path(shutil.copytree(trained, "theirs"), "checkpoints")
    assert study(f"data.path={stripes}", "out=out") == 0
    shutil.copy(
        tiny.CHECKOUT / "tests/runs/format-1/checkpoints/last.ckpt", checkpoints / "last.ckpt"
    )
    assert study(f"data.path={stripes}", "out=out") == 1
    assert "weights was" in capsys.readouterr().err
    assert covered() == "0 of 1 finished"


@pytest.mark.slow
@pytest.mark.usefixtures("launches")
def test_a_moved_study_resumes_without_its_file_once_its_code_is_named_again(stripes, capsys):
    Path("own.yaml").write_text(TRAINING)
    Path("net.py").write_text(NETWORK)
    settings = [*tiny.settings(stripes, "first"), *CHEAP, "model.name=net.py:build"]
    assert study(*settings, "study.seeds=0,1", "--index", "0") == 0
    Path("own.yaml").unlink()
    shutil.move("first", "out")
    assert cli.main(["resume", "out"]) == 2
    named = f"model.name={Path.cwd()}/net.py:build"
    assert named in capsys.readouterr().err
    assert cli.main(["resume", "out", named, "train.lr=1"]) == 2
    assert cli.main(["resume", "out", named]) == 0
    assert covered() == "4 of 4 finished"
