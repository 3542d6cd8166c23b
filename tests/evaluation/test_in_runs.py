"""`eval.perturbations` through each of the evaluator's callers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lightning_freq import InputError, evaluate, load_config, train
from lightning_freq.commands import show
from lightning_freq.distributed import signals
from lightning_freq.errors import Interrupted
from lightning_freq.evaluation.perturbations.mixtures import Hybrid
from tests import tiny

MIXED = "eval.perturbations=hybrid:3,hybrid:9,noise:bp4-8:0.1"


def records(out):
    found = pd.read_parquet(f"{out}/records.parquet").drop(columns=["run", "gradient_spectrum"])
    return found.sort_values(["attack", "attack_band", "image"], ignore_index=True)


def test_an_evaluation_resumes_with_another_batch_size_to_the_same_pairs(trained, monkeypatch):
    def run(out, batch_size, *more):
        own = (f"out={out}", f"data.batch_size={batch_size}", "data.workers=0")
        return evaluate(load_config(f"model.checkpoint={trained}", MIXED, *own, *more))

    results = run("whole", 12).set_index("attack_band")
    # The stripes lie at a radius of 5 to 6.
    assert results.loc["hp3", "top1"] < 0.2 < 0.8 < results.loc["hp9", "top1"]
    with monkeypatch.context() as patch:
        batches, apply = [], Hybrid.apply
        patch.setattr(Hybrid, "apply", lambda *given: batches.append(1) or apply(*given))
        patch.setattr(signals, "stop_requested", lambda: len(batches) > 2)
        with pytest.raises(Interrupted):
            run("resumed", 5)
    with pytest.raises(InputError, match=r"eval\.perturbations was"):
        run("resumed", 2, "eval.perturbations=hybrid:4")
    run("resumed", 2)
    pd.testing.assert_frame_equal(records("resumed"), records("whole"), rtol=1e-4)


@pytest.mark.slow
def test_training_measures_a_perturbation_object_on_its_own_band(stripes):
    config = load_config(*tiny.settings(stripes, "run"), "train.epochs=1", "attack.method=none")
    train(replace(config, eval=replace(config.eval, perturbations=[Hybrid(3)], sweep_limit=6)))
    hybrids = records("run").query("family == 'hybrid'")
    assert hybrids["band"].tolist() == ["lp10"] * 6
    assert (hybrids["other_label"] != hybrids["label"]).all()
    assert load_config(files=["run/config.yaml"]).eval.perturbations == ["hybrid:3"]


def test_show_draws_a_small_image_as_it_is_with_bands_that_suit_it(stripes, monkeypatch):
    path, tiles = next(stripes.glob("val/*/*.png")), {}
    draw = show.pictures.draw

    def noted(rows):
        tiles.update((tile.title, tile.image) for row in rows for tile in row)
        return draw(rows)

    monkeypatch.setattr(show.pictures, "draw", noted)
    show.show(path, load_config("eval.perturbations=noise:hp4:0.1"))
    np.testing.assert_allclose(255 * tiles["full"].permute(1, 2, 0), Image.open(path), atol=1e-3)
    assert {"lp2", "bp14-16"} < tiles.keys()
    assert (tiles["noise:hp4:0.1"] - tiles["full"]).std() == pytest.approx(0.1, rel=0.01)
    with pytest.raises(InputError, match="mixes two images"):
        show.show(path, load_config("eval.perturbations=phase"))
