from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats

from lightning_freq import analyze
from lightning_freq.report.tables import to_latex
from lightning_freq.results.aggregate import budget_curve
from lightning_freq.results.statistics import paired, proportion
from lightning_freq.store.tables import write_csv
from tests.results.made_up import first, rows, run


@pytest.mark.parametrize("right", [0, 1, 37, 50])
def test_an_accuracys_interval_is_scipys_exact_one(right):
    expected = stats.binomtest(right, 50).proportion_ci()
    assert proportion(pd.Series(first(right, 50))) == pytest.approx((right / 50, *expected))


def test_a_paired_comparison_matches_images_by_id_and_is_mcnemars_test():
    before = pd.Series([True] * 10 + [False] * 2 + [True] * 8)
    after = pd.Series([False] * 10 + [True] * 2 + [True] * 8 + [False] * 5)
    pair = paired(before, after[::-1])
    assert (pair.images, pair.change.value) == (20, -0.4)
    assert pair.p_value == pytest.approx(2 * (1 + 12 + 66) / 2**12)


def test_the_paired_interval_covers_the_truth_95_times_in_100():
    generator, covered = np.random.default_rng(0), []
    for _ in range(400):
        cells = pd.Series(generator.choice(4, size=80, p=[0.2, 0.15, 0.05, 0.6]))
        change = paired(cells >= 2, cells % 2 == 1).change
        covered.append(change.low <= 0.1 <= change.high)
    assert 0.925 < np.mean(covered) < 0.98


def test_an_attack_on_a_subset_is_compared_with_the_same_clean_images():
    results = run(rows(first(50)), rows(first(10, 40), attack="fpgd", attack_band="lp5")).results
    assert results["top1"].tolist() == [0.25, 0.25]
    assert results.iloc[1][["reference_top1", "change"]].tolist() == [1, -0.75]


def test_the_worst_case_is_taken_for_each_image_over_the_attacks_that_respect_eps():
    attacks = {"fpgd": [1, 1, 0, 1], "apgd": [1, 0, 1, 1], "fpgd_l": [0, 0, 0, 0]}
    parts = [rows(right, "full", name, "lp5") for name, right in attacks.items()]
    results = run(rows([1] * 4), *parts, bounded=["apgd", "fpgd"]).results.set_index("attack")
    assert results.loc["worst_case", "top1"] == 0.5


def test_a_filter_that_removes_the_attack_band_is_marked():
    parts = [rows([1], "lp30", "fpgd", band, placement="filter_last") for band in ("hp29", "hp30")]
    assert run(*parts).results["note"].tolist() == ["", "unchanged by construction"]


def test_the_budget_curve_counts_the_images_not_yet_fooled():
    attacked = rows([0, 0, 0, 1], "full", "fpgd", "full", fooled_step=[0, 1, 2, -1])
    curve = budget_curve(run(attacked, curves=["fpgd"]).records)
    assert (255 * curve["budget"]).tolist() == [0, 0.5, 1]
    assert curve["top1"].tolist() == [0.75, 0.5, 0.25]


def test_class_names_stay_text_in_a_spreadsheet_and_in_latex():
    table = run(rows([1, 0], classes=2), classes=["=1+1", "a_b & 5%"]).classes
    write_csv(table.assign(change=-0.5), Path("classes.csv"))
    stored = pd.read_csv("classes.csv")
    assert stored[["class", "top1", "change"]].to_numpy().tolist() == [
        ["'=1+1", 1, -0.5],
        ["a_b & 5%", 0, -0.5],
    ]
    assert r"a\_b \& 5\% & 1 \\" in to_latex(table[["class", "images"]])


def test_a_worst_case_costs_the_passes_of_all_its_attacks():
    cheap = rows([1, 0], "full", "fpgd", "full", passes=[20, 4])
    dear = rows([0, 1], "full", "apgd", "full", passes=[50, 200])
    assert run(cheap, dear, bounded=["apgd", "fpgd"]).strongest["passes"].item() == 137


def test_data_with_some_of_the_classes_gets_a_second_top_1_among_them():
    class Neighbours(torch.nn.Module):
        """Right on red. On green it likes blue best, which is not in the data, and green next."""

        def forward(self, pixels):
            red, green, _ = pixels.mean((2, 3)).T
            return torch.stack([red, green, 2 * green], 1)

    for colour in ("red", "green"):
        Path("data", colour).mkdir(parents=True)
        for i in range(10):
            Image.new("RGB", (8, 8), colour).save(f"data/{colour}/{i}.png")
    settings = {"normalisation": "none", "classes": ["red", "green", "blue"], "workers": 0}
    found = analyze(Neighbours(), "data", "full", **settings)
    columns = ["top1", "top1_subset", "top1_subset_low", "top1_subset_high"]
    expected = [0.5, 1, *stats.binomtest(20, 20).proportion_ci()]
    assert found.clean[columns].iloc[0].tolist() == pytest.approx(expected)
    assert found.metrics()["val/top1_subset"] == 1
    assert "subset top-1" in repr(found)
    assert "top1_subset" not in run(rows([1, 0])).results


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("training_images_left_out", "trained on them: 64"),
        ("training_images_kept", "trained on 64 of these images"),
        ("chose_checkpoint", "chosen as best.ckpt by 64"),
    ],
)
def test_images_that_took_part_in_training_are_counted_everywhere(name, said, capsys):
    found = run(rows(first(150)), **{name: 64})
    assert found.results[name].item() == 64
    found.print_tables()
    assert said in capsys.readouterr().out
    assert said in found._repr_html_()


def test_a_perturbations_settings_are_in_the_order_of_their_numbers():
    variants = ["-1", "0.5", "2:3", "2:10", "16", "strong"]
    parts = [rows(first(100), attack="own", family="own", variant=one) for one in variants[::-1]]
    assert run(rows(first(100)), *parts).of_family("own")["variant"].tolist() == variants
