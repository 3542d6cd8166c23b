import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lightning_freq import analyze
from lightning_freq.report.result import Result
from lightning_freq.report.sections.corruptions import Corruptions, gain_figure
from lightning_freq.results.corruptions import ALEXNET_ERRORS, NAMES, mce, mean_error
from lightning_freq.store.records import Records
from tests.evaluation import test_corruptions as made


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One model on all frequencies and behind a low-pass, and on another set of the same name."""
    images = np.random.RandomState(0).randint(64, 192, (40, made.SIDE, made.SIDE, 3), np.uint8)
    data, found = (images, made.answers(made.network(), images)), {}
    for name, band, shift in (("plain", "full", 0), ("low", "lp5", 0), ("other", "full", 1)):
        folder = tmp_path_factory.mktemp(name) / "set"
        made.write_arrays(folder, images + shift, data[1], NAMES)
        settings = {"band": band, "corruptions": folder, "normalisation": "none"}
        found[name] = analyze(made.network(), data, band, **settings).named(name)
    return found


def errors(run):
    rows = run.records.frame().query("family == 'corruption'")
    return 1 - rows.pivot_table("correct", "image", "attack")[list(ALEXNET_ERRORS)]


def test_the_mean_error_is_over_the_benchmarks_15_and_its_interval_over_images(runs):
    by_image = errors(runs["plain"]).mean(axis=1)
    value, low, high = mean_error(runs["plain"])
    assert value == pytest.approx(by_image.mean())
    assert 0.9 < (high - low) / (2 * 1.96 * stats.sem(by_image)) < 1.3


def test_mce_is_given_only_where_alexnets_figures_apply(runs):
    assert mce(runs["plain"]) is None
    table = runs["plain"].records.table
    place = table.column_names.index("is_imagenet_c")
    table = table.set_column(place, "is_imagenet_c", [[True] * len(table)])
    run = Result(Records(table, runs["plain"].info))
    value, low, high = mce(run)
    assert low < value < high
    assert value == pytest.approx((errors(run).mean() / pd.Series(ALEXNET_ERRORS)).mean())
    assert run.metrics()["corruptions/mce"] == value


def test_the_gain_is_paired_and_only_on_the_same_corrupted_images(runs):
    table = gain_figure(list(runs.values())).table
    assert set(table["run"]) == {"low"}
    gains = (errors(runs["plain"]) - errors(runs["low"])).mean()
    np.testing.assert_allclose(
        table.set_index("corruption")["change"][gains.index], gains, atol=1e-9
    )
    (finding,) = Corruptions().comparison_findings(list(runs.values()))
    assert f"is {100 * gains.mean():+.1f} points" in finding.text


def test_the_sensitivity_stands_beside_each_spectrum(runs):
    (figure,) = Corruptions().figures([runs["plain"], runs["low"]])
    peaks = figure.table.set_index("radius").groupby(["corruption", "curve"])["amplitude"].idxmax()
    assert peaks["frost (6.3)", "the corruption"] == 6
    assert len(peaks) == 3 * len(NAMES)
    behind_filter = figure.table.query("curve == 'sensitivity of low'")
    assert ((behind_filter["amplitude"] > 0) == (behind_filter["radius"] < 5)).all()
