import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_freq import InputError, evaluate, load_classifier, load_config, train
from lightning_freq.errors import RunError
from tests import tiny


def run(data, *more, out="run"):
    return train(load_config(*tiny.settings(data, out), *more))


def test_a_run_learns_from_its_band_and_fills_its_folder(trained):
    results = pd.read_csv(trained / "results.csv").fillna("")
    conditions = results[["band", "attack", "attack_band"]].agg(" ".join, axis=1).str.strip()
    assert conditions.tolist() == [
        *("lp2 none", "lp8 none", "lp10 none", "hp8 none", "lp10 fpgd lp10", "lp10 fpgd hp10")
    ]
    # The stripes have radius 5 to 6, so lp2 and hp8 hold nothing.
    assert (results["top1"][:4] > 0.7).tolist() == [False, True, True, False]
    assert pd.read_parquet(trained / "records.parquet").groupby("epoch").size().tolist() == [72] * 8
    assert json.loads((trained / "run.json").read_text())["launches"][0]["versions"]["torch"]
    assert load_classifier(trained / "checkpoints/best.ckpt").spec.classes == tuple(tiny.WAVES)


def test_eval_of_a_run_repeats_its_last_epoch(trained):
    results = evaluate(
        load_config(
            f"model.checkpoint={trained}",
            "attack.method=fpgd",
            "attack.bands=in,out",
            "attack.steps=2",
            "attack.eps=8/255",
        )
    )
    stored = pd.read_csv(trained / "results.csv")
    assert results["correct"].tolist() == stored.loc[stored["band"] == "lp10", "correct"].tolist()


@pytest.mark.slow
def test_evaluation_settings_do_not_change_the_weights_and_training_settings_do(stripes):
    run(stripes, out="plain")
    run(stripes, "attack.method=strict,apgd", "eval.bands=hp3", "data.workers=2", out="watched")
    torch.testing.assert_close(tiny.weights("plain"), tiny.weights("watched"), rtol=0, atol=0)
    run(stripes, "train.adversarial.method=fpgd", "train.adversarial.eps=0", out="no-budget")
    torch.testing.assert_close(tiny.weights("plain"), tiny.weights("no-budget"), rtol=0, atol=0)
    run(stripes, "train.adversarial.method=strict", "train.adversarial.band=out", out="adversarial")
    first, second = (tiny.weights(name)["classifier.weight"] for name in ("plain", "adversarial"))
    assert not torch.equal(first, second)


def test_accumulating_gives_the_gradient_of_the_whole_batch(stripes):
    plain = ("model.name=test_vit", "train.optimizer=sgd", "train.lr=1", "attack.method=none")
    plain += ("eval.bands=lp10", "eval.gradient_limit=0")
    run(stripes, *plain, out="whole")
    run(stripes, *plain, "trainer.accumulate_grad_batches=2", out="halves")
    torch.testing.assert_close(tiny.weights("whole"), tiny.weights("halves"), atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_a_finished_run_is_left_alone_and_other_settings_are_refused(stripes):
    first = run(stripes)
    saved = Path("run/checkpoints/last.ckpt").stat().st_mtime_ns
    pd.testing.assert_frame_equal(
        run(stripes, "data.workers=1", "trainer.log_every_n_steps=1"), first
    )
    for setting, message in {
        "band=lp9": "band was lp10 and is now lp9",
        "seed=1": "seed was 0 and is now 1",
        "train.epochs=3": "train.epochs was 2 and is now 3",
        f"data.path={stripes}/train": "training data was 48 images",
    }.items():
        with pytest.raises(InputError, match=message):
            run(stripes, setting)
    assert Path("run/checkpoints/last.ckpt").stat().st_mtime_ns == saved


@pytest.mark.parametrize(
    ("setting", "error", "message"),
    [
        ("band=hp60", InputError, "empty at 32×32"),
        ("model.name=resnet81", InputError, "Did you mean"),
        ("data.path=nowhere", InputError, '"nowhere" is not a folder'),
        ("data.batch_size=64", InputError, "more than the 48 training images"),
        ("out=/dev/null/run", RunError, "cannot write"),
    ],
)
def test_a_run_that_cannot_start_says_why(stripes, setting, error, message):
    with pytest.raises(error, match=message):
        run(stripes, setting)


def test_fine_tuning_from_other_weights_is_another_run(stripes, trained):
    start = ("model.name=test_resnet", "train.epochs=1", "train.lr=0.0001")
    assert run(stripes, *start, f"model.checkpoint={trained}")["top1"].max() > 0.7
    with pytest.raises(InputError, match="starting weights was"):
        run(stripes, *start, f"model.checkpoint={trained}/checkpoints/previous.ckpt")
    with pytest.raises(InputError, match="no such run or file"):
        run(stripes, *start, "model.checkpoint=never-made")


def test_a_diverged_run_stops_without_saving_broken_weights(stripes):
    diverging = ("train.lr=1000", "train.weight_decay=10", "train.epochs=5", "attack.method=none")
    with pytest.raises(RunError, match="the loss became"):
        run(stripes, *diverging, "train.checkpoint_steps=1")
    assert all(weight.isfinite().all() for weight in tiny.weights("run").values())


@pytest.mark.slow
def test_a_damaged_image_stops_the_run_which_goes_on_once_it_is_mended_or_skipped(stripes):
    shutil.copytree(stripes, "data")
    for name in ("train/down/train_down_03.png", "val/down/val_down_03.png"):
        Path("data", name).write_text(f"{name} is not an image")
    with pytest.raises(InputError, match=r"train_down_03\.png"):
        run("data", "train.checkpoint_steps=1", "data.workers=1")
    results = run("data", "data.skip_damaged=true", out="skipping")
    assert (results["images"].max(), results["skipped"].max()) == (11, 1)
    shutil.copytree(stripes, "data", dirs_exist_ok=True)
    run("data")
    run(stripes, out="unbroken")
    tiny.assert_same_run("run", "unbroken")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_a_gpu_learns_the_stripes(stripes, precision):
    on_gpu = ("trainer.accelerator=cuda", f"trainer.precision={precision}")
    results = run(stripes, *on_gpu, "model.name=test_resnet", "train.epochs=8")
    assert results["top1"].max() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(("band", "low", "high"), [("lp65", 0.8, 1), ("bp45-60", 0.08, 0.27)])
def test_the_demo_is_learnt_from_a_band_with_a_cue_and_not_from_one_without(band, low, high):
    done = tiny.succeed("train", f"band={band}", "out=run")
    results = pd.read_csv("run/results.csv").set_index(["band", "attack"])
    assert low <= results.loc[(band, "none"), "top1"].item() <= high
    assert "synthetic" in done.stdout
    assert done.stdout.count("; attacked") == 2
    if band == "lp65":
        inside, outside = results.loc[(band, "fpgd"), "top1"]
        assert inside > outside + 0.15
        assert "The one outside does more harm" in done.stdout
