import foolbox
import pytest
import torch
import torchattacks

from lightning_freq import APGD, FPGD, StrictPGD
from lightning_freq.data.classes import imagenet_classes
from lightning_freq.data.decode import decode
from lightning_freq.data.transforms import CenterCrop
from lightning_freq.models.optimise import frozen_copy
from tests import reference

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(resnet18):
    return frozen_copy(resnet18)


@pytest.fixture(scope="module")
def every_fifth(real_data, resnet18):
    files = sorted((real_data / "imagenet-val-500").glob("n*/*"))[::5]
    images = torch.stack([CenterCrop.of(resnet18.spec)(decode(file, file)) for file in files]) / 255
    return images, torch.tensor([imagenet_classes().index(file.parent.name) for file in files])


def test_robust_accuracy_is_that_of_torchattacks_and_foolbox(model, every_fifth):
    images, labels = (tensor[:64] for tensor in every_fifth)
    eps, steps = 0.25 / 255, 5
    ours = FPGD("full", eps, steps)(model, images, labels, stop_when_fooled=True).robust
    attacked = torchattacks.PGD(model, eps, eps / steps, steps, random_start=False)(images, labels)
    pgd = foolbox.attacks.LinfPGD(abs_stepsize=eps / steps, steps=steps, random_start=False)
    fooled = pgd(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=eps)[2]
    assert 5 < ours.sum() < 45
    assert (ours != (model(attacked).argmax(1) == labels)).sum() <= 1
    assert (ours != ~fooled).sum() <= 1


def test_apgd_is_as_strong_as_apgd_ce(model, every_fifth):
    images, labels = (tensor[:64] for tensor in every_fifth)
    ours = APGD("full", 0.25 / 255, 10)(model, images, labels, stop_when_fooled=True).robust
    attacked = torchattacks.APGD(model, eps=0.25 / 255, steps=10)(images, labels)
    theirs = model(attacked).argmax(1) == labels
    print(f"robust of 64: ours {ours.sum()}, APGD-CE {theirs.sum()}")
    assert min(ours.sum(), theirs.sum()) > 0
    assert abs(ours.sum() - theirs.sum()) <= 2


@pytest.mark.parametrize(("band", "share"), [("bp0-15", 0.65), ("bp30-45", 0.7), ("bp90-105", 0.7)])
def test_strict_fools_resnet18_within_its_promises(model, every_fifth, band, share):
    images, labels = (tensor[::2] for tensor in every_fifth)
    result = StrictPGD(band, 2 / 255, 10)(model, images, labels, stop_when_fooled=True)
    right = result.fooled_step != 0
    delta = (result.images - images)[right]
    print(f"{band}: fooled {(~result.robust[right]).sum()} of {right.sum()}")
    assert (images[right] == 1).any()
    assert delta.abs().max() <= 2 / 255 + 1e-7
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert reference.leak(delta, band).max() < 1e-4
    assert (~result.robust[right]).float().mean() >= share
