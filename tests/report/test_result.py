import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

from lightning_freq import InputError, load_run
from lightning_freq.report.report import result_page
from lightning_freq.report.result import Result
from lightning_freq.report.sections.attacks import attack_table
from lightning_freq.studies.report import redraw
from tests.results.made_up import first, rows, run

FORMAT_1 = Path(__file__).parents[1] / "runs/format-1"


def small(right=150):
    attacked = rows(first(40), "full", "fpgd", "full", fooled_step=np.where(first(40), -1, 1))
    return run(rows(first(right)), rows(first(90), "lp4"), rows(first(120), "lp8"), attacked)


def test_a_saved_result_opens_with_the_same_tables_and_picture():
    found = Result(small().records, Image.new("RGB", (8, 8), "red"))
    opened = load_run(found.save("deep/saved"))
    for table in ("results", "classes", "budgets"):
        pd.testing.assert_frame_equal(getattr(opened, table), getattr(found, table))
    assert opened.picture.getpixel((0, 0)) == (255, 0, 0)
    assert list(pd.read_csv("deep/saved/results.csv")) == list(found.results)
    assert "not finished" not in redraw(Path("deep")).read_text()


@pytest.mark.parametrize("name", ["report.html", "results.csv", "metrics.csv", "config.yaml"])
def test_saving_loses_no_file_of_the_users(name):
    Path(name).write_text("mine")
    assert load_run(small().save(".")).results["correct"][0] == 150
    assert b"mine" in [path.read_bytes() for path in Path().rglob("*") if path.is_file()]


def test_saving_twice_is_harmless_and_another_result_is_refused():
    small().save("saved")
    small().save("saved")
    with pytest.raises(InputError, match="replaces nothing"):
        small(right=151).save("saved")
    assert load_run("saved").results["correct"][0] == 150


def test_a_folder_without_records_is_refused_with_a_run_inside_it():
    small().records.write(Path("runs/one/records.parquet"))
    with pytest.raises(InputError, match="such as runs/one"):
        load_run("runs")


def test_an_open_result_does_not_change_when_its_run_goes_on():
    small().records.write(Path("run/records.parquet"))
    found = load_run("run")
    small(right=10).records.write(Path("run/records.parquet"))
    assert found.results["correct"][0] == 150


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_stored_run_gives_its_released_tables(number):
    stored = FORMAT_1.with_name(f"format-{number}")
    found = load_run(stored)
    found.save("again")
    for name in ("results.csv", "classes.csv", "budgets.csv"):
        released, now = pd.read_csv(stored / name), pd.read_csv(Path("again", name))
        tables = now[released.columns], released
        keys = ["band", "attack", "attack_band"]
        ours, theirs = (t.sort_values(keys, kind="stable", ignore_index=True) for t in tables)
        pd.testing.assert_frame_equal(ours, theirs)


def test_a_field_from_a_later_release_is_ignored():
    table = pq.read_table(shutil.copy(FORMAT_1 / "records.parquet", "."))
    info = json.loads(table.schema.metadata[b"lightning_freq"]) | {"novel": 1}
    metadata = {b"lightning_freq": json.dumps(info)}
    pq.write_table(table.replace_schema_metadata(metadata), "records.parquet")
    assert load_run(".").info.band == "lp10"


def test_a_result_shows_in_a_notebook_and_its_charts_save():
    found = small()
    shown = found._repr_html_()
    assert "75.0 [" in shown
    assert "image/svg+xml" in shown
    assert "<script" not in shown
    assert "75.0 [" in repr(found)
    assert found.charts["radius"].save("figure.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(InputError, match=r"\.pdf"):
        found.charts["radius"].save("figure.docx")


def test_the_worst_case_joins_step_counts_and_never_norms_or_budgets():
    def attack(right, name, **more):
        return rows(right, "full", name, "full", **more)

    found = run(
        rows([1] * 4),
        attack([1, 1, 1, 0], "fpgd", steps=10),
        attack([1, 1, 0, 1], "apgd", steps=100),
        attack([0, 0, 0, 0], "apgd", norm="l2"),
        attack([0, 0, 0, 0], "apgd", eps=2 / 255),
        bounded=["fpgd", "apgd"],
    )
    worst = found.results[found.results["attack"] == "worst_case"]
    assert worst[["norm", "eps", "top1"]].to_numpy().tolist() == [["linf", 1 / 255, 0.5]]
    assert found.strongest["attack"].tolist() == ["apgd", "worst_case", "apgd"]
    shown = attack_table(found.strongest)[["norm", "ε"]].to_numpy().tolist()
    assert shown == [["L2", "0.00392"], ["L∞", "1/255"], ["L∞", "2/255"]]


def test_the_worst_case_covers_only_images_that_every_attack_saw():
    parts = rows([1, 1, 1, 1], "full", "fpgd", "full"), rows([0, 1], "full", "apgd", "full")
    worst = run(*parts, bounded=["fpgd", "apgd"]).results.set_index("attack").loc["worst_case"]
    assert (worst["images"], worst["top1"]) == (2, 0.5)


def test_a_family_that_reporting_never_heard_of_gets_a_table_a_chart_and_metrics():
    blur = {"attack": "blur", "family": "blur", "eps": 0.0, "steps": 0, "norm": ""}
    blurred = [rows(first(n), variant=v, **blur) for n, v in ((100, "1"), (50, "2"))]
    found = run(rows(first(200)), *blurred)
    figures = {figure.name: figure for figure in result_page(found).figures}
    assert [cell[:5] for cell in figures["blur-table"].table["change"]] == ["-50.0", "-75.0"]
    assert found.charts["blur-chart"].table["top1"].tolist() == [0.5, 0.25]
    assert "attacks" not in figures
    metrics = found.metrics()
    assert (metrics["blur/1"], metrics["blur/2"]) == (0.5, 0.25)


@pytest.mark.parametrize("classes", [2, 10])
def test_a_class_that_is_the_answer_to_everything_is_flagged(classes):
    collapsed = rows(np.arange(200) % classes == 1, "lp2", classes=classes, prediction=1)
    table = run(rows(first(150), classes=classes), collapsed).classes
    (flagged,) = table[table["collapsed"]].to_dict("records")
    columns = ("band", "label", "top1", "precision", "false_positive_rate")
    assert [flagged[name] for name in columns] == ["lp2", 1, 1, 1 / classes, 1]


def test_guessing_among_1000_small_classes_flags_none():
    guesses = np.random.default_rng(0).integers(1000, size=2000)
    right = guesses == np.arange(2000) % 1000
    assert not run(rows(right, classes=1000, prediction=guesses)).classes["collapsed"].any()
