import shutil
import unicodedata
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from lightning_freq import InputError, ResultWarning, analyze, evaluate, load_config
from lightning_freq.data.config import DataConfig
from lightning_freq.data.image_set import ImageReader, ImageSet
from lightning_freq.data.sources import opening
from lightning_freq.data.sources.opening import training_images
from lightning_freq.data.sources.splits import Source, Splits
from tests import tiny
from tests.data.pictures import Recorder


def write_layout(layout, files):
    """Store `files`, which are in class folders, in another way. Returns the settings."""
    root = Path(layout)
    root.mkdir()
    if layout == "parquet":
        names = sorted({file.parent.name for file in files}, reverse=True)
        rows = {
            "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
            "label": [names.index(file.parent.name) for file in files],
        }
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
        table = datasets.Dataset.from_dict(rows, features)
        table.to_parquet(root / "data/validation-00000-of-00001.parquet")
        return [f"data.path={root}"]
    folder = {"single": "{}", "splits": "Validation/{}", "flat": "images"}.get(layout)
    for file in files:
        parent = root / (folder or "ILSVRC/Data/CLS-LOC/val").format(file.parent.name)
        parent.mkdir(parents=True, exist_ok=True)
        (parent / file.name).symlink_to(file)
    if layout == "kaggle":
        rows = [f"{file.stem},{file.parent.name} 1 2 3 4 " for file in files]
        (root / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows]))
    if layout == "flat":
        Path("labels.txt").write_text("".join(f"{f.name} {f.parent.name}\n" for f in files[::-1]))
        return [f"data.path={root}", "data.labels=labels.txt"]
    return [f"data.path={root}"]


def assert_layouts_agree(files, *settings):
    found = []
    for layout in ("single", "splits", "flat", "kaggle", "parquet"):
        evaluate(load_config(*write_layout(layout, files), *settings, f"out=run-{layout}"))
        records = pd.read_parquet(f"run-{layout}/records.parquet")
        records["image"] = records["image"].map(lambda name: Path(name).name)
        found.append(records[["image", "label", "prediction", "confidence"]])
        pd.testing.assert_frame_equal(found[-1], found[0])
    assert len(found[0]) == len(files)
    assert (found[0]["label"] == found[0]["prediction"]).mean() > 0.6


def test_every_layout_gives_the_same_predictions(stripes, trained):
    assert_layouts_agree(sorted(stripes.glob("val/*/*")), f"model.checkpoint={trained}")


@pytest.mark.slow
@pytest.mark.usefixtures("resnet18")
def test_every_layout_of_real_images_gives_the_same_predictions(real_data):
    files = sorted(real_data.glob("imagenet-val-500/n*/*"))[::25]
    assert_layouts_agree(files, "model.name=resnet18.a1_in1k", "eval.gradient_limit=0")


def labels_of(images):
    return {
        Path(i).name: images.classes[n]
        for i, n in zip(images.ids.to_pylist(), images.labels, strict=True)
    }


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def test_a_class_missing_from_validation_does_not_shift_the_others(stripes):
    shutil.copytree(stripes, "data", ignore=shutil.ignore_patterns("val_across*"))
    with pytest.warns(ResultWarning, match='"across" has no validation'):
        train, val = training_images(DataConfig("data"), 32, 0)
    assert val.classes == train.classes
    assert all(label in name for name, label in labels_of(val).items())


def test_a_single_folder_is_split_by_seed_and_by_class(stripes):
    config = DataConfig(str(stripes / "train"), val_fraction=0.25)
    train, val = map(labels_of, training_images(config, 32, 0))
    assert sorted(val.values()) == sorted([*tiny.WAVES] * 4)
    assert len(train.keys() | val.keys()) == len(train) + len(val) == 48
    assert labels_of(training_images(config, 32, 0)[1]) == val
    assert labels_of(training_images(config, 32, 1)[1]) != val


def test_system_files_are_ignored_and_accents_have_one_spelling():
    decomposed = unicodedata.normalize("NFD", "café")
    touch("d/train/café/a.JPG", "d/train/tea/b.png", f"d/val/{decomposed}/c.png", "d/val/tea/d.png")
    touch("d/train/.DS_Store", "d/train/tea/._b.png", "d/train/.ipynb_checkpoints/b.png")
    train, val = training_images(DataConfig("d"), 32, 0)
    assert labels_of(train) | labels_of(val) == {
        "a.JPG": "café",
        "b.png": "tea",
        "c.png": "café",
        "d.png": "tea",
    }


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/a/1.png", "train/b/1.png", "val/1.png"], "no class folders"),
        (["train/a/1.png", "train/b/1.png", "val/c/1.png"], 'class "c" is not in the training'),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], "has both"),
        (["a/1.png", "b/1.png", "2.png"], "outside its class folders"),
        (["notes.txt"], "holds no images"),
    ],
)
def test_an_unclear_layout_is_refused(files, message):
    touch(*(f"data/{name}" for name in files))
    with pytest.raises(InputError, match=message):
        training_images(DataConfig("data"), 32, 0)


class Greys(Source, ImageReader):
    """A new kind of data: a text file with the grey level of each image."""

    splits = Splits("all", None)

    def __init__(self, path, config):
        self.levels, self.config = path.read_text().split(), config

    @classmethod
    def open(cls, path, config):
        return cls(path, config) if path.suffix == ".greys" else None

    def load(self, split):
        labels = ["light" if int(level) > 127 else "dark" for level in self.levels]
        return ImageSet.of(pa.array(self.levels), pa.array(labels), self, self.config)

    def read(self, image):
        return Image.new("RGB", (16, 16), (int(image),) * 3)


def test_a_new_source_needs_only_its_class_and_an_entry_in_the_list(monkeypatch):
    monkeypatch.setattr(opening, "SOURCES", (Greys, *opening.SOURCES))
    Path("mine.greys").write_text("10 200 30 240")
    with pytest.warns(ResultWarning, match="no contrast"):
        found = analyze(Recorder(), "mine.greys", "full", normalisation="none", workers=0)
    assert found.clean[["images", "top1"]].to_numpy().tolist() == [[4, 1.0]]
