import shutil
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from lightning_freq import (
    BandDataModule,
    BandModule,
    InputError,
    ResultWarning,
    analyze,
    load_classifier,
    load_run,
)
from lightning_freq.commands import identity
from tests import tiny
from tests.commands.launching import copy_of, evaluation, measured, repaint, training

HOLD_OUT = "data.val_fraction=0.25"


@pytest.fixture(scope="module")
def held_out(stripes, tmp_path_factory):
    """A run on a folder with no validation split."""
    out = tmp_path_factory.mktemp("held-out") / "run"
    training(stripes / "train", HOLD_OUT, out=out)
    return out


def add_images(data, stripes):
    shutil.copytree(stripes / "val", data, dirs_exist_ok=True)


def remove_training_images(data, kept):
    files = [f for f in sorted(data.glob("*/*")) if f.relative_to(data).as_posix() not in kept]
    for file in files[::2]:
        file.unlink()


@pytest.mark.parametrize("change", ["added", "removed", "moved"])
def test_a_run_is_evaluated_on_the_images_it_held_out_whatever_became_of_the_rest(
    stripes, held_out, change
):
    data, kept = copy_of(stripes / "train"), measured(held_out)
    if change == "added":
        add_images(data, stripes)
    if change == "removed":
        remove_training_images(data, kept)
    evaluation(held_out, "data.path=data")
    assert measured("eval") == kept
    assert len(kept) == 12
    assert load_run("eval").info.training_images_left_out == (18 if change == "removed" else 36)


def test_held_out_images_that_are_gone_are_named(stripes):
    data = copy_of(stripes / "train")
    training(data, HOLD_OUT, "eval.limit=3")
    gone = min(measured("run"))
    (data / gone).unlink()
    add_images(data, stripes)
    with pytest.warns(ResultWarning, match=f"1 of the 12 images that the run held out.*{gone}"):
        evaluation("run")
    assert len(measured("eval")) == 11
    assert not any("val_" in name for name in measured("eval"))


@pytest.fixture
def mixed(stripes):
    """The 12 validation images, and under new names 5 that `trained` was trained on."""
    data = copy_of(stripes / "val", "mixed")
    for index in range(5):
        shutil.copy(stripes / f"train/down/train_down_0{index}.png", data / f"down/{index}.png")
    return data


@pytest.mark.parametrize("weights", ["run", "alone.ckpt"])
def test_training_images_are_left_out_and_counted_under_any_name(trained, mixed, weights):
    shutil.copy(Path(shutil.copytree(trained, "run"), "checkpoints/last.ckpt"), "alone.ckpt")
    evaluation(weights, f"data.path={mixed}")
    for result in (load_run("eval"), analyze(load_classifier(weights), mixed, "lp10")):
        assert all("val_" in name for name in result.records.frame()["image"])
        assert (result.results["images"].item(), result.info.training_images_left_out) == (12, 5)


def test_training_images_alone_are_refused_until_they_are_kept(stripes, trained):
    with pytest.raises(InputError, match=r"(?s)all 48 of these.*eval\.training_images=keep"):
        evaluation(trained, f"data.path={stripes}/train")
    results = evaluation(trained, f"data.path={stripes}/train", "eval.training_images=keep")
    assert results["images"].item() == load_run("eval").info.training_images_kept == 48


def test_a_training_leaves_out_images_that_lie_in_both_splits_also_beyond_the_sample(
    stripes, monkeypatch
):
    monkeypatch.setattr(identity, "TRAINING_BYTES", 1)
    data = copy_of(stripes)
    shutil.copy(data / "train/down/train_down_05.png", data / "val/down/copy.png")
    assert training(data)["images"].max() == 12
    assert load_run("run").info.training_images_left_out == 1
    evaluation("run")
    assert measured("eval") == measured("run")


def test_fine_tuned_weights_remember_the_images_of_their_start(stripes, trained, mixed):
    data = copy_of(stripes)
    for file in data.glob("train/*/*"):
        repaint(file)
    training(data, f"model.checkpoint={trained}", "model.name=test_resnet")
    assert evaluation("run", f"data.path={mixed}")["images"].item() == 12


def test_the_images_that_chose_the_best_checkpoint_are_marked(trained, mixed):
    shutil.copy(trained / "checkpoints/best.ckpt", "renamed.ckpt")
    repaint(mixed / "down/val_down_00.png")
    for weights, chose in ((trained, 0), ("renamed.ckpt", 11)):
        assert analyze(load_classifier(weights), mixed, "lp10").info.chose_checkpoint == chose


def test_a_run_finds_its_data_from_another_folder_and_checks_it(stripes, monkeypatch):
    first = copy_of(stripes, "first/data").parent.resolve()
    other = copy_of(stripes, "second/data").resolve()
    (other / "val/down/val_down_00.png").unlink()
    monkeypatch.chdir(first)
    training("data")
    monkeypatch.chdir(other.parent)
    assert evaluation(first / "run")["images"].item() == 12
    shutil.rmtree(first / "data")
    with pytest.raises(InputError, match="no longer holds the images") as refusal:
        evaluation(first / "run", out="other")
    pasted = str(refusal.value).rpartition(" ")[2].removesuffix(".")
    assert evaluation(first / "run", pasted, out="other")["images"].item() == 11


def test_records_say_what_decided_their_pixels(stripes, trained):
    own, classifier = load_run(trained).info, load_classifier(trained)
    assert not own.pixel_differences(analyze(classifier, stripes, "lp10").info)
    cropped = analyze(classifier, stripes, "lp10", crop_pct=0.5).info
    assert own.pixel_differences(cropped) == ["resizing: none against bilinear, crop 0.5"]


@pytest.mark.slow
def test_seed_leaves_the_split_and_the_subsets_alone_and_data_seed_moves_them(stripes, held_out):
    training(stripes / "train", HOLD_OUT, "seed=5")
    assert measured("run") == measured(held_out)
    training(stripes / "train", HOLD_OUT, "data.seed=5", out="other")
    assert measured("other") != measured(held_out)
    with pytest.raises(InputError, match=r"data\.seed was 5 and is now 0"):
        training(stripes / "train", HOLD_OUT, out="other")
    for setting in ("seed=0", "seed=5", "data.seed=5"):
        evaluation(held_out, "eval.limit=3", setting, out=setting)
    assert measured("seed=0") == measured("seed=5") != measured("data.seed=5")


def test_a_runs_edited_settings_file_does_not_redirect_its_evaluation(stripes, held_out):
    settings = Path(shutil.copytree(held_out, "run"), "config.yaml")
    settings.write_text(settings.read_text().replace("stripes/train", "stripes/val"))
    evaluation("run")
    assert measured("eval") == measured(held_out)


def test_a_checkpoint_that_has_left_its_run_keeps_its_split_and_knows_its_images(stripes, held_out):
    shutil.copy(held_out / "checkpoints/best.ckpt", "alone.ckpt")
    data = copy_of(stripes / "train")
    evaluation("alone.ckpt", "data.path=data")
    assert measured("eval") == measured(held_out)
    add_images(data, stripes)
    assert evaluation("alone.ckpt", "data.path=data", out="more")["images"].item() == 12 + 12


def test_a_stock_trainer_validates_on_the_held_out_images_or_refuses(stripes, held_out):
    def validate():
        data = BandDataModule("data")
        Trainer(**tiny.QUIET).validate(BandModule.load_from_checkpoint(held_out), datamodule=data)
        return set(data.splits[1].ids.to_pylist())

    data = copy_of(stripes / "train")
    assert validate() == measured(held_out)
    add_images(data, stripes)
    with pytest.raises(InputError, match="draws other validation images"):
        validate()


def test_moved_data_is_read_with_the_runs_own_split(stripes):
    data = copy_of(stripes)
    shutil.copytree(data / "val", data / "test")
    training(data, "data.val_split=test")
    evaluation("run", f"data.path={shutil.move(data, 'moved')}")
    assert measured("eval") == measured("run")


def test_imagenets_training_images_are_left_out_for_a_model_with_its_classes(stripes):
    for folder, image in (("n01440764", "across"), ("n02102040", "down")):
        Path("data", folder).mkdir(parents=True)
        names = (f"{folder}_1.png", f"{folder}_2.png", f"ILSVRC2012_val_{image}.png")
        for name, file in zip(names, sorted((stripes / "val" / image).iterdir()), strict=False):
            shutil.copy(file, Path("data", folder, name))
    model = tiny.network(classes=1000)
    found = analyze(model, "data", "full", normalisation="none", class_order="imagenet", size=32)
    assert (found.results["images"].item(), found.info.training_images_left_out) == (2, 4)
