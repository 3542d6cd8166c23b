"""Run folders that releases wrote. They never change.

format-1 and format-2 are `tiny.settings` on mobilenetv1_001, stopped in the second epoch. Each
FORMAT-finished.pt holds the weights that its own release then went on to. format-1-held-out is a
finished run of one epoch with seed=3, on a folder without a validation split.

format-2-study has trained and evaluated seed 0 of two. format-2-eval is a stopped evaluation of
that training. Their release went on to format-2-study-seed1.pt and format-2-eval-finished.csv.

format-3 is stopped as format-2 is, and has augmentations and an objective. format-3-study has
trained seed 0 of two, and measured its distances, layers and one corruption.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_freq import InputError, cli, load_classifier, load_config, load_run, train
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.studies.report import study_page
from tests import tiny
from tests.commands.launching import copy_of, evaluation, in_this_process, measured, paste

HERE = tiny.CHECKOUT / "tests/runs"


def flat(weights):
    return torch.cat([value.flatten() for value in weights.values() if value.is_floating_point()])


@pytest.mark.parametrize(
    ("name", "more"), [("format-1", []), ("format-2", ["train.ema_decay=0.5"])]
)
def test_a_run_opens_redraws_and_resumes_to_the_weights_of_its_own_release(stripes, name, more):
    shutil.copytree(HERE / name, "run")
    before, stopped = pd.read_parquet("run/records.parquet"), flat(tiny.weights("run"))
    stored = pd.read_csv("run/results.csv")
    assert load_run("run").results["correct"].tolist() == stored["correct"].tolist()
    assert cli.main(["report", "run"]) == 0
    assert load_classifier("run").spec.band == "lp10"
    with pytest.raises(InputError, match="other settings") as refusal:
        train(load_config(*tiny.settings(stripes, "run"), "model.name=mobilenetv1_001", *more))
    assert paste(refusal.value) == 0
    after, metrics = pd.read_parquet("run/records.parquet"), pd.read_csv("run/metrics.csv")
    pd.testing.assert_frame_equal(after[: len(before)][before.columns], before)
    assert metrics.loc[metrics["metric"] == "train/loss", "step"].tolist() == [4, 6, 8, 12]
    # The same bits on the CPU that made the file. Another one rounds in its own way.
    expected = torch.load(HERE / f"{name}-finished.pt")
    assert (flat(tiny.weights("run")) - expected).norm() < 0.02 * (stopped - expected).norm()


@pytest.mark.slow
def test_a_run_of_format_1_keeps_the_split_that_its_seed_gave_it(stripes):
    shutil.copytree(HERE / "format-1-held-out", "run")
    data, kept = copy_of(stripes, "stripes") / "train", measured("run")
    shutil.copytree("run", "untouched")
    for _ in range(2):
        assert cli.main(["resume", "run", f"data.path={data}"]) == 0
    assert (len(kept), measured("run")) == (6, kept)
    correct = load_run("run").results["correct"].item()
    assert evaluation("run", out="same")["correct"].item() == correct
    shutil.copytree(stripes / "val", data, dirs_exist_ok=True)
    for run in ("run", "untouched"):
        evaluation(run, out=f"{run}-again")
        assert measured(f"{run}-again") == measured("same") == kept


def test_the_training_images_of_format_1_are_read_again_or_asked_about(stripes):
    shutil.copytree(HERE / "format-1", "run")
    mixed = shutil.copytree(stripes / "val", "mixed")
    shutil.copy(stripes / "train/down/train_down_07.png", "mixed/down/new.png")
    with pytest.raises(InputError, match=r"eval\.training_images=keep"):
        evaluation("run", f"data.path={mixed}")
    evaluation("run", f"data.path={mixed}", "eval.training_images=keep", out="kept")
    copy_of(stripes, "stripes")
    evaluation("run", f"data.path={mixed}")
    assert measured("kept") - measured("eval") == {"down/new.png"}


def test_old_records_say_how_their_pixels_were_made():
    resampled, whole = (load_run(HERE / name).info for name in ("format-1", "format-2"))
    assert resampled.pixel_differences(whole) == ["resizing: bilinear, crop 0.9655 against none"]


@pytest.fixture
def project(stripes, monkeypatch):
    """Seen from another working folder."""
    copy_of(stripes, "project/stripes")
    for name in ("study", "eval"):
        shutil.copytree(HERE / f"format-2-{name}", f"project/{name}")
    in_this_process(monkeypatch)
    return Path("project")


def test_an_evaluation_goes_on_with_its_own_subset_and_no_attack(project):
    assert cli.main(["resume", "project/eval"]) == 0
    expected = pd.read_csv(HERE / "format-2-eval-finished.csv")
    found = pd.read_parquet(project / "eval/records.parquet")[expected.columns]
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-4)


@pytest.mark.slow
def test_a_study_redraws_and_trains_its_other_seed_as_its_own_release_would(
    project, monkeypatch, capsys
):
    assert study_page(project / "study").facts["Runs"] == "2 of 4 finished"
    monkeypatch.chdir(project)
    Path("own.yaml").write_text("runs: {train: {train: {}}}")
    assert cli.main(["study", "own.yaml", *tiny.settings("stripes", "study")]) == 2
    assert paste(capsys.readouterr().err) == 0
    assert study_page(Path("study")).facts["Runs"] == "4 of 4 finished"
    expected = torch.load(HERE / "format-2-study-seed1.pt")
    assert (flat(tiny.weights("study/train-seed1")) - expected).norm() < 0.02 * expected.norm()
    assert RunFolder("study/train-seed1").settings()["eval.training_images"] == "by_split"


def test_a_run_of_format_3_resumes_with_its_augmentations_and_objective(stripes):
    copy_of(stripes, "stripes")
    shutil.copytree(HERE / "format-3", "run")
    before, stopped = pd.read_parquet("run/records.parquet"), flat(tiny.weights("run"))
    assert cli.main(["resume", "run"]) == 0
    after = pd.read_parquet("run/records.parquet")
    pd.testing.assert_frame_equal(after[: len(before)][before.columns], before)
    expected = torch.load(HERE / "format-3-finished.pt")
    assert (flat(tiny.weights("run")) - expected).norm() < 0.02 * (stopped - expected).norm()


@pytest.mark.slow
def test_a_study_of_format_3_trains_its_other_seed(stripes, monkeypatch):
    pytest.importorskip("imagecorruptions")
    copy_of(stripes, "stripes")
    shutil.copytree(HERE / "format-3-study", "study")
    started = in_this_process(monkeypatch)
    assert cli.main(["resume", "study"]) == 0
    assert len(started) == 2
    assert study_page(Path("study")).facts["Runs"] == "4 of 4 finished"
    expected = torch.load(HERE / "format-3-study-seed1.pt")
    assert (flat(tiny.weights("study/train-seed1")) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("name", ["results", "classes", "distances", "layers", "corruptions"])
def test_the_records_of_format_3_give_the_released_table(name):
    stored = HERE / "format-3-study/test-seed0"
    load_run(stored).save("again")
    released, now = (pd.read_csv(folder / f"{name}.csv") for folder in (stored, Path("again")))
    pd.testing.assert_frame_equal(now[released.columns], released)
