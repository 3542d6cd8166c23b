"""`make test-lowest` runs these in an environment of its own, which also has Hydra."""

import sys
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement

from tests import tiny
from tests.test_docs import DOCS, blocks

pytestmark = pytest.mark.lowest


def test_the_environment_has_the_lowest_versions_and_hydra():
    lines = tiny.succeed(".ci/lowest.py", command=[sys.executable], cwd=tiny.CHECKOUT).stdout
    for pinned in map(Requirement, lines.split()):
        assert version(pinned.name) in pinned.specifier
    tiny.succeed("-c", "import hydra", command=[sys.executable])


def test_the_demo_trains_and_is_evaluated_compared_and_exported():
    tiny.succeed("train", "band=lp65", "data.size=80", "wandb.mode=offline", "out=runs/demo")
    assert pd.read_csv("runs/demo/results.csv").query("band == 'lp65'")["top1"].max() > 0.9
    attacks = "attack.method=thorough,min_norm", "attack.limit=2", "attack.bands=lp30"
    tiny.succeed("eval", "model.checkpoint=runs/demo", "eval.limit=30", *attacks, "out=runs/eval")
    tiny.succeed("compare", "runs", "--out=compared")
    assert r"\toprule" in Path("compared/export/comparison.tex").read_text()


@pytest.mark.parametrize("page", ["notebook", "lightning", "inside", "data", "reports"])
def test_the_manuals_examples_hold(page):
    exec("\n".join(blocks(DOCS / f"{page}.md", "python")), {"__name__": "example"})
