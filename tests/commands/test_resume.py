"""The `resume` command. test_resuming.py has the kills and the signals."""

import os
import shutil
from pathlib import Path

import pytest

from lightning_freq import InputError, cli, load_config
from lightning_freq.commands.stored_settings import from_manifest, to_manifest
from lightning_freq.config import build
from lightning_freq.store.run_folder import RunFolder
from tests import tiny
from tests.commands.launching import NETWORK, copy_of, paste, training


def test_settings_come_back_as_they_were_stored():
    config = load_config(
        *("model.args.rate=1e-5", "model.args.text='1e-5'", "model.args.sizes=[1]", "data.seed=0"),
        *("attack.eps=1/255,0.1", "eval.bands=lp3", "attack.method=null", "data.path=a, b ${c}"),
        files=["cifar10"],
    )
    folder = RunFolder("run")
    folder.update_manifest(**to_manifest(config))
    stored = build(from_manifest(folder))
    assert stored == config
    assert stored.data.is_set("seed")
    assert not stored.data.is_set("alpha")


def test_a_run_resumes_from_another_folder_with_moved_data_and_its_code_named_again(
    stripes, monkeypatch, capsys
):
    Path("net.py").write_text(NETWORK + "open('ran', 'w').close()")
    own, here = "model.name=net.py:build", Path.cwd()
    training(stripes, own, out="unbroken")
    training(copy_of(stripes), own, stop_at=3)
    Path("run/config.yaml").write_text("train: {epochs: 5}")
    shutil.move("data", "moved")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    command, own = ["resume", "../run", "data.path=../moved"], f"model.name={here}/net.py:build"
    assert cli.main(command) == 2
    assert own in capsys.readouterr().err
    assert not Path("ran").exists()
    assert cli.main([*command, own, "train.lr=1"]) == 2
    assert "train.lr was 0.05" in (refusal := capsys.readouterr().err)
    assert paste(refusal) == 0
    tiny.assert_same_run(here / "run", here / "unbroken")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "no run.json"),
        (["run", "out=x"], "own folder"),
        (["run", "--index=0"], "study"),
    ],
)
def test_resume_says_what_it_cannot_do(trained, words, message, capsys):
    Path("run").symlink_to(trained)
    assert cli.main(["resume", *words]) == 2
    assert message in capsys.readouterr().err


def test_a_finished_run_that_is_read_only_is_not_written_to(stripes, monkeypatch):
    def files():
        return {file: file.stat().st_mtime_ns for file in Path("run").rglob("*")}

    first = training(stripes)
    Path("run/.lock").unlink()
    before = files()
    monkeypatch.setattr(os, "access", lambda *_, **__: False)
    assert training(stripes).equals(first)
    assert cli.main(["resume", "run"]) == 0
    with pytest.raises(InputError, match="other settings"):
        training(stripes, "seed=1")
    assert files() == before
