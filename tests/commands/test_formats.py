"""Run folders that releases wrote. They never change.

format-1 and format-2 are `tiny.settings` on mobilenetv1_001, stopped in the second epoch. Each
FORMAT-finished.pt holds the weights that its own release then went on to. format-1-held-out is a
finished run of one epoch with seed=3, on a folder without a validation split.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_freq import cli, load_classifier, load_config, load_run, train
from lightning_freq.commands import train as training_run
from lightning_freq.config import build
from lightning_freq.parsing import from_argument
from lightning_freq.studies.definition import load_study
from tests import tiny
from tests.commands.launching import copy_of, evaluation, measured, training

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
    train(load_config(*tiny.settings(stripes, "run"), "model.name=mobilenetv1_001", *more))
    after, metrics = pd.read_parquet("run/records.parquet"), pd.read_csv("run/metrics.csv")
    pd.testing.assert_frame_equal(after[: len(before)][before.columns], before)
    assert metrics.loc[metrics["metric"] == "train/loss", "step"].tolist() == [4, 6, 8, 12]
    # The same bits on the CPU that made the file. Another one rounds in its own way.
    expected = torch.load(HERE / f"{name}-finished.pt")
    assert (flat(tiny.weights("run")) - expected).norm() < 0.02 * (stopped - expected).norm()


def test_a_run_of_format_1_keeps_the_split_that_its_seed_gave_it(stripes):
    shutil.copytree(HERE / "format-1-held-out", "run")
    data, kept = copy_of(stripes, "stripes") / "train", measured("run")
    shutil.copytree("run", "untouched")
    for _ in range(2):
        results = training(data, "model.name=mobilenetv1_001", "seed=3")
    assert (len(kept), measured("run")) == (6, kept)
    assert evaluation("run", out="same")["correct"].item() == results["correct"].item()
    shutil.copytree(stripes / "val", data, dirs_exist_ok=True)
    for run in ("run", "untouched"):
        evaluation(run, out=f"{run}-again")
        assert measured(f"{run}-again") == measured("same") == kept


@pytest.mark.parametrize("preset", sorted((tiny.CHECKOUT / "conf/format-1").iterdir()), ids=str)
def test_a_preset_that_has_changed_stays_the_same_for_the_runs_that_it_began(stripes, preset):
    settings = ("band=lp10", f"data.path={stripes}")
    old, new = (load_config(*settings, files=[name]) for name in (preset, preset.stem))
    assert training_run._with_defaults(new).train == new.train
    folder = Path(shutil.copytree(HERE / "format-1", f"runs/stripes-{old.model.name}-lp10"))
    manifest = json.loads((folder / "run.json").read_text())
    manifest["identity"] |= {k: v for k, v in old.flat().items() if k in manifest["identity"]}
    (folder / "run.json").write_text(json.dumps(manifest))
    resumed = training_run._with_defaults(new)
    assert Path(resumed.out) == folder
    shutil.copytree(folder, "study/train-full-seed0")
    words = [from_argument(word) for word in ("out=study", f"data.path={stripes}")]
    planned = load_study("band-retraining", [preset.stem], words).runs[0]
    assert build(planned.settings).train == old.train
    assert (resumed.model, resumed.train, resumed.attack) == (old.model, old.train, old.attack)
