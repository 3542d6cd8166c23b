"""Each study finds the bands that are planted in the demo's images."""

import os
from pathlib import Path

import pytest

from lightning_freq.studies.report import study_page
from tests import tiny
from tests.report.browser import opened

pytestmark = pytest.mark.studies


def on_the_demo(name, *settings):
    tiny.succeed("study", name, "out=out", *settings, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    with opened(Path("out/report.html")) as page:
        assert "synthetic" in page.locator(".warning").first.inner_text()
    return {figure.name: figure.table for figure in study_page(Path("out")).figures}


def test_retraining_finds_the_planted_bands():
    table = on_the_demo("band-retraining")["retraining"]
    top1 = table[table["model"] == "retrained"].set_index("band")["top1"]
    assert top1.pop("bp45-60") < 0.27
    assert top1.min() > 0.8


def test_the_sweep_finds_the_planted_bands():
    top1 = on_the_demo("band-sweep")["radius"].set_index("band")["top1"]
    assert max(top1["lp10"], top1["hp30"]) < 0.27
    assert min(top1["lp30"], top1["hp10"]) > 0.8


def test_attacks_hurt_most_in_the_planted_bands():
    table = on_the_demo("band-attacks")["attack-bands"]
    top1 = table[table["attack"] == "strict"].set_index("attack_band")["top1"]
    assert max(top1["bp15-30"], top1["bp75-90"]) < top1["bp0-15"]


def test_every_kind_of_training_finds_the_planted_band():
    top1 = on_the_demo("robust-training")["bands"].set_index(["run", "band"])["top1"]
    assert top1[:, "lp30"].min() > 0.6
    assert top1[:, "hp30"].max() < 0.3


def test_the_demos_channel_is_at_its_cue():
    assert 14 < float(on_the_demo("critical-band")["summary"]["centre [95%]"][0].split()[0]) < 32


IDEAS = """
from torchvision.transforms.functional import gaussian_blur

def Nothing():
    return lambda pixels, labels: (pixels, labels)

def Blur():
    return lambda pixels, labels: (gaussian_blur(pixels, 9, 1.5), labels)
"""


def test_an_idea_that_erases_the_cue_hurts_and_one_that_does_nothing_changes_nothing():
    Path("my.py").write_text(IDEAS)
    ideas = "study.augment=my.py:Blur,my.py:Nothing"
    tables = on_the_demo("remedies", ideas)
    blur, nothing = (tables[f"summary-{place}"].set_index("measure") for place in (1, 2))
    assert blur.loc["on clean images", "effect"] == "hurt"
    assert "on corrupted images" in nothing.index
    assert "corruptions-gain" in tables
    assert nothing["idea − baseline [95%]"].str.startswith("+0.0 ").all()
