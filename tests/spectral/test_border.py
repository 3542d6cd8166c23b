import pickle

import numpy as np
import pytest
import torch

from lightning_freq import FPGD, Band, BandFilter, InputError, StrictPGD, load_config
from lightning_freq.spectral.border import smooth_part
from lightning_freq.spectral.energy import BandEnergy
from tests import reference

SIZES = [(16, 16), (15, 18), (20, 13)]


def sloping(*size):
    noise = torch.rand(4, 3, *size, generator=torch.Generator().manual_seed(0))
    return 0.3 * noise + torch.linspace(0, 0.4, size[0])[:, None] + torch.linspace(0.3, 0, size[1])


def test_the_smooth_part_solves_moisans_least_squares_problem():
    """s has the least energy across inner edges, and x − s across the border, with mean 0."""
    x = sloping(5, 6)[0, 0].double()
    pixel, rows, targets = np.eye(30).reshape(5, 6, 30), [np.ones(30)], [0.0]
    for (i, j), (di, dj) in ((at, step) for at in np.ndindex(5, 6) for step in ((0, 1), (1, 0))):
        other = (i + di) % 5, (j + dj) % 6
        rows.append(pixel[i, j] - pixel[other])
        targets.append(float(x[i, j] - x[other]) if i + di == 5 or j + dj == 6 else 0.0)
    solved = np.linalg.lstsq(np.array(rows), np.array(targets))[0].reshape(5, 6)
    np.testing.assert_allclose(smooth_part(x), solved, atol=1e-12)
    np.testing.assert_allclose(reference.smooth_part(x), solved, atol=1e-12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["lp3", "hp5", "bp3-6", "bs2-7"])
def test_a_periodic_band_is_its_definition_and_its_complement_holds_the_rest(name, size, device):
    x, fill, band = sloping(*size), (0.2, 0.5, 0.7), Band.parse(f"{name}_periodic")
    expected = reference.periodic_filter(x, name, np.array(fill)[:, None, None])
    np.testing.assert_allclose(BandFilter(band, fill)(x.to(device)).cpu(), expected, atol=2e-6)
    torch.testing.assert_close(BandFilter(band)(x) + BandFilter(~band)(x), x)


@pytest.mark.parametrize("name", ["lp3", "hp2_gauss", "ring2of3_disc", "not_or0-45", "lp3_random1"])
def test_any_band_takes_the_suffix_and_its_gradient_matches_finite_differences(name):
    band = Band.parse(f"{name}_periodic")
    assert band.plain == Band.parse(name)
    assert Band.parse(str(band)) == band == ~Band.parse(str(~band))
    assert pickle.loads(pickle.dumps(band)) == band
    x = sloping(6, 7)[0, 0].double()
    with torch.inference_mode():
        BandFilter(band)(x)
    assert torch.autograd.gradcheck(BandFilter(band, 0.5), x.requires_grad_())
    assert torch.autograd.gradgradcheck(BandFilter(band, 0.5), x, fast_mode=True)


def test_half_precision_is_filtered_in_fp32():
    x, band_filter = sloping(15, 18), BandFilter("hp4_periodic")
    with torch.autocast("cpu", torch.bfloat16):
        half = band_filter(x.bfloat16())
    assert torch.equal(half, band_filter(x.bfloat16().float()).bfloat16())


def test_a_ramps_high_band_is_its_border():
    ramp = torch.linspace(0.2, 0.8, 64).expand(1, 3, 64, 64)
    assert BandFilter("hp16_periodic")(ramp).std() < BandFilter("hp16")(ramp).std() / 50
    assert BandEnergy(ramp).columns(Band.parse("hp16"))["border_share"] > 0.95


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["full", "lp3", "hp5", "lp3_periodic", "hp5_periodic"])
def test_the_energy_columns_are_those_of_the_filtered_image(name, size):
    x, plain = sloping(*size), name.removesuffix("_periodic")
    border = reference.band_filter(reference.smooth_part(x), plain)
    filtered = reference.band_filter(x, plain)
    if name != plain:
        filtered = reference.periodic_filter(x, plain)
        border = reference.smooth_part(x) * (plain == "lp3")
    whole, kept, smooth = (one.var((2, 3)).mean(1) for one in (x.numpy(), filtered, border))
    found = BandEnergy(x).columns(Band.parse(name))
    np.testing.assert_allclose(found["energy_kept"], kept / whole, rtol=1e-4)
    np.testing.assert_allclose(found["rms"], kept**0.5, rtol=1e-4)
    np.testing.assert_allclose(found["border_share"], np.minimum(smooth / kept, 1), rtol=1e-4)


@pytest.mark.parametrize(
    "make", [FPGD, StrictPGD, lambda name: load_config(f"eval.perturbations=noise:{name}:0.1")]
)
def test_what_needs_a_set_of_frequencies_refuses_a_periodic_band(make):
    with pytest.raises(InputError, match='Use "hp4" there'):
        make("hp4_periodic")
