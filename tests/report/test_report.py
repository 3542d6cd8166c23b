import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_freq import InputError, evaluate, load_config
from lightning_freq.report.charts import specification
from lightning_freq.report.sections.attacks import budget_curves
from lightning_freq.studies.report import redraw
from tests.report.browser import opened
from tests.results.made_up import first, rows, run


def test_a_runs_report_shows_its_numbers_on_hover(trained):
    results = pd.read_csv(trained / "results.csv")
    with opened(trained / "report.html") as page:
        assert page.locator(".chart svg").count() == 6
        page.locator("#radius .role-mark.mark-symbol path").first.hover(force=True)
        tooltip = page.locator("#vg-tooltip-element").inner_text()
    assert "lp2" in tooltip
    assert f"{results['top1'][0]:.1%}" in tooltip


def test_a_table_of_1000_classes_sorts_by_number_and_names_stay_text():
    names = ["</script><img src=x onerror=alert(1)>", *(f"class {i}" for i in range(1, 1000))]
    right = np.random.default_rng(0).random(5000) < 0.6
    parts = [rows(right, band, classes=1000) for band in ("full", "lp10", "lp30")]
    run(*parts, classes=names, model=names[0]).records.write(Path("run/records.parquet"))
    with opened(redraw(Path("run"))) as page:
        assert page.locator("#classes td").nth(1).inner_text() == names[0]
        page.locator("#classes th", has_text="lp30").click()
        cells = page.locator("#classes td:last-child").all_inner_texts()
    shown = [int(cell.split()[0]) for cell in cells]
    assert shown == sorted(20 * right.reshape(5, 1000).sum(0))


def test_the_budget_curve_does_not_fall_between_measured_budgets():
    attacked = rows(first(50), attack="strict", attack_band="lp10", fooled_step=2)
    (figure,) = budget_curves([run(rows(first(200)), attacked)])
    marks = [layer["mark"] for layer in specification(figure.chart)["spec"]["layer"]]
    assert {mark["interpolate"] for mark in marks if mark["type"] != "point"} == {"step-after"}


@pytest.mark.slow
def test_a_folder_of_runs_is_drawn_and_exported_without_a_model(trained):
    shutil.copytree(trained, "runs/first", ignore=shutil.ignore_patterns("checkpoints", "wandb"))
    attacks = ("attack.method=fpgd,strict", "attack.steps=2", "attack.placement=filter_last")
    settings = (f"model.checkpoint={trained}", "eval.bands=lp4,hp4", "eval.heatmap_stride=8")
    evaluate(load_config(*settings, *attacks, "out=runs/second"))
    with opened(Path("runs/second/report.html")) as page:
        assert "*" in page.locator("#attack-matrix svg").text_content()
    with opened(redraw(Path("runs"), export=True)) as page:
        assert page.locator("#heat-map .role-mark path").count() == 25
    export = Path("runs/export")
    assert (export / "radius.pdf").read_bytes().startswith(b"%PDF")
    assert "cycles per image" in (export / "radius.svg").read_text()
    assert r"\toprule" in (export / "bands.tex").read_text()
    assert set(pd.read_csv(export / "radius.csv")["run"]) == {"first", "second"}


def test_a_folder_without_runs_is_refused():
    with pytest.raises(InputError, match="holds no run"):
        redraw(Path())
