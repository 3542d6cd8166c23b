import numpy as np

from lightning_freq.paper import attacks, retraining, robustness, sweep
from tests.results.made_up import first, rows, run


def by_class(accuracies, images):
    return (np.arange(images)[:, None] < images * np.asarray(accuracies)).flatten()


def test_the_sweep_finds_biased_losing_and_confused_classes():
    full, low = [0.9] * 9 + [0.5], [0.75, 0.1] + [0.7] * 7 + [1.0]
    model = run(rows(by_class(full, 20)), rows(by_class(low, 20), "lp30"))
    figures = {figure.name: figure.table for figure in sweep.draw({"sweep": [model]})}
    assert figures["biased-classes"]["class"].tolist() == ["class 9", "class 0"]
    assert figures["losing-classes"]["class"].tolist() == ["class 9"]
    moving = figures["moving-predictions"].set_index("predicted").loc["the stand-in"]
    assert moving[["classes", "taken_from"]].iloc[0].tolist() == ["model: class 2", "class 1"]
    assert moving["share"].tolist() == [0.9, 0.1]


def test_table_1_takes_each_cell_from_the_right_model_and_attack_band():
    standard = run(
        *(rows(first(180)), rows(first(20), "lp10")),
        *(rows(first(n), "full", "fpgd", band) for band, n in (("lp10", 100), ("hp10", 10))),
        name="full",
    )
    retrained = run(
        rows(first(140), "lp10"),
        *(rows(first(n), "lp10", "fpgd", band) for band, n in (("lp10", 40), ("hp10", 60))),
        name="lp10",
        band="lp10",
    )
    runs = [standard, retrained]
    figures = {
        figure.name: figure.table for figure in retraining.draw({"matrix": runs, "attack": runs})
    }
    cells = {
        column: cell[:4]
        for name in ("summary-accuracy", "summary-attacks")
        for column, cell in figures[name].set_index("band").loc["lp10"].astype(str).items()
    }
    assert [cells["retrained % [95%]"], cells["standard % [95%]"]] == ["70.0", "10.0"]
    assert [cells["retrained, F∈-PGD"], cells["retrained, F∉-PGD"]] == ["20.0", "30.0"]
    assert [cells["standard, F∈-PGD"], cells["standard, F∉-PGD"]] == ["50.0", "5.0 "]
    assert [cells["retrained, no attack"], cells["standard, no attack"]] == ["70.0", "90.0"]
    assert figures["claim-retrained"]["estimate [95%]"][0].startswith("-30.0")


def test_defences_are_compared_by_the_worst_case_for_each_image():
    def attacked(name, clean, fpgd, apgd):
        attacks = (
            rows(right, "full", method, "full", placement="adaptive")
            for method, right in (("fpgd", fpgd), ("apgd", apgd))
        )
        return run(rows(first(clean)), *attacks, name=name, bounded=["fpgd", "apgd"])

    standard = attacked("standard", 180, first(40), first(20))
    # Each attack spares 100 images, and only 50 survive both.
    defended = attacked("defended", 160, first(100), first(150) & ~first(50))
    figures = {
        figure.name: figure.table for figure in robustness.draw({"attack": [standard, defended]})
    }
    levels, changes = figures["summary"], figures["summary-change"]
    assert [cell[:4] for cell in levels.iloc[1, 1:]] == ["80.0", "25.0"]
    assert changes["run"].tolist() == ["defended"]
    assert [cell[:5] for cell in changes.iloc[0, 1:]] == ["-10.0", "+15.0"]


def test_figure_8_takes_only_the_images_that_low_frequencies_classify():
    survivors = {"full": first(10) | ~first(100), "lp30": first(80)}
    attacked = (
        rows(right, band, "fpgd_l", "bp0-15", placement="filter_last")
        for band, right in survivors.items()
    )
    model = run(rows(first(200)), rows(first(100), "lp30"), *attacked)
    figures = {figure.name: figure.table for figure in attacks.draw({"views": [model]})}
    top1 = figures["low-frequency-images"].set_index("band")["top1"]
    assert top1.to_dict() == {"full": 0.1, "lp30": 0.8}
