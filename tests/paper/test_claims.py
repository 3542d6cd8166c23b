import numpy as np
import pytest

from lightning_freq.paper import attacks, figures, retraining, robustness, sweep
from tests.results.made_up import first, rows, run


def table(figures):
    (figure,) = figures
    return figure.table


def test_the_papers_count_of_conflicts_is_shown_beside_a_blank_image_that_scores_too():
    model = run(rows(first(160)), rows(first(100) | ~first(180), "lp30"))
    blank = run(rows(first(160)), rows(np.arange(200) % 10 == 0, "lp1", prediction=0))
    low, placebo = table(figures.changed_predictions([model], [blank])).to_dict("records")
    assert (low["images"], low["unfiltered %"], low["filtered %"]) == (80, "75.0", "25.0")
    assert placebo["difference [95%]"].startswith("+77.8")


@pytest.mark.parametrize(("low", "side"), [("lp30", 224), ("lp4", 32)])
def test_the_papers_drop_is_taken_on_images_that_are_right_both_ways_when_clean(low, side):
    attacked = [
        rows(first(count), band, "fpgd", "full", placement="filter_last")
        for band, count in (("full", 20), (low, 90))
    ]
    model = run(rows(first(180)), rows(first(100), low), *attacked, size=(side, side))
    found = table(figures.transferred_attack([model])).iloc[0]
    assert (found["images"], found["difference [95%]"][:5]) == (100, "+70.0")


def test_the_papers_rings_are_compared_on_images_that_low_frequencies_classify():
    survivors = {"bp0-15": first(50), "bp60-75": first(20) | ~first(100)}
    model = run(rows(first(200)), *(rows(r, "full", "fpgd_l", b) for b, r in survivors.items()))
    views = run(rows(first(200)), rows(first(100), "lp30"))
    found = table(figures.rings_of_one_width([model], [views])).iloc[0]
    assert (found["band"], found["difference [95%]"][:5]) == ("bp60-75 (6,368 bins)", "-30.0")


def by_class(accuracies, images):
    return (np.arange(images)[:, None] < images * np.asarray(accuracies)).flatten()


@pytest.mark.parametrize(("order", "images", "r"), [(1, 100, [1]), (-1, 100, [-1]), (1, 19, [])])
def test_the_class_correlation_needs_20_images_a_class(order, images, r):
    accuracies = np.linspace(0.3, 1, 10)
    full = run(rows(by_class(accuracies, images)))
    band = run(rows(by_class(accuracies[::order], images), "bp15-30"), band="bp15-30")
    found = [figure.numbers["r"].item() for figure in figures.class_correlations([full, band])]
    assert found == pytest.approx(r, abs=0.01)


def test_without_its_controls_a_study_cannot_tell_however_large_the_effect():
    def model(name, band="full"):
        attacked = (rows(first(9), band, "fpgd", b) for b in ("full", "lp30"))
        clean = rows(first(190)), rows(first(180), "lp30"), rows(first(20), "hp30")
        return run(*clean, *attacked, name=name, band=band, bounded=["fpgd"])

    pair = [model("standard"), model("adversarial-high", "lp30")]
    figures = [*sweep.draw(pair), *attacks.draw(pair, pair), *retraining.draw(pair, pair)]
    claims = [f for f in (*figures, *robustness.draw([], pair)) if f.name.startswith("claim")]
    assert len(claims) == 7
    for figure in claims:
        assert set(figure.table["verdict"]) == {"cannot tell"}
        assert figure.table["note"].str.startswith("Its control was not measured").all()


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
    figures = {figure.name: figure.table for figure in robustness.draw([], [standard, defended])}
    levels, changes = figures["summary"], figures["summary-change"]
    assert [cell[:4] for cell in levels.iloc[1, 1:]] == ["80.0", "25.0"]
    assert changes["run"].tolist() == ["defended"]
    assert [cell[:5] for cell in changes.iloc[0, 1:]] == ["-10.0", "+15.0"]
