import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_freq import BandFilter, InputError, Result, analyze, compare
from lightning_freq.report.page import Finding
from lightning_freq.report.report import side_by_side
from lightning_freq.results.statistics import ALPHA
from tests.report.browser import opened
from tests.results.made_up import first, rows, run

BANDS = ["full", "lp4", "lp8", "hp8", "hp12"]


class Reads(nn.Module):
    """Names the direction of the wave at one radius."""

    def __init__(self, radius):
        super().__init__()
        self.radius = radius

    def forward(self, pixels):
        spectrum = torch.fft.fft2(pixels[:, 0]).abs()
        return torch.stack([spectrum[:, 0, self.radius], spectrum[:, self.radius, 0]], 1)


@pytest.fixture(scope="module")
def readers():
    """Each image shows its class twice, at radius 6 and at radius 10."""
    labels, x = torch.arange(80) % 2, torch.arange(32) / 32
    waves = (torch.cos(2 * torch.pi * 6 * x) + torch.cos(2 * torch.pi * 10 * x)).expand(32, 32)
    images = 0.5 + 0.1 * torch.stack([waves, waves.T])[labels, None]
    images += 0.01 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    data = images, labels
    assert Reads(6)(BandFilter("lp8")(images.expand(-1, 3, -1, -1))).argmax(1).equal(labels)
    return {
        name: analyze(Reads(radius), data, BANDS, gradient_limit=0)
        for name, radius in (("coarse", 6), ("fine", 10))
    }


def test_models_that_are_equal_on_clean_images_are_told_apart_by_their_bands(readers):
    found = compare({"coarse": readers["coarse"], "fine": readers["fine"].save("runs/other")})
    clean, bands, *_ = found.findings()
    assert clean.startswith("On clean images, no run can be told from coarse.")
    assert re.search(r"through hp8, where fine is [\d.]+ \[.*?\] points above coarse", bands)
    assert re.search(r"through lp8, where fine is [\d.]+ \[.*?\] points below coarse", bands)
    assert isinstance(found, Result)
    top1 = found.clean.set_index(["run", "band"])["top1"]
    assert top1["coarse", "lp8"] == top1["fine", "hp8"] == 1
    change = found.differences.set_index("band")["change"]
    assert change.to_dict() == pytest.approx((top1["fine"] - top1["coarse"]).to_dict())
    assert set(found.records.frame()["run"]) == {"coarse", "fine"}
    assert next(iter(found.charts)) == "band-differences"
    assert "through hp8" in found._repr_html_()


@pytest.fixture(scope="module")
def compared(readers, tmp_path_factory):
    return compare(readers).save(tmp_path_factory.mktemp("compared"))


@pytest.mark.parametrize(
    "screen",
    [(1280, 720), pytest.param((390, 700), marks=pytest.mark.slow)],
    ids=["wide", "narrow"],
)
def test_the_first_screen_holds_the_main_chart_and_at_most_three_sentences(
    compared, trained, screen
):
    for folder, name in ((compared, "band-differences"), (trained, "radius")):
        with opened(folder / "report.html", *screen) as page:
            chart = page.locator(".chart svg").first.bounding_box()
            assert page.locator(f"#{name} svg").bounding_box() == chart
            assert chart["y"] + chart["height"] <= screen[1]
            assert chart["x"] + chart["width"] <= screen[0]
            sentences = page.locator("#headlines li").all_inner_texts()
            assert page.locator("table").first.bounding_box()["y"] > chart["y"]
        assert 1 <= len(sentences) <= 3
        assert not any(". " in sentence for sentence in sentences)


@pytest.mark.parametrize(
    "sentence",
    [
        'They differ most on "St. Bernard", by 3.5 points.',
        "For “Claim 1. Every band carries similar information”, it is 58.7%.",
    ],
)
def test_a_headline_does_not_end_within_quotes(sentence):
    assert Finding(f'{sentence} "Other" is next. So is this.', "", "").headline == sentence
    assert Finding(sentence, "", "").headline == sentence


def test_classes_that_trade_places_are_named_though_the_totals_are_equal():
    labels = np.arange(1000) % 10
    ours, theirs = run(rows(labels != 3)), run(rows(labels != 7))
    found = compare({"a": ours, "b": theirs}).findings()
    assert "no run can be told from a" in found[0]
    assert 'on "class 3", where b is 100.0 [' in found[1]
    assert re.search(r'on "class 7", where b is 100.0 \[.*\] points below a', found[1])


def test_the_interval_of_the_largest_allows_for_the_choice():
    def model(right):
        others = (rows(first(100), f"lp{radius}") for radius in range(1, 30))
        return run(rows(first(180)), rows(first(right), "hp8"), *others)

    found = compare({"a": model(100), "b": model(140)})
    own = found.differences.set_index("band").loc["hp8"]
    size, low, high = map(float, re.findall(r"\d+\.\d", found.findings()[1]))
    assert size == 20
    # z is 1.96 for one comparison, and 3.46 for a third of 5% among 31.
    assert (high - low) / (100 * (own["change_high"] - own["change_low"])) == pytest.approx(
        3.46 / 1.96, abs=0.02
    )


@pytest.mark.slow
def test_equal_models_are_said_to_differ_at_most_one_time_in_twenty():
    generator, trials = np.random.default_rng(0), 100

    def model(ease):
        return run(*(rows(generator.random(len(ease)) < ease, band) for band in BANDS))

    claims = 0
    for _ in range(trials):
        ease = generator.beta(2, 1, 300)
        _, findings = side_by_side([model(ease).named("a"), model(ease).named("b")])
        said = " ".join(finding.text for finding in findings)
        claims += bool(re.search("above|below", said))
    assert claims <= ALPHA * trials


def test_a_label_takes_the_seeds_of_one_experiment():
    seeds = {"a": (100, 101, 99), "b": (150, 152, 148)}
    found = compare({k: [run(rows(first(n))) for n in counts] for k, counts in seeds.items()})
    assert found.results["seeds"].tolist() == [3, 3]
    assert found.differences["change"].tolist() == pytest.approx([0.25])


def test_what_cannot_be_compared_is_refused():
    one = run(rows(first(100)))
    for name in "ab":
        one.records.write(Path("runs", name, "records.parquet"))
    with pytest.raises(InputError, match="only one run"):
        compare({"a": one})
    with pytest.raises(InputError, match="holds 2 experiments"):
        compare({"a": one, "b": "runs"})
    with pytest.raises(InputError, match="got a DataFrame"):
        compare({"a": one, "b": one.results})
    with pytest.raises(InputError, match="holds a run"):
        compare([one, one]).save("runs/a")
