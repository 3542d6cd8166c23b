import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats

from lightning_freq import InputError, ResultWarning
from lightning_freq.cli import main
from lightning_freq.commands.compare import print_comparison
from lightning_freq.report.page import Figure
from lightning_freq.report.report import folder_page
from lightning_freq.results.statistics import holm, paired, proportion
from lightning_freq.studies.summary import redraw
from tests.results.made_up import first, rows, run


def trainings(generator, difficulty, seeds, skill, spread):
    """Images × seeds. Over all images and seeds, the accuracy is Φ(skill / √(2 + spread²))."""
    luck = spread * generator.normal(size=seeds)
    noise = generator.normal(size=(len(difficulty), seeds))
    return pd.DataFrame(skill + luck - difficulty[:, None] + noise > 0).astype(float)


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "spread"), [(2, 0.3), (3, 0.0), (5, 0.3)])
def test_intervals_cover_the_mean_over_all_seeds_and_images(seeds, spread):
    generator, covered = np.random.default_rng(0), []
    truths = stats.norm.cdf(np.array([0.8, 1.0]) / np.sqrt(2 + spread**2))
    for _ in range(300):
        difficulty = generator.normal(size=400)
        worse, better = (trainings(generator, difficulty, seeds, s, spread) for s in (0.8, 1.0))
        level, change = proportion(worse), paired(worse, better).change
        one_seed = paired(worse[0] > 0, better[0] > 0).change
        gap = truths[1] - truths[0]
        pairs = (level, truths[0]), (change, gap), (one_seed, gap)
        covered.append([found.low <= truth <= found.high for found, truth in pairs])
    level, change, one_seed = np.mean(covered, axis=0)
    assert min(level, change) >= 0.94
    assert (one_seed < 0.7) == (spread > 0)


def test_where_images_are_plenty_the_seeds_decide_as_in_students_tests():
    def seeds(counts, start=0):
        return pd.DataFrame({start + i: first(100 * n, 10_000) for i, n in enumerate(counts)})

    before, after = [50, 60, 70], [62, 80, 75]
    pair, expected = paired(seeds(before), seeds(after)), stats.ttest_rel(after, before)
    assert pair.p_value == pytest.approx(expected.pvalue, rel=0.02)
    interval = np.array(expected.confidence_interval()) / 100
    assert pair.change[1:] == pytest.approx(interval, abs=0.002)
    # Other seeds are not paired, and so leave more doubt.
    assert paired(seeds(before), seeds(after, start=3)).change.low < pair.change.low - 0.1


def test_holms_adjustment():
    assert holm([0.04, 0.01, 0.03, 0.005]).tolist() == pytest.approx([0.06, 0.03, 0.06, 0.02])


def store(name, right, *, command="train", parts=(), **settings):
    folder = Path("runs", name)
    run(rows(right), *parts).records.write(folder / "records.parquet")
    manifest = {"format_version": 2, "finished": True, "identity": {"command": command}}
    (folder / "run.json").write_text(json.dumps(manifest))
    (folder / "config.yaml").write_text(yaml.safe_dump({"seed": 0, "out": name} | settings))
    return folder


def test_a_folder_pools_only_runs_that_differ_in_their_seed():
    for seed, count in enumerate([100, 110, 120]):
        trained = store(f"a-seed{seed}", first(count), seed=seed)
        store(
            f"b-seed{seed}", first(count - 50), command="eval", model={"checkpoint": str(trained)}
        )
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


def test_a_table_that_came_formatted_is_still_exported_as_numbers():
    table = pd.DataFrame(
        {"run": ["a [1]", "b"], "gap [95%]": ["-0.50 [-0.75, +0.25]", "cannot tell"]}
    )
    stored = pd.read_csv(Figure("gaps", "", "", table).save("gaps.csv"))
    assert stored.iloc[0].tolist()[:4] == ["a [1]", -0.5, -0.75, 0.25]
    assert stored["gap note"][1] == "cannot tell"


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
def test_a_report_replaces_its_own_files_and_never_the_users(name):
    store("a", first(100))
    mine = Path("runs", name)
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(InputError, match="not written by"):
        redraw(Path("runs"), export=True)
    assert mine.read_text() == "mine"
    mine.unlink()
    for _ in range(2):
        redraw(Path("runs"), export=True)
