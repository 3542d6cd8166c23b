from pathlib import Path

import pandas as pd
import pytest

from lightning_freq.config import build
from lightning_freq.errors import InputError, RunError
from lightning_freq.parsing import from_argument, shipped
from lightning_freq.studies.definition import load_study
from lightning_freq.studies.report import study_page
from lightning_freq.studies.runner import list_runs, run_study
from tests import tiny
from tests.tracking.wandb_file import read_history, read_records

NAMES = sorted(path.stem for path in shipped("experiments").glob("*.yaml"))
OWN = """
study: {models: [mobilenetv1_001, no_such_model]}
runs:
  train: {each: models, train: {model.name: "{item}"}}
  test: {model: train, eval: {eval.bands: lp3}}
"""


def study(name, *settings, files=()):
    return load_study(name, files, [from_argument(setting) for setting in settings])


def as_launched(run):
    return build([from_argument(argument) for argument in run.arguments])


@pytest.mark.parametrize("name", NAMES)
def test_each_study_plans_with_and_without_data(name):
    # Each run's settings are built, which takes a while, so the longest lists are cut.
    few = {"band-retraining": "study.bands=full,lp10", "band-sweep": "study.models=resnet18"}
    few["robust-training"] = "study.variants=adversarial-random"
    real = study(name, "data.path=x", few.get(name, "study.seeds=0"))
    assert not any("data.builtin" in run.values for run in real.runs)
    for job in study(name, "study.seeds=0").jobs:
        assert job[0].command == "train"
        assert all(run.model == job[0].name for run in job[1:])


@pytest.mark.parametrize("name", ["band-sweep", "critical-band", "robust-training", "shortcuts"])
def test_an_attack_setting_for_the_whole_study_starts_no_attack_of_its_own(name):
    def methods(*settings):
        evaluations = (run for run in study(name, *settings).runs if run.command == "eval")
        return {run.group: as_launched(run).attack.with_method().method for run in evaluations}

    attacking = {"attack": ["fpgd", "apgd", "strict"], "thorough": ["thorough"]}
    found = methods("attack.limit=5", *(["study.variants=standard"] if "robust" in name else []))
    assert found == {group: attacking.get(group, ["none"]) for group in found}


def test_an_attack_setting_for_one_group_asks_for_an_attack():
    runs = study("band-sweep", "sweep:attack.eps=2/255").runs
    found = {run.group: as_launched(run).attack.with_method().method for run in runs}
    assert (found["sweep"], found["controls"]) == (["thorough"], ["none"])


def test_the_standard_model_faces_each_band_and_its_complement_for_each_seed(capsys):
    planned = study(
        "band-retraining",
        "study.bands=full,LP10",
        "study.seeds=3,4",
        "attack:eval.limit=7",
        files=["imagenette"],
    )
    configs = {run.name: build(run.settings) for run in planned.runs}
    assert configs["attack-full-seed4"].attack.bands == ["full", "lp10", "hp10"]
    assert configs["attack-lp10-seed3"].attack.bands == ["in", "out"]
    assert (configs["train-lp10-seed4"].band, configs["train-lp10-seed4"].seed) == ("lp10", 4)
    assert (configs["attack-lp10-seed3"].eval.limit, configs["train-lp10-seed3"].eval.limit) == (
        7,
        None,
    )
    list_runs(planned)
    assert "--array=0-3" in capsys.readouterr().out
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("band-retrain", "seed=0", 'Did you mean "band-retraining"'),
        ("band-retraining", "band=lp10", r"Give study\.bands"),
        ("band-retraining", "study.band=lp10", r'Did you mean "study\.bands"'),
        ("band-retraining", "trian:seed=1", 'Did you mean "train"'),
        ("robust-training", "train.adversarial.method=apgd", r"study\.method"),
        ("band-sweep", "model.name=resnet18", r"Give study\.models"),
        ("robust-training", "study.variants=lowpass", 'Did you mean "low-pass"'),
    ],
)
def test_a_setting_that_would_not_mean_what_it_says_is_refused(name, setting, message):
    with pytest.raises(InputError, match=message):
        study(name, "data.path=x", setting)


@pytest.mark.slow
def test_a_users_study_survives_a_bad_model_and_skips_what_is_finished(stripes, capfd):
    Path("own.yaml").write_text(OWN)
    settings = [s for s in tiny.settings(stripes / "train", "out") if "model.name" not in s]
    settings += ["wandb.mode=offline", "data.val_fraction=0.25"]
    with pytest.raises(RunError, match="2 of the study's runs failed"):
        run_study(study("own.yaml", *settings))
    assert '"no_such_model" is not a timm model' in capfd.readouterr().err
    assert "train-no_such_model-seed0" in study_page(Path("out")).warnings[0]
    # The evaluation saw only the images that the training held out.
    results = Path("out/test-mobilenetv1_001-seed0/results.csv")
    assert pd.read_csv(results)["images"].max() == 12

    (summary,) = Path("out/wandb").glob("offline-run-*/*.wandb")
    assert any(key.startswith("tables/bands") for key in read_history(summary)[0])
    assert any(key.startswith("figures/radius") for key in read_history(summary)[0])
    (member,) = results.parent.glob("wandb/offline-run-*/*.wandb")
    run = next(record.run for record in read_records(member) if record.HasField("run"))
    assert (run.run_group, list(run.tags)) == ("out", ["lp10"])

    run_study(study("own.yaml", *settings), index=0)
    assert "Report: out/t" not in capfd.readouterr().out
    with pytest.raises(RunError):
        run_study(study("own.yaml", *settings, "train.epochs=3"), index=0)
    assert "train.epochs was 2 and is now 3" in capfd.readouterr().err
    assert not study_page(Path("out")).figures
