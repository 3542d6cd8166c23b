"""Stored and computed corruptions, each against a plain loop."""

import random
import shutil
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from lightning_freq import (
    InputError,
    analyze,
    evaluate,
    load_classifier,
    load_config,
    load_run,
    train,
)
from lightning_freq.distributed import signals
from lightning_freq.errors import Interrupted
from lightning_freq.evaluation.corruptions import fingerprint
from lightning_freq.evaluation.corruptions.stored import ArraySet
from lightning_freq.results.corruptions import NAMES, mean_frequencies, spectra
from tests import reference, tiny

SIDE, COUNT = 16, 24
WAVE = np.cos(2 * np.pi * 6 * np.arange(SIDE) / SIDE)[:, None]
QUICK = {"gradient_limit": 0, "normalisation": "none"}


def corrupted(images, name, severity):
    """N×H×W×3 uint8. `frost` is a wave of radius 6, and `fog` takes away red."""
    noise = np.random.RandomState(severity).randn(*images.shape)
    change = {"fog": [-12, 0, 0], "gaussian_noise": 12 * noise}.get(name)
    change = 8 * WAVE if change is None else np.asarray(change)
    return (images + severity * change).round().clip(0, 255).astype(np.uint8)


def write_arrays(folder, images, labels, names=("fog", "frost", "gaussian_noise")):
    Path(folder).mkdir()
    np.save(f"{folder}/labels.npy", np.tile(labels, 5).astype(np.uint8))
    for name in names:
        copies = [corrupted(images, name, severity) for severity in range(1, 6)]
        np.save(f"{folder}/{name}.npy", np.concatenate(copies))
    return str(folder)


def write_files(folder, images, labels):
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"{folder}/class{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"{folder}/class{label}/image{row:02}.png")
    return str(folder)


def write_folders(folder, images, labels, names=("fog", "gaussian_noise")):
    for name, severity in product(names, range(1, 6)):
        write_files(f"{folder}/{name}/{severity}", corrupted(images, name, severity), labels)
    return str(folder)


def network():
    torch.manual_seed(0)
    linear = nn.Linear(3 * SIDE * SIDE, 3, bias=False)
    linear.weight.data -= linear.weight.data.mean(1, keepdim=True)
    return nn.Sequential(nn.Flatten(), linear).eval()


def answers(model, images, band="full"):
    pixels = images.transpose(0, 3, 1, 2) / 255
    return model(torch.tensor(reference.band_filter(pixels, band, 0.5)).float()).argmax(1).numpy()


def plain_loop(model, images, labels, names, band="full", rows=slice(None)):
    return {
        (name, severity): (answers(model, corrupted(images, name, severity), band) == labels)[
            rows
        ].mean()
        for name, severity in product(names, range(1, 6))
    }


def cells(table):
    return table.set_index(["corruption", "severity"])["top1"].to_dict()


@pytest.fixture(scope="module")
def clean():
    images = np.random.RandomState(0).randint(64, 192, (COUNT, SIDE, SIDE, 3), np.uint8)
    return images, answers(network(), images)


def command(*more):
    own = "model.normalisation=none", "data.workers=0", "trainer.accelerator=cpu"
    return load_config(*own, f"data.size={SIDE}", "eval.gradient_limit=0", *more)


@pytest.mark.parametrize("write", [write_arrays, write_folders])
@pytest.mark.parametrize(("band", "limit"), [("full", None), ("lp5", 10)])
def test_every_cell_equals_a_plain_loop_with_the_filter_last(clean, write, band, limit):
    order = np.argsort(clean[1], kind="stable") if write is write_folders else np.arange(COUNT)
    images, labels = (one[order] for one in clean)
    folder = write("set", images, labels)
    found = analyze(
        network(), (images, labels), band, band=band, corruptions=folder, limit=limit, **QUICK
    )
    rows = found.records.frame().query("family == 'clean'")["image"].astype(int).to_numpy()
    expected = plain_loop(
        network(), images, labels, set(found.corruptions["corruption"]), band, rows
    )
    assert len(rows) == (limit or COUNT)
    assert len(set(expected.values())) > 2
    assert cells(found.corruptions) == pytest.approx(expected)
    assert found.metrics()["corruptions/mean_error"] == pytest.approx(
        1 - np.mean([*expected.values()])
    )


def test_files_are_paired_by_name_and_the_spectrum_by_the_sets_own_crop(clean):
    large = np.random.RandomState(1).randint(64, 192, (COUNT, 18, 18, 3), np.uint8)
    images = large[:, 1:17, 1:17]
    labels = answers(network(), images)
    write_files("val", large[:15], labels[:15])
    write_folders("set/weather", images, labels, ["frost"])
    evaluate(
        command("data.path=val", "data.crop_pct=1", "eval.corruptions=set", "out=run"), network()
    )
    expected = plain_loop(network(), images, labels, ["frost"], rows=slice(15))
    assert cells(pd.read_csv("run/corruptions.csv")) == pytest.approx(expected)
    assert mean_frequencies(load_run("run"))["frost"] == pytest.approx(6.3, abs=0.1)


def test_a_spectrum_is_the_mean_amplitude_of_the_change_in_each_ring(clean):
    found = analyze(network(), clean, "full", corruptions=write_arrays("set", *clean), **QUICK)
    changes = [corrupted(clean[0], "gaussian_noise", s) / 255 - clean[0] / 255 for s in range(1, 6)]
    amplitude = np.abs(np.fft.fft2(changes, axes=(2, 3), norm="ortho")).mean((0, 1, 4))
    rings = [amplitude[reference.mask(f"bp{r}-{r + 1}", SIDE, SIDE)].mean() for r in range(12)]
    np.testing.assert_allclose(spectra(found).loc["gaussian_noise"], rings, rtol=1e-4)
    assert mean_frequencies(found)["fog"] == pytest.approx(0, abs=1e-3)


def within_classes(labels):
    order = np.arange(len(labels))
    for label in set(labels):
        order[labels == label] = np.roll(order[labels == label], 1)
    return order


def damaged(images, labels):
    write_arrays("set", images, labels)
    Path("set/fog.npy").write_bytes(Path("set/fog.npy").read_bytes()[:-9])


def interleaved(images, labels):
    write_arrays("set", images, labels)
    np.save("set/labels.npy", labels.repeat(5))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda x, y: write_arrays("set", x[:20], y[:20]), "20 images at each severity.*has 24"),
        (lambda x, y: write_arrays("set", x[::-1], y[::-1]), "labels are not.*original archives"),
        (lambda x, y: write_arrays("set", x, (y + 1) % 3), "labels are not"),
        (lambda x, y: write_arrays("set", x[within_classes(y)], y), "do not look like"),
        (lambda x, y: write_arrays("set", x[:, :8], y), "8×16.*measured at 16×16"),
        (damaged, "fog.npy is missing, damaged"),
        (interleaved, "five times over"),
        (lambda x, y: Path("set").mkdir(), "no set of corruptions"),
        (lambda x, y: None, "neither a folder"),
    ],
)
def test_a_set_that_does_not_line_up_is_refused_before_any_image_is_measured(clean, write, cause):
    write(*clean)
    model, batches = network(), []
    model.register_forward_hook(lambda _, given, __: batches.append(len(given[0])))
    with pytest.raises(InputError, match=cause):
        analyze(model, clean, "full", corruptions="set", **QUICK)
    assert max(batches, default=0) <= 2


@pytest.mark.parametrize(
    ("severity", "cause"), [(1, "no copy of 1 of"), (4, 'lacks "image03.png"')]
)
def test_a_missing_file_is_named(clean, severity, cause):
    write_folders("set", *clean, ["fog"])
    next(Path(f"set/fog/{severity}").glob("*/image03.png")).unlink()
    with pytest.raises(InputError, match=cause):
        analyze(network(), write_files("val", *clean), "full", corruptions="set", **QUICK)


def test_names_after_a_folder_choose_among_its_corruptions(clean):
    write_arrays("set", *clean)
    found = analyze(network(), clean, "full", corruptions=[Path("set"), "fog"], **QUICK)
    assert set(found.corruptions["corruption"]) == {"fog"}
    with pytest.raises(InputError, match='Did you mean "frost"'):
        analyze(network(), clean, "full", corruptions="set,frots", **QUICK)
    assert analyze(network(), clean, "full", **QUICK).corruptions.empty


@pytest.mark.parametrize("write", [write_arrays, write_folders])
def test_a_set_is_known_by_its_content_and_not_by_its_place(clean, write):
    before = fingerprint([write("set", *clean)])
    assert fingerprint([shutil.move("set", "moved")]) == before
    other = clean[0].copy()
    other[7, 0, 0] += 1
    assert fingerprint([write("set", other, clean[1])]) != before


def test_a_stopped_evaluation_resumes_on_the_same_set_alone(clean, monkeypatch):
    np.savez("val.npz", images=clean[0], labels=clean[1])
    words = "data.path=val.npz", "data.batch_size=8", "out=run"
    write_arrays("set", *clean, ["frost"])
    with monkeypatch.context() as patch:
        batches, read = [], ArraySet.read
        patch.setattr(
            ArraySet, "read", lambda *given: batches.append(len(given[3])) or read(*given)
        )
        patch.setattr(signals, "stop_requested", lambda: batches.count(8) > 7)
        with pytest.raises(Interrupted):
            evaluate(command(*words, "eval.corruptions=set"), network())
    shutil.move("set", "moved")
    write_arrays("set", clean[0] + 1, clean[1], ["frost"])
    with pytest.raises(InputError, match=r"eval\.corruptions was"):
        evaluate(command(*words, "eval.corruptions=set"), network())
    evaluate(command(*words, "eval.corruptions=moved"), network())
    assert cells(load_run("run").corruptions) == pytest.approx(
        plain_loop(network(), *clean, ["frost"])
    )


def photos(count, channels=3):
    pixels = torch.rand(count, channels, 4, 4, generator=torch.Generator().manual_seed(0))
    return (255 * nn.functional.interpolate(pixels, 32, mode="bilinear")).round() / 255


def shown(names, images, **settings):
    """The margin stands for the pixels that the model saw."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 2))
    data = images, torch.arange(len(images)) % 2
    frame = analyze(model, data, "full", corruptions=names, **QUICK, **settings).records.frame()
    frame = frame.query("family == 'corruption'").set_index(["attack", "variant", "image"])
    return frame["margin"].sort_index(), model


@pytest.mark.parametrize(
    "names", ["impulse_noise,shot_noise,fog", pytest.param("all", marks=pytest.mark.slow)]
)
def test_a_computed_corruption_depends_on_the_image_and_the_seed_alone(names):
    pytest.importorskip("imagecorruptions")
    before = np.random.get_state()[1].copy(), random.getstate()  # noqa: NPY002
    first = shown(names, photos(4))[0]
    assert (np.random.get_state()[1] == before[0]).all()  # noqa: NPY002
    assert random.getstate() == before[1]
    assert len(first) == 4 * 5 * (len(NAMES) if names == "all" else 3)
    pd.testing.assert_series_equal(shown(names, photos(4), batch_size=1)[0], first, atol=1e-5)
    assert (shown(names, photos(4), seed=1)[0] != first)["impulse_noise"].all()


@pytest.mark.parametrize("channels", [1, 3])
def test_computed_contrast_is_the_benchmarks(channels):
    pytest.importorskip("imagecorruptions")
    images = photos(2, channels)
    margins, model = shown("contrast", images)
    mean = images.double().mean((2, 3), keepdim=True)
    logits = model((((images - mean) * 0.2 + mean) * 255).floor().float() / 255).detach()
    expected = (logits[:, 0] - logits[:, 1]) * torch.tensor([1, -1])
    np.testing.assert_allclose(margins["contrast", "3"], expected, atol=1e-4)


def test_computing_is_refused_for_tiny_images_and_without_the_extra(clean, monkeypatch):
    with pytest.raises(InputError, match="at least 32 pixels"):
        analyze(network(), clean, "full", corruptions="fog", **QUICK)
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(InputError, match=r"pip install .\.\[corruptions\]"):
        shown("fog", photos(2))


def stripes_set(stripes, folder):
    files = sorted(stripes.glob("val/*/*.png"))
    images, labels = np.stack([np.asarray(Image.open(one)) for one in files]), np.arange(12) // 4
    return write_arrays(folder, images, labels, ["fog", "gaussian_noise"]), images, labels


@pytest.mark.slow
def test_a_training_and_two_processes_measure_what_one_process_does(stripes):
    asked = f"eval.corruptions={stripes_set(stripes, 'set')[0]}"
    more = "train.epochs=1", "attack.method=none", "model.name=test_resnet"
    train(load_config(*tiny.settings(stripes, "run"), *more, asked))
    tiny.succeed("eval", "model.checkpoint=run", asked, "out=two", "trainer.devices=2")
    pd.testing.assert_frame_equal(
        *(pd.read_csv(f"{one}/corruptions.csv") for one in ("run", "two"))
    )
    np.testing.assert_allclose(spectra(load_run("two")), spectra(load_run("run")), atol=1e-5)


@pytest.mark.slow
def test_on_cifar_10_every_cell_equals_a_plain_loop_and_class_folders_are_refused(real_data):
    classes = sorted((real_data / "cifar10-test").iterdir())
    files = [
        (file, label) for label, one in enumerate(classes) for file in sorted(one.iterdir())[:20]
    ]
    random.Random(0).shuffle(files)
    images = np.stack([np.asarray(Image.open(file)) for file, _ in files])
    labels, names = np.array([label for _, label in files]), ["fog", "gaussian_noise"]
    np.savez("test.npz", images=images, labels=labels)
    models = real_data / "cifar10-models"
    weights, code = models / "resnet20-12fca82f.th", f"{models}/nets.py:resnet20"
    model = load_classifier(weights, code, size=32, normalisation="imagenet")
    found = analyze(
        model, "test.npz", "full", corruptions=write_arrays("set", images, labels, names)
    )
    assert cells(found.corruptions) == pytest.approx(plain_loop(model, images, labels, names))
    with pytest.raises(InputError, match="order of the original archives"):
        analyze(model, write_files("folders", images, labels), "full", corruptions="set")
    order = within_classes(labels)
    with pytest.raises(InputError, match="do not look like"):
        analyze(
            model,
            "test.npz",
            "full",
            corruptions=write_arrays("other", images[order], labels, names),
        )
