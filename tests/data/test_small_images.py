"""Images of the right size reach the model with their own pixels, and so their own spectrum."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import functional as F

from lightning_freq import (
    BandDataModule,
    ResultWarning,
    evaluate,
    load_classifier,
    load_config,
    train,
)
from lightning_freq.commands.eval_data import evaluation_data
from tests import tiny
from tests.data.pictures import fill, measured, noise, save, validation

FOLDERS = ("train/0", "train/1", "val/0", "val/1")


def shifts_and_flips(pixels, mode="reflect", flip=True):
    side = len(pixels)
    padded = np.asarray(F.pad(Image.fromarray(pixels), side // 8, padding_mode=mode))
    crops = [padded[y : y + side, x : x + side] for y, x in product(range(side // 4 + 1), repeat=2)]
    mirrored = [crop[:, ::-1] for crop in crops if flip]
    return {view.tobytes() for view in crops + mirrored}


def resized_and_cropped(pixels, short_side, size=32):
    return np.asarray(F.center_crop(F.resize(Image.fromarray(pixels), short_side), size))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, {}), ({"padding": "black"}, {"mode": "constant"}), ({"flip": False}, {"flip": False})],
)
def test_the_pad_crop_gives_every_shift_and_flip_and_nothing_else(settings, expected):
    for folder in FOLDERS:
        save(f"data/{folder}/0.png", noise(0, 16))
    crop = BandDataModule("data", batch_size=2, **settings).train_dataloader().dataset.crop
    image, generator = Image.fromarray(noise(0, 16)), np.random.default_rng(0)
    crops = (crop(image, generator).permute(1, 2, 0).numpy() for _ in range(500))
    assert {crop.tobytes() for crop in crops} == shifts_and_flips(noise(0, 16), **expected)


@pytest.mark.parametrize("flip", [True, False])
def test_the_resized_crop_mirrors_only_if_allowed(flip):
    ramp = np.tile(np.arange(0, 256, 8, dtype=np.uint8), (32, 1))
    for folder, index in product(FOLDERS, range(6)):
        save(f"data/{folder}/{index}.png", ramp)
    data = BandDataModule("data", size=32, batch_size=12, augmentation="resized_crop", flip=flip)
    pixels = next(iter(data.train_dataloader())).pixels
    assert (pixels[:, 0, 0, 0] > pixels[:, 0, 0, -1]).any() == flip


def test_large_images_are_left_alone_only_if_all_have_the_models_size():
    pixels = noise(0, 100)
    for folder in FOLDERS:
        save(f"data/{folder}/0.png", pixels)
    assert measured(size=100).saw(pixels / 255)
    assert not measured(size=100, crop_pct=0.9).saw(pixels / 255, atol=0.1)
    trained_on = next(iter(BandDataModule("data", size=100, batch_size=2).train_dataloader()))
    assert trained_on.pixels[0].permute(1, 2, 0).numpy().tobytes() in shifts_and_flips(pixels)
    save("data/val/1/other.png", noise(1, 101))
    cropped = resized_and_cropped(pixels, 103, 100) / 255
    assert measured(size=100, limit=2).saw(cropped, atol=2 / 255)


@pytest.mark.parametrize(
    ("settings", "is_resampled"),
    [
        ({}, False),
        ({"size": 32}, False),
        ({"size": 32, "augmentation": "resized_crop"}, True),
        ({"min_crop_area": 0.08}, True),
    ],
)
def test_training_resamples_small_images_only_when_asked(settings, is_resampled):
    fill(*FOLDERS)
    batch = next(iter(BandDataModule("data", batch_size=4, **settings).train_dataloader()))
    kept = [
        pixels.permute(1, 2, 0).numpy().tobytes() in shifts_and_flips(noise(f"data/{name}"))
        for name, pixels in zip(batch.ids, batch.pixels, strict=True)
    ]
    assert all(kept) != is_resampled


@pytest.mark.parametrize(
    ("settings", "short_side"),
    [({}, 32), ({"crop_pct": 0.8}, 40), ({"size": 32, "augmentation": "resized_crop"}, 33)],
)
def test_the_validation_crop_of_small_images(settings, short_side):
    fill(*FOLDERS)
    for name, pixels in validation(**settings)[0].items():
        expected = resized_and_cropped(noise(f"data/{name}"), short_side)
        np.testing.assert_allclose(pixels, expected.astype(int), atol=2 * (short_side > 32))


def test_only_small_images_of_one_size_have_a_size_of_their_own():
    for kind, sides in {"small": [28] * 4, "mixed": [28, 30, 32, 34], "large": [160] * 4}.items():
        for folder, side in zip(FOLDERS, sides, strict=True):
            save(f"{kind}/{folder}/0.png", noise(folder, side))
    assert [BandDataModule(kind).size for kind in ("small", "mixed", "large")] == [28, 224, 224]
    with pytest.warns(ResultWarning, match="resampled from 28 to 64"):
        validation("small", size=64)


@pytest.mark.parametrize(("settings", "short_side"), [([], 32), (["data.crop_pct=0.5"], 64)])
def test_eval_shows_the_model_the_files_own_pixels_unless_a_crop_is_set(settings, short_side):
    fill("0", "1", count=1)
    seen, model = [], nn.Sequential(nn.Flatten(), nn.Linear(3072, 2))
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].detach().clone()))
    usual = ("data.path=data", "data.size=32", "eval.bands=full", "model.normalisation=none")
    evaluate(load_config(*usual, *settings), model)
    expected = F.to_tensor(resized_and_cropped(noise("data/1/0.png"), short_side).copy())
    assert any(torch.allclose(image, expected, atol=1e-6) for image in seen)


def confidences(folder):
    records = pd.read_parquet(f"{folder}/records.parquet").query(
        "attack == 'none' and band=='lp10'"
    )
    return records.set_index("image")["confidence"].sort_index()


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["data.crop_pct=0.8"], ["data.augmentation=resized_crop"]])
def test_eval_of_a_run_crops_as_its_validation_did(stripes, more):
    train(load_config(*tiny.settings(stripes, "run"), "model.name=test_resnet", *more))
    evaluate(load_config("model.checkpoint=run", "out=again"))
    records = pd.read_parquet("run/records.parquet")
    records[records["epoch"] == records["epoch"].max()].to_parquet("run/records.parquet")
    pd.testing.assert_series_equal(confidences("again"), confidences("run"), atol=1e-4)


def test_a_run_of_format_1_is_evaluated_with_the_crop_that_it_had(stripes):
    shutil.copytree(Path(__file__).parents[1] / "runs/format-1", "run")
    settings = load_config("model.checkpoint=run", f"data.path={stripes}")
    config = evaluation_data(settings, load_classifier("run")).config
    assert config.data.augmentation == "resized_crop"
