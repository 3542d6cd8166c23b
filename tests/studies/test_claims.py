import numpy as np
import pytest

from lightning_freq.studies.figures import attacks, claims, retraining, robustness, sweep
from tests.reporting.made_up import first, rows, run


def table(figures):
    (figure,) = figures
    return figure.table


@pytest.mark.parametrize(
    ("low", "verdict"), [(150, "supports"), (62, "cannot tell"), (40, "contradicts")]
)
def test_the_verdict_follows_the_interval_and_the_threshold(low, verdict):
    model = run(rows(first(low), "lp30"), rows(first(40), "hp30"))
    (figure,) = claims.low_frequencies_are_the_basis([model])
    assert figure.table["value [95%]"].item().startswith(f"{(low - 40) / 200:.2f}")
    assert verdict in figure.title


def test_conflicts_are_only_the_images_whose_predictions_differ():
    model = run(rows(first(160)), rows(first(100) | ~first(180), "lp30"))
    found = table(claims.high_frequencies_win_conflicts([model])).iloc[0]
    assert (found["images"], found["detail"]) == (80, "full is right in 75.0%, and lp30 in 25.0%")


def test_the_drop_is_taken_on_images_that_are_right_both_ways_when_clean():
    attacked = [
        rows(first(count), band, "fpgd", "full", placement="filter_last")
        for band, count in (("full", 20), ("lp30", 90))
    ]
    model = run(rows(first(180)), rows(first(100), "lp30"), *attacked)
    found = table(claims.low_frequencies_are_more_robust([model])).iloc[0]
    assert (found["images"], found["value [95%]"][:4]) == (100, "0.70")


def by_class(accuracies, images):
    return (np.arange(images)[:, None] < images * np.asarray(accuracies)).flatten()


@pytest.mark.parametrize(
    ("order", "images", "verdict"),
    [(1, 100, "supports"), (-1, 100, "contradicts"), (1, 19, "cannot tell")],
)
def test_the_class_correlation_needs_20_images_a_class(order, images, verdict):
    accuracies = np.linspace(0.3, 1, 10)
    full = run(rows(by_class(accuracies, images)))
    band = run(rows(by_class(accuracies[::order], images), "bp15-30"), band="bp15-30")
    found = table(claims.every_band_is_informative([full, band]))
    assert found["value [95%]"][0].startswith("1.00")
    assert found["verdict"][1] == verdict


def test_the_sweep_finds_biased_losing_and_confused_classes():
    full, low = [0.9] * 9 + [0.5], [0.75, 0.1] + [0.7] * 7 + [1.0]
    model = run(rows(by_class(full, 20)), rows(by_class(low, 20), "lp30"))
    figures = {figure.name: figure.table for figure in sweep.draw([model])}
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
    figures = {figure.name: figure.table for figure in retraining.draw(runs, runs)}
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
    figures = {figure.name: figure.table for figure in attacks.draw([model], [])}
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
    levels, changes, _ = (f.table for f in robustness.draw([], [standard, defended]))
    assert [cell[:4] for cell in levels.iloc[1, 1:]] == ["80.0", "25.0"]
    assert changes["run"].tolist() == ["defended"]
    assert [cell[:5] for cell in changes.iloc[0, 1:]] == ["-10.0", "+15.0"]
