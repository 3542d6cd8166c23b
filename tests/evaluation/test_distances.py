import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_freq import (
    BandEvaluation,
    BandFilter,
    BandModule,
    InputError,
    analyze,
    evaluate,
    load_classifier,
    load_config,
    load_run,
)
from lightning_freq.errors import Interrupted
from lightning_freq.evaluation import measure
from lightning_freq.results.statistics import median
from tests import tiny


def two_classes():
    """The lead of class 1 is 2·w·x, so an image's L2 distance in a band has a closed form."""
    torch.manual_seed(0)
    weight = torch.randn(3, 12, 12)
    weight -= weight.mean()
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 2, bias=False)).requires_grad_(False)
    model[1].weight.copy_(torch.stack([-weight, weight]).flatten(1))
    images = 0.4 + 0.2 * torch.rand(41, 3, 12, 12)
    labels = model(images).argmax(1)
    labels[:5] = 1 - labels[:5]
    return model, images, labels, weight


def test_the_table_the_curve_and_the_files_hold_the_known_distances():
    model, images, labels, weight = two_classes()
    attack = {"method": "min_norm", "norm": "l2", "bands": ["full", "lp3"]}
    found = analyze(model, (images, labels), ["full"], attack=attack, out="run")
    table, gaps = found.distances.set_index("attack_band"), 2 * model(images)[:, 1].abs()
    assert table["control_of"].to_dict() == {"full": "", "lp3": "", "lp3_random0": "lp3"}
    assert table["bins"].tolist() == [144, 25, 25]
    curves = pd.read_csv("run/distance_curves.csv")
    for band, row in table.iterrows():
        rate = 2 * float(BandFilter(band)(weight).norm())
        exact = np.r_[np.zeros(5), gaps[5:] / rate]
        assert (row["images"], row["wrong"], row["not_fooled"]) == (41, 5, 0)
        assert row["median"] == pytest.approx(np.median(exact), rel=0.01)
        assert row["median_low"] < row["median"] < row["median_if_right"] < row["median_high"]
        assert row["gap"] == pytest.approx(np.median(gaps[5:]), rel=1e-4)
        assert row["gap_closed_per_norm"] == pytest.approx(rate, rel=0.01)
        curve = curves[curves["attack_band"] == band]
        expected = [(exact > budget).mean() for budget in curve["budget"]]
        assert curve["top1"].tolist() == pytest.approx(expected, abs=1.1 / 41)
    assert pd.read_csv("run/distances.csv")["median"].tolist() == pytest.approx(table["median"])
    assert "As many random bins" in " ".join(load_run("run").findings())
    assert "distance-curves-l2" in found.charts


def test_images_that_are_not_fooled_stay_in_the_median():
    model, images, *_ = two_classes()
    attack = {"method": "min_norm", "bands": "hp3", "placement": "adaptive"}
    found = analyze(
        model,
        (images[:9], model(BandFilter("lp3")(images[:9])).argmax(1)),
        ["lp3"],
        band="lp3",
        attack=attack,
    )
    row = found.distances.iloc[0]
    assert (row["median"], row["not_fooled"], row["largest_norm"]) == (np.inf, 9, 0.5)
    assert ">128" in repr(found)


def test_a_median_has_the_interval_of_the_order_statistics():
    low = int(stats.binom.ppf(0.025, 101, 0.5))
    assert median(pd.Series(np.arange(1.0, 102))) == (51, low, 102 - low)
    assert median(pd.Series([1.0, 2.0, 3.0])) == (2, 0, np.inf)


def test_the_callback_logs_the_distance_in_each_band():
    model, images, labels, weight = two_classes()
    attack = {"method": "min_norm", "norm": "l2", "bands": "lp3"}
    callback = BandEvaluation(bands=["full"], attack=attack)
    trainer = Trainer(callbacks=[callback], **tiny.QUIET)
    trainer.validate(
        BandModule(model), DataLoader(TensorDataset(images, labels), 41), verbose=False
    )
    exact = np.r_[np.zeros(5), model(images)[5:, 1].abs() / BandFilter("lp3")(weight).norm()]
    assert trainer.callback_metrics["distance/l2/lp3"] == pytest.approx(np.median(exact), rel=0.01)
    assert {"distance/l2/lp3_random0", "distance_if_right/l2/lp3"} <= set(callback.metrics)


def test_a_distance_cannot_be_found_without_the_filter_that_follows():
    model, images, labels, _ = two_classes()
    with pytest.raises(InputError, match="Use adaptive"):
        analyze(model, (images, labels), attack={"method": "min_norm", "placement": "filter_last"})


def test_a_larger_budget_takes_over_what_a_smaller_one_has_fooled():
    model, images, labels, _ = two_classes()

    def attacked(*eps):
        found = analyze(model, (images, labels), ["full"], attack={"eps": eps, "norm": "l2"})
        return found.attacked.set_index("eps").loc[max(eps)]

    alone, shared = attacked(0.08), attacked(0.08, 0.05)
    assert 0 < shared["top1"] == alone["top1"] < 0.5
    assert shared["passes"] < alone["passes"] - 3


def test_attacked_images_are_saved_without_loss_also_over_an_interruption(trained, monkeypatch):
    settings = (
        f"model.checkpoint={trained}",
        "attack.method=fpgd",
        "attack.bands=full",
        "band=lp10",
    )
    more = ("attack.eps=30/255", "attack.save=true", "data.batch_size=5", "out=run")
    add = measure._Parts.add

    def stop_after(parts, records):
        add(parts, records)
        raise Interrupted

    with monkeypatch.context() as patch:
        patch.setattr(measure._Parts, "add", stop_after)
        with pytest.raises(Interrupted):
            evaluate(load_config(*settings, *more))
    evaluate(load_config(*settings, *more))
    (folder,) = (one for one in load_run("run").folder.attacked.iterdir() if one.is_dir())
    records = tiny.records_of(load_run("run"), "lp10", "fpgd")
    records = records.loc[pd.read_csv(folder / "ids.csv")["image"]]
    logits = load_classifier(trained)(torch.from_numpy(np.load(folder / "images.npy")))
    assert len(records) == 12
    assert logits.argmax(1).tolist() == records["prediction"].tolist()
    assert logits.softmax(1).amax(1).tolist() == pytest.approx(records["confidence"], abs=1e-4)
    assert np.load(folder / "labels.npy").tolist() == records["label"].tolist()


def test_saved_images_can_be_tried_on_another_model():
    model, images, labels, _ = two_classes()
    attack = {"method": "min_norm", "norm": "l2", "save": True}
    with pytest.raises(InputError, match="out="):
        analyze(model, (images, labels), attack=attack)
    found = analyze(model, (images, labels), ["full"], attack=attack, out="run")
    (folder,) = load_run("run").folder.attacked.iterdir()
    again = analyze(model, folder, ["full"], normalisation="none")
    assert (found.clean["correct"].item(), again.clean["correct"].item()) == (36, 0)
