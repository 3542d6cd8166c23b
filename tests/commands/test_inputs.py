"""What the user or a checkpoint says of the data is followed, or the doubt is said."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from torchvision.datasets import ImageFolder

from lightning_freq import ResultWarning, analyze, evaluate, load_classifier, load_config, load_run
from tests import tiny
from tests.commands.launching import evaluation
from tests.data.pictures import fill, noise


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
    classifier.spec = replace(classifier.spec, reading={"bit_depth": 12})
    narrow, wide = (analyze(classifier, file, "lp10").under("lp10") for file in ("8.npz", "12.npz"))
    assert wide["confidence"].tolist() == narrow["confidence"].tolist()


def doubts_of(model, data):
    with warnings.catch_warnings(action="ignore"):
        return " ".join(analyze(model, data, "full", gradient_limit=0).info.warnings)


@pytest.mark.parametrize(("digits", "is_doubted"), [(1, True), (2, False)])
def test_numbered_folders_that_torchvision_sorts_otherwise_are_doubted(digits, is_doubted):
    fill(*(f"{number:0{digits}}" for number in range(11)), count=1)
    assert ("10 before 2" in doubts_of(tiny.network(classes=11), "data")) == is_doubted


def test_a_few_classes_that_cannot_be_matched_to_the_outputs_are_doubted(trained):
    fill("down", "sloping")
    assert "could not be matched" in doubts_of(load_classifier(trained), ImageFolder("data"))
    mapped = ImageFolder("data", target_transform=lambda label: label + 1)
    assert "could not be matched" not in doubts_of(load_classifier(trained), mapped)


def test_a_normalisation_that_a_bare_module_will_not_get_is_said(stripes):
    settings = f"data.path={stripes}", "eval.bands=full", "eval.gradient_limit=0", "model.std=0.2"
    with pytest.warns(ResultWarning, match="do not normalise"):
        evaluate(load_config(*settings), tiny.network(classes=3))
