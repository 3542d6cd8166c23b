import warnings

import numpy as np
import pytest
import torch
from torch import nn

from lightning_freq import (
    FPGD,
    BandFilter,
    InputError,
    MinNormAttack,
    ResultWarning,
    StrictPGD,
    ThoroughAttack,
    analyze,
)
from lightning_freq.attacks import thorough
from tests import reference, tiny
from tests.attacks.test_guards import Apply
from tests.attacks.test_methods import linear


def mid_grey(model, count=64, size=8):
    """Far enough from 0 and 1 that the pixel range binds no attack."""
    images = tiny.labelled(model, count, size)[0] * 0.6 + 0.2
    return images, model(images).argmax(1)


def exactly_robust(model, images, labels, band, eps, order):
    """A linear model's lead can rise by ε times the dual norm of its in-band gradient."""
    weight = model[1].weight.detach().double().numpy()
    logits = images.flatten(1).double().numpy() @ weight.T
    gradients = (weight - weight[labels, None]).reshape(len(images), -1, *images.shape[1:])
    in_band = reference.band_filter(gradients, band).reshape(*logits.shape, -1)
    leads = logits - logits[np.arange(len(labels)), labels, None]
    worst = leads + eps * np.linalg.norm(in_band, order, axis=2)
    worst[np.arange(len(labels)), labels] = -np.inf
    return torch.tensor(worst.max(1) < 0), worst.max(1)


@pytest.fixture
def few_queries(monkeypatch):
    """For models so small that the last search needs a tenth of its queries."""
    fewer = (*thorough.QUERY_STAGES[:-1], thorough.QueryStage(500, least_share=1.0))
    monkeypatch.setattr(thorough, "QUERY_STAGES", fewer)


@pytest.mark.parametrize(
    ("band", "norm", "eps"),
    [("full", "l2", 0.1), ("lp3", "l2", 0.2), ("hp3", "l2", 0.15), ("full", "linf", 0.01)],
)
def test_it_finds_a_linear_models_worst_case(band, norm, eps):
    model = linear(8, 10)
    images, labels = mid_grey(model)
    robust, worst = exactly_robust(model, images, labels, band, eps, 2 if norm == "l2" else 1)
    with warnings.catch_warnings(action="error"):
        result = ThoroughAttack(band, eps, norm)(model, images, labels)
    assert 10 < robust.sum() < 54
    assert torch.equal(result.robust, robust)
    top = model(result.images).detach().topk(2).values
    np.testing.assert_allclose((top[:, 1] - top[:, 0])[robust], worst[robust], atol=1e-4)


def test_it_finds_a_class_that_is_unlikely_and_yet_the_nearest():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 6))
    with torch.no_grad():
        model[1].weight.zero_()[1:, 0] = 1e-3
        model[1].weight[5, 1:] = 30 * (-1) ** torch.arange(191)
        model[1].bias.copy_(torch.tensor([0.0, -1, -2, -3, -4, -65]))
    images, labels = torch.full((2, 3, 8, 8), 0.5), torch.tensor([0, 1])
    result = ThoroughAttack(eps=0.01)(model, images, labels)
    assert result.stage == ["survey", "clean"]
    assert model(result.images).argmax(1).tolist() == [5, 0]


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.15)])
@pytest.mark.parametrize("band", ["lp4", "bp3-6", "hp4"])
def test_it_keeps_its_promises_and_fools_all_that_strict_fools(band, norm, eps):
    model = tiny.network()
    images, labels = tiny.labelled(model, 16)
    result = ThoroughAttack(band, eps, norm)(model, images, labels)
    strict = StrictPGD(band, eps, norm=norm)(model, images, labels)
    assert not (result.robust & ~strict.robust).any()
    assert torch.equal(model(result.images).argmax(1) == labels, result.robust)
    delta = (result.images - images).flatten(1)
    assert delta.norm(p=2 if norm == "l2" else torch.inf, dim=1).max() <= eps + 1e-6
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert reference.leak(result.images - images, band).max() < 1e-4


def test_a_stage_that_breaks_a_promise_fools_nothing(monkeypatch):
    model = linear(8, 4)
    images, labels = mid_grey(model, 16)
    honest = ThoroughAttack(eps=0.005)(model, images, labels)
    monkeypatch.setattr(thorough.Climb, "clip", lambda self, x, state: x)
    cheating = ThoroughAttack(eps=0.005)(model, images, labels)
    assert cheating.audit.linf.max() < 0.005 + 1e-6
    assert cheating.robust.sum() >= honest.robust.sum() > 0


def test_an_images_result_and_cost_do_not_depend_on_its_batch():
    model = tiny.network().double()
    images, labels = tiny.labelled(tiny.network(), 24)
    seen = []
    model.register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    attack = ThoroughAttack(eps=0.006)
    whole = attack(model, images.double(), labels)
    assert max(seen) == 24
    parts = [
        attack(model, images[rows].double(), labels[rows]) for rows in torch.arange(24).split(9)
    ]
    torch.testing.assert_close(torch.cat([part.images for part in parts]), whole.images)
    assert torch.equal(torch.cat([part.passes for part in parts]), whole.passes)
    assert [stage for part in parts for stage in part.stage] == whole.stage
    assert len(whole.passes[whole.robust].unique()) > 1


@pytest.mark.parametrize("random", [False, True])
def test_the_passes_are_those_that_the_model_saw(random):
    model = nn.Sequential(Apply(lambda x: x + random * 1e-3 * torch.randn_like(x)), linear(8, 3))
    images, labels = mid_grey(model, 4)
    forward, backward = [], []
    model.register_forward_hook(lambda _, given, __: forward.append(len(given[0])))
    model.register_full_backward_hook(lambda _, given, __: backward.append(len(given[0])))
    result = ThoroughAttack(eps=0.005).run(model, images, labels, is_random=random)
    # One more pass looks for rounding in the model.
    assert result.forward_passes.sum() + 1 == sum(forward)
    assert result.backward_passes.sum() == sum(backward) > 0


MASKS = {
    "integers": lambda x: (x * 255).round().int() / 255,
    "misleading": lambda x: 2 * x.detach() - x,
    "ripples": lambda x: x + 1e-4 * torch.sin(1e6 * x),
}


@pytest.mark.usefixtures("few_queries")
@pytest.mark.parametrize(
    ("mask", "band", "norm", "eps"),
    [*((mask, "full", "linf", 4 / 255) for mask in MASKS), ("integers", "lp3", "l2", 0.4)],
)
def test_behind_masked_gradients_it_fools_images_and_calls_none_robust(mask, band, norm, eps):
    plain = linear(8, 3)
    images, labels = mid_grey(plain, 48)
    model = nn.Sequential(Apply(MASKS[mask]), plain)
    truth = exactly_robust(plain, images, labels, band, eps, 2 if norm == "l2" else 1)[0].sum()
    result = ThoroughAttack(band, eps, norm).run(model, images, labels)
    standing = result.fooled_step < 0
    assert (
        FPGD(band, eps, norm=norm).run(model, images, labels).fooled_step < 0
    ).sum() > truth + 12
    assert standing.sum() <= truth + 3
    assert result.masked.sum() > 24
    assert {"square", "zoo"} & set(result.stage)


@pytest.mark.usefixtures("few_queries")
@pytest.mark.parametrize("attack", [ThoroughAttack(eps=1e-6), MinNormAttack(norm="l2")], ids=str)
def test_a_rough_model_with_true_gradients_is_not_taken_for_masked(attack):
    """On a flat image it reacts to the faintest noise, as a pretrained MobileNet can."""

    def logits(x):
        texture = torch.tanh((1000 * (x - 0.5)).square()).mean((1, 2, 3))
        return torch.stack([0.8 - x[:, 0].mean((1, 2)), 0.1 * texture], 1)

    images, labels = torch.full((8, 3, 32, 32), 0.5), torch.zeros(8, dtype=torch.long)
    assert not attack.run(Apply(logits), images, labels, seeds=range(8)).masked.any()


@pytest.mark.usefixtures("few_queries")
def test_a_masked_model_is_refused_unless_every_image_is_fooled():
    model = nn.Sequential(Apply(MASKS["integers"]), linear(8, 3))
    images, labels = mid_grey(model, 8)
    with pytest.raises(InputError, match="cannot measure this model"):
        ThoroughAttack(eps=0.1 / 255)(model, images, labels)
    assert not ThoroughAttack(eps=0.2)(model, images, labels).robust.any()


def test_an_attack_with_no_method_named_is_never_weaker_than_strict():
    model = linear(8, 10)
    data = mid_grey(model, 32)

    def top1(**attack):
        return analyze(model, data, "full", attack=attack, gradient_limit=0).attacked["top1"].item()

    exact = exactly_robust(model, *data, "full", 0.01, 1)[0].float().mean()
    assert top1(eps=0.01) == exact <= top1(eps=0.01, method="strict")


@pytest.mark.parametrize(
    "head", [lambda z: 1e4 * z, lambda z: (200 * z).softmax(1), lambda z: z.log_softmax(1)]
)
def test_no_head_that_keeps_the_prediction_changes_the_result(head):
    plain = linear(8, 4)
    images, labels = mid_grey(plain)
    robust = exactly_robust(plain, images, labels, "full", 0.01, 1)[0]
    result = ThoroughAttack(eps=0.01)(nn.Sequential(plain, Apply(head)), images, labels)
    assert torch.equal(result.robust, robust)


def test_it_averages_over_a_models_randomness():
    plain = linear(8, 3)
    images, labels = mid_grey(plain, 24)
    # The answers hardly vary, and each gradient is mostly noise.
    noise = Apply(lambda x: x + 3 * torch.randn_like(x) * (x - x.detach()) + 2e-3 * torch.randn(()))
    model = nn.Sequential(noise, plain)
    truth = exactly_robust(plain, images, labels, "full", 0.02, 1)[0].sum()
    with pytest.warns(ResultWarning, match="not deterministic"):
        result = ThoroughAttack(eps=0.02)(model, images, labels)
    with pytest.warns(ResultWarning, match="mean logits"):
        averaged = FPGD(eps=0.02)(model, images, labels)
    assert FPGD(eps=0.02).run(model, images, labels).robust.sum() > truth + 6
    assert averaged.robust.sum() <= truth + 5
    assert abs(result.robust.sum() - truth) <= 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_hides_nothing(dtype):
    images, labels = mid_grey(linear(8, 4))
    truth = exactly_robust(linear(8, 4), images, labels, "full", 0.02, 1)[0]
    result = ThoroughAttack(eps=0.02)(linear(8, 4).to(dtype), images, labels)
    assert (result.robust != truth).sum() <= 2


@pytest.mark.cuda
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.15)])
@pytest.mark.parametrize("band", ["full", "lp6"])
@pytest.mark.parametrize("before", [nn.Identity(), Apply(torch.Tensor.detach)])
@pytest.mark.usefixtures("few_queries")
def test_a_gpu_fools_the_same_images(before, band, norm, eps):
    model, attack = nn.Sequential(before, tiny.network()), ThoroughAttack(band, eps, norm)
    images, labels = tiny.labelled(model, 32)
    on_cpu = attack.run(model, images, labels).fooled_step < 0
    on_gpu = attack.run(model.cuda(), images.cuda(), labels.cuda()).fooled_step < 0
    assert (on_cpu != on_gpu.cpu()).sum() <= 2


ROUNDINGS = {
    "round": lambda x: (x * 255).round() / 255,
    "in place": lambda x: (x * 255).add_(0.5).floor_() / 255,
    "function": lambda x: torch.round(x * 255) / 255,
    "division": lambda x: (x * 255 + 0.5) // 1 / 255,
}


class Halves(nn.Module):
    """The sum of two linear models, of which the second sees its input through `mask`."""

    def __init__(self, mask):
        super().__init__()
        self.mask, self.first, self.second = mask, linear(8, 3), linear(8, 3)
        self.second[1].weight.data = 2 * self.second[1].weight.data.roll(7, 1)
        self.whole = linear(8, 3)
        self.whole[1].weight.data = self.first[1].weight.data + self.second[1].weight.data

    def forward(self, pixels):
        return self.first(pixels) + self.second(self.mask(pixels))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_gradients_pass_through_rounding_in_a_part_of_the_model(rounding):
    model = Halves(ROUNDINGS[rounding])
    images = ROUNDINGS["round"](mid_grey(model.whole, 48)[0])
    labels = model(images).argmax(1)
    truth = exactly_robust(model.whole, images, labels, "full", 3 / 255, 1)[0]
    left_by_fpgd = FPGD(eps=3 / 255).run(model, images, labels).fooled_step < 0
    assert 5 < truth.sum() < left_by_fpgd.sum() - 5
    assert torch.equal(ThoroughAttack(eps=3 / 255)(model, images, labels).robust, truth)


@pytest.mark.usefixtures("few_queries")
@pytest.mark.parametrize("mask", [torch.Tensor.detach, MASKS["integers"]])
@pytest.mark.parametrize(
    "attack", [ThoroughAttack(eps=1 / 255), MinNormAttack("lp3", "l2")], ids=str
)
def test_a_part_of_the_model_without_a_gradient_is_not_measured(mask, attack):
    model = Halves(mask)
    images, labels = mid_grey(model, 24)
    with pytest.raises(InputError, match="cannot measure this model"):
        attack(model, images, labels)


def many_classes(classes):
    """Every class has a weight of length 1, and its own share of that in the low band."""
    torch.manual_seed(0)
    noise = torch.randn(classes, 3, 16, 16)
    noise += 4 * torch.rand(classes, 1, 1, 1) ** 8 * BandFilter("lp3")(noise)
    weight = nn.functional.normalize((noise - noise.mean((2, 3), keepdim=True)).flatten(1))
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, classes, bias=False)).requires_grad_(False)
    model[1].weight.copy_(weight)
    images = 0.5 + 0.5 * weight[:60].view(-1, 3, 16, 16) + 0.05 * torch.randn(60, 3, 16, 16)
    return model, images.clamp(0.2, 0.8), model(images.clamp(0.2, 0.8)).argmax(1)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [100, 1000])
def test_among_many_classes_it_finds_the_rival_that_is_nearest_within_the_band(classes):
    model, images, labels = many_classes(classes)
    truth = exactly_robust(model, images, labels, "lp3", 0.55, 2)[0]
    result = ThoroughAttack("lp3", 0.55, "l2")(model, images, labels)
    assert torch.equal(result.robust, truth)
    assert "widen" in result.stage
    assert torch.equal(MinNormAttack("lp3", "l2")(model, images, labels).distance > 0.55, truth)


def test_a_search_in_bf16_is_judged_in_fp32(monkeypatch):
    model = tiny.network()
    images, labels = tiny.labelled(model, 24)
    attacks = ThoroughAttack(eps=2 / 255), MinNormAttack(norm="l2")
    robust, distance = (
        attacks[0](model, images, labels).robust,
        attacks[1](model, images, labels).distance,
    )
    types = set()
    model[0].register_forward_hook(lambda _, __, output: types.add(output.dtype))
    monkeypatch.setattr("lightning_freq.attacks.forward.has_bf16", lambda _: True)
    monkeypatch.setattr("lightning_freq.attacks.forward._WEIGHTS_FOR_BF16", 0)
    thorough, nearest = (attack(model, images, labels) for attack in attacks)
    assert types == {torch.float32, torch.bfloat16}
    assert torch.equal(thorough.robust, robust)
    torch.testing.assert_close(thorough.logits, model(thorough.images))
    torch.testing.assert_close(nearest.distance, distance, rtol=0.01, atol=0)
