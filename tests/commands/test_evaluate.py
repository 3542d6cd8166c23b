import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from torch import nn

from lightning_freq import (
    BandFilter,
    InputError,
    ResultWarning,
    evaluate,
    load_classifier,
    load_config,
)
from lightning_freq.data.batches import CroppedImages
from lightning_freq.errors import Interrupted
from tests import tiny

ATTACKED = ("eval.bands=lp2,hp4", "attack.method=fpgd", "attack.steps=3", "attack.eps=0.1")
RESNET = ("model.name=resnet18.a1_in1k", "eval.gradient_limit=0")


def outcomes(folder):
    records = pd.read_parquet(Path(folder) / "records.parquet")
    keys = ["image", "band", "attack", "attack_band"]
    return records.set_index(keys)[["prediction", "fooled_step"]].sort_index()


def test_batch_size_and_order_change_no_outcome_and_each_image_is_decoded_once(
    trained, monkeypatch
):
    load, loaded = CroppedImages._load, []
    monkeypatch.setattr(CroppedImages, "_load", lambda *a: loaded.append(a[1]) or load(*a))
    evaluate(load_config(f"model.checkpoint={trained}", *ATTACKED, "data.workers=0", "out=a"))
    assert loaded == [*range(12), 0]  # The last one is for the picture.
    evaluate(
        load_config(
            f"model.checkpoint={trained}", *ATTACKED, "data.batch_size=5", "seed=3", "out=b"
        )
    )
    pd.testing.assert_frame_equal(outcomes("a"), outcomes("b"))


@pytest.mark.slow
def test_an_interrupted_evaluation_continues_where_it_stopped(trained):
    settings = (f"model.checkpoint={trained}", *ATTACKED, "data.batch_size=4", "data.workers=0")
    evaluate(load_config(*settings, "out=unbroken"))
    load, loaded = CroppedImages._load, []

    def counting(self, index, generator):
        loaded.append(index)
        if len(loaded) == 9:
            os.kill(os.getpid(), signal.SIGTERM)
        return load(self, index, generator)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CroppedImages, "_load", counting)
        with pytest.raises(Interrupted):
            evaluate(load_config(*settings, "out=run"))
        evaluate(load_config(*settings, "out=run"))
    assert loaded[12:] == [8, 9, 10, 11, 0]
    pd.testing.assert_frame_equal(outcomes("run"), outcomes("unbroken"))
    with pytest.raises(InputError, match=r"attack\.steps was 3 and is now 4"):
        evaluate(load_config(*settings, "attack.steps=4", "out=run"))


def test_any_module_can_be_evaluated_and_wrong_labels_get_the_at_chance_warning(stripes, trained):
    module = nn.Sequential(load_classifier(trained))
    settings = (f"data.path={stripes}", "data.size=32", "band=lp10", "data.class_map=map.txt")
    with pytest.raises(InputError, match=r"model\.normalisation=none"):
        evaluate(load_config(*settings), module)
    settings += ("model.normalisation=none",)
    Path("map.txt").write_text("across 0\ndown 1\nslanted 2\n")
    assert evaluate(load_config(*settings), module)["top1"].item() > 0.7
    Path("map.txt").write_text("across 1\ndown 2\nslanted 0\n")
    with pytest.warns(ResultWarning, match="at chance.* If lp10 should hold the class"):
        evaluate(load_config(*settings), module)


def test_other_pixels_or_another_module_never_get_an_earlier_runs_results(stripes, trained):
    model = load_classifier(trained)
    for weather in ("fog", "snow"):
        shutil.copytree(stripes / "val", f"{weather}/5")
    for file in Path("snow").rglob("*.png"):
        Image.new("RGB", (32, 32), "white").save(file)
    fog, snow = (load_config(f"data.path={name}/5", "data.size=32") for name in ("fog", "snow"))
    assert evaluate(fog, model)["top1"].item() > evaluate(snow, model)["top1"].item()
    evaluate(replace(fog, out="run"), model)
    with pytest.raises(InputError, match="same names as before, and other content"):
        evaluate(replace(snow, out="run"), model)
    Path("map.txt").write_text("across 0\ndown 1\nslanted 2\n")
    mapped = load_config(
        "data.path=fog/5", "data.size=32", "data.class_map=map.txt", "model.normalisation=none"
    )
    wide, narrow = (evaluate(mapped, nn.Sequential(BandFilter(b), model)) for b in ("lp10", "lp1"))
    assert wide["top1"].item() > narrow["top1"].item()


@pytest.mark.slow
@pytest.mark.parametrize(("images", "processes"), [(7, 2), (1, 2), (7, 3)])
def test_processes_share_the_images_and_count_each_once(trained, images, processes):
    settings = (f"model.checkpoint={trained}", *ATTACKED, f"eval.limit={images}")
    evaluate(load_config(*settings, "out=one"))
    tiny.succeed(
        "eval", *settings, "trainer.accelerator=cpu", f"trainer.devices={processes}", "out=many"
    )
    assert len(outcomes("many")) == 8 * images
    pd.testing.assert_frame_equal(outcomes("many"), outcomes("one"))


@pytest.mark.slow
@pytest.mark.usefixtures("resnet18")
def test_resnet18_gets_the_counts_of_a_separate_float64_filter(real_data):
    data = f"data.path={real_data}/imagenet-val-500"
    results = evaluate(load_config(*RESNET, data, "eval.bands=lp10,lp30,lp65,hp10"))
    assert results["correct"].tolist() == pytest.approx([385, 41, 253, 341, 217], abs=3)


@pytest.mark.slow
@pytest.mark.usefixtures("resnet18")
def test_resnet18_gets_the_known_counts_through_real_label_files(real_data):
    sample = (f"data.path={real_data}/imagenet-sample-250", "data.labels=labels.csv")
    assert evaluate(load_config(*RESNET, *sample))["correct"].item() == pytest.approx(207, abs=2)
    nips = (f"data.path={real_data}/nips2017-dev-100", "data.labels=images.csv")
    nips += ("data.file_column=ImageId", "data.label_column=TrueLabel")
    results = evaluate(load_config(*RESNET, *nips, "data.first_label=1"))
    assert results["correct"].item() == pytest.approx(94, abs=2)
    forgotten = tiny.run("eval", *RESNET, *nips)
    assert "data.first_label" in forgotten.stderr
