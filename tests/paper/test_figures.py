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
    (change,) = figures["summary-paired"].to_dict("records")
    changes = [change[name][:5] for name in ("no attack", "F∈-PGD", "F∉-PGD")]
    assert changes == ["-20.0", "-30.0", "+25.0"]


def test_each_ring_is_set_against_the_lowest_image_by_image():
    survivors = {"full": first(0), "bp105-120": ~first(100), "bp15-30": first(100)}
    survivors |= {"bp30-45": first(60), "bp45-60": first(100)}
    model = run(rows(first(200)), *(rows(r, "full", "fpgd_l", b) for b, r in survivors.items()))
    figures = {figure.name: figure.table for figure in attacks.draw({"attack": [model]})}
    # Agresti and Min: ±1.96 √(disagreements + 1) / 202 where the two are level.
    assert figures["summary-rings"].iloc[0].to_dict() == {
        "model, attack": "model, fpgd_l",
        "bp30-45 − bp15-30": "-20.0 [-25.4, -14.2]",
        "bp45-60 − bp15-30": "+0.0 [-1.0, +1.0]",
        "bp105-120 − bp15-30": "+0.0 [-13.8, +13.8]",
    }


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
