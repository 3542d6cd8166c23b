"""Margins are Gaussian, so accuracy under an attack that takes a fixed amount is known."""

import numpy as np
import pytest
from scipy import stats

from lightning_freq.paper import attacks, retraining
from tests.paper.made_up import blank, claim, covers, estimate, run, seeds, under_attack
from tests.results.made_up import first, rows

PHI = stats.norm.cdf


def margins(accuracies, images=2000, seed=0):
    """Of two models that find much the same images hard."""
    normal = np.random.default_rng(seed).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], images)
    return (normal + stats.norm.ppf(accuracies)).T


def filtered_model(accuracies, losses=(0.8, 0.8), **options):
    unfiltered, filtered = margins(accuracies, **options)
    return run(
        *under_attack(unfiltered, losses[0], placement="adaptive"),
        *under_attack(filtered, losses[1], "lp30", placement="adaptive"),
    )


def claim_4(model):
    return claim(attacks.draw({"adaptive": [model]}), "4")


def linf(figure, kind):
    return estimate(figure, kind, case="L∞")


@pytest.mark.parametrize("accuracies", [(0.72, 0.43), (0.6, 0.87)])
def test_a_gap_in_accuracy_alone_goes_to_the_placebo(accuracies):
    figure = claim_4(filtered_model(accuracies))
    (gap,) = np.diff(PHI(stats.norm.ppf(accuracies) - 0.8))
    assert abs(gap) > 0.2
    assert covers(linf(figure, "uncontrolled"), gap)
    assert covers(linf(figure, "placebo"), gap)
    assert covers(linf(figure, "controlled"), 0)
    assert linf(figure, "controlled")["value"] == pytest.approx(0, abs=0.03)


def test_a_sturdier_side_shows_although_it_is_less_accurate():
    figure = claim_4(filtered_model((0.87, 0.5), losses=(1.0, 0.3)))
    assert linf(figure, "uncontrolled")["value_high"] < 0
    assert linf(figure, "controlled")["value_low"] > 0.15
    assert covers(linf(figure, "controlled"), PHI(-0.3) - PHI(-1.0))


@pytest.mark.slow
def test_the_interval_covers_the_error_of_the_cut_off():
    # The attack takes the margins to where they are densest, so the cut-off matters most.
    models = (filtered_model((0.97, 0.9), (1.3, 1.3), images=400, seed=s) for s in range(100))
    assert np.mean([covers(linf(claim_4(one), "controlled"), 0) for one in models]) >= 0.9


def test_the_budget_is_the_one_that_leaves_a_difference_room():
    unfiltered, filtered = margins((0.7, 0.7), images=400)
    parts = []
    for eps, loss in ((0.1, 0.01), (1, 1), (3, 30)):
        for side, band, share in ((unfiltered, "full", 1), (filtered, "lp30", 0.5)):
            clean, attacked = under_attack(
                side, loss * share, band, placement="adaptive", eps=eps / 255
            )
            parts += [attacked, clean] if eps == 1 else [attacked]
    row = linf(claim_4(run(*parts)), "controlled")
    assert "ε = 1/255" in row["note"]
    assert row["value_low"] > 0


@pytest.mark.parametrize(("loss", "advice"), [(30, "a smaller"), (0, "a larger")])
def test_a_budget_without_room_gives_no_estimate(loss, advice):
    row = linf(claim_4(filtered_model((0.8, 0.6), (loss, loss), images=200)), "controlled")
    assert np.isnan(row["value"])
    assert f"{advice} attack.eps" in row["note"]


def test_a_filter_that_leaves_nothing_to_see_is_not_called_robust():
    unfiltered, _ = margins((0.8, 0.8), images=200)
    unmoved = rows(np.arange(200) % 10 == 0, "lp30", "thorough", "full", placement="adaptive")
    model = run(*under_attack(unfiltered, 3, placement="adaptive"), blank("lp30"), unmoved)
    row = linf(claim_4(model), "controlled")
    assert np.isnan(row["value"])
    assert "may only be guessing" in row["note"]


def test_records_without_margins_give_only_the_uncontrolled_row():
    attacked = (
        rows(first(count), band, "strict", "full", placement="adaptive")
        for band, count in (("full", 90), ("lp30", 40))
    )
    figure = claim_4(run(rows(first(180)), rows(first(100), "lp30"), *attacked))
    assert linf(figure, "uncontrolled")["value"] == pytest.approx(-0.25)
    assert np.isnan(linf(figure, "controlled")["value"])
    assert "no margins" in linf(figure, "controlled")["note"]


def trainings(attack_band, scale=1, retrained_loss=0.8, **more):
    """Three seeds of a standard model and of a less accurate one that was retrained on a ring."""
    standard, retrained = [], []
    for seed in range(3):
        ours, theirs = margins((0.87, 0.6), images=1000, seed=seed)
        parts = under_attack(ours, 0.8, "full", attack_band, **more)
        standard.append(run(parts[0].assign(rms=52 / 255), parts[1]))
        parts = under_attack(scale * theirs, scale * retrained_loss, "bp15-30", attack_band, **more)
        retrained.append(run(parts[0].assign(rms=4.4 / 255), parts[1], band="bp15-30"))
    return [seeds(standard, "full"), seeds(retrained, "bp15-30")]


def test_a_retrained_model_that_is_only_less_accurate_is_as_robust_whatever_its_logits_scale():
    figure = claim(retraining.draw({"budgets": trainings("bp15-30", scale=0.2)}), "retrained")
    row = estimate(figure, "controlled", statistic="inside")
    assert (row["value"], row["seeds"]) == (pytest.approx(0, abs=0.03), 3)
    assert estimate(figure, "uncontrolled")["value_high"] < -0.15
    assert "ε is 22.7% of the band's amplitude, and 1.9% of the whole image's" in row["note"]


def test_a_retrained_model_also_faces_an_attacker_before_its_filter():
    runs = trainings("full", retrained_loss=0.2, placement="adaptive")
    figure = claim(retraining.draw({"adaptive": runs}), "retrained")
    row = estimate(figure, "controlled", statistic="before the filter")
    level = stats.norm.ppf(0.6)
    assert row["value"] == pytest.approx(PHI(level - 0.2) - PHI(level - 0.8), abs=0.03)
