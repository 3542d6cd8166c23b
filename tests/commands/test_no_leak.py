import shutil
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from lightning_freq import BandDataModule, BandModule, InputError, ResultWarning
from tests import tiny
from tests.commands.launching import copy_of, evaluation, measured, training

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


def test_training_images_are_recognised_under_other_names(stripes, trained):
    data = copy_of(stripes)
    (data / "train/down/train_down_00.png").rename(data / "val/down/new.png")
    with pytest.warns(ResultWarning, match='1 of these 13 images .* trained on.*"val/down/new'):
        evaluation(trained, "data.path=data")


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


def test_a_checkpoint_that_has_left_its_run_keeps_its_split_or_warns(stripes, held_out):
    shutil.copy(held_out / "checkpoints/best.ckpt", "alone.ckpt")
    data = copy_of(stripes / "train")
    evaluation("alone.ckpt", "data.path=data")
    assert measured("eval") == measured(held_out)
    add_images(data, stripes)
    with pytest.warns(ResultWarning, match="they include ones that it was trained on"):
        evaluation("alone.ckpt", "data.path=data", out="more")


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
