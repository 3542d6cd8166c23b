from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_freq import FPGD, Band, InputError, load_config
from lightning_freq.config import Config
from lightning_freq.data.external.dataloader import Reader, survey
from lightning_freq.evaluation.conditions import (
    Condition,
    evaluation_conditions,
    training_conditions,
)
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.perturbations import Perturbation, Perturbed, parse
from lightning_freq.report.result import Result
from lightning_freq.report.sections.mixtures import two_image_figures
from lightning_freq.store.records import Records, concatenated
from tests import reference, tiny

FULL, CPU = Band.parse("full"), torch.device("cpu")
PIXELS = torch.rand(12, 3, 15, 18, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 3


class Spy(nn.Module):
    """Remembers the last batch that it was shown."""

    def forward(self, pixels):
        self.seen = pixels.detach().double().numpy()
        return pixels.flatten(1)[:, :3] - 2


def loaded(pixels, labels, batch):
    loader = DataLoader(TensorDataset(pixels, labels), batch)
    return replace(survey(Reader(loader), 0), order=range(len(labels)))


def measured(model, *given, pixels=PIXELS, labels=LABELS, batch=64, shares=1, band=FULL, seed=0):
    source = loaded(pixels, labels, batch)
    conditions = [
        one if isinstance(one, Condition) else Condition(band, parse(one)) for one in given
    ]
    tables = []
    for share in range(shares):
        evaluator = Evaluator(model, conditions, 0.5, seed, source=source)
        for images in source.batches(range(len(labels))[share::shares], CPU):
            tables += evaluator.records(images)
    return Records(concatenated(tables))


def shown(text, **options):
    """What the network sees, and the second image of each record."""
    spy = Spy()
    frame = measured(spy, text, **options).frame()
    return spy.seen, frame["other_image"].astype(int).to_numpy() if "other_image" in frame else None


def test_noise_is_gaussian_in_its_band_and_of_the_stated_strength():
    noise = shown("noise:bp3-7:0.04")[0] - PIXELS.numpy()
    np.testing.assert_allclose(noise, reference.band_filter(noise, "bp3-7"), atol=1e-6)
    np.testing.assert_allclose(noise.std(axis=(1, 2, 3)), 0.04, rtol=1e-4)
    assert abs(np.corrcoef(noise.reshape(36, -1))[np.triu_indices(36, 1)].mean()) < 0.02
    white = shown("noise:full:0.5")[0] - PIXELS.numpy()
    assert np.mean((white / 0.5) ** 4) == pytest.approx(3, abs=0.2)


def test_masking_adds_grey_noise_to_a_faint_grey_image():
    grey = np.einsum("nchw,c->nhw", PIXELS, [0.299, 0.587, 0.114])[:, None]
    faint = np.repeat(0.449 + 0.2 * (grey - grey.mean(axis=(2, 3), keepdims=True)), 3, axis=1)
    np.testing.assert_allclose(shown("masking:full:0:0.2")[0], faint, atol=1e-6)
    noise = shown("masking:bp2-4:0.08:0.2")[0] - faint
    np.testing.assert_allclose(noise[:, 0], noise[:, 2], atol=1e-6)
    np.testing.assert_allclose(noise, reference.band_filter(noise, "bp2-4"), atol=1e-6)
    np.testing.assert_allclose(noise.std(axis=(1, 2, 3)), 0.08, rtol=1e-4)


def test_a_hybrid_is_the_low_band_of_one_image_and_the_high_band_of_another():
    seen, others = shown("hybrid:4")
    low = reference.band_filter(PIXELS, "lp4")
    np.testing.assert_allclose(seen, low + reference.band_filter(PIXELS[others], "hp4"), atol=1e-5)
    seen, others = shown("hybrid:4", band=Band.parse("lp6"))
    np.testing.assert_allclose(
        seen, low + reference.band_filter(PIXELS[others], "bp4-6"), atol=1e-5
    )


def test_a_phase_image_has_one_images_phase_and_anothers_amplitude():
    seen, others = shown("phase")
    spectra = np.fft.fft2(PIXELS.double())
    expected = np.fft.ifft2(np.abs(spectra[others]) * np.exp(1j * np.angle(spectra))).real
    np.testing.assert_allclose(seen, expected, atol=1e-5)


def test_records_depend_on_the_seed_and_not_on_batches_or_processes():
    def frame(**options):
        found = measured(Spy(), "hybrid:4", "phase", "noise:hp2:0.1", **options).frame()
        return found.sort_values(["attack", "image"], ignore_index=True)

    whole = frame()
    pd.testing.assert_frame_equal(frame(batch=1), whole, rtol=1e-4)
    pd.testing.assert_frame_equal(frame(batch=3, shares=5), whole, rtol=1e-4)
    pairs = whole[whole["attack"] == "hybrid"]
    assert (pairs["other_label"] == pairs["other_image"].astype(int) % 3).all()
    assert (pairs["other_label"] != pairs["label"]).all()
    assert pairs["other_image"].nunique() > 6
    assert not frame(seed=1)["other_image"].equals(whole["other_image"])


def test_a_rare_class_is_found_and_a_single_class_is_refused():
    pixels, labels = torch.rand(100, 3, 8, 8), (torch.arange(100) == 91).long()
    found = measured(Spy(), "phase", pixels=pixels, labels=labels).frame()
    assert (found["other_label"] == 1 - found["label"]).all()
    with pytest.raises(InputError, match="two classes or more"):
        measured(Spy(), "phase", labels=0 * LABELS)


def test_the_report_counts_a_model_as_following_the_half_that_holds_its_frequency():
    x = torch.arange(18) * 2 * torch.pi / 18
    waves = torch.cos(5 * x + torch.arange(3)[:, None] * 2 * torch.pi / 3).expand(3, 15, 3, 18)
    waves = waves.permute(2, 0, 1, 3)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 15 * 18, 3, bias=False))
    model[1].weight.data = waves.flatten(1)
    pixels = 0.3 + 0.2 * waves[LABELS] + 0.2 * PIXELS
    records = measured(model, "hybrid:3", "hybrid:7", "phase", pixels=pixels)
    table, curves = two_image_figures([Result(records)])
    counts = table.table[["A's class", "B's class", "neither"]].to_numpy().tolist()
    assert counts == [[0, 12, 0], [12, 0, 0], [12, 0, 0]]
    shares = curves.table.set_index(["follows", "radius"])["share"]
    assert shares["high frequencies (B)"].to_dict() == {3: 1, 7: 0}


@pytest.mark.parametrize("size", [(15, 18), (16, 15)])
@pytest.mark.parametrize("name", ["full", "lp4", "hp6", "lp4_gauss", "bp2-9_or0-45"])
def test_energy_kept_is_the_filtered_images_share_of_the_variance(name, size):
    spy, pixels = Spy(), torch.rand(12, 3, *size)
    pixels[0] = 0.3
    kept = measured(spy, Condition(Band.parse(name)), pixels=pixels).frame()["energy_kept"]
    after, before = (x[1:].var(axis=(2, 3)).sum(1) for x in (spy.seen, pixels.numpy()))
    np.testing.assert_allclose(kept[1:], after / before, rtol=1e-4)
    assert np.isnan(kept[0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_of_any_floating_point_type_is_measured(dtype):
    conditions = (Condition(FULL, gradient_limit=2), FPGD(eps=0.1, steps=1), "noise:lp4:0.1")
    found, exact = (
        measured(tiny.network().to(kind), *conditions).frame() for kind in (dtype, torch.float32)
    )
    np.testing.assert_allclose(found["confidence"], exact["confidence"], atol=0.02)
    assert found["gradient_spectrum"].notna().sum() == 2


def test_clean_logits_and_an_attacks_run_are_shared():
    def passes(attack):
        model, calls = tiny.network(), []
        model.register_forward_hook(lambda *_: calls.append(1))
        conditions = evaluation_conditions(
            FULL, (15, 18), EvalConfig(["lp4", "hp4"], gradient_limit=0), attack, 0
        )
        measured(model, *conditions)
        return len(calls)

    controlled = AttackConfig(
        ["fpgd"], steps=5, placement=["filter_last"], round_8bit=True, noise_control=True
    )
    assert passes(controlled) - passes(AttackConfig()) == (5 + 1) + 2 * 3


@dataclass(frozen=True)
class Shift(Perturbation):
    amount: object

    family = "shift"

    def apply(self, given):
        return Perturbed(given.pixels + self.amount, {"mean": given.pixels.mean((1, 2, 3))})


def test_a_users_own_perturbation_is_measured_and_stored_as_text():
    config = Config(eval=EvalConfig(perturbations=[Shift(0.25), "NOISE : lp4 : 1/4", Shift(0.25)]))
    assert config.flat()["eval.perturbations"] == ["shift:0.25", "noise:lp4:0.25"]
    assert "- shift:0.25" in config.to_yaml()
    conditions = training_conditions(FULL, (15, 18), config.eval, AttackConfig(["none"]), 0)
    found = measured(Spy(), *conditions).frame().query("family == 'shift'")
    assert set(zip(found["attack"], found["variant"], strict=True)) == {("shift", "0.25")}
    np.testing.assert_allclose(found["linf"], 0.25, rtol=1e-5)
    np.testing.assert_allclose(found["mean"], PIXELS.mean((1, 2, 3)))


def test_a_key_differs_whenever_the_result_can():
    large = torch.zeros(100, 100)
    other = large.index_put((torch.tensor(50), torch.tensor(50)), torch.tensor(1e-3))
    given = [Shift(large), Shift(other), Shift(0.1), Shift(0.1 + 1e-12), FPGD(), FPGD(seed=1)]
    assert len({parse(one).key for one in given}) == len(given)
    with pytest.raises(InputError, match="`key` property"):
        EvalConfig(perturbations=Shift(lambda: 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hybird:30", 'Did you mean "hybrid"'),
        ("noise:0.04", "expected noise:BAND:DEVIATION"),
        ("noise:bp7-14:8", "8/255"),
        ("noise:bp7-14:much", 'deviation "much": expected a number'),
        ("noise:bp14-7:0.1", "first radius"),
        ("noise:hp30:0.1", "empty at 32×32"),
        ("hybrid:30", "empty at 32×32"),
        ("masking:lp4:0.1:20", "give 0.2"),
        ("sinusoid:0:17:1", "frequencies end"),
        ("sinusoid:0:4:1,sinusoid:0:4:2", "one name"),
    ],
)
def test_a_perturbation_that_would_mean_nothing_is_refused(text, message):
    def plan():
        config = load_config(f"eval.perturbations={text}")
        evaluation_conditions(FULL, (32, 32), config.eval, config.attack, 0)

    with pytest.raises(InputError, match=message):
        plan()


@pytest.mark.cuda
def test_a_gpu_gives_the_same_records_and_waits_no_more_for_more_bands():
    texts = ("noise:bp2-6:0.1", "masking:bp2-6:0.1:0.2", "hybrid:4", "phase")
    source = loaded(PIXELS, LABELS, 64)
    model, conditions = tiny.network().cuda(), [Condition(FULL, parse(text)) for text in texts]
    (images,) = source.batches(range(12), torch.device("cuda"))
    found = concatenated(Evaluator(model, conditions, 0.5, source=source).records(images))
    expected = measured(tiny.network(), *texts).frame()
    pd.testing.assert_frame_equal(Records(found).frame(), expected, rtol=1e-3)

    def waits(bands):
        evaluator = Evaluator(
            model, [Condition(Band.parse(f"lp{r + 2}")) for r in range(bands)], 0.5
        )
        list(evaluator.records(images))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                list(evaluator.records(images))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    assert waits(8) <= waits(1)
