import re
from pathlib import Path

import pandas as pd
import pytest

from lightning_freq import load_config, train
from lightning_freq.tracking.dashboard import build_workspace
from lightning_freq.tracking.tracker import Tracker, WandbConfig
from tests import tiny
from tests.tracking.wandb_file import read_history


def history(folder):
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    return read_history(file)


def test_the_offline_file_holds_the_numbers_of_the_run_folder(trained):
    logged = {(row["step"], k): v for row in history(trained) for k, v in row.items()}
    for row in pd.read_csv(trained / "metrics.csv").itertuples():
        assert logged[row.step, row.metric] == pytest.approx(row.value)
    records = pd.read_parquet(trained / "records.parquet")
    for (epoch, band, target), group in records.groupby(["epoch", "band", "attack_band"]):
        key = f"attack/fpgd/{target}" if target else f"band/{band}"
        assert logged[6 * (epoch + 1), key] == pytest.approx(
            (group["label"] == group["prediction"]).mean()
        )


@pytest.mark.slow
def test_each_dashboard_panel_names_keys_that_a_run_logs(stripes, tmp_path):
    train(
        load_config(
            *tiny.settings(stripes, "run"),
            "train.epochs=1",
            "eval.bands=null",
            "attack.method=fpgd,min_norm",
            "attack.limit=2",
            "wandb.mode=offline",
        )
    )
    keys = {key.partition(".")[0] for row in history(tmp_path / "run") for key in row}
    named = []
    for section in build_workspace("team", "project").sections:
        for panel in section.panels:
            for field in ("x", "y", "metrics", "media_keys"):
                value = getattr(panel, field, None) or []
                named += value if isinstance(value, list) else [value]
            if query := getattr(panel, "query", None):
                named.append(query["summaryTable"]["tableKey"])
            if pattern := getattr(panel, "metric_regex", None):
                assert any(re.search(pattern, key) for key in keys), pattern
    assert len(named) > 15
    assert {getattr(name, "name", name) for name in named} <= keys


def test_without_a_login_it_logs_offline_and_says_how_to_sync(monkeypatch, caplog):
    monkeypatch.delenv("WANDB_MODE")
    caplog.set_level("INFO", "lightning_freq")
    tracker = Tracker(WandbConfig(), Path("run"))
    tracker.start("abc", "train", {}, tags=[])
    tracker.finish()
    assert "wandb sync run/wandb/offline-run-" in caplog.text


def test_a_failure_of_wandb_does_not_end_the_run(stripes, monkeypatch, caplog):
    Path("wandb.py").write_text("1 / 0")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    config = load_config(*tiny.settings(stripes, "run"), "train.epochs=1", "wandb.mode=offline")
    assert train(config)["epoch"].max() == 0
    assert caplog.text.count("W&B failed") == 1
