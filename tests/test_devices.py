"""Filters, attacks and training off the CPU: on a fake device, and on a GPU if there is one."""

import warnings
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_freq import BandDataModule, BandFilter, BandModule, MinNormAttack, explain
from lightning_freq.attacks import BLACK_BOX_METHODS, METHODS, ThoroughAttack
from lightning_freq.data.batches import ResidentImages
from tests import fake_device, tiny

BANDS = [
    "full",
    "lp3",
    "hp3",
    "bp2-6",
    "bs2-6",
    "hp3_gauss",
    "lp6_or0-45",
    "lp6_random0",
    "ring2of4",
]
ATTACKS = {
    **{name: make("lp6", 8 / 255, steps=3) for name, make in METHODS.items()},
    **{name: make("full", 8 / 255, queries=8) for name, make in BLACK_BOX_METHODS.items()},
    "random start": METHODS["fpgd"]("lp6", 8 / 255, steps=3, random_start=True),
    "l2": METHODS["apgd"]("lp6", 0.2, steps=3, random_start=True, norm="l2", loss="dlr"),
}


@contextmanager
def real_gpu():
    gpu = SimpleNamespace(waits=[])

    def note(message, _category, file, line, *_):
        if "called a synchronizing CUDA operation" in str(message):
            gpu.waits.append(f"{file}:{line}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield gpu
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    is_real = request.param == "cuda"
    if not is_real:
        autocast = torch.autocast
        monkeypatch.setattr(torch, "autocast", lambda _, *a, **k: autocast("cpu", *a, **k))
    with real_gpu() if is_real else fake_device.fake_gpu() as gpu:
        gpu.device = torch.device("cuda", 0) if is_real else fake_device.DEVICE
        yield gpu


def waits_in(gpu, action):
    """Those of a second call, by when masks and constants are on the device."""
    action()
    gpu.waits.clear()
    action()
    return list(gpu.waits)


def test_the_device_refuses_a_cpu_tensor_and_notices_a_wait(gpu):
    ones = torch.ones(3).to(gpu.device)
    with pytest.raises(RuntimeError, match=r"(?i)cpu"):
        ones + torch.ones(3)
    assert not waits_in(gpu, lambda: (ones * 2).sum())
    for wait in (ones.tolist, lambda: ones[ones > 0], lambda: float(ones.sum())):
        assert waits_in(gpu, wait)


@pytest.mark.parametrize("band", BANDS)
def test_a_filter_and_its_gradient_stay_on_the_device_and_never_wait(gpu, band):
    def both(images):
        images = images.detach().requires_grad_()
        filtered = BandFilter(band, (0.4, 0.5, 0.6))(images)
        return filtered, *torch.autograd.grad(filtered.square().sum(), images)

    images = torch.rand(2, 3, 16, 15, generator=torch.Generator().manual_seed(0))
    moved = images.to(gpu.device)
    torch.testing.assert_close([part.cpu() for part in both(moved)], list(both(images)))
    assert not waits_in(gpu, lambda: both(moved))


@pytest.mark.parametrize("stop_when_fooled", [False, True])
@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_stays_on_the_device(gpu, name, stop_when_fooled):
    model, attack = tiny.network(), ATTACKS[name]
    images, labels = tiny.labelled(model, count=4)
    expected = attack(model, images, labels, stop_when_fooled=stop_when_fooled)
    moved = [part.to(gpu.device) for part in (model, images, labels)]
    found = attack(*moved, stop_when_fooled=stop_when_fooled)
    assert found.images.device == gpu.device
    assert found.robust.tolist() == expected.robust.tolist()
    assert found.audit.linf.tolist() == pytest.approx(expected.audit.linf.tolist(), abs=1e-3)


@pytest.mark.slow
def test_every_stage_of_the_thorough_attack_stays_on_the_device():
    model = tiny.network()
    images, labels = tiny.labelled(model, count=2, size=10)
    with fake_device.fake_gpu():
        moved = [part.to(fake_device.DEVICE) for part in (model, images, labels)]
        # Too small a budget to fool anything, so that no stage is left out.
        assert ThoroughAttack(eps=1e-5)(*moved).robust.tolist() == [True, True]


# Not `strict`, which waits to learn when its projection has converged.
@pytest.mark.parametrize("method", ["fpgd", "fpgd_l", "apgd"])
def test_more_steps_of_an_attack_add_no_waits(gpu, method):
    model = tiny.network()
    moved = [part.to(gpu.device) for part in (model, *tiny.labelled(model, count=4))]
    few, many = (
        waits_in(gpu, partial(METHODS[method]("lp6", steps=steps).run, *moved)) for steps in (2, 8)
    )
    assert len(many) == len(few), many


@pytest.mark.parametrize(
    ("data", "recipe", "most"),
    [
        ({}, {}, 0),
        ({"random_bands": ["lp4", "hp4"]}, {}, 0),
        # The random start goes there, and the check of the gradients comes back.
        ({}, {"adversarial": {"method": "fpgd", "random_start": True}}, 2),
    ],
    ids=["plain", "random bands", "adversarial"],
)
def test_a_training_step_stays_on_the_device_and_seldom_waits(gpu, stripes, data, recipe, most):
    data = BandDataModule(stripes, "lp10", size=32, batch_size=8, **data)
    loaded = next(iter(data.train_dataloader()))
    module = BandModule(tiny.network(classes=3), "lp10", **recipe).to(gpu.device).train()
    module.trainer = SimpleNamespace(current_epoch=1, precision="32-true")

    def step():
        batch = data.on_after_batch_transfer(data.transfer_batch_to_device(loaded, gpu.device, 0))
        module.training_step(batch, 0).backward()

    waits = waits_in(gpu, step)
    assert len(waits) <= most, waits
    assert all(weight.grad.device == gpu.device for weight in module.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_distances_are_the_same_on_the_device(gpu, norm):
    model, attack = tiny.network(), MinNormAttack("lp6", norm)
    images, labels = tiny.labelled(model, count=3)
    expected = attack(model, images, labels).distance
    found = attack(*(part.to(gpu.device) for part in (model, images, labels))).distance
    assert found.device == gpu.device
    assert found.tolist() == pytest.approx(expected.tolist(), rel=0.03)


def test_attributions_are_the_same_on_the_device(gpu):
    model = tiny.network()
    images = tiny.labelled(model, count=2)[0]
    expected = explain(model, images).maps
    found = explain(model.to(gpu.device), images.to(gpu.device)).maps
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-2)


def test_a_small_array_is_cropped_on_the_device_without_a_wait(gpu):
    levels = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    np.savez("data.npz", images=levels, labels=np.arange(40) % 2)
    source = BandDataModule("data.npz", batch_size=8).train_dataloader().dataset._source
    keys = [(3, index) for index in range(8)]
    resident = ResidentImages(source, gpu.device)
    expected = torch.stack([source[key].pixels for key in keys])
    assert torch.equal(resident.__getitems__(keys).pixels.cpu(), expected)
    assert not waits_in(gpu, lambda: resident.__getitems__(keys))
