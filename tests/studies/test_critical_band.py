import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from lightning_freq import Band
from lightning_freq.data.batch_source import EvaluationBatch
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.perturbations import parse
from lightning_freq.report.page import to_png
from lightning_freq.report.result import Result
from lightning_freq.store.records import RecordInfo, Records, concatenated
from lightning_freq.studies import critical_band
from lightning_freq.studies.critical_band import Trials, fit_channel, sensitivities

OCTAVES, LEVELS = np.log2(1.75) + np.arange(7), np.array([0.01, 0.02, 0.04, 0.08, 0.16])
SIDE, CLASSES = 64, 8


def observer(sensitivity, images=400, accuracy=0.8, seed=0):
    """Accuracy falls to half at the noise 0.32 / 2^sensitivity, and never where that is 0."""
    generator, sensitivity = np.random.default_rng(seed), np.asarray(sensitivity, float)
    above = np.log2(LEVELS / 0.32) + sensitivity[:, None]
    survives = generator.random((images, 7, 5)) > stats.norm.cdf(above / 0.6)
    noise_free = generator.random(images) < accuracy
    return Trials(noise_free, survives & noise_free[:, None, None], OCTAVES, LEVELS, 0.001)


def bell(centre, width, height=4):
    return height * 0.5 ** ((2 * (OCTAVES - np.log2(centre)) / width) ** 2)


def test_a_threshold_is_interpolated_halfway_from_noise_free_accuracy_to_chance():
    noisy = [[0.9, 0.9, 0.7, 0.3, 0.1], [0.9] * 4 + [0.8], [0.1] * 5, [0.9, 0.5, 0.9, 0.1, 0.1]]
    found = sensitivities(np.array(0.9), np.array(noisy), LEVELS, chance=0.1)
    np.testing.assert_allclose(found, [2.5, 0.25, 6, 4])


@pytest.mark.parametrize(("centre", "width"), [(20, 4.5), (10, 3)])
def test_the_fit_recovers_a_planted_channel(centre, width):
    channel = fit_channel(observer(bell(centre, width)))
    assert channel.centre.value == pytest.approx(np.log2(centre), abs=0.12)
    assert channel.width.value == pytest.approx(width, rel=0.08)


@pytest.mark.slow
def test_the_intervals_are_as_wide_as_the_spread_between_samples():
    fits = [fit_channel(observer(bell(20, 4), images=100, seed=seed)) for seed in range(8)]
    spread = np.std([fit.width.value for fit in fits], ddof=1)
    assert 2 * spread < np.mean([fit.width.high - fit.width.low for fit in fits]) < 8 * spread


@pytest.mark.parametrize(
    ("trials", "reason"),
    [
        (observer(bell(20, 3), images=15), "images that are right"),
        (observer(bell(20, 3, height=0.3)), "stronger"),
        (observer([3] * 7), "the same in all bands"),
        (observer(bell(150, 4)), "last band"),
        (observer([0, 0, 4, 0, 0, 4, 0]), "one Gaussian"),
    ],
)
def test_data_that_do_not_fix_a_channel_give_none(trials, reason):
    channel = fit_channel(trials)
    assert (channel.centre, channel.width) == (None, None)
    assert reason in channel.reason


def test_a_model_at_chance_has_no_channel():
    trials = observer(bell(20, 3), accuracy=0.5)
    assert "at chance" in fit_channel(Trials(**vars(trials) | {"chance": 0.5})).reason


def test_a_peak_above_the_weakest_noise_leaves_the_width_open():
    channel = fit_channel(observer(bell(14, 3, height=8)))
    assert channel.centre.value == pytest.approx(np.log2(14), abs=0.2)
    assert channel.width is None
    assert "weaker" in channel.reason


@pytest.mark.parametrize(("centre", "width"), [(35, 6), (6, 5.5)])
def test_a_half_maximum_outside_the_bands_gives_no_width(centre, width, monkeypatch):
    monkeypatch.setattr(critical_band, "_trials", lambda *_: observer(bell(centre, width), 2000))
    summary, *_ = critical_band.draw([reader_run("bp4-8")])
    assert summary.table["width [95%]"][0] == "wider than can be measured"
    assert summary.numbers[["width", "width_low", "width_high"]].isna().all(axis=None)
    assert summary.numbers["centre"][0] == pytest.approx(centre, rel=0.1)
    assert "wider than can be measured" in summary.finding


def reader_run(band):
    """A linear model whose templates, and so whose images' classes, lie in one band."""
    white = torch.randn(CLASSES, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    templates = torch.fft.ifft2(torch.fft.fft2(white) * Band.parse(band).mask(SIDE, SIDE)).real
    templates /= templates.std()
    model = nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, CLASSES, bias=False))
    model[1].weight.data = templates.flatten(1)
    labels = torch.arange(64) % CLASSES
    amplitude = 0.3 / Band.parse(band).bins(SIDE, SIDE) ** 0.5
    pixels = 0.5 + amplitude * templates[labels, None]
    images = EvaluationBatch(pixels, labels, list(map(str, range(64))), range(64), ())
    noises = [f"bp{2**f}-{2 ** (f + 1)}:{level}" for f in range(5) for level in LEVELS]
    conditions = [
        Condition(Band.parse("full"), parse(f"masking:{noise}:0.2"))
        for noise in ["full:0", *noises]
    ]
    table = concatenated(Evaluator(model, conditions, 0.5).records(images))
    return Result(Records(table, RecordInfo(size=(SIDE, SIDE))), name=band)


def test_a_model_that_reads_one_octave_has_its_channel_there():
    runs = [reader_run(band) for band in ("bp4-8", "bp8-16", "bp16-32")]
    summary, *charts = critical_band.draw(runs)
    rows = summary.table.set_index("run")
    centres = [float(cell.split()[0]) for cell in rows["centre [95%]"][:2]]
    assert centres == pytest.approx([4 * 2**0.5, 8 * 2**0.5], rel=0.02)
    assert set(rows["width [95%]"][:2]) == {"1.0 [1.0, 1.0]"}
    assert rows.loc["bp16-32", "centre [95%]"] == "cannot tell"
    assert rows.loc["people (published)", "centre [95%]"] == "40"
    assert all(to_png(figure.chart, 72) for figure in charts)
