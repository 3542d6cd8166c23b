import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback

from lightning_freq import BandEvaluation, InputError, cli, load_config, train
from tests import tiny
from tests.commands.launching import CHEAP, evaluation, training

MINE = "my own work\n"


def mine(path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(MINE)
    return path


def kept(path):
    return path.with_stem(f"{path.stem}.kept")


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


@pytest.mark.slow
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
    training(stripes)
    theirs = (trained / "checkpoints/best.ckpt").read_bytes()
    assert Path("run/checkpoints/best.kept.ckpt").read_bytes() == theirs
    assert torch.load("run/checkpoints/best.ckpt")["global_step"] == 6


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_users_files_are_moved_aside_and_the_run_goes_on(stripes, trained, command):
    names = (
        *("report.html", "metrics.csv", "results.csv", "classes.csv", "config.yaml"),
        *("examples.png", "records.parquet", "images.parquet", "checkpoints/best.ckpt"),
    )
    files = [mine(f"run/{name}") for name in names]
    results = training(stripes) if command == "train" else evaluation(trained, out="run")
    assert [kept(file).read_text() for file in files] == [MINE] * len(names)
    assert pd.read_csv("run/results.csv")["correct"].tolist() == results["correct"].tolist()


def test_a_run_json_that_cannot_be_read_is_moved_only_where_nothing_has_been_done(trained):
    file = mine("eval/run.json")
    evaluation(trained)
    assert kept(file).read_text() == mine(file).read_text()
    with pytest.raises(InputError, match="is damaged"):
        evaluation(trained)


def test_saving_tables_from_a_spreadsheet_does_not_end_a_training(stripes):
    class Spreadsheet(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 8:
                mine("run/results.csv"), mine("run/metrics.csv")

    train(load_config(*tiny.settings(stripes, "run"), *CHEAP, "train.epochs=2"), Spreadsheet())
    assert {file.name for file in Path("run").glob("*.kept*") if file.read_text() == MINE} == {
        *("results.kept.csv", "metrics.kept.csv")
    }
    assert pd.read_csv("run/results.csv")["epoch"].max() == 1
    steps = pd.read_csv("run/metrics.csv").query("metric == 'train/loss'")["step"]
    assert steps.tolist() == [4, 6, 8, 12]


def test_the_callback_refuses_a_folder_with_a_run():
    mine("bands/run.json")
    with pytest.raises(InputError, match="bands"):
        BandEvaluation(out="bands")


def test_a_users_other_files_survive_a_run(trained):
    files = [mine(f"eval/{name}") for name in ("parts/notes.parquet", ".draft.partial", "x.txt")]
    evaluation(trained)
    assert [file.read_text() for file in files] == [MINE] * 3


def test_report_replaces_its_own_files_and_keeps_an_edited_one(trained):
    shutil.copytree(trained, "run")
    assert cli.main(["report", "run"]) == 0
    assert not list(Path("run").glob("*.kept*"))
    file = mine("run/report.html")
    assert cli.main(["report", "run"]) == 0
    assert kept(file).read_text() == MINE != file.read_text()


def test_show_replaces_only_its_own_picture(stripes):
    command = ["show", str(stripes / "val/down/val_down_00.png"), "data.size=32"]
    assert [cli.main([*command, f"eval.bands={band}", "out=a.png"]) for band in ("lp3", "lp4")] == [
        0,
        0,
    ]
    file = mine("b.png")
    assert cli.main([*command, "out=b.png"]) == 0
    assert not kept(Path("a.png")).exists()
    assert kept(file).read_text() == MINE


def test_a_copy_without_hidden_files_still_resumes(stripes):
    training(stripes, "train.epochs=2", stop_at=8)
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))
    assert training(stripes, "train.epochs=2", out="copy")["epoch"].max() == 1
