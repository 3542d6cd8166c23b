import numpy as np
import pytest
import torch
import torchattacks
from scipy.optimize import linprog
from torch import nn
from torch.nn import functional as F

from lightning_freq import APGD, FPGD, FPGDL, BandFilter, StrictPGD
from tests import reference, tiny

ALL = [FPGD, FPGDL, StrictPGD, APGD]


def linear(size, classes):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * size * size, classes, bias=False))


@pytest.mark.parametrize("attack", [FPGD, FPGDL])
@pytest.mark.parametrize("band", ["full", "lp4", "hp5", "bp3-6"])
@pytest.mark.parametrize("input_band", ["full", "hp2"])
def test_the_papers_attacks_are_their_equations(attack, band, input_band):
    model = linear(15, 4)
    images, labels = tiny.labelled(model, size=15)
    images = BandFilter(input_band, 0.5)(images)
    weight = model[1].weight.detach().double().numpy()
    expected = reference.linear_attack(weight, images, labels, attack.method, band, 0.03, 5)
    np.testing.assert_allclose(
        attack(band, 0.03, 5)(model, images, labels).images, expected, atol=1e-6
    )


def test_fpgd_on_full_is_torchattacks_pgd():
    model = tiny.network()
    images, labels = tiny.labelled(model)
    theirs = torchattacks.PGD(model, 4 / 255, 1 / 255, 10, random_start=False)(images, labels)
    ours = FPGD("full", 4 / 255, 10, step_size=1 / 255)(model, images, labels).images
    assert ((ours - theirs).abs() > 1e-6).float().mean() < 1e-3


@pytest.mark.parametrize("attack", ALL)
@pytest.mark.parametrize("input_band", ["full", "hp3"])
def test_no_budget_changes_nothing(attack, input_band):
    model = tiny.network()
    images, labels = tiny.labelled(model)
    images = BandFilter(input_band)(images)
    assert torch.equal(attack("lp5", eps=0)(model, images, labels).images, images)


@pytest.mark.parametrize("random_start", [False, True])
@pytest.mark.parametrize("attack", ALL)
def test_an_images_result_does_not_depend_on_its_batch(attack, random_start):
    model = tiny.network().double()
    images, labels = tiny.labelled(tiny.network())
    run = attack("bp2-6", 0.02, random_start=random_start)
    whole = run(model, images.double(), labels, stop_when_fooled=True)
    for row in (0, 5):
        one = run(model, images[[row]].double(), labels[[row]], stop_when_fooled=True)
        torch.testing.assert_close(one.images[0], whole.images[row])
        assert one.fooled_step == whole.fooled_step[row]


@pytest.mark.parametrize("attack", [FPGD, FPGDL])
def test_the_fooling_step_gives_the_attack_at_each_smaller_budget(attack):
    model = tiny.network()
    images, labels = tiny.labelled(model, 64)
    step = attack("lp6", 0.03, 6)(model, images, labels, stop_when_fooled=True).fooled_step
    assert len(step.unique()) > 3
    for k in range(1, 7):
        separate = attack("lp6", 0.005 * k, k)(model, images, labels).robust
        assert torch.equal(separate, (step < 0) | (step > k))


@pytest.mark.parametrize("band", ["full", "lp3", "bp3-6", "hp6", "bs2-5"])
@pytest.mark.parametrize("random_start", [False, True])
def test_strict_keeps_its_three_promises_on_saturated_images(band, random_start):
    model = tiny.network()
    images, labels = tiny.labelled(model)
    images[:4, :, :6] = 1
    result = StrictPGD(band, 0.03, random_start=random_start)(model, images, labels)
    delta = result.images - images
    assert 0.02 < delta.abs().max() <= 0.03 + 1e-7
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert reference.leak(delta, band).max() < 1e-4


@pytest.mark.parametrize("band", ["lp3", "bp2-4", "hp3"])
def test_strict_nears_the_optimum_of_a_linear_program(band):
    size, eps, model = 10, 0.05, linear(10, 2)
    images, labels = tiny.labelled(model, 3, size)
    delta = StrictPGD(band, eps, steps=200)(model, images, labels).images - images
    basis = np.eye(size * size).reshape(-1, size, size)
    outside = (basis - reference.band_filter(basis, band)).reshape(size * size, -1)
    values, vectors = np.linalg.eigh(outside)
    constraints = np.kron(np.eye(3), vectors[:, values > 0.5].T)
    weight = model[1].weight.detach().numpy()
    for image, label, ours in zip(images.flatten(1).numpy(), labels, delta, strict=True):
        gain = weight[1 - label] - weight[label]
        bounds = np.stack([np.maximum(-eps, -image), np.minimum(eps, 1 - image)], axis=1)
        best = -linprog(-gain, A_eq=constraints, b_eq=np.zeros(len(constraints)), bounds=bounds).fun
        assert 0.9 * best < gain @ ours.flatten().numpy() < 1.02 * best


@pytest.mark.parametrize("band", ["full", "lp4", "bp2-8", "hp3"])
def test_apgd_is_at_least_as_strong_as_fpgd_within_the_same_budget(band):
    model = tiny.network()
    images, labels = tiny.labelled(model, 64)
    fpgd, apgd = (attack(band, 0.01, 20)(model, images, labels) for attack in (FPGD, APGD))
    assert 0 < apgd.robust.sum() <= fpgd.robust.sum() < 64
    assert F.cross_entropy(apgd.logits, labels) >= F.cross_entropy(fpgd.logits, labels) - 1e-4
    assert apgd.audit.linf.max() <= 0.01 + 1e-7
    assert not apgd.audit.out_of_range.any()


def test_the_audit_matches_numpy():
    model = tiny.network()
    images, labels = tiny.labelled(model)
    for attack in (FPGD, FPGDL):
        result = attack("bp3-6", 0.03)(model, images, labels)
        attacked, audit = result.images.numpy(), result.audit
        delta = attacked - images.numpy()
        np.testing.assert_allclose(audit.linf, np.abs(delta).max((1, 2, 3)))
        np.testing.assert_allclose(audit.l2, np.sqrt((delta**2).sum((1, 2, 3))), rtol=1e-5)
        np.testing.assert_allclose(audit.leak, reference.leak(delta, "bp3-6"), atol=1e-6)
        assert (
            audit.out_of_range.tolist() == ((attacked < 0) | (attacked > 1)).sum((1, 2, 3)).tolist()
        )


@pytest.mark.cuda
@pytest.mark.parametrize("attack", ALL)
def test_a_gpu_fools_the_same_images(attack):
    model = tiny.network()
    images, labels = tiny.labelled(model, 64)
    on_cpu = attack("lp6", 0.01)(model, images, labels).robust
    on_gpu = attack("lp6", 0.01)(model.cuda(), images.cuda(), labels.cuda()).robust
    assert (on_cpu != on_gpu.cpu()).sum() <= 1
