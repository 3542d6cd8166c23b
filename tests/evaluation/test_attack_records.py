from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_freq import FPGD, InputError, ResultWarning, evaluate, load_config
from lightning_freq.data.external.dataloader import Reader, survey
from lightning_freq.evaluation.conditions import evaluation_conditions
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.evaluation.measure import measure
from lightning_freq.models.classifier import NO_NORMALISATION, Classifier
from lightning_freq.spectral import FULL
from lightning_freq.store.records import RecordInfo
from tests.attacks.test_guards import Apply, rounded
from tests.attacks.test_methods import linear
from tests.attacks.test_thorough import mid_grey


def measured(model, images, labels, batch_size=1000, **attack):
    settings = EvalConfig(gradient_limit=0), AttackConfig(**attack)
    conditions = evaluation_conditions(FULL, (8, 8), *settings, 0)
    source = survey(Reader(DataLoader(TensorDataset(images, labels), batch_size)), 0)
    source = replace(source, order=range(len(labels)))
    return measure(
        Classifier.wrap(model, NO_NORMALISATION), source, conditions, RecordInfo()
    ).records


def test_records_name_the_stage_and_the_cost_whatever_the_batch_size():
    model = linear(8, 10).double()
    images, labels = mid_grey(linear(8, 10), 24)
    labels[0] = (labels[0] + 1) % 10
    settings = {"method": "thorough", "norm": "L2", "eps": 0.1}
    whole, parts = (
        measured(model, images.double(), labels, size, **settings).frame().query("eps > 0")
        for size in (24, 7)
    )
    pd.testing.assert_frame_equal(whole.reset_index(drop=True), parts.reset_index(drop=True))
    assert set(whole["norm"]) == {"l2"}
    assert whole[["stage", "passes"]].iloc[0].tolist() == ["clean", 1]
    assert (whole["stage"] == "").tolist() == whole["correct"].tolist()
    # One clean pass, six forwards and five backwards, and one to confirm.
    assert set(whole.query("stage == 'runner_up'")["passes"]) == {13}


def test_losses_and_targets_are_told_apart():
    model = linear(8, 4)
    images, labels = mid_grey(model)
    settings = {"method": "fpgd", "loss": ["cross-entropy", "DLR"], "target": "least_likely"}
    rows = measured(model, images, labels, eps=0.03, **settings).frame().query("eps > 0")
    assert set(rows["variant"]) == {"target=least_likely", "loss=dlr target=least_likely"}
    expected = FPGD(eps=0.03, loss="dlr", target="least_likely")(model, images, labels)
    dlr = rows[rows["variant"].str.contains("dlr")]
    assert dlr["target"].tolist() == model(images).argmin(1).tolist()
    assert dlr["correct"].tolist() == expected.robust.tolist()


@pytest.mark.parametrize(
    ("settings", "sign"),
    [
        ({"method": "fpgd", "eps": [2 / 255, 8 / 255]}, "does not fall as ε grows"),
        ({"method": "fpgd", "eps": 0.5}, "any image grey"),
        ({"method": ["fpgd", "square"], "eps": 0.03, "queries": 100}, "black-box attack square"),
    ],
)
def test_each_sign_of_a_loose_bound_shows_on_a_misleading_model_alone(settings, sign):
    plain = linear(8, 4)
    images, labels = mid_grey(plain)
    misleading = nn.Sequential(Apply(lambda x: 2 * x.detach() - x), plain)
    assert not measured(plain, images, labels, **settings).info.warnings
    (warning,) = measured(misleading, images, labels, **settings).info.warnings
    assert sign in warning


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "fpgd", "round_8bit": True, "noise_control": True},
        {"method": "strict", "placement": ["filter_last", "adaptive"]},
        {"method": "thorough", "eps": 0.1 / 255},
        {"method": "min_norm"},
    ],
)
def test_behind_masked_gradients_no_record_of_an_attack_is_measured(settings):
    model = nn.Sequential(Apply(lambda x: rounded(x).detach()), linear(8, 4))
    images, labels = mid_grey(model, 12)
    labels[0] = (labels[0] + 1) % 4
    records = measured(model, rounded(images), labels, 5, **settings)
    frame = records.frame()
    assert frame["rank"].isna().tolist() == (frame["family"] != "clean").tolist()
    assert frame["fooled_step"].isna().all()
    (warning,) = records.info.warnings
    assert "not measured" in warning


def test_a_few_masked_images_are_left_out_and_the_rest_keep_their_records():
    plain = linear(8, 4)
    images = mid_grey(plain, 24)[0]
    images[[3, 20]] /= 10
    labels = plain(images).argmax(1)
    blind_in_the_dark = Apply(lambda x: torch.where(x.mean((1, 2, 3), True) < 0.2, x.detach(), x))
    found, expected = (
        measured(model, images, labels, 2, method="fpgd").frame().query("eps > 0")["rank"]
        for model in (nn.Sequential(blind_in_the_dark, plain), plain)
    )
    assert found.isna().to_numpy().nonzero()[0].tolist() == [3, 20]
    assert (found.dropna() == expected[found.notna()]).all()


def test_a_softmax_at_the_end_changes_no_record():
    plain = linear(8, 4)
    data = mid_grey(plain, 16)
    found, expected = (
        measured(model, *data, method="fpgd", eps=0.01)
        for model in (nn.Sequential(plain, nn.Softmax(1)), plain)
    )
    pd.testing.assert_frame_equal(found.frame(), expected.frame(), atol=1e-5)
    assert not found.info.warnings


@pytest.mark.slow
def test_such_a_sign_reaches_the_report_of_eval(stripes, trained, tmp_path):
    words = f"model.checkpoint={trained}", f"data.path={stripes}", "out=weak", "attack.bands=full"
    too_weak = "attack.method=fpgd", "attack.eps=4/255,16/255", "attack.step_size=0.00001"
    with pytest.warns(ResultWarning, match="does not fall"):
        evaluate(load_config(*words, *too_weak))
    assert "does not fall" in (tmp_path / "weak/report.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["attack.eps=1.5"], "8/255"),
        (["attack.norm=l1"], "expected linf, l2"),
        (["attack.method=thorough", "attack.loss=dlr"], "no effect"),
        (["attack.target=3"], "likeliest"),
        (["train.adversarial.method=thorough"], "expected fpgd, fpgd_l, strict, apgd, none"),
    ],
)
def test_settings_that_cannot_work_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        load_config(*words)


def test_an_l2_budget_may_exceed_any_in_linf():
    assert load_config("attack.eps=3", "attack.norm=l2").attack.eps == [3]
