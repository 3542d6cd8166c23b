import copy
import random
import warnings

import pytest
import torch
from torch import nn

from lightning_freq import (
    APGD,
    FPGD,
    FPGDL,
    BandFilter,
    InputError,
    ResultWarning,
    StrictPGD,
    ThoroughAttack,
)
from lightning_freq.attacks import FourierZOO, Square
from tests import tiny


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def rounded(x):
    return (x * 255).round() / 255


@pytest.mark.parametrize("attack", [FPGD, FPGDL, StrictPGD, APGD])
@pytest.mark.parametrize("before", [rounded, torch.Tensor.detach, lambda x: x + (x - x).sqrt()])
def test_a_model_with_no_gradient_is_refused_and_no_image_of_it_is_robust(before, attack):
    model = nn.Sequential(Apply(before), tiny.network())
    images, labels = tiny.labelled(model)
    with pytest.raises(InputError, match="masked on 8 of 8 images"):
        attack("hp4", steps=2)(model, images, labels)
    result = attack("hp4", steps=2).run(model, images, labels)
    assert torch.equal(result.images, images)
    assert not result.robust.any()


@pytest.mark.parametrize("attack", [FourierZOO, Square])
def test_a_search_cannot_measure_a_model_that_gives_only_its_answer(attack):
    model = nn.Sequential(tiny.network(), Apply(lambda z: 5.0 * (z == z.amax(1, keepdim=True))))
    with pytest.raises(InputError, match="cannot measure this model"):
        attack(eps=1e-5, queries=5)(model, *tiny.labelled(model))


def test_a_few_masked_images_are_marked_and_the_others_are_measured():
    images, labels = tiny.labelled(tiny.network())
    images[2] /= 10
    labels = tiny.network()(images).argmax(1)
    blind_in_the_dark = Apply(lambda x: torch.where(x.mean((1, 2, 3), True) < 0.2, x.detach(), x))
    with pytest.warns(ResultWarning, match="masked on 1 of 8"):
        result = FPGD(eps=1e-5)(nn.Sequential(blind_in_the_dark, tiny.network()), images, labels)
    assert result.masked.tolist() == (~result.robust).tolist() == [i == 2 for i in range(8)]


@pytest.mark.parametrize("attack", [FPGD, FPGDL, StrictPGD, ThoroughAttack])
def test_a_model_that_filters_the_band_out_is_truly_robust_in_it(attack):
    model = nn.Sequential(BandFilter("lp4"), tiny.network())
    images, labels = tiny.labelled(model, 3)
    with warnings.catch_warnings(action="error"):
        assert attack("hp4")(model, images, labels).robust.all()


def test_a_confident_model_is_not_masked():
    model = nn.Sequential(tiny.network(), Apply(lambda z: 1e5 * z))
    with warnings.catch_warnings(action="error"):
        assert not FPGD()(model, *tiny.labelled(model)).masked.any()


@pytest.mark.parametrize(
    ("scale", "softmax"),
    [(1e4, nn.Softmax(1)), (30, Apply(lambda z: z.exp() / z.exp().sum(1, keepdim=True)))],
)
def test_a_model_that_ends_in_a_softmax_is_attacked_as_its_logits_are(scale, softmax):
    logits = nn.Sequential(tiny.network(), Apply(lambda z: scale * z))
    images, labels = tiny.labelled(logits)
    expected = FPGDL("lp5", 0.02)(logits, images, labels)
    with warnings.catch_warnings(action="error"):
        found = FPGDL("lp5", 0.02)(nn.Sequential(logits, softmax), images, labels)
    torch.testing.assert_close(found.images, expected.images, atol=1e-4, rtol=0)


def test_a_model_that_depends_on_its_batch_is_refused_until_it_sees_one_image_at_a_time():
    model = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), tiny.network())
    with pytest.raises(InputError, match="other images in its batch"):
        FPGD()(model, *tiny.labelled(model))
    alone = Apply(lambda x: torch.cat([model(image) for image in x.split(1)]))
    assert FPGD(steps=1)(alone, *tiny.labelled(alone)).audit.linf.min() > 0


def flip_sometimes(chance, draw):
    return Apply(lambda x: x.flip(-1) if draw() < chance else x)


@pytest.mark.parametrize(
    "before",
    [flip_sometimes(0.05, lambda: torch.rand(())), flip_sometimes(0.5, random.Random(0).random)],
)
def test_a_model_that_is_random_only_now_and_then_is_named_every_time(before):
    model = nn.Sequential(before, tiny.network())
    symmetric, labels = torch.full((1, 3, 16, 16), 0.5), torch.tensor([0])
    for _ in range(5):
        with pytest.warns(ResultWarning, match="not deterministic"):
            FPGD(steps=1)(model, symmetric, labels)


def test_a_draw_that_changes_nothing_gives_no_warning():
    model = nn.Sequential(flip_sometimes(0, lambda: torch.rand(())), tiny.network())
    with warnings.catch_warnings(action="error"):
        assert FPGD(eps=0)(model, *tiny.labelled(model)).robust.all()


@pytest.mark.parametrize(
    ("scale", "cause"), [(lambda x: x * 255, "0–255"), (lambda x: (x - 0.45) / 0.225, "normalised")]
)
def test_input_on_another_scale_is_refused(scale, cause):
    images, labels = tiny.labelled(tiny.network())
    with pytest.raises(InputError, match=cause):
        FPGD()(tiny.network(), scale(images), labels)


@pytest.mark.parametrize("fill", [0, 0.5])
@pytest.mark.parametrize("band", ["lp5", "hp1", "bp2-7"])
def test_filtered_black_and_white_images_pass_without_a_warning(band, fill):
    images, labels = tiny.labelled(tiny.network())
    filtered = BandFilter(band, fill)(images.round())
    with warnings.catch_warnings(action="error"):
        assert FPGD()(tiny.network(), filtered, labels).audit.linf.max() <= 1 / 255 + 1e-6


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_callers_model_and_tensors_stay_as_they_were(mode):
    model = nn.Sequential(Apply(lambda x: x.sub_(0.5)), nn.BatchNorm2d(3), tiny.network()).train()
    model[2].eval()
    images, labels = tiny.labelled(tiny.network())
    state, pixels = copy.deepcopy(model.state_dict()), images.clone()
    with mode():
        result = FPGD("lp5", 0.03)(model, images, labels)
    assert result.audit.linf.min() > 0
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(images, pixels)
    assert [model[1].training, model[2].training] == [True, False]
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


def test_a_budget_in_grey_levels_is_refused():
    with pytest.raises(InputError, match="8/255"):
        FPGD(eps=8)
