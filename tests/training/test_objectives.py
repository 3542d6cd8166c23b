"""Each built-in objective against its definition in float64, and under a Trainer's options."""

import copy
from functools import partial

import numpy as np
import pytest
import timm
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_freq import BandModule
from tests import reference, tiny

IMAGES, LABELS = tiny.labelled(tiny.network())
SOFT = 0.7 * F.one_hot(LABELS, 4) + 0.3 * F.one_hot((LABELS + 1) % 4, 4)
NAMES = ["paired:2", "sensitivity:hp4", "adversarial:in:4/255:1", "trades:in:4/255:6:1"]


def mirror_and_soften(pixels, labels):
    return pixels.flip(3), SOFT


def step(objective, band="lp6"):
    """The logged terms and the gradient of one step, and the same network in float64."""
    network = tiny.network().train()
    exact = copy.deepcopy(network).double()
    module = BandModule(network, band, augment=mirror_and_soften, objective=objective)
    loss = module.training_step((IMAGES, LABELS), 0)
    loss.backward()
    terms = {"loss": loss} | module.train_means.compute_and_reset("")
    return {name: value.item() for name, value in terms.items()}, network[0].weight.grad, exact


def assert_same(found, gradient, expected, exact, tolerance=1e-4):
    expected["loss"].backward()
    assert found == pytest.approx({k: v.item() for k, v in expected.items()}, rel=tolerance)
    wanted = exact[0].weight.grad
    assert (gradient - wanted).norm() < tolerance * wanted.norm()


def seen(images, band="lp6"):
    return torch.tensor(reference.band_filter(images, band, 0))


def cross_entropy(logits, targets, smoothing=0.1):
    return -(((1 - smoothing) * targets + smoothing / 4) * logits.log_softmax(1)).sum(1).mean()


def accuracy(logits):
    return SOFT[range(8), logits.argmax(1)].mean()


def divergence(p, q):
    return (p * (p / q).log()).sum(1).mean()


def ascended(loss_of, clean, start, eps, step_size, steps):
    """F-PGD in lp3, on images that lie within [0, 1]."""

    def clipped(x):
        return (clean + (x - clean).clamp(-eps, eps)).clamp(0, 1)

    x = clipped(start)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(loss_of(x.requires_grad_()), x)
        x = clipped(x.detach() + step_size * seen(gradient, "lp3").sign())
    return x


def test_soft_labels_are_smoothed_and_count_by_their_weight_in_the_accuracy():
    found, gradient, exact = step(None)
    logits = exact(seen(IMAGES.flip(3)))
    expected = {"loss": cross_entropy(logits, SOFT), "top1": accuracy(logits)}
    assert_same(found, gradient, expected, exact)


def test_paired_is_the_mean_of_two_cross_entropies_and_their_jensen_shannon():
    found, gradient, exact = step("paired:12")
    first, second = exact(seen(IMAGES)), exact(seen(IMAGES.flip(3)))
    p, q = first.softmax(1), second.softmax(1)
    terms = {
        "clean": cross_entropy(first, F.one_hot(LABELS, 4)),
        "augmented": cross_entropy(second, SOFT),
        "jensen_shannon": (divergence(p, (p + q) / 2) + divergence(q, (p + q) / 2)) / 2,
        "top1": accuracy(second),
    }
    terms["loss"] = (terms["clean"] + terms["augmented"]) / 2 + 12 * terms["jensen_shannon"]
    assert_same(found, gradient, terms, exact, 2e-3)


def test_sensitivity_penalises_the_bands_share_of_the_gradients_power():
    found, gradient, exact = step("sensitivity:hp3:2")
    logits = exact(inputs := seen(IMAGES.flip(3)).requires_grad_())
    loss = cross_entropy(logits, SOFT)
    (slope,) = torch.autograd.grad(loss, inputs, create_graph=True)
    power = torch.fft.fft2(slope.mean(1)).abs().square()
    radius = torch.tensor(np.hypot(*np.meshgrid(*[np.fft.fftfreq(16, 1 / 16)] * 2)))
    share = (power[:, radius >= 3].sum(1) / power[:, radius > 0].sum(1)).mean()
    terms = {"loss": loss + 2 * share, "cross_entropy": loss, "band_share": share}
    assert_same(found, gradient, terms | {"top1": accuracy(logits)}, exact)


def test_adversarial_training_ascends_the_cross_entropy_of_soft_labels():
    found, gradient, exact = step("adversarial:lp3:12/255:3", "full")
    clean = IMAGES.flip(3).double()
    x = ascended(lambda x: cross_entropy(exact(x), SOFT, 0), clean, clean, 12 / 255, 4 / 255, 3)
    terms = {"loss": cross_entropy(exact(x), SOFT), "top1": accuracy(exact(x))}
    assert_same(found, gradient, terms, exact, 2e-3)


def test_trades_ascends_and_then_penalises_the_divergence(monkeypatch):
    noise = 2 * torch.rand(IMAGES.shape, generator=torch.Generator().manual_seed(1)) - 1
    monkeypatch.setattr("lightning_freq.attacks.base.uniform_noise", lambda *_: noise)
    found, gradient, exact = step("trades:lp3:0.1:6:5", "full")
    clean = IMAGES.flip(3).double()
    p = exact(clean).softmax(1)
    start = clean + 0.1 * seen(noise, "lp3")
    x = ascended(lambda x: divergence(p.detach(), exact(x).softmax(1)), clean, start, 0.1, 0.05, 5)
    terms = {
        "cross_entropy": cross_entropy(exact(clean), SOFT),
        "divergence": divergence(p, exact(x).softmax(1)),
        "top1": accuracy(p),
    }
    terms["loss"] = terms["cross_entropy"] + 6 * terms["divergence"]
    assert_same(found, gradient, terms, exact, 5e-3)


def with_batch_norm():
    first, *others = tiny.network()
    return nn.Sequential(first, nn.BatchNorm2d(6), *others).train()


def fit(module, **options):
    trainer = Trainer(max_epochs=1, **tiny.QUIET | options)
    trainer.fit(module, DataLoader(TensorDataset(IMAGES, LABELS), 2))
    return trainer.callback_metrics["train/loss"]


@pytest.mark.parametrize("objective", NAMES)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_batch_norm_is_updated_once_a_batch_also_in_bf16_and_accumulated(objective, precision):
    module = BandModule(network := with_batch_norm(), augment="apr:1,mixup", objective=objective)
    assert fit(module, precision=precision, accumulate_grad_batches=2).isfinite()
    assert network[1].num_batches_tracked == 4
    assert network[1].training


@pytest.mark.slow
@pytest.mark.parametrize("objective", NAMES)
def test_an_objective_trains_the_same_when_compiled(objective, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    plain, compiled = (
        fit(BandModule(with_batch_norm(), objective=objective, compile=compile))
        for compile in (False, True)
    )
    assert float(compiled) == pytest.approx(float(plain), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("objective", NAMES)
def test_an_objective_trains_on_two_processes(objective):
    module = BandModule(network := with_batch_norm(), augment="cutmix", objective=objective)
    before = network[0].weight.clone()
    assert fit(module, devices=2, strategy="ddp_fork").isfinite()
    assert not torch.equal(network[0].weight, before)


@pytest.mark.parametrize(
    ("name", "options"), [("test_vit", {"img_size": 32}), ("mobilenetv3_small_050", {})]
)
def test_sensitivity_has_a_second_derivative_through_attention_and_hard_gates(name, options):
    network = timm.create_model(name, num_classes=4, **options)
    module = BandModule(network, objective="sensitivity:hp4")
    module.training_step((torch.rand(2, 3, 32, 32), LABELS[:2]), 0).backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters())
