import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_freq import BandEvaluation, InputError, cli
from lightning_freq.store.files import write_text
from tests import tiny
from tests.commands.launching import evaluation, training

MINE = "my own work\n"


def mine(path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(MINE)
    return path


def test_a_finished_run_without_its_last_checkpoints_keeps_its_best_and_its_table(stripes):
    first, best = training(stripes), Path("run/checkpoints/best.ckpt")
    for name in ("last", "previous"):
        best.with_stem(name).unlink()
    before = best.stat().st_mtime_ns
    Path("run/results.csv").unlink()
    pd.testing.assert_frame_equal(training(stripes), first)
    assert best.stat().st_mtime_ns == before
    assert pd.read_csv("run/results.csv")["correct"].tolist() == first["correct"].tolist()
    Path("run/records.parquet").unlink()
    with pytest.raises(InputError, match="its records are gone"):
        training(stripes)


def test_an_unfinished_run_goes_on_from_its_best_checkpoint(stripes):
    training(stripes, "train.epochs=2", stop_at=8)
    for name in ("last", "previous"):
        Path(f"run/checkpoints/{name}.ckpt").unlink()
    training(stripes, "train.epochs=2")
    training(stripes, "train.epochs=2", out="unbroken")
    torch.testing.assert_close(tiny.weights("run"), tiny.weights("unbroken"), rtol=0, atol=0)


def test_another_runs_checkpoint_is_neither_resumed_nor_replaced(stripes, trained):
    training(stripes, stop_at=2)
    shutil.copy(trained / "checkpoints/best.ckpt", "run/checkpoints")
    with pytest.raises(InputError, match=r"best\.ckpt is not a checkpoint of this run"):
        training(stripes)


@pytest.mark.parametrize(
    "name",
    [
        *("report.html", "metrics.csv", "results.csv", "classes.csv", "config.yaml", "run.json"),
        *("examples.png", "records.parquet", "images.parquet", "checkpoints/best.ckpt"),
    ],
)
def test_a_users_file_stops_a_run_before_it_begins(stripes, trained, name):
    file = mine(f"run/{name}")
    for launch in (lambda: training(stripes), lambda: evaluation(trained, out="run")):
        with pytest.raises(InputError, match=name.partition("/")[0]):
            launch()
    assert file.read_text() == MINE


@pytest.mark.parametrize("name", ["results.csv", "records.parquet", "examples.png", "run.json"])
def test_the_callback_refuses_a_folder_with_a_users_file_or_a_run(name):
    mine(f"bands/{name}")
    with pytest.raises(InputError, match="bands"):
        BandEvaluation(out="bands")


def test_a_users_other_files_survive_a_run(trained):
    files = [mine(f"eval/{name}") for name in ("parts/notes.parquet", ".draft.partial", "x.txt")]
    evaluation(trained)
    assert [file.read_text() for file in files] == [MINE] * 3


@pytest.mark.parametrize("name", ["report.html", "export/bands.csv"])
def test_report_replaces_its_own_files_and_no_edited_or_foreign_one(trained, name, capsys):
    shutil.copytree(trained, "run")
    assert cli.main(["report", "run"]) == 0
    file = mine(f"run/{name}")
    assert cli.main(["report", "run", "--export"]) == 2
    assert f"{file} was not written by lightning_freq" in capsys.readouterr().err
    assert file.read_text() == MINE


def test_a_picture_and_an_export_from_before_the_list_are_recognised(trained):
    shutil.copytree(trained, "run", ignore=shutil.ignore_patterns(".*"))
    ours = [
        mine(f"run/export/{name}")
        for name in ("a.csv", "a.tex", "b.csv", "b.svg", "b.pdf", "b.png")
    ]
    alone = mine("run/export/c.csv")
    for file in (*ours, Path("run/examples.png")):
        write_text(file, "new")
    with pytest.raises(InputError, match="was not written by"):
        write_text(alone, "new")


def test_show_replaces_only_its_own_picture(stripes):
    command = ["show", str(stripes / "val/down/val_down_00.png"), "data.size=32"]
    assert [cli.main([*command, f"eval.bands={band}", "out=a.png"]) for band in ("lp3", "lp4")] == [
        0,
        0,
    ]
    file = mine("b.png")
    assert cli.main([*command, "out=b.png"]) == 2
    assert file.read_text() == MINE


def test_a_copy_without_hidden_files_still_resumes(stripes):
    training(stripes, "train.epochs=2", stop_at=8)
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))
    assert training(stripes, "train.epochs=2", out="copy")["epoch"].max() == 1
