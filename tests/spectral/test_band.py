import numpy as np
import pytest

from lightning_freq import Band, InputError, ResultWarning
from lightning_freq.spectral import parse_bands
from tests import reference

NAMES = ["full", "lp65", "hp30", "bp15-30", "bs15-30", "lp7.5", "bp0-15", "bs0-4.25"]


@pytest.mark.parametrize(
    ("name", "bins"),
    [("full", 50176), ("lp65", 13237), ("hp30", 47367), ("bp15-30", 2112), ("bs15-30", 48064)],
)
def test_bins_at_224(name, bins):
    assert Band.parse(name).bins(224, 224) == bins


@pytest.mark.parametrize("name", NAMES)
def test_a_band_parses_back_and_its_complement_holds_the_other_bins(name):
    band = Band.parse(name.upper())
    assert str(band) == name
    assert Band.parse(str(~band)) == ~band
    np.testing.assert_array_equal(band.mask(141, 160), reference.mask(name, 141, 160))
    np.testing.assert_array_equal((~band).mask(141, 160), ~reference.mask(name, 141, 160))


@pytest.mark.parametrize("name", ["lp-65", "lp", "65", "bp30-15", "bp15", "lpnan", "hp1e3", ""])
def test_a_mistyped_band_is_refused_by_name(name):
    with pytest.raises(InputError, match=f'band "{name}"'):
        Band.parse(name)


def test_the_message_offers_the_nearest_band():
    with pytest.raises(InputError, match='Did you mean "lp65"'):
        Band.parse("lp-65")


def test_an_empty_band_is_an_error_and_a_whole_one_a_warning():
    with pytest.raises(InputError, match="empty at 32×32"):
        Band.parse("hp30").check(32, 32)
    with pytest.warns(ResultWarning, match="keeps every frequency"):
        Band.parse("lp30").check(32, 32)


def test_ranges_expand_in_order_without_repeats():
    names = [str(band) for band in parse_bands("lp10:30:10,bp0:30:15,lp20,hp0.1:0.3:0.1")]
    assert names == ["lp10", "lp20", "lp30", "bp0-15", "bp15-30", "hp0.1", "hp0.2", "hp0.3"]
