import re

import numpy as np
import pytest

from lightning_freq import load_run
from lightning_freq.config import build
from lightning_freq.paper import attacks, claims, retraining, robustness, sweep
from lightning_freq.parsing import from_argument
from lightning_freq.report.page import Finding
from lightning_freq.results.statistics import Estimate
from lightning_freq.studies.definition import load_study
from tests import tiny
from tests.paper.made_up import blank, claim, covers, estimate, estimates, run, seeds
from tests.results.made_up import first, rows


def trained_on(band, right, *more, **info):
    return run(rows(right, band), *more, name=band, band=band, **info)


def claim_1(*runs, **groups):
    return claim(retraining.draw({"matrix": runs, **groups}), "1")


def test_a_rings_share_of_the_lead_stands_beside_its_top1_and_the_papers_figure():
    records = rows(first(100), "bp15-30", energy_kept=0.1, border_share=0.4)
    ring = run(records, name="bp15-30", band="bp15-30")
    figure = claim_1(trained_on("full", first(180)), ring)
    top1, share = estimate(figure, "paper's", statistic="top-1"), estimate(figure, "controlled")
    assert (top1["value"], top1["paper"]) == (0.5, "over 50")
    assert "border is 40%" in top1["note"]
    assert share["value"] == pytest.approx((0.5 - 0.1) / (0.9 - 0.1))
    assert 0.4 < share["value_low"] < 0.5 < share["value_high"] < 0.6
    assert "This is not the paper's data" in figure.caption
    assert "this has 10 at 224×224" in figure.caption


@pytest.mark.slow
def test_the_interval_of_the_share_covers_it():
    def covered(seed):
        full, ring = np.random.default_rng(seed).random((2, 300)) < [[0.6], [0.45]]
        figure = claim_1(trained_on("full", full), trained_on("bp15-30", ring))
        return covers(estimate(figure, "controlled"), 0.35 / 0.5)

    assert np.mean([covered(seed) for seed in range(100)]) >= 0.92


@pytest.mark.parametrize(
    ("side", "inside"), [(224, "bp105-120"), (32, "bp14-16"), (32, "ring3of3_disc")]
)
def test_a_ring_that_reaches_past_the_papers_is_no_part_of_claim_1(side, inside):
    runs = [trained_on(b, first(150), size=(side, side)) for b in ("full", inside, "ring3of3")]
    figure = claim_1(*runs)
    assert set(figure.numbers["run"]) == {inside}
    assert "ring3of3" in figure.caption.partition("Left out")[2]


def test_claim_1_shows_how_far_training_had_come_halfway():
    def training(band, counts):
        epochs = (rows(first(count), band, epoch=epoch) for epoch, count in enumerate(counts))
        return run(*epochs, name=band, band=band)

    runs = training("full", [150, 176, 180, 180]), training("bp15-30", [30, 50, 80, 100])
    note = estimate(claim_1(*runs, train=runs), "controlled")["note"]
    assert note == "50.0% against 90.0%. After epoch 2 of 4, 25.0% against 88.0%."


def test_a_standard_model_that_only_guesses_gives_no_share():
    figure = claim_1(trained_on("full", first(22)), trained_on("bp15-30", first(22)))
    assert np.isnan(estimate(figure, "controlled")["value"])


@pytest.mark.parametrize(("order", "images", "r"), [(1, 100, [1]), (-1, 100, [-1]), (1, 19, [])])
def test_the_class_correlation_needs_20_images_a_class(order, images, r):
    right = np.arange(images)[:, None] < images * np.linspace(0.3, 1, 10)
    runs = trained_on("full", right.flatten()), trained_on("bp15-30", right[:, ::order].flatten())
    found = estimates(claim_1(*runs), "paper's", statistic="correlation")
    assert found["value"].tolist() == pytest.approx(r, abs=0.01)


def test_low_bins_that_do_no_better_than_any_others_show_only_in_the_papers_statistic():
    counts = {"full": 180, "lp10": 20, "lp30": 140, "hp30": 20}
    counts |= {"lp30_random0": 130, "lp30_random1": 150}
    model = run(*(rows(first(count), band) for band, count in counts.items()))
    figure = claim(sweep.draw({"sweep": [model], "controls": [model]}), "2")
    assert estimate(figure, "paper's", case="lp30")["value"] == pytest.approx(0.6)
    assert estimate(figure, "paper's", case="lp10")["paper"].startswith("4.6")
    assert estimate(figure, "controlled")["value"] == pytest.approx(0)
    assert "+60.0 [" in figure.finding


@pytest.mark.parametrize(("low", "side"), [("lp30", 224), ("lp4", 32)])
def test_the_papers_drop_is_taken_on_images_that_are_right_both_ways_when_clean(low, side):
    attacked = [
        rows(first(count), band, "fpgd", "full", placement="filter_last")
        for band, count in (("full", 20), (low, 90))
    ]
    model = run(rows(first(180)), rows(first(100), low), *attacked, size=(side, side))
    row = estimate(claim(attacks.draw({"views": [model]}), "4"), "paper's")
    assert (row["images"], row["value"]) == (100, pytest.approx(0.7))


def claim_on_rings(survivors, group, low=None):
    attacked = (rows(right, "full", "fpgd_l", band) for band, right in survivors.items())
    model = run(rows(first(200)), *attacked)
    filtered = run(rows(first(200)), rows(first(100), "lp30") if low is None else low)
    groups = {group: [model], "views": [filtered], "adaptive": [filtered]}
    return claim(attacks.draw(groups), "rings")


def test_rings_are_compared_on_the_images_that_low_frequencies_classify():
    figure = claim_on_rings({"bp0-15": first(50), "bp60-75": first(20) | ~first(100)}, "attack")
    row = estimate(figure, "paper's")
    assert (row["value"], row["note"]) == (pytest.approx(-0.3), "6,368 bins against 697.")
    equal = {"ring1of2": first(30), "ring2of2": first(170), "ring1of2_random0": first(30)}
    controlled = estimates(claim_on_rings(equal, "rings"), "controlled").set_index("case")["value"]
    assert controlled.to_dict() == pytest.approx(
        {"ring2of2 − ring1of2": 0.7, "ring1of2_random0 − ring1of2": 0}
    )


@pytest.mark.parametrize(
    ("rings", "low", "reason"),
    [
        (["bp0-15", "bp15-30"], None, "equally many bins"),
        (["ring1of2", "ring2of3"], None, "equally many bins"),
        (["ring1of2", "ring2of2"], blank("lp30"), "guessing"),
    ],
)
def test_an_unfair_comparison_of_rings_has_no_estimate(rings, low, reason):
    figure = claim_on_rings(dict.fromkeys(rings, first(50)), "rings", low)
    assert np.isnan(estimate(figure, "controlled")["value"])
    assert reason in estimate(figure, "controlled")["note"]


def variant(name, *robust, clean=None, method="thorough"):
    """A seed for each count of robust images among 1,000."""
    clean = rows(first(800, 1000)) if clean is None else clean
    attacked = (rows(first(n, 1000), "full", method, "full", placement="adaptive") for n in robust)
    return seeds([run(clean, part) for part in attacked], name)


def test_two_seeds_show_a_large_gain_and_two_that_agree_by_luck_get_no_narrow_interval():
    runs = [
        variant("standard", 136, 80),
        variant("adversarial-all", 470, 484),
        variant("lucky", 176, 120),
        variant("low-pass", 90, 140),
        variant("band-augmentation", 100, 150),
    ]
    figure = claim(robustness.draw({"thorough": runs}), "defences")
    large, lucky = (estimate(figure, "controlled", run=name) for name in ("all", "lucky"))
    assert 0.2 < large["value_low"] < large["value"] == pytest.approx(0.369)
    assert large["note"].startswith("By seed, 47.0%, 48.4% against 13.6%, 8.0%")
    assert lucky["value_low"] < 0 < lucky["value"] == pytest.approx(0.04)


def test_the_outer_half_is_set_against_the_inner_and_a_random_one():
    halves = {"inner": 300, "outer": 400, "random": 380}
    runs = [variant(f"adversarial-{half}", count) for half, count in halves.items()]
    figure = claim(robustness.draw({"thorough": runs}), "halves")
    assert figure.numbers["value"].tolist() == pytest.approx([0.1, 0.02])


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"clean": blank("full", 1000)}, "guessing"), ({"method": "strict"}, "`thorough` runs")],
)
def test_a_guess_or_a_cheap_attack_gives_no_gain_in_robustness(options, reason):
    runs = [variant("standard", 0), variant("new", 100, **options)]
    row = estimate(claim(robustness.draw({"thorough": runs}), "defences"), "controlled")
    assert np.isnan(row["value"])
    assert reason in row["note"]


def test_a_folder_without_controls_names_the_runs_that_they_take_and_judges_nothing():
    def model(name, band="full"):
        attacked = (rows(first(9), band, "fpgd", b) for b in ("full", "lp30"))
        clean = rows(first(190)), rows(first(180), "lp30"), rows(first(20), "hp30")
        return run(*clean, *attacked, name=name, band=band, bounded=["fpgd"])

    pair = [model("standard"), model("adversarial-high", "lp30")]
    groups = dict.fromkeys(["sweep", "attack", "views", "matrix"], pair)
    figures = [f for study in (sweep, attacks, retraining, robustness) for f in study.draw(groups)]
    claims = [figure for figure in figures if figure.name.startswith("claim")]
    assert len(claims) == 7
    for figure in claims:
        controlled = estimates(figure, "controlled")
        assert controlled["value"].isna().all()
        assert controlled["note"].str.contains("It takes the study's `").all()
        words = " ".join([figure.title, figure.caption, figure.finding, figure.table.to_string()])
        assert not re.search("verdict|support|contradict|cannot tell|threshold|would tell", words)


@pytest.mark.parametrize("stored", ["format-1", "format-2", "format-3"])
def test_every_study_draws_from_the_records_of_a_released_format(stored):
    old = load_run(tiny.CHECKOUT / "tests/runs" / stored)
    names = "train matrix attack budgets sweep controls views adaptive energy rings clean"
    groups = dict.fromkeys(names.split(), (old.named("adversarial-low"),))
    figures = [f for study in (sweep, attacks, retraining, robustness) for f in study.draw(groups)]
    claims = [figure for figure in figures if figure.name.startswith("claim")]
    assert len(claims) >= 5
    for figure in claims:
        assert (figure.numbers["value"].notna() | (figure.numbers["note"] != "")).all()


def planned(name, *settings):
    study = load_study(name, [], [from_argument(one) for one in ("data.path=x", *settings)])
    return {run.group: build(run.settings) for run in study.runs}


@pytest.mark.parametrize(
    ("side", "radii"),
    [(224, [8, 12, 16, 22, 30, 42, 56, 77]), (32, [2, 3, 4, 6, 8, 11])],
)
def test_the_hybrids_cut_on_both_sides_of_the_papers_radius(side, radii):
    hybrids = planned("band-sweep", f"data.size={side}", "study.models=a")[
        "hybrids"
    ].eval.perturbations
    assert hybrids == [f"hybrid:{radius}" for radius in radii]


@pytest.mark.parametrize(
    ("name", "other"), [("band-attacks", "energy"), ("band-retraining", "budgets")]
)
def test_the_controls_take_the_thorough_attack(name, other):
    groups = planned(name, "study.bands=full")
    assert groups["adaptive"].attack.method == groups[other].attack.method == ["thorough"]


def test_the_standard_model_is_attacked_in_the_frequencies_of_a_periodic_band():
    groups = planned("band-retraining", "study.bands=hp30_periodic,hp30,full")
    assert groups["attack"].attack.bands == ["hp30", "full", "lp30"]
    assert groups["budgets"].attack.bands == ["hp30", "full"]


def test_a_periodic_ring_has_its_rows_in_the_claims():
    ring, periodic = "bp15-30", "bp15-30_periodic"
    runs = [
        trained_on("full", first(180), rows(first(80), "full", "fpgd", ring)),
        trained_on(periodic, first(100), rows(first(20), periodic, "fpgd", ring)),
    ]
    figures = list(retraining.draw({"matrix": runs, "attack": runs}))
    assert estimate(claim(figures, "1"), "controlled")["value"] == pytest.approx(0.5)
    assert estimate(claim(figures, "retrained"), "paper's")["value"] == pytest.approx(-0.3)


def test_a_claims_headline_sets_the_control_beside_the_papers_statistic():
    def row(run, kind, value):
        estimate = Estimate(value, value - 0.05, value + 0.05)
        return claims.Row(run, kind, f"{kind} gap", estimate=estimate, unit="points")

    rows = [row("a", "paper's", -0.2), row("b", "paper's", -0.3), row("a", "controlled", 0.1)]
    finding = Finding(claims._finding("Claim 1. Low rings harm", rows), "", "")
    assert finding.headline == (
        "For “Claim 1. Low rings harm”, the paper's statistic (paper's gap) is "
        "-30.0 [-35.0, -25.0] to -20.0 [-25.0, -15.0] points, and the controlled statistic "
        "(controlled gap) is +10.0 [+5.0, +15.0] points for a."
    )
    assert "runs from -30.0 [-35.0, -25.0] points for b" in finding.text
