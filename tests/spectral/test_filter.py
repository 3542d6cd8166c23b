import numpy as np
import pytest
import torch

from lightning_freq import BandFilter, InputError
from lightning_freq.spectral import leak, radial_energy
from tests import reference

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def images(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(32, 32), (31, 45), (44, 27), (224, 224)])
@pytest.mark.parametrize("name", ["full", "lp1", "lp5", "lp6.5", "lp13", "hp5", "bp3-6", "bs5-13"])
def test_the_filter_is_the_formula(name, size, device):
    x, fill = images(4, 3, *size), (0.2, 0.5, 0.7)
    expected = reference.band_filter(x, name, np.array(fill)[:, None, None])
    np.testing.assert_allclose(BandFilter(name, fill)(x.to(device)).cpu(), expected, atol=2e-6)


def test_adjacent_bands_sum_to_the_image():
    x = images(3, 37, 50)
    parts = [BandFilter(name)(x) for name in ("lp5", "bp5-10", "bp10-13", "hp13")]
    torch.testing.assert_close(sum(parts), x)


@pytest.mark.parametrize("name", ["lp2", "hp3", "bp2-4"])
def test_the_gradient_matches_finite_differences(name):
    x = images(1, 9, 10).double().requires_grad_()
    assert torch.autograd.gradcheck(BandFilter(name, 0.5), x)
    assert torch.autograd.gradgradcheck(BandFilter(name, 0.5), x)


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_precision_changes_nothing(device):
    x = images(2, 3, 30, 30).to(device)
    with torch.autocast(device, torch.bfloat16):
        inside, half = BandFilter("hp4")(x), BandFilter("hp4")(x.bfloat16())
    assert torch.equal(inside, BandFilter("hp4")(x))
    torch.testing.assert_close(half.float(), inside, atol=0.01, rtol=0)


def test_a_mask_first_made_in_inference_mode_still_gives_gradients():
    x = images(1, 3, 21, 23)
    with torch.inference_mode():
        BandFilter("lp3.3", (0.1, 0.2, 0.3))(x)
    BandFilter("lp3.3")(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))


def test_integer_pixels_are_refused():
    with pytest.raises(InputError, match="255"):
        BandFilter("lp3")(torch.zeros(3, 8, 8, dtype=torch.uint8))


def test_a_wave_has_its_energy_at_its_radius():
    axis = torch.arange(32) * 2 * torch.pi / 32
    wave = torch.cos(3 * axis[:, None] + 4 * axis)[None, None]
    assert radial_energy(wave)[0, 5] == pytest.approx(1)
    assert leak(wave, BandFilter("lp5").band) == pytest.approx(1)
    assert leak(wave, BandFilter("hp5").band) == pytest.approx(0, abs=1e-10)
