import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lightning_freq.report.tables import accuracy_grid
from lightning_freq.results.run import paired_table, pooled
from lightning_freq.results.statistics import holm, mean_score, paired, proportion
from tests.results.made_up import first, rows, run


def trainings(generator, difficulty, seeds, skill, spread):
    """Images × seeds. Over all images and seeds, the accuracy is Φ(skill / √(2 + spread²))."""
    luck = spread * generator.normal(size=seeds)
    noise = generator.normal(size=(len(difficulty), seeds))
    return pd.DataFrame(skill + luck - difficulty[:, None] + noise > 0).astype(float)


def accuracies(per_cents, start=0):
    return pd.DataFrame({start + i: first(100 * n, 10_000) for i, n in enumerate(per_cents)})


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
    before, after = [50, 60, 70], [62, 80, 75]
    pair, expected = paired(accuracies(before), accuracies(after)), stats.ttest_rel(after, before)
    assert pair.p_value == pytest.approx(expected.pvalue, rel=0.02)
    interval = np.array(expected.confidence_interval()) / 100
    assert pair.change[1:] == pytest.approx(interval, abs=0.002)
    # Other seeds are not paired, and so give a wider interval.
    assert paired(accuracies(before), accuracies(after, start=3)).change.low < pair.change.low - 0.1


def test_holms_adjustment():
    assert holm([0.04, 0.01, 0.03, 0.005]).tolist() == pytest.approx([0.06, 0.03, 0.06, 0.02])


def test_other_seeds_and_a_lone_seed_get_students_margin_too():
    before, after = accuracies([50, 60, 70]), accuracies([62, 80, 75], start=3)
    t = stats.t.isf(0.025, 2)
    errors = stats.sem([0.5, 0.6, 0.7]), stats.sem([0.62, 0.8, 0.75])
    change = paired(before, after).change
    assert change.high - change.value == pytest.approx(t * np.hypot(*errors), abs=0.002)
    change = paired(before, accuracies([60])).change
    assert change.high - change.value == pytest.approx(t * 0.1 * np.sqrt(4 / 3), abs=0.002)


def test_an_accuracy_over_seeds_has_students_interval():
    expected = stats.ttest_1samp([0.5, 0.6, 0.7], 0).confidence_interval()
    assert proportion(accuracies([50, 60, 70]))[1:] == pytest.approx(expected, abs=0.002)


def test_peers_with_one_variance_give_the_t_test_on_all_their_degrees_of_freedom():
    sides = [accuracies([start, start + 10, start + 20]) for start in (40, 50, 60)]
    change = paired(sides[0], sides[1], peers=sides).change
    margin = stats.t.isf(0.025, 6) * 0.1 * np.sqrt(2 / 3)
    assert change.high - change.value == pytest.approx(margin, abs=0.002)


def test_a_mean_of_scores_on_any_scale_agrees_with_students_test():
    scores = pd.DataFrame({0: np.random.default_rng(0).normal(3, 40, size=2000)})
    found, expected = mean_score(scores), stats.ttest_1samp(scores[0], 0)
    assert found.change[1:] == pytest.approx(expected.confidence_interval(), abs=0.01)
    assert found.p_value == pytest.approx(expected.pvalue, rel=0.05)


def test_a_mean_of_differences_has_the_paired_interval():
    before, after = pd.Series(first(30, 40)), pd.Series(first(36, 40))
    found = mean_score(after.astype(float) - before)
    assert (found.change, found.p_value) == paired(before, after)[3:5]
    assert (*found.change, found.p_value) == pytest.approx((0.15, 0.027, 0.259, 0.031), abs=5e-4)


def seed(right):
    steps = np.where(first(right // 2), -1, 1)
    return run(rows(first(right)), rows(steps < 0, "full", "fpgd", "full", fooled_step=steps))


def clean_and_attacked(found):
    yield {}, found.correct(found.key("full")), found.correct(found.key("full", "fpgd"))


def test_pooled_tables_count_each_image_once():
    found = pooled({0: seed(100), 1: seed(120), 2: seed(140)}, "net")
    for table in (found.results, found.budgets, found.epochs):
        assert (set(table["images"]), set(table["seeds"])) == ({200}, {3})
    assert set(found.classes["images"]) == {20}
    assert found.correct(found.key("full")).shape == (200, 3)
    assert found.records.frame()["seed"].value_counts().to_dict() == {0: 400, 1: 400, 2: 400}
    (row,) = paired_table([found], clean_and_attacked).to_dict("records")
    assert (row["images"], row["change"]) == (200, pytest.approx(-0.3))


def test_an_accuracy_adds_students_margin_to_that_of_the_images():
    found = pooled({0: seed(100), 1: seed(120), 2: seed(140)}, "net")
    of_images = stats.binomtest(120, 200).proportion_ci().high - 0.6
    of_seeds = stats.t.isf(0.025, 2) * 0.1 / np.sqrt(3)
    expected = pytest.approx(0.6 + np.hypot(of_images, of_seeds))
    assert found.clean["top1_high"].item() == expected
    assert proportion(found.correct(found.key("full"))).high == expected


def test_two_seeds_show_their_own_values():
    found = pooled({3: seed(100), 4: seed(140)}, "net")
    assert found.clean[["top1", "top1_seed3", "top1_seed4"]].iloc[0].tolist() == [0.6, 0.5, 0.7]
    assert "] (50.0, 70.0)" in repr(found)
    grid = accuracy_grid(paired_table([found], clean_and_attacked), "run", "images", "change")
    assert grid[200].item().endswith("] (-25.0, -35.0)")


def test_a_paired_table_pools_the_seeds_variance_only_when_asked():
    reference = accuracies([40, 50, 60])
    sides = {"a": accuracies([55, 65, 75]), "b": accuracies([40, 50, 60])}
    runs = [seed(100).named(name) for name in sides]

    def pairs(found):
        yield {"band": "full"}, reference, sides[found.name]

    expected = paired(reference, sides["a"], peers=[reference, *sides.values()]).change.low
    assert paired_table(runs, pairs, pool_seeds=True)["change_low"][0] == expected < 0
    assert paired_table(runs, pairs)["change_low"][0] > 0.1
