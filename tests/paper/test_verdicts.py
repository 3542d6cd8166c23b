import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lightning_freq.paper.verdicts.decisions import high_frequencies_win_conflicts
from lightning_freq.paper.verdicts.evidence import Evidence, judge, overall
from lightning_freq.results.seeds import pooled
from tests.paper import made_up_claims as made_up
from tests.paper.made_up_claims import numbers

# Each claim's effect where it is true, where it is false, and at its threshold.
CLAIMS = {
    made_up.information_claim: (0.95, 0.3, 2 / 3),
    made_up.basis_claim: (0.4, -0.1, 0.1),
    made_up.conflicts_claim: (0.6, -0.5, 0.1),
    made_up.low_features_claim: (0.4, -0.1, 0.1),
    made_up.rings_claim: (0.4, -0.1, 0.1),
    made_up.retrained_claim: (0.5, -0.2, 0.1),
    made_up.defence_claim: (0.3, -0.2, 0.02),
    made_up.halves_claim: (0.3, -0.2, 0.02),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def verdict(figures):
    found = set(numbers(figures)["verdict"])
    return next(word for word in ("contradicts", "cannot tell", "supports") if word in found)


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_true_claim_is_supported_and_a_false_one_or_a_placebo_is_not(claim, rng):
    true, false, _ = CLAIMS[claim]
    (figure,) = claim(rng, true)
    assert verdict([figure]) == "supports"
    assert "data supports it" in figure.finding
    assert figure.numbers["value"].to_numpy() == pytest.approx(true, abs=0.11)
    assert verdict(claim(rng, false)) == "contradicts"
    assert verdict(claim(rng, true, placebo=True)) != "supports"


@pytest.mark.slow
@pytest.mark.parametrize("claim", CLAIMS)
def test_an_effect_no_larger_than_the_threshold_is_seldom_supported(claim, rng):
    verdicts = [verdict(claim(rng, CLAIMS[claim][2])) for _ in range(20)]
    assert verdicts.count("supports") <= 0.05 * len(verdicts)
    assert verdicts.count("cannot tell") >= 0.85 * len(verdicts)


@pytest.mark.parametrize(
    ("claim", "options", "reason"),
    [
        (made_up.information_claim, {"baseline": 0.68}, "below 85%"),
        (made_up.information_claim, {"rings": ["bp0-15", "bp15-30"]}, "No ring holds 36,568 of"),
        (made_up.information_claim, {"count": 1}, "One seed"),
        (made_up.conflicts_claim, {"placebo": True}, "At no cut-off"),
        (made_up.low_features_claim, {"placebo": True}, "lp30 is not clearly better than guess"),
        (made_up.low_features_claim, {"effect": 0, "unfiltered": 0}, "a smaller attack.eps"),
        (made_up.rings_claim, {"rings": ["bp0-15", "bp15-30", "bp60-75"]}, "equally many bins"),
        (made_up.defence_claim, {"method": "strict"}, "`thorough` runs"),
    ],
)
def test_an_unfair_test_cannot_tell_and_says_why(claim, options, reason, rng):
    (figure,) = claim(rng, **{"effect": CLAIMS[claim][0]} | options)
    assert verdict([figure]) == "cannot tell"
    assert figure.numbers["reason"].str.contains(reason).all()


@pytest.mark.parametrize(
    ("claim", "options"),
    [
        # Any bins would do as well as the low ones.
        (made_up.basis_claim, {"effect": 0.4, "random": 0.75}),
        # The filter only discards the attack's energy.
        (made_up.low_features_claim, {"effect": 0.4, "energy_effect": -0.05}),
        # The retrained model is only less accurate.
        (made_up.retrained_claim, {"effect": 0, "retrained_top1": 0.4}),
    ],
)
def test_an_effect_that_a_control_explains_is_not_supported(claim, options, rng):
    assert verdict(claim(rng, **options)) != "supports"


@pytest.mark.slow
def test_a_low_half_that_is_often_right_by_luck_does_not_make_the_high_one_win(rng):
    # A quarter of the low half's right answers are guesses, and the high half wins all of those.
    values = [numbers(made_up.conflicts_claim(rng, 0, low_knows=0.23))["value"] for _ in range(12)]
    assert abs(np.nanmean(values)) < 0.08


def evidence(rng, effect, images=200, seeds=1, spread=0.0):
    """Images differ in how they lean, and each seed shifts them all."""
    lean = rng.normal(0, 0.15, (images, 1)) + rng.normal(0, spread, seeds)
    gained, lost = (rng.random((images, seeds)) < p for p in (0.4 + effect + lean, 0.4))
    return Evidence("model", "second − first", pd.DataFrame(1.0 * gained - lost))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"images": 25}, {"images": 2000, "seeds": 3, "spread": 0.05}])
def test_a_family_at_its_threshold_gets_any_verdict_at_no_more_than_the_stated_rate(options, rng):
    families = [judge([evidence(rng, 0.1, **options) for _ in range(4)]) for _ in range(600)]
    assert np.mean([any(one.verdict != "cannot tell" for one in f) for f in families]) <= 0.05


def test_many_images_of_one_seed_give_the_ordinary_test_of_a_mean(rng):
    one = evidence(rng, 0.11, images=20_000)
    expected = stats.ttest_1samp(one.scores[0], 0.1)
    assert one.effect.p_value == pytest.approx(expected.pvalue, rel=0.02)
    assert one.effect.estimate(0.05)[1:] == pytest.approx(expected.confidence_interval(), abs=1e-4)


def test_a_gain_that_is_clear_alone_is_not_among_five():
    def gain(gained):
        return Evidence("", "", pd.DataFrame([1.0] * gained + [0.0] * (300 - gained)), 0.02)

    assert overall(judge([gain(15)])) == "supports"
    assert judge([gain(15), *(gain(6) for _ in range(4))])[0].verdict == "cannot tell"


def test_a_few_images_that_all_agree_are_not_enough():
    (found,) = judge([Evidence("", "", pd.DataFrame([1.0] * 12 + [np.nan] * 18))])
    assert found.verdict == "cannot tell"
    assert "12 of 30 images" in found.reason
    assert "Measure 50 or more" in found.reason


def test_the_images_and_seeds_that_it_asks_for_do_tell(rng):
    pilot = evidence(rng, 0.2, images=100, seeds=2, spread=0.04)
    images, seeds = re.findall(r"[\d,]+", judge([pilot])[0].reason)
    assert int(seeds) > 2
    sizes = int(images.replace(",", "")), int(seeds)
    larger = (evidence(rng, pilot.effect.value, *sizes, spread=0.04) for _ in range(40))
    assert 24 <= [overall(judge([one])) for one in larger].count("supports") < 40


def test_each_seeds_hybrids_are_set_against_that_seeds_halves(rng):
    runs = {seed: made_up.halves_and_hybrids(rng, 0.6) for seed in (3, 4)}
    both = ([pooled({seed: run[part] for seed, run in runs.items()}, "model")] for part in (0, 1))
    (row,) = numbers(high_frequencies_win_conflicts([], *both)).to_dict("records")
    assert (row["seeds"], row["value"]) == (2, pytest.approx(0.6, abs=0.1))
