from pathlib import Path

import numpy as np
import pytest

from lightning_freq.config import build
from lightning_freq.errors import InputError
from lightning_freq.parsing import from_argument
from lightning_freq.report.page import Finding
from lightning_freq.studies import definition, remedies
from tests.paper.made_up import run, seeds
from tests.results.made_up import first, rows

IMAGES = 1000


def model(name, clean, low=500, robust=300, spread=(-10, 0, 10)):
    """A seed for each item of `spread`, which is added to every count of right images."""

    def one(shift):
        right = [first(max(0, count and count + shift), IMAGES) for count in (clean, low, robust)]
        attacked = rows(right[2], "full", "thorough", "full", placement="adaptive")
        return run(rows(right[0]), rows(right[1], "lp30"), attacked)

    return seeds(list(map(one, spread)), name)


def figures(*runs, corrupted=()):
    return {figure.name: figure for figure in remedies.draw({"test": runs, "corrupted": corrupted})}


def test_each_idea_is_told_where_it_helped_and_where_it_hurt():
    found = figures(model("mine", 700, low=700), model("baseline", 800), model("apr", 805))
    mine, apr = found["summary-1"], found["summary-2"]
    assert mine.numbers["change"].tolist() == pytest.approx([-0.1, 0, 0.2])
    assert mine.numbers["effect"].tolist() == ["hurt", "unclear", "helped"]
    headline = Finding(mine.finding, "", "").headline
    assert headline == '"mine" helped through lp30, but hurt on clean images.'
    assert "on clean images (-10.0 [" in mine.finding
    assert "through lp30 (+20.0 [" in mine.finding
    assert apr.finding.startswith('"apr" neither clearly helped nor clearly hurt.')
    assert "all 6 comparisons" in found["gains"].finding


def test_a_gain_that_is_clear_alone_is_unclear_among_many_comparisons():
    counts = {"baseline": 800, "mine": 808, "second": 800, "third": 800}
    runs = [model(name, count, spread=(0, 0)) for name, count in counts.items()]
    assert figures(*runs[:2])["summary-1"].numbers["effect"].iloc[0] == "helped"
    clean = figures(*runs)["summary-1"].numbers.iloc[0]
    assert (clean["change_low"] > 0, clean["effect"]) == (True, "unclear")


def test_one_seed_names_no_effect():
    found = figures(model("baseline", 500, spread=[0]), model("mine", 900, spread=[0]))["summary-1"]
    assert set(found.numbers["effect"]) == {"unclear"}
    assert "One seed cannot show" in found.finding
    assert "+40.0" in found.finding


@pytest.mark.slow
def test_ideas_that_do_nothing_are_seldom_said_to_help_or_hurt():
    rng = np.random.default_rng(0)

    def any_effect():
        # One kind of training varies far more than the others, which pooling must not hide.
        spreads = {"baseline": 10, "calm": 10, "noisy": 60}
        runs = [model(n, 700, spread=rng.normal(0, s, 3).astype(int)) for n, s in spreads.items()]
        return (figures(*runs)["gains"].numbers["effect"] != "unclear").any()

    assert np.mean([any_effect() for _ in range(40)]) <= 0.05


def test_what_was_not_compared_is_said():
    unattacked = seeds([run(rows(first(800, IMAGES)))] * 3, "masked")
    found = figures(model("baseline", 800, robust=0), unattacked, model("mine", 800, robust=0))
    assert "no comparison under attack in full" in found["summary-1"].finding
    assert "smaller attack.eps" in found["summary-2"].finding
    assert found["corruptions"].finding.startswith("Corruptions were left out.")
    assert list(figures(model("apr", 800), model("mine", 800))) == ["gains"]


def planned(*settings):
    Path("my.py").write_text("def Mix(strength=1): ...\ndef Loss(): ...")
    arguments = [from_argument(one) for one in ("study.seeds=4", *settings)]
    return {one.name: one for one in definition.load_study("remedies", [], arguments).runs}


def test_the_users_ideas_train_beside_the_baseline_and_each_model_is_tested():
    runs = planned("study.augment=apr,my.py:Mix:0.3", "study.objective=my.py:Loss")
    trained = {
        name: (config.train.augment or [], config.train.objective, config.seed)
        for name, one in runs.items()
        if one.command == "train" and (config := build(one.settings))
    }
    assert trained == {
        "baseline-seed4": ([], None, 4),
        "augment-apr-seed4": (["apr"], None, 4),
        "augment-my.py_Mix_0.3-seed4": (["my.py:Mix:0.3"], None, 4),
        "objective-my.py_Loss-seed4": ([], "my.py:Loss", 4),
    }
    tested = {one.item: one.model for one in runs.values() if one.group == "test"}
    assert list(tested) == ["baseline", "apr", "my.py:Mix:0.3", "my.py:Loss"]
    assert list(tested.values()) == list(trained)


def test_without_the_extra_only_the_studys_own_corruptions_are_left_out(monkeypatch):
    def groups(*settings):
        return {one.group for one in planned("study.augment=none", *settings).values()}

    monkeypatch.setattr(definition, "find_spec", lambda module: module)
    assert groups() == {"baseline", "test", "corrupted"}
    assert groups("study.corruptions=none") == {"baseline", "test"}
    monkeypatch.setattr(definition, "find_spec", lambda module: None)
    assert groups() == {"baseline", "test"}
    assert "corrupted" in groups("study.corruptions=gaussian_noise")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.augment=apr", r"Give study\.augment"),
        ("train.objective=paired", r"Give study\.objective"),
        ("eval.corruptions=all", r"Give study\.corruptions"),
        ("study.augment=aprr", 'Did you mean "apr"'),
        ("study.augment=missing.py:Mix", "no file missing.py"),
        ("study.bands=", "is empty"),
    ],
)
def test_a_mistake_is_refused_before_any_training(setting, message):
    with pytest.raises(InputError, match=message):
        planned(setting)
