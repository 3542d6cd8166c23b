"""Which folders are taken as what, and what is left out, as `check` and the runs say it."""

import shutil
from pathlib import Path

import datasets
import pytest

from lightning_freq.data.config import DataConfig
from lightning_freq.data.sources import index
from lightning_freq.data.sources.opening import training_images
from tests.data.pictures import choices, fill, noise, save

PETS = ("cat", "dog")


def crossed(outer, inner=PETS):
    return [f"{first}/{second}" for first in outer for second in inner]


@pytest.mark.parametrize(
    ("folders", "train", "val"),
    [
        (crossed(["seg_train", "seg_test"]), "seg_train", "seg_test"),
        (crossed(["train", "eval"]), "train", "eval"),
        (crossed(["TrainingSet", "Test Images"]), "TrainingSet", "Test Images"),
        (crossed(["trainset", "dev", "testset"]), "trainset", "dev"),
        (crossed(["train2017", "val"]), "train2017", "val"),
        (crossed(["pets/train", "pets/val"]), "pets/train", "pets/val"),
        (
            [*crossed(["seg_train/seg_train", "seg_test/seg_test"]), "seg_pred/seg_pred"],
            "seg_train/seg_train",
            "seg_test/seg_test",
        ),
    ],
)
def test_splits_are_found_under_other_names(command, folders, train, val):
    fill(*folders)
    status, printed = command("check", "data.path=data")
    assert status == 0
    assert f'training images from "{train}", validation images from "{val}"' in printed
    assert "validation: 4 images of 2 classes" in printed


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["bus", "car", "train"], 3),
        (["bullet_train", "test_tube"], 2),
        (["bullet_train/a", "bullet_train/b", "test_tube/c", "test_tube/d", "bus"], 3),
        (["cat/siamese", "cat/tabby", "dog/pug", "dog/collie"], 2),
        (crossed(PETS, ["images"]), 2),
        (crossed(["bus", "car", "van", "bullet_train"], ["day", "night"]), 4),
    ],
)
def test_classes_are_not_taken_for_splits(command, folders, classes):
    fill(*folders)
    status, printed = command("check", "data.path=data")
    assert status == 0
    assert f"all images: {2 * len(folders)} images of {classes} classes" in printed


@pytest.mark.parametrize(
    ("folders", "answer", "expected"),
    [
        (crossed("AB"), ["train_split=B", "val_split=A/"], 'from "B", validation images from "A"'),
        (crossed(PETS, ["in", "out"]), ["train_split=."], "all images from the whole folder"),
        (crossed(["train", "extra"]), ["train_split=train"], 'from "train"; not used: "extra"'),
        (crossed(["train", "test_a", "test_b"]), ["val_split=test_b"], 'not used: "test_a"'),
        (["bus/a", "bus/b", "train/c", "train/d"], ["train_split=."], "8 images of 2 classes"),
    ],
)
def test_an_unclear_layout_is_asked_about(command, folders, answer, expected):
    fill(*folders)
    status, printed = command("check", "data.path=data")
    assert status == 2
    assert "data.val_split=NAME" in printed
    status, printed = command("check", "data.path=data", *(f"data.{word}" for word in answer))
    assert status == 0
    assert expected in printed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.val_split=vall"], 'Did you mean "val"'),
        (["data.val_split=train", "data.train_split=train"], "overlap"),
        (["data.val_split=val", "data.train_split=."], "overlap"),
    ],
)
def test_a_split_that_is_absent_or_overlaps_is_refused(command, settings, message):
    fill(*crossed(["train", "val"]))
    status, printed = command("check", "data.path=data", *settings)
    assert status == 2
    assert message in printed


@pytest.mark.parametrize("classes", [PETS, ("bus", "car", "train")])
def test_splits_inside_the_classes_are_kept_apart(classes):
    fill(*crossed(classes, ["train", "val", "test"]))
    for val_split, expected in ((None, "val"), ("test", "test")):
        train, val = training_images(DataConfig("data", val_split=val_split), 32, 0)
        for images, split in ((train, "train"), (val, expected)):
            folders = [name.rpartition("/")[0] for name in images.ids.to_pylist()]
            assert folders == [f"{images.classes[label]}/{split}" for label in images.labels]
            assert images.classes == classes


@pytest.mark.parametrize(
    "folders",
    [["cat/train", "cat/test", "dog"], crossed(["cat/day", "dog/night"], ["train", "test"])],
)
def test_splits_inside_some_classes_are_merged_only_when_asked(command, folders):
    fill(*folders)
    status, printed = command("check", "data.path=data")
    assert status == 2
    (words,) = choices(printed)
    assert f"all images: {2 * len(folders)} images" in command("check", "data.path=data", *words)[1]


def test_a_test_folder_that_the_label_file_omits_is_not_used(command):
    fill("train_images", "test_images")
    Path("labels.csv").write_text("train_images/0.png,cat\ntrain_images/1.png,dog\n")
    status, printed = command("check", "data.path=data", "data.labels=labels.csv")
    assert status == 0
    assert 'all images from "train_images"; not used: "test_images"; labels from' in printed


@pytest.mark.parametrize(("others", "val"), [(["eval"], "eval"), (["test", "test_hard"], "test")])
def test_parquet_splits_under_other_names_are_kept_apart(command, others, val):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=[*PETS]))
    for split in ("train", *others):
        rows = {"image": [noise(split + pet) for pet in PETS], "label": [0, 1]}
        datasets.Dataset.from_dict(rows, features).to_parquet(f"d/{split}-00000-of-00001.parquet")
    printed = command("check", "data.path=d")[1]
    assert f'validation images from the Parquet files of "{val}"' in printed
    assert "train: 2 images" in printed
    assert "validation: 2 images" in printed


@pytest.mark.parametrize("name", ["cat/scan", "cat/photo.jpg_large", "bird/0.dcm"])
def test_files_left_out_are_counted_also_from_the_cached_index(command, monkeypatch, name):
    monkeypatch.setattr(index, "_SETTLE_NS", -(10**9))
    fill(*PETS)
    save(f"data/{name}", format="PNG")
    Path("data/notes.txt").touch()
    Path("data/.DS_Store").touch()
    first = command("check", "data.path=data")[1]
    assert "files left out, for want of an image's extension: 2" in first
    assert f'extension: 1, such as "{name}"' in first
    monkeypatch.delattr(index, "_scan")
    assert f'extension: 1, such as "{name}"' in command("check", "data.path=data")[1]


@pytest.mark.parametrize(
    ("copy", "fault"),
    [
        ("val/cat/0.png", "two splits:"),
        ("val/cat/other.bmp", "two splits:"),
        ("train/dog/9.png", "two classes:"),
        ("val/dog/9.png", "two splits and two classes:"),
        ("train/cat/9.png", None),
    ],
)
def test_check_finds_identical_images(command, copy, fault):
    fill(*crossed(["train", "val"]))
    save(f"data/{copy}", noise("data/train/cat/0.png"))
    status, printed = command("check", "data.path=data")
    assert status == (fault is not None)
    assert (f'in {fault} "train/cat/0.png", "{copy}"' in printed) == (fault is not None)


def test_a_run_says_what_it_took_and_its_report_what_it_left_out(command, stripes, trained):
    for split, name in (("train", "seg_train"), ("val", "seg_test")):
        shutil.copytree(stripes / split, f"data/{name}")
    Path("data/seg_test/down/val_down_00.png").rename("data/seg_test/down/unnamed")
    status, printed = command("eval", f"model.checkpoint={trained}", "data.path=data", "out=run")
    assert status == 0
    assert 'validation images from "seg_test"' in printed
    assert "on 11 images" in printed
    assert "down/unnamed" in Path("run/report.html").read_text()
