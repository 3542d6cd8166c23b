import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from lightning_freq import FPGD, FPGDL, Band, BandFilter, InputError, ResultWarning
from lightning_freq.data.batch_source import EvaluationBatch
from lightning_freq.evaluation.conditions import (
    Condition,
    default_bands,
    evaluation_conditions,
    training_conditions,
)
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.perturbations.attack import Attacked, MatchedNoise, Rounded
from lightning_freq.evaluation.perturbations.noise import grid
from tests import reference, tiny

LOW = Band.parse("lp5")


def records(model, images, labels, *conditions):
    ids = [f"{row:03}" for row in range(len(images))]
    batch = EvaluationBatch(images, labels, ids, range(len(images)), ())
    return pa.concat_tables(Evaluator(model, conditions, 0.5).records(batch)).to_pandas()


def test_a_clean_record_holds_the_prediction_its_confidence_and_the_true_rank():
    model = tiny.network()
    images, labels = tiny.labelled(model, 32)
    found = records(model, images, labels, Condition(Band.parse("hp3")))
    logits = model(torch.tensor(reference.band_filter(images, "hp3", 0.5)).float()).detach()
    ranks = (logits.argsort(1, descending=True) == labels[:, None]).nonzero()[:, 1] + 1
    assert found["prediction"].tolist() == logits.argmax(1).tolist()
    assert found["rank"].tolist() == ranks.tolist()
    np.testing.assert_allclose(found["confidence"], logits.softmax(1).amax(1), rtol=1e-5)
    others = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    np.testing.assert_allclose(found["margin"], logits[range(32), labels] - others, atol=1e-6)


def test_each_placement_shows_the_network_what_its_definition_says():
    model, low, attack = tiny.network(), BandFilter(LOW, 0.5), FPGD("bp3-8", 0.03, 4)
    images, _ = tiny.labelled(model, 64)
    labels = model(low(images)).argmax(1)
    expected = {
        "filter_first": attack(model, low(images), labels).robust,
        "filter_last": model(low(attack(model, images, labels).images)).argmax(1) == labels,
        "adaptive": attack(nn.Sequential(low, model), images, labels).robust,
    }
    assert len({tuple(right.tolist()) for right in expected.values()}) == 3
    for placement, right in expected.items():
        found = records(model, images, labels, Condition(LOW, Attacked(attack), placement))
        assert (found["rank"] == 1).tolist() == right.tolist()


@pytest.mark.parametrize(("band", "moves"), [("lp5", False), ("lp5_periodic", True)])
def test_an_adaptive_attack_on_a_removed_band_gets_through_by_the_border_alone(band, moves):
    model, attacked = tiny.network(), Attacked(FPGDL("hp5", 0.1))
    images = tiny.labelled(model)[0]
    labels = model(BandFilter(band)(images)).argmax(1)
    found = records(model, images, labels, Condition(Band.parse(band), attacked, "adaptive"))
    assert ((found["linf"] > 0) == moves).all()
    assert not found["masked"].any()


def test_noise_has_the_attacks_energy_and_rounding_undoes_a_small_attack():
    model, full = tiny.network(), Band.parse("full")
    images, labels = tiny.labelled(model)
    images, attack = (images * 255).round() / 255, FPGD("lp6", 0.4 / 255)
    controls = [
        Condition(full, kind(attack), "filter_last") for kind in (Attacked, MatchedNoise, Rounded)
    ]
    found = dict(iter(records(model, images, labels, *controls).groupby("attack")))
    np.testing.assert_allclose(found["noise_like_fpgd"]["l2"], found["fpgd"]["l2"], rtol=1e-3)
    assert found["noise_like_fpgd"]["leak"].max() < 1e-6
    assert found["fpgd_8bit"]["linf"].max() == 0 < found["fpgd"]["linf"].min()


def test_nan_logits_count_as_wrong_even_for_class_0():
    model = nn.Sequential(nn.Flatten(), nn.Threshold(2, torch.nan))
    with pytest.warns(ResultWarning, match="NaN"):
        found = records(model, torch.rand(1, 1, 16, 16), torch.tensor([0]), Condition(LOW))
    assert found["prediction"][0] == -1
    assert found["rank"][0] > 5


class Tuned(nn.Module):
    """Linear, and class 1 as soon as the image holds frequency (4, −6) with the right sign."""

    def forward(self, x):
        axis = torch.arange(16) * 2 * torch.pi / 16
        response = (x * torch.cos(4 * axis[:, None] - 6 * axis)).sum((1, 2, 3))
        return torch.stack([torch.full_like(response, 2), response], dim=1)


def test_the_heat_map_and_the_gradient_spectrum_peak_at_a_linear_models_frequency():
    images, labels = torch.full((32, 3, 16, 16), 0.5), torch.zeros(32, dtype=torch.long)
    full, waves = Band.parse("full"), grid((16, 16), 2, norm=1.0)
    found = records(Tuned(), images, labels, *(Condition(full, wave) for wave in waves))
    error = (found["rank"] > 1).groupby(found["attack_band"]).mean()
    assert 0.25 < error.pop("k(4,-6)") < 0.75
    assert error.max() == 0
    np.testing.assert_allclose(found["l2"], 3**0.5, rtol=1e-5)
    spectrum = records(Tuned(), images, labels, Condition(full, gradient_limit=1))
    assert spectrum["gradient_spectrum"][0][7] == pytest.approx(1)


def names(conditions):
    return [(c.columns()["band"], c.columns()["attack_band"]) for c in conditions]


def test_training_attacks_in_and_out_on_its_own_input_and_drops_empty_default_bands():
    found = names(training_conditions(LOW, (32, 32), EvalConfig(), AttackConfig(), 0))
    assert found[0] == ("lp5", "")
    assert found[-2:] == [("lp5", "lp5"), ("lp5", "hp5")]
    assert ("bp14-16", "") in found
    assert ("hp30", "") not in found


def test_eval_crosses_input_bands_with_attack_bands_and_skips_out_for_full():
    settings, attack = EvalConfig(["lp4", "hp4"]), AttackConfig(["fpgd"], ["in", "out", "lp2"])
    found = names(evaluation_conditions(Band.parse("full"), (32, 32), settings, attack, 0))
    assert found[3:] == [("lp4", "full"), ("hp4", "full"), ("lp4", "lp2"), ("hp4", "lp2")]


def test_a_run_on_a_periodic_band_is_attacked_in_and_out_of_the_plain_one():
    band = Band.parse("lp5_periodic")
    found = names(training_conditions(band, (32, 32), EvalConfig(), AttackConfig(), 0))
    assert found[-2:] == [("lp5_periodic", "lp5"), ("lp5_periodic", "hp5")]


def test_a_model_behind_a_filter_is_also_attacked_through_it_unless_bands_are_named():
    def attacked(band, **settings):
        attack = AttackConfig(["fpgd"], **settings).with_default_bands(band)
        found = evaluation_conditions(band, (32, 32), EvalConfig(), attack, 0)[1:]
        return [(one.columns()["attack_band"], one.placement) for one in found]

    usual = [("lp5", "filter_first"), ("hp5", "filter_first")]
    assert attacked(LOW) == [*usual, ("full", "adaptive")]
    assert attacked(LOW, given=frozenset(["bands"])) == usual
    assert attacked(Band.parse("full")) == [("full", "filter_first")]


@pytest.mark.parametrize("plan", [training_conditions, evaluation_conditions])
def test_a_band_beyond_the_images_detail_is_dropped_from_defaults_and_refused_by_name(plan):
    dropped = set(default_bands((224, 224))) - set(default_bands((224, 224), 60))
    assert set(map(str, dropped)) == {"hp65", "bp75-90", "bp90-105", "bp105-120"}
    conditions = plan(LOW, (224, 224), EvalConfig(), AttackConfig(["fpgd"], ["hp65"]), 0, 60)
    assert not dropped & {condition.band for condition in conditions}
    with pytest.raises(InputError, match=r'"hp65".*beyond radius 60'):
        plan(LOW, (224, 224), EvalConfig(["hp65"]), AttackConfig(), 0, 60)


def test_too_many_conditions_are_refused():
    with pytest.raises(InputError, match="limit is 10,000"):
        evaluation_conditions(LOW, (224, 224), EvalConfig(heatmap_stride=1), AttackConfig(), 0)


def test_the_default_callback_costs_under_15_percent_of_an_imagenet_epoch():
    """In forward passes: a training step is three, and fp32 may cost four times mixed precision."""
    conditions = training_conditions(
        Band.parse("lp65"), (224, 224), EvalConfig(), AttackConfig(), 0
    )
    passes = sum((c.limit or 50_000) * (1 + 2 * c.columns()["steps"]) for c in conditions)
    assert 4 * passes < 0.15 * 3 * 1_281_167
