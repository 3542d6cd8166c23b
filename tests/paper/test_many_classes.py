"""The studies' figures at ImageNet's 1,000 classes, from records with a planted answer."""

from pathlib import Path

import numpy as np
import pytest

from lightning_freq.paper import retraining, sweep
from lightning_freq.report.page import Page
from tests.report.browser import opened
from tests.results.made_up import rows, run

CLASSES = [f"class {i}" for i in range(1000)]
LABELS = np.arange(20_000) % 1000
SPIDERS = (LABELS >= 72) & (LABELS <= 77)


def with_class_counts(counts, band):
    """Class i has counts[i] of its 20 images right."""
    return rows(np.arange(20_000) // 1000 < counts[LABELS], band, classes=1000)


def drawn(figures):
    figures = list(figures)
    Page("1,000 classes", {}, [], figures).write(Path("report.html"))
    return {figure.name: figure.table for figure in figures}


@pytest.mark.slow
def test_retraining_ranks_1000_classes_by_the_standard_model():
    counts = np.random.default_rng(0).integers(4, 20, 1000)
    counts[500] = 20
    bands = {"full": counts, "lp10": counts // 2, "bp15-30": counts - 3}
    runs = [
        run(with_class_counts(right, band), name=band, band=band, classes=CLASSES)
        for band, right in bands.items()
    ]
    tables = drawn(retraining.draw({"matrix": runs}))
    assert tables["classes"]["class"].iloc[0] == "class 500 (500)"
    assert tables["claim-1"].query("unit == 'r'")["estimate [95%]"].item().startswith("1.00")
    with opened(Path("report.html")) as page:
        assert page.locator("#classes .role-mark path").count() == 3000


@pytest.mark.slow
def test_the_sweep_finds_115_biased_classes_and_the_spiders_among_1000():
    counts = np.where(np.arange(1000) >= 885, 15, 10)
    parts = [with_class_counts(counts + 4, "full"), with_class_counts(counts + 2, "lp65")]
    for band, right in (("lp10", counts // 5), ("lp30", counts)):
        part = with_class_counts(right, band)
        part.loc[SPIDERS, "prediction"] = 73
        part.loc[SPIDERS, "rank"] = np.where(LABELS[SPIDERS] == 73, 1, 2)
        parts.append(part)
    tables = drawn(sweep.draw({"sweep": [run(*parts, classes=CLASSES)]}))
    assert len(tables["biased-classes"]) == 115 + 1
    assert tables["losing-classes"]["class"].tolist() == ["class 73 †"]
    donors = tables["moving-predictions"]["taken_from"].iloc[0].split(", ")
    assert sorted(donors) == [f"class {i}" for i in (72, 74, 75, 76, 77)]
    with opened(Path("report.html")) as page:
        assert "class 73" in page.locator("#moving-predictions svg").text_content()
