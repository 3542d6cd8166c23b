import json
from pathlib import Path

import pandas as pd
import pytest

from lightning_freq import InputError, ResultWarning
from lightning_freq.cli import main
from lightning_freq.commands.compare import print_comparison
from lightning_freq.report.report import folder_page, side_by_side
from lightning_freq.store.files import FORMAT_VERSION
from lightning_freq.store.identity import MEASURED, write_images
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.studies.report import redraw
from tests.results.made_up import first, rows, run


def store(name, right, *, seed=0, evaluates=None, **settings):
    """A finished training, or an evaluation of the training in the folder `evaluates`."""
    folder = Path("runs", name)
    run(rows(right)).records.write(folder / "records.parquet")
    identity = {"command": "eval" if evaluates else "train", "seed": seed, "train.limit": None}
    manifest = {
        "format_version": FORMAT_VERSION,
        "finished": True,
        "identity": identity | settings,
        "content": {},
        "launches": [{"measuring": {}, "callbacks": []}],
        "training": evaluates and RunFolder(evaluates).replicate,
    }
    (folder / "run.json").write_text(json.dumps(manifest))
    return folder


def test_a_folder_pools_only_runs_that_differ_in_their_seed():
    for seed, count in enumerate([100, 110, 120]):
        trained = store(f"a-seed{seed}", first(count), seed=seed)
        store(f"b-seed{seed}", first(count - 50), evaluates=trained)
    store("longer", first(190), seed=3, train={"epochs": 2})
    page = folder_page(Path("runs"))
    table = next(figure for figure in page.figures if figure.name == "bands").numbers
    assert dict(zip(table["run"], table["top1"], strict=True)) == pytest.approx(
        {"a": 0.55, "b": 0.3, "longer": 0.95}
    )
    assert '3 seeds. With one seed, those of "longer"' in page.facts["Intervals"]


def test_compare_pairs_any_number_of_runs_on_their_common_images(capsys):
    store("a", first(100))
    store("b", first(90, 120))
    store("c", first(101))
    assert main(["compare", "runs", "--out", "compared"]) == 0
    assert "b is below a, at 75.0% against 83.3%" in capsys.readouterr().out
    table = pd.read_csv("compared/export/comparison.csv").set_index("run")
    assert table["images"].to_dict() == {"b": 120, "c": 200}
    assert table["change"].tolist() == pytest.approx([-10 / 120, 1 / 200])
    assert table.loc["b", "p_holm"] == pytest.approx(2 * 2 / 2**10)
    assert table.loc["b", "change_high"] < 0 < table.loc["c", "change_high"]
    assert "-8.3 {[}" in Path("compared/export/comparison.tex").read_text()
    for path in Path("compared/export").glob("*.csv"):
        assert "[" not in path.read_text()


def test_two_seeds_can_still_be_compared_with_each_other(capsys):
    print_comparison(store("one", first(100)), store("two", first(150), seed=1))
    assert "+25.0 [" in capsys.readouterr().out


def test_compare_names_the_run_that_shares_no_image():
    ours, same = store("a", first(100)), store("b", first(100))
    run(rows([1, 1], image=["x", "y"])).records.write(Path("other/records.parquet"))
    with pytest.warns(ResultWarning, match="other shares no image"):
        print_comparison(ours, same, Path("other"))
    with pytest.raises(InputError, match="shares no image"):
        print_comparison(ours, Path("other"))
    with pytest.raises(InputError, match="only one run"):
        print_comparison(ours)


@pytest.mark.parametrize("name", ["report.html", "export/bands.csv"])
def test_a_report_replaces_its_own_files_and_moves_the_users_aside(name):
    store("a", first(100))
    mine = Path("runs", name)
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    for _ in range(2):
        redraw(Path("runs"), export=True)
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert [path.read_bytes() for path in files].count(b"mine") == 1
    assert mine.read_bytes() != b"mine"


def model(name, right, **info):
    attacks = [rows(first(50), "full", "fpgd", band) for band in ("full", "lp8")]
    in_l2 = rows(first(50), "full", "fpgd", "full", norm="l2")
    return run(rows(first(right)), rows(first(90), "lp8"), *attacks, in_l2, name=name, **info)


@pytest.mark.parametrize(
    ("info", "conditions", "said"),
    [
        ({"pixels": {"resizing": "bilinear, crop 0.875"}}, 5, ""),
        ({}, 5, ""),
        ({"pixels": {"resizing": "bicubic, crop 0.875"}}, 5, "against bicubic"),
        ({"pixels": {"resizing": "bilinear, crop 0.95"}}, 2, "such conditions are not paired"),
        ({"size": (288, 288)}, 2, "224×224 against 288×288"),
    ],
)
def test_runs_on_other_pixels_are_paired_by_image_where_a_condition_means_the_same(
    info, conditions, said
):
    ours = model("a", 150, pixels={"resizing": "bilinear, crop 0.875"})
    figures, findings = side_by_side([ours, model("b", 180, **info)])
    figure = next(figure for figure in figures if figure.name == "comparison")
    assert len(figure.numbers) == conditions
    assert figure.numbers.loc[0, ["band", "change"]].tolist() == ["full", 0.15]
    assert set(figure.numbers["same_pixels"]) == {not said}
    text = " ".join(finding.text for finding in findings)
    assert said in text
    assert ("same pixels" in text) == ("pixels" in figure.table) == bool(said)


def test_files_of_one_name_and_other_content_are_not_the_same_pixels(capsys):
    for name, checksum in (("a", 1), ("b", 2)):
        model(name, 150).records.write(Path(name, "records.parquet"))
        images = pd.DataFrame({"image": ["000000"], "role": MEASURED, "checksum": checksum})
        write_images(images, Path(name, "images.parquet"))
    print_comparison(Path("a"), Path("b"))
    assert "other content" in capsys.readouterr().out


def test_runs_that_give_the_same_ids_other_class_names_are_not_paired():
    model("a", 150).records.write(Path("runs/a/records.parquet"))
    model("b", 180, classes=list("abcdefghij")).records.write(Path("runs/b/records.parquet"))
    with pytest.raises(InputError, match='calls image "000000" class "a" and not "class 0"'):
        print_comparison(Path("runs"))
    page = folder_page(Path("runs"))
    assert "comparison" not in {figure.name for figure in page.figures}
    assert "b is not on the same data as a" in page.warnings[0]


def test_a_run_without_class_names_is_matched_by_its_labels(capsys):
    model("a", 150).records.write(Path("runs/a/records.parquet"))
    model("b", 180, classes=()).records.write(Path("runs/b/records.parquet"))
    print_comparison(Path("runs"))
    assert "b is above a" in capsys.readouterr().out
