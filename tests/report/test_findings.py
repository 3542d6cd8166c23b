import numpy as np
import pyarrow as pa
import pytest

from lightning_freq import load_config
from lightning_freq.report.report import result_page, side_by_side
from lightning_freq.report.result import Result
from lightning_freq.results.run import pooled
from lightning_freq.store.records import Records
from tests.results.made_up import first, rows, run


def said(*parts, **info):
    return " ".join(run(*parts, **info).findings())


def attack(count, attack_band, band="full", name="fpgd", **more):
    return rows(first(count), band, name, attack_band, **more)


def test_a_model_that_only_guesses_gets_no_finding_about_bands_or_attacks():
    parts = rows(first(20), "lp8"), attack(0, "full")
    assert "not clearly better" in said(rows(first(24)), *parts)
    assert "breaks" not in said(rows(first(24)), *parts)
    assert "not clearly better" not in said(rows(first(100)), *parts)


def test_the_needed_frequencies_are_the_fewest_whose_loss_hurts():
    counts = {"lp4": 30, "lp8": 120, "lp16": 178, "hp2": 177, "hp4": 60, "hp8": 20}
    text = said(rows(first(180)), *(rows(first(n), band) for band, n in counts.items()))
    assert "from radius 8 up (lp8) it falls from 90.0% to 60.0%" in text
    assert "below radius 4 (hp4) it falls from 90.0% to 30.0%" in text
    assert "lp16 alone is nearly enough" in text


def test_a_band_is_not_called_enough_for_want_of_images():
    assert "enough" not in said(rows(first(18, 20)), rows(first(18, 20), "lp8"))


def test_a_smooth_mask_is_never_called_enough():
    assert "enough" not in said(rows(first(180)), rows(first(180), "lp8_gauss"))


def test_a_retrained_model_is_not_said_to_need_what_it_never_saw():
    text = said(rows(first(180), "lp8"), rows(first(20), "lp4"), band="lp8")
    assert "needs" not in text
    assert "largest fall is through lp4" in text


def test_an_attack_breaks_the_model_only_beyond_chance():
    assert "from 90.0% to 25.0%" in said(rows(first(180)), attack(50, "full"))
    filtered = rows(first(180)), rows(first(100), "lp8"), attack(50, "full", "lp8")
    assert "through lp8 falls from 50.0% to 25.0%" in said(*filtered)
    assert "breaks" not in said(rows(first(180)), attack(177, "full"))


@pytest.mark.parametrize(
    ("inside", "outside", "leak", "present", "absent"),
    [
        (50, 179, 0.2, "inside does more harm", "outer attack"),
        (100, 50, 0.2, "20% of the outer attack's energy leaks", "never saw"),
        (100, 50, 0.0, "never saw in training can still fool", "leaks"),
        (50, 52, 0.2, "cannot tell which", "does more harm. The one"),
    ],
)
def test_attacks_inside_and_outside_the_training_band(inside, outside, leak, present, absent):
    attacks = attack(inside, "lp8", "lp8"), attack(outside, "hp8", "lp8", leak=leak, l2=1.0)
    text = said(rows(first(180), "lp8"), *attacks, band="lp8")
    assert present in text
    assert absent not in text


def test_one_attack_band_is_worse_than_another_only_beyond_chance():
    clean, low = rows(first(180)), attack(100, "lp8")
    assert "more harm in hp8" in said(clean, low, attack(40, "hp8"))
    assert "more harm" not in said(clean, low, attack(97, "hp8"))


def test_a_collapse_is_named_unless_the_model_does_that_anyway():
    def answers_3(band):
        return rows(np.arange(200) % 10 == 3, band, prediction=3)

    assert 'answers "class 3" for 100%' in said(rows(first(180)), answers_3("lp2"))
    often = rows(first(60), prediction=np.where(first(60), np.arange(200) % 10, 3))
    assert "answers" not in said(often, often.assign(band="lp2"))


@pytest.mark.slow
def test_bands_that_differ_only_by_chance_are_seldom_said_to_matter():
    generator, bands = np.random.default_rng(0), ["full", *(f"lp{r}" for r in range(2, 12))]
    texts = [said(*(rows(generator.random(200) < 0.7, b) for b in bands)) for _ in range(40)]
    assert sum("needs" in text for text in texts) <= 3


def test_runs_differ_only_if_the_gap_is_beyond_both_images_and_seeds():
    def experiment(name, *counts):
        return pooled({seed: run(rows(first(n))) for seed, n in enumerate(counts)}, name)

    def compared(*counts):
        return side_by_side([experiment("a", 100, 101, 99), experiment("b", *counts)])[1][0].text

    assert "b is above a, at 75.0% against 50.0%" in compared(150, 152, 148)
    assert "no run can be told from a" in compared(190, 95, 165)


def test_the_largest_fall_is_named_also_where_seeds_agree_only_on_a_smaller_one():
    def seed(varying):
        bands = rows(first(180), "lp8"), rows(first(140), "lp6"), rows(first(varying), "lp4")
        return run(*bands, attack(140, "lp6", "lp8"), attack(varying, "lp4", "lp8"), band="lp8")

    text = " ".join(pooled({0: seed(10), 1: seed(70)}, "a").findings())
    assert "largest fall is through lp4, from 90.0% to 20.0%" in text
    assert "breaks under the fpgd attack in lp4" in text


def test_every_finding_links_to_a_figure_of_the_page():
    parts = rows(first(180)), rows(first(60), "lp4"), attack(50, "lp4"), attack(9, "hp4")
    page = result_page(run(*parts))
    linked = {finding.figure for finding in page.findings} - {""}
    assert {"bands", "attacks"} <= linked <= {figure.name for figure in page.figures}


def test_only_an_attack_that_thorough_has_not_repeated_is_called_an_upper_bound():
    clean, thorough = rows(first(180)), attack(40, "full", name="thorough")
    assert "upper bound" in said(clean, attack(50, "full"))
    assert "upper bound" in said(clean, attack(50, "lp8"), thorough)
    assert "upper bound" not in said(clean, attack(50, "full"), thorough)
    assert "upper bound" not in said(clean)


def test_a_model_with_a_filter_is_told_to_attack_through_it_before_publishing():
    def thorough(attack_band, **more):
        return attack(40, attack_band, "lp8", name="thorough", **more)

    clean, wanted = rows(first(180), "lp8"), "attack.placement=adaptive attack.bands=full"
    assert wanted in said(clean, attack(50, "lp8", "lp8"), band="lp8")
    assert wanted in said(clean, thorough("lp8"), thorough("hp8"), band="lp8")
    assert "publish" not in said(clean, thorough("full", placement="adaptive"), band="lp8")
    advice = said(clean, thorough("lp8"), band="lp8").rpartition("evaluate with ")[2]
    config = load_config(*advice.removesuffix(".").split())
    assert (config.attack.method, config.attack.placement) == (["thorough"], ["adaptive"])


def test_the_stages_say_how_many_each_fooled_and_at_what_cost():
    steps = [2, -1, 1, 0, 1]
    table = run(rows([0, 1, 0, 0, 0], "full", "thorough", "full", fooled_step=steps)).records.table
    table = table.append_column("stage", pa.array(["late", "", "early", "clean", "early"]))
    found = Result(Records(table.append_column("passes", pa.array([30, 60, 4, 0, 6]))))
    assert found.stages[["stage", "images", "top1_after", "mean_passes"]].to_numpy().tolist() == [
        *(["clean", 1, 0.8, 0], ["early", 2, 0.4, 5], ["late", 1, 0.2, 30], ["", 1, 0.2, 60])
    ]
    assert found.results["passes"].item() == 20
