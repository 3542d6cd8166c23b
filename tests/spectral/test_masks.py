"""Each kind of mask against its formula, written plainly in float64 NumPy."""

import math
import pickle
import re
from fractions import Fraction

import numpy as np
import pytest
import torch

from lightning_freq import Band, BandFilter, InputError
from lightning_freq.spectral import parse_bands
from tests import reference

SIZES = [(32, 32), (31, 45), (44, 27), (8, 6)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
IN_ORDER = [
    *("full", "lp5", "lp10", "hp3", "bp2-4", "lp4_gauss", "lp10_gauss", "bs2-4_gauss"),
    *("hp3_butter2", "hp3_butter10", "full_or0-45", "bp2-4_or0-45", "not_bp2-4_or0-45"),
    *("bp2-4_or170-10", "lp4_gauss_or45-90", "ring2of10", "not_ring2of10", "ring10of10"),
    *("ring1of3_disc", "not_ring1of3_disc"),
    *("lp3_random2", "lp3_random10", "hp3_gauss_random0", "not_ring1of4_random0"),
]


def grid(height, width):
    return np.meshgrid(*(np.rint(np.fft.fftfreq(n) * n) for n in (height, width)), indexing="ij")


def mirror(mask):
    height, width = mask.shape
    return mask[-np.arange(height) % height][:, -np.arange(width) % width]


def gauss(c, size):
    return 2 ** -((np.hypot(*grid(*size)) / c) ** 2)


def butter(c, n, size):
    return 1 / (1 + (np.hypot(*grid(*size)) / c) ** (2 * n))


def wedge(start, stop, size):
    def inside(ky, kx):
        angle = Fraction(math.degrees(math.atan2(ky, kx))).limit_denominator(10**6) % 180
        return (ky, kx) != (0, 0) and (angle - start) % 180 < ((stop - start) % 180 or 180)

    kept = np.vectorize(inside)(*grid(*size))
    return kept | mirror(kept)


FORMULAS = {
    "lp5_gauss": lambda size: gauss(5, size),
    "hp2.5_gauss": lambda size: 1 - gauss(2.5, size),
    "bp0-4_gauss": lambda size: gauss(4, size),
    "bp2-6_gauss": lambda size: gauss(6, size) - gauss(2, size),
    "lp5_butter1": lambda size: butter(5, 1, size),
    "hp3_butter2": lambda size: 1 - butter(3, 2, size),
    "bs2-6_butter8": lambda size: 1 - butter(6, 8, size) + butter(2, 8, size),
    "bp2-6_or0-45": lambda size: reference.mask("bp2-6", *size) & wedge(0, 45, size),
    "hp2_or45-90": lambda size: reference.mask("hp2", *size) & wedge(45, 90, size),
    "or170-10": lambda size: wedge(170, 10, size),
    "full_or135-180": lambda size: wedge(135, 180, size),
    "full_or0-180": lambda size: reference.mask("hp1", *size),
    "not_lp4_gauss_or90-135": lambda size: 1 - gauss(4, size) * wedge(90, 135, size),
}


def assert_filters_by(name, gains, device="cpu"):
    x = torch.rand(2, 3, *gains.shape, generator=torch.Generator().manual_seed(0))
    fill = np.array([0.2, 0.5, 0.7])[:, None, None]
    expected = fill + np.fft.ifft2(np.fft.fft2(x.double().numpy() - fill) * gains)
    found = BandFilter(name, fill.ravel().tolist())(x.to(device)).cpu()
    np.testing.assert_allclose(found, expected, atol=2e-6)
    rest = BandFilter(~Band.parse(name))(x)
    torch.testing.assert_close(BandFilter(name)(x) + rest, x, atol=2e-6, rtol=0)


def saved(path, array):
    np.save(path, array)
    return str(path)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FORMULAS)
def test_a_mask_is_its_formula_and_its_complement_holds_the_rest(name, device):
    for size in SIZES:
        np.testing.assert_allclose(Band.parse(name).mask(*size), FORMULAS[name](size), atol=1e-12)
        assert_filters_by(name, FORMULAS[name](size), device)


@pytest.mark.parametrize("name", IN_ORDER)
def test_a_name_and_its_complement_parse_back_and_describe_their_mask(name):
    assert str(Band.parse(f" {name.upper()} ")) == name
    for band in (Band.parse(name), ~Band.parse(name)):
        assert re.fullmatch(r"[a-z0-9_.-]+", str(band))
        assert Band.parse(str(band)) == band == ~~band == pickle.loads(pickle.dumps(band))
        gains = band.mask(12, 15).double().numpy()
        np.testing.assert_allclose(gains, mirror(gains), atol=1e-15)
        assert band.mean_gain == gains[0, 0]
        assert band.is_projection == np.isin(gains, (0, 1)).all()
        assert band.bins(12, 15) == round(gains.sum())


def test_bands_sort_by_kind_and_then_by_number():
    assert sorted(sorted(IN_ORDER), key=lambda name: Band.parse(name).sort_key) == IN_ORDER


def test_only_bands_cut_by_radius_have_a_series():
    bands = parse_bands("lp4,hp4_gauss,bp2-6_or0-45,full,or0-45,ring1of2,lp4_random0")
    assert [(band.series, band.radius) for band in bands if band.series] == [
        ("low-pass", 4),
        ("high-pass, Gaussian", 4),
        ("band-pass, 0° to 45°", 4),
    ]


def test_an_ideal_ring_knows_its_edges():
    band = Band.parse("bp15-30")
    assert (band.kind, band.low, band.high, band.radius) == ("bp", 15, 30, 22.5)


def test_what_needs_a_projection_refuses_a_smooth_mask():
    Band.parse("bp2-4_or0-45").require_projection("this test")
    with pytest.raises(InputError, match=r"lp4_gauss.*smooth.*this test needs a projection"):
        Band.parse("lp4_gauss").require_projection("this test")


@pytest.mark.parametrize("name", ["lp2_gauss", "hp3_butter2", "bp1-4_or20-100", "lp3_random1"])
def test_the_gradient_matches_finite_differences(name):
    x = torch.rand(1, 7, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(BandFilter(name, 0.5), x)


@pytest.mark.parametrize("size", [*SIZES, (1, 9), (2, 2), (224, 224)])
def test_equal_rings_divide_the_bins_evenly_by_radius(size):
    masks = [band.mask(*size).numpy() for band in parse_bands("ring1:3of3")]
    assert (sum(masks) == 1).all()
    assert all(abs(mask.sum() - mask.size / 3) < 2 for mask in masks)
    assert all((mask == mirror(mask)).all() for mask in masks)
    radii = np.concatenate([np.sort(np.hypot(*grid(*size))[mask]) for mask in masks])
    assert (np.diff(radii) > -1e-9).all()


@pytest.mark.parametrize("size", SIZES)
def test_rings_of_the_disc_and_their_random_masks_leave_out_the_corners(size):
    disc = np.hypot(*grid(*size)) < min(size) / 2
    masks = [band.mask(*size).numpy() for band in parse_bands("ring1:3of3_disc")]
    assert (sum(masks) == disc).all()
    assert all(abs(mask.sum() - disc.sum() / 3) < 2 for mask in masks)
    radii = np.concatenate([np.sort(np.hypot(*grid(*size))[mask]) for mask in masks])
    assert (np.diff(radii) > -1e-9).all()
    control = Band.parse("ring1of3_disc_random0")
    scattered = control.mask(*size).numpy()
    assert scattered.sum() == masks[0].sum() > (scattered & masks[0]).sum()
    assert not scattered[~disc].any()
    assert ((~control).mask(*size).numpy() == ~scattered).all()


@pytest.mark.parametrize("size", [*SIZES, (1, 9), (2, 2)])
@pytest.mark.parametrize("name", ["lp3", "hp3", "bp1-17", "or0-45", "ring2of2"])
def test_a_random_mask_has_exactly_the_bins_of_its_band(name, size):
    mask = Band.parse(f"{name}_random7").mask(*size).numpy()
    assert mask.sum() == Band.parse(name).bins(*size)
    assert (mask == mirror(mask)).all()


def test_a_random_mask_is_spread_evenly_and_depends_on_its_seed_alone():
    masks = torch.stack([band.mask(32, 32) for band in parse_bands("lp8_random0:99:1")])
    inside = Band.parse("lp8").mask(32, 32)
    assert abs(masks[:, inside].double().mean() - inside.double().mean()) < 0.02
    assert len(masks.unique(dim=0)) == 100
    torch.manual_seed(1)
    assert torch.equal(Band.parse("lp8_random0").mask(32, 32), masks[0])
    assert_filters_by("lp8_random0", masks[0].numpy())


def test_any_part_of_a_name_may_be_a_range():
    names = "lp2:4:2_gauss,bp0:8:4_or0:180:90,ring2:3of8"
    assert [str(band) for band in parse_bands(names)] == [
        *("lp2_gauss", "lp4_gauss", "bp0-4_or0-90", "bp0-4_or90-180", "bp4-8_or0-90"),
        *("bp4-8_or90-180", "ring2of8", "ring3of8"),
    ]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lp4_gaussian", "expected _gauss"),
        ("lp4_butter0", "_butter2"),
        ("full_gauss", "right after lp"),
        ("lp4_or0-45_gauss", "right after lp"),
        ("lp4_or45-45", "two different angles"),
        ("lp4_or0-270", "from 0 to 180"),
        ("lp4_disc", "after an equal ring"),
        ("lp4_periodic_random0", "comes last"),
        ("ring0of4", "from 1 to 4"),
        ("lp1:900:1_random0:900:1", "over 1,000"),
        ("nowhere.npy", "No such file"),
    ],
)
def test_a_mistyped_mask_is_refused_with_the_cause(name, cause):
    with pytest.raises(InputError, match=f'"{name}".*{cause}'):
        parse_bands(name)


@pytest.mark.parametrize("size", SIZES)
def test_an_array_filters_by_its_gains_even_with_part_of_the_mean(size, tmp_path):
    gains = 0.1 + 0.3 * gauss(3, size)
    assert_filters_by(saved(tmp_path / "My Mask_2:b.npy", gains), gains)


def test_an_array_is_named_by_its_content(tmp_path):
    mask = reference.mask("bp2-5", 12, 12)
    band = Band.parse(saved(tmp_path / "a.npy", mask))
    assert band.is_projection
    assert band == Band.parse(str(band))
    assert band == Band.parse(saved(tmp_path / "b.npy", np.asfortranarray(mask, dtype=">f4")))
    assert Band.parse(f"{tmp_path}/a.npy_random3").bins(12, 12) == mask.sum()
    assert band != Band.parse(saved(tmp_path / "a.npy", ~mask))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.eye(8)[::-1] * np.arange(8) / 8, r"not Hermitian.*\[0, 1\].*\[0, 7\]"),
        (np.ones((3, 8, 8)), "expected H×W"),
        (np.full((8, 8), 255), "from 0 to 1"),
        (np.full((8, 8), np.nan), "from 0 to 1"),
        (np.ones((8, 8), complex), "real gains"),
        (np.array([{}]), "np.save"),
        (np.ones((8, 9)), "8×9, and the images are 8×8"),
    ],
)
def test_a_bad_array_is_refused_with_the_cause(array, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Band.parse(saved(tmp_path / "mask.npy", array)).check(8, 8)


def shapes(size):
    ky, kx = np.abs(grid(*size))
    rings = {name: reference.mask(name, *size) for name in ("lp2", "lp14", "hp3", "bp4-8", "bs4-8")}
    return rings | {
        "gauss": gauss(4, size),
        "box": (ky < 5) & (kx < 5),
        "no box": (ky > 3) | (kx > 3),
        "cross": (ky == 0) | (kx == 0),
        "wedge": reference.mask("lp9", *size) & wedge(0, 45, size),
    }


@pytest.mark.parametrize("size", [(32, 32), (31, 45), (32, 45)])
@pytest.mark.parametrize("shape", shapes((8, 8)))
def test_a_centred_array_is_refused_until_its_layout_is_named(shape, size):
    gains = shapes(size)[shape]
    band = Band.parse(saved("plain.npy", gains))
    with pytest.raises(InputError, match="looks centred") as refusal:
        Band.parse(saved("My_mask.npy", np.fft.fftshift(gains)))
    centred, unshifted = re.findall(r"(?m)^  (\S+):", str(refusal.value))
    assert Band.parse(centred) == band
    assert parse_bands(f"{centred}_random0") == parse_bands("plain.npy_random0")
    if size == (32, 32):
        np.testing.assert_allclose(Band.parse(unshifted).mask(*size), np.fft.fftshift(gains))
