import os
import sys
from pathlib import Path

import pytest

from tests import tiny


@pytest.mark.slow
def test_the_wheel_holds_its_presets_studies_and_page_template():
    pip = [sys.executable, "-m", "pip"]
    tiny.succeed("install", "--no-deps", "--target=site", tiny.CHECKOUT, command=pip)
    outside = {"env": os.environ | {"PYTHONPATH": str(Path("site").resolve())}}
    where = "import lightning_freq; print(lightning_freq.__file__)"
    assert str(Path.cwd()) in tiny.succeed("-c", where, command=[sys.executable], **outside).stdout
    assert "train-lp65" in tiny.succeed("study", "band-retraining", "--list", **outside).stdout
    short = ("train.epochs=1", "train.limit=64", "eval.limit=6")
    tiny.succeed("train", "band=lp65", *short, **outside)
    assert "Accuracy under attack" in next(Path("runs").glob("*/report.html")).read_text()
