"""The jump between opposite borders puts coarse content into every high band."""

import pytest
import torch

from lightning_freq import analyze
from tests.results.made_up import first, rows, run


class Direction(torch.nn.Module):
    def forward(self, pixels):
        return torch.stack([pixels.mean(d).std(-1).mean(1) for d in (3, 2)], 1)


def ramps(*bands):
    labels, ramp = torch.arange(60) % 2, torch.linspace(0.2, 0.8, 32)
    images = torch.stack([(ramp[None] if k else ramp[:, None]).expand(3, 32, 32) for k in labels])
    images += 0.02 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return analyze(Direction(), (images, labels), list(bands), gradient_limit=0)


def band(right, name, share):
    return rows(first(right), name, energy_kept=0.1, border_share=share)


def said(*parts, **info):
    return " ".join(run(*parts, **info).findings())


def test_a_ramp_does_not_make_a_high_band_enough():
    found = ramps("bp12-15")
    row = found.clean.set_index("band").loc["bp12-15"]
    assert row["top1"] == 1
    assert row["border_share"] > 0.6
    assert "border %" in repr(found)
    text = " ".join(found.findings())
    assert "nearly enough" not in text
    assert "Measure bp12-15_periodic" in text


def test_the_control_that_a_finding_names_shows_the_borders_part():
    text = " ".join(ramps("bp12-15", "bp12-15_periodic").findings())
    assert "nearly enough" not in text
    assert "without the images' border (bp12-15_periodic)" in text


def test_a_high_band_is_enough_if_its_control_is():
    text = said(rows(first(180)), band(180, "hp8", 0.4), band(180, "hp8_periodic", 0.0))
    assert "hp8_periodic alone is nearly enough" in text
    assert "Measure" not in text


def test_a_small_share_of_border_is_given_with_the_finding():
    text = said(rows(first(180)), band(180, "hp8", 0.06))
    assert "hp8 alone is nearly enough" in text
    assert "6% of that band's energy" in text
    assert "border" not in said(rows(first(180)), band(180, "lp8", 0.06))


def test_high_frequencies_are_not_needed_if_only_the_border_was():
    clean, low = rows(first(180)), rows(first(60), "lp8")
    assert "Measure lp8_periodic" in said(clean, low)
    assert "needs" not in said(clean, low, rows(first(180), "lp8_periodic"))
    assert "(lp8_periodic) it falls" in said(clean, low, rows(first(70), "lp8_periodic"))


def test_a_model_trained_on_a_high_band_may_have_learnt_the_border():
    own = band(180, "hp8", 0.4)
    assert "40% of that band's energy" in said(own, band="hp8")
    assert "it is right on 30.0%" in said(own, band(60, "hp8_periodic", 0.0), band="hp8")


def test_the_share_is_of_the_energy_of_all_images():
    shares = rows([1, 1, 1], "hp8", energy_kept=[0.3, 0.1, 0.0], border_share=[1.0, 0.2, None])
    assert run(shares).results["border_share"].item() == pytest.approx(0.8)
