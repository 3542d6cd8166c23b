"""An attack whose records have no rank measured nothing, and gives no figure anywhere."""

import numpy as np
import pandas as pd
import pytest

from lightning_freq.attacks import BLACK_BOX_METHODS
from lightning_freq.report.report import result_page, side_by_side
from lightning_freq.results.keys import BLACK_BOX
from lightning_freq.results.run import pooled
from tests import tiny
from tests.results.made_up import first, rows, run

BOUNDED = ["fpgd", "apgd", "square"]


def attack(name, right, masked=False, **more):
    masked = np.broadcast_to(masked, len(right))
    found = rows(right, "full", name, "full", fooled_step=np.where(right, -1, 1), **more)
    lost = {column: found[column].mask(masked) for column in ("rank", "fooled_step")}
    return found.assign(masked=masked, **lost)


def attacked(*attacks):
    return run(rows(first(180)), *attacks, bounded=BOUNDED, curves=["fpgd"])


def test_a_masked_attack_keeps_its_row_and_has_no_figure():
    noise = rows(first(179), "full", "noise", "full", family="control")
    found = attacked(attack("fpgd", first(180), masked=True, stage="early", passes=3), noise)
    row = found.results.set_index("attack").loc["fpgd"]
    assert row[["top1", "top1_low", "top1_high", "top5", "change"]].isna().all()
    assert (row["images"], row["not_measured"]) == (0, 200)
    assert row["note"] == "not measured: the gradients are masked"
    logged = [name for name in found.metrics() if "attack" in name]
    assert logged == ["attack/noise/full", "val/attacked_images"]
    for table in (found.budgets, found.stages, found.epochs, found.classes):
        assert "fpgd" not in {*table["attack"]}
    assert found.correct(found.key("full", "fpgd")).empty
    ranks = tiny.records_of(found, "full", "fpgd")["rank"]
    assert not ranks.empty
    assert ranks.isna().all()
    page = result_page(found)
    assert [finding.topic for finding in page.findings] == ["accuracy"]
    assert "budget" not in {figure.name for figure in page.figures}


def test_a_few_masked_images_are_left_out_and_counted():
    row = attacked(attack("fpgd", first(60), masked=first(10))).attacked.iloc[0]
    assert row[["images", "not_measured", "top1", "note"]].tolist() == [190, 10, 50 / 190, ""]


@pytest.mark.parametrize(("other", "top1"), [("apgd", 0.25), ("square", np.nan)])
def test_only_an_attack_with_a_gradient_stands_in_for_a_masked_one(other, top1):
    found = attacked(attack("fpgd", first(10), masked=True), attack(other, first(50)))
    assert found.strongest["top1"].item() == pytest.approx(top1, nan_ok=True)
    assert found.metrics().get("val/attack_in", np.nan) == pytest.approx(top1, nan_ok=True)
    assert set(BLACK_BOX) == set(BLACK_BOX_METHODS)


def test_an_image_that_one_attack_did_not_measure_counts_only_if_another_fooled_it():
    masked = attack("fpgd", np.ones(4, bool), masked=[True, True, False, False])
    (row,) = attacked(masked, attack("apgd", np.array([0, 1, 1, 1]) > 0)).strongest.itertuples()
    assert (row.images, row.correct, row.not_measured) == (3, 2, 1)


def test_one_masked_seed_leaves_the_pooled_row_not_measured():
    seeds = {seed: attacked(attack("fpgd", first(50), masked=seed == 1)) for seed in range(3)}
    found = pooled(seeds, "net")
    row = found.attacked.iloc[0]
    assert pd.isna(row[["top1", "top1_low", "top1_high", "change"]]).all()
    assert row["note"].startswith("not measured")
    assert found.budgets.empty
    assert "fpgd" not in {*found.classes["attack"]}
    assert "breaks" not in " ".join(found.findings())


@pytest.mark.parametrize(("masked", "paired"), [(False, {"apgd", "worst_case"}), (True, set())])
def test_worst_cases_are_paired_only_over_the_same_attacks(masked, paired):
    ours = attacked(attack("fpgd", first(90)), attack("apgd", first(20)))
    theirs = attacked(attack("fpgd", first(90)), attack("apgd", first(20), masked=masked))
    (_, compared), findings = side_by_side([ours, theirs.named("other")])
    assert set(compared.numbers["attack"]) == {"none", "fpgd", *paired}
    assert "above" not in " ".join(map(str, findings))
