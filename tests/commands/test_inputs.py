"""What the user or a checkpoint says of the data is followed."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_freq import analyze, load_classifier, load_run
from tests import tiny
from tests.commands.launching import evaluation, measured, training
from tests.data.pictures import noise


def test_a_run_is_evaluated_on_its_own_images_with_other_labels(stripes, trained):
    rows = [f"{file.name},down" for file in stripes.glob("val/*/*")]
    Path("corrected.csv").write_text("\n".join(rows))
    evaluation(trained, "data.labels=corrected.csv", "eval.bands=lp10")
    assert set(load_run("eval").labels) == {1}


def test_a_classifier_has_its_images_read_as_in_its_training(trained):
    levels = np.stack([noise(index) for index in range(3)])
    np.savez("8.npz", x=levels, y=range(3))
    np.savez("12.npz", x=levels.astype(np.uint16) << 4, y=range(3))
    classifier = load_classifier(trained)
    classifier.source = None
    classifier.spec = replace(classifier.spec, reading={"bit_depth": 12, "quantise": True})
    narrow, wide = (
        tiny.records_of(analyze(classifier, file, "lp10"), "lp10") for file in ("8.npz", "12.npz")
    )
    assert wide["confidence"].tolist() == narrow["confidence"].tolist()


def test_a_setting_that_equals_its_default_still_takes_the_place_of_the_runs(stripes):
    training(stripes, "data.seed=3", "eval.limit=2")
    for out, settings in {
        "inherited": [],
        "three": ["data.seed=3"],
        "zero": ["data.seed=0"],
    }.items():
        evaluation("run", "eval.limit=4", *settings, out=out)
    analyze(tiny.network(classes=3), stripes, "full", normalisation="none", limit=4, out="plain")
    assert measured("inherited") == measured("three") != measured("zero") == measured("plain")
