import numpy as np
import pytest

from lightning_freq.paper import sweep
from tests.paper.made_up import blank, claim, covers, estimate, estimates, run, seeds
from tests.results.made_up import first, rows


def halves_and_hybrids(leads, low_knows=0.7, guess_wins=0.0, images=3000, classes=10, seed=0):
    """Each half knows the class or guesses. Where both know it, the high half has this lead.

    A low half that guesses still decides a share `guess_wins` of its hybrids.
    """
    rng, labels = np.random.default_rng(seed), np.arange(images) % classes
    other = (np.arange(images) + rng.integers(1, classes, images)) % images
    halves, hybrids = [rows(np.ones(images), classes=classes)], []
    for radius, lead in leads.items():
        knows = [rng.random(images) < share for share in (low_knows, 0.9)]
        low, high = (np.where(k, labels, rng.integers(classes, size=images)) for k in knows)
        chance = np.where(knows[0], (1 + lead) / 2 * knows[1][other], 1 - guess_wins)
        answer = np.where(rng.random(images) < chance, high[other], low)
        halves += [
            rows(half == labels, f"{kind}{radius}", classes=classes, prediction=half)
            for half, kind in ((low, "lp"), (high, "hp"))
        ]
        mixed = rows(answer == labels, "full", "hybrid", f"hp{radius}", classes, family="hybrid")
        partners = {"other_label": labels[other], "other_image": mixed["image"].to_numpy()[other]}
        hybrids.append(mixed.assign(prediction=answer, **partners))
    return run(*halves), run(halves[0], *hybrids)


def claim_3(halves, hybrids):
    return claim(sweep.draw({"controls": [halves], "hybrids": [hybrids]}), "3")


def lead(figure, kind="controlled", radius=15):
    return estimate(figure, kind, case=f"radius {radius}")


def test_lucky_halves_that_always_lose_do_not_make_the_high_half_win():
    figure = claim_3(*halves_and_hybrids({15: 0}, low_knows=0.23))
    assert lead(figure, "uncontrolled")["value_low"] > 0.15
    assert covers(lead(figure), 0)


def test_lucky_halves_that_often_win_do_not_turn_the_high_halfs_lead_around():
    # Taking the share of luck, a quarter, off the count would give about −0.1.
    figure = claim_3(*halves_and_hybrids({15: 0.15}, 0.23, guess_wins=0.42, images=10_000))
    assert lead(figure)["value"] == pytest.approx(0.15, abs=0.05)
    assert lead(figure)["value_low"] > 0


def test_the_radius_at_which_the_winner_changes_has_an_interval():
    figure = claim_3(*halves_and_hybrids({6: 0.5, 8: 0.2, 12: -0.2, 30: -0.7}))
    row = estimate(figure, "controlled", statistic="winner changes")
    assert 8 < row["value_low"] < 10 < row["value_high"] < 12
    assert lead(figure, radius=6)["value_low"] > 0 > lead(figure, radius=30)["value_high"]
    assert "cycles" in figure.finding


def test_a_change_that_the_cut_offs_do_not_bracket_is_left_open():
    def crossing(leads, **more):
        figure = claim_3(*halves_and_hybrids(leads, images=300, **more))
        return estimate(figure, "controlled", statistic="winner changes")

    assert np.isnan(crossing({6: 0.7, 8: 0.5})["value"])
    assert crossing({6: 0.7, 8: -0.08})["value_high"] == pytest.approx(224 / 2**0.5)


@pytest.mark.slow
def test_the_intervals_cover_the_lead_and_the_radius():
    def covered(seed):
        figure = claim_3(*halves_and_hybrids({8: 0.3, 12: -0.3}, 0.3, images=600, seed=seed))
        radius = estimate(figure, "controlled", statistic="winner changes")
        return covers(lead(figure, radius=8), 0.3), np.isnan(radius["value"]) or covers(radius, 10)

    assert np.mean([covered(seed) for seed in range(50)], axis=0).min() >= 0.9


@pytest.mark.parametrize(
    ("options", "reason"), [({"low_knows": 0}, "guessing"), ({"classes": 2}, "two classes")]
)
def test_a_cut_off_without_a_fair_contest_has_no_estimate(options, reason):
    figure = claim_3(*halves_and_hybrids({15: 0.6}, images=300, **options))
    assert estimates(figure, "controlled")["value"].isna().all()
    assert reason in lead(figure)["note"]


def test_each_seeds_hybrids_are_set_against_that_seeds_halves():
    runs = [halves_and_hybrids({15: 0.6}, images=600, seed=seed) for seed in (3, 4)]
    row = lead(claim_3(*(seeds(part, "model") for part in zip(*runs, strict=True))))
    assert (row["seeds"], row["value"]) == (2, pytest.approx(0.6, abs=0.1))


def test_the_papers_count_is_shown_beside_a_blank_image_that_scores_too():
    model = run(rows(first(160)), rows(first(100) | ~first(180), "lp30"))
    groups = {"sweep": [model], "controls": [run(rows(first(160)), blank("lp1"))]}
    figure = claim(sweep.draw(groups), "3")
    assert estimate(figure, "paper's")[["images", "value"]].tolist() == [80, 0.5]
    assert estimate(figure, "placebo")["value"] == pytest.approx(7 / 9)
