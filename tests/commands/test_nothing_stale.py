import random
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_freq import InputError, cli, load_config
from lightning_freq.data import image_set
from lightning_freq.data.datamodule import BandDataModule
from tests import tiny
from tests.commands.launching import copy_of, evaluation, repaint, training


def test_a_finished_evaluation_notices_one_replaced_image_and_takes_moved_ones(stripes, trained):
    first = evaluation(trained, f"data.path={copy_of(stripes)}")
    shutil.move("data", "moved")
    pd.testing.assert_frame_equal(evaluation(trained, "data.path=moved"), first)
    repaint(Path("moved/val/slanted/val_slanted_02.png"))
    with pytest.raises(InputError, match='other content: "val/slanted/val_slanted_02'):
        evaluation(trained, "data.path=moved")


def test_a_finished_evaluation_notices_another_crop_and_a_mended_image(stripes, trained):
    damaged = copy_of(stripes) / "val/down/val_down_01.png"
    whole = damaged.read_bytes()
    damaged.write_bytes(b"")
    skipping = ("data.path=data", "data.skip_damaged=true")
    assert evaluation(trained, *skipping)["images"].max() == 11
    with pytest.raises(InputError, match="the crop was"):
        evaluation(trained, *skipping, "data.crop_pct=0.5")
    with pytest.raises(InputError, match="left out damaged images"):
        evaluation(trained, "data.path=data")
    damaged.write_bytes(whole)
    with pytest.raises(InputError, match="other content"):
        evaluation(trained, *skipping)


@pytest.mark.slow
def test_a_finished_training_gives_the_command_that_measures_it_in_another_way(stripes):
    training(stripes, "attack.method=null")
    with pytest.raises(InputError, match=r"attack\.steps was 2 and is now 3") as refusal:
        training(stripes, "attack.method=null", "attack.steps=3", "eval.bands=lp3,lp10")
    assert cli.main([*shlex.split(str(refusal.value).partition("lightning-freq")[2]), "out=e"]) == 0
    results = pd.read_csv("e/results.csv").query("attack == 'fpgd'")
    assert (set(results["steps"]), set(results["band"])) == ({3}, {"lp3", "lp10"})
    assert set(results["eps"].round(4)) == {round(8 / 255, 4)}


def test_an_unfinished_training_takes_new_content_only_in_images_it_has_not_used(stripes):
    data = copy_of(stripes)
    training(data, stop_at=2)
    loader = BandDataModule(load_config(*tiny.settings(data, "")).data).train_dataloader()
    order = [name for batch in loader for name in batch.ids]
    original = (data / order[15]).read_bytes()
    repaint(data / order[15])
    with pytest.raises(InputError, match=f'other content: "{order[15]}"'):
        training(data)
    (data / order[15]).write_bytes(original)
    repaint(data / order[16])
    training(data)
    training(data, out="new")
    torch.testing.assert_close(tiny.weights("run"), tiny.weights("new"), rtol=0, atol=0)


def test_an_image_that_is_damaged_late_in_a_run_may_be_mended_with_other_content(stripes):
    file = copy_of(stripes) / "train/down/train_down_03.png"
    training("data", "train.epochs=2", stop_at=6)
    file.write_bytes(b"")
    with pytest.raises(InputError, match="Replace the file"):
        training("data", "train.epochs=2")
    shutil.copy(stripes / "val/down/val_down_00.png", file)
    assert training("data", "train.epochs=2")["epoch"].max() == 1


def test_of_a_large_set_an_even_sample_is_followed(stripes):
    images = BandDataModule(stripes).splits[0]
    sample = image_set.ids_to_checksum(
        images, budget=int(4.5 * len(images.stored(images.ids[0].as_py())))
    )
    assert sample == [images.ids[row].as_py() for row in (0, 16, 31, 47)]


def change_at_random(generator, settings, kind=None):
    """One of the things that people do between two launches."""
    data = Path(settings["data.path"])
    file = generator.choice(sorted(data.glob("*/*/*.png")))
    outputs = sorted(f for f in Path("run").rglob("[!.]*") if f.is_file())
    kinds = ["repaint", "add", "remove", "relabel", "move", "set", *["delete"] * 4]
    kind = kind or generator.choice(kinds)
    if kind == "repaint":
        repaint(file)
    elif kind == "add":
        shutil.copy(file, file.with_stem(f"{file.stem}-again"))
    elif kind == "remove":
        file.unlink()
    elif kind == "relabel":
        file.rename(file.parent.with_name(generator.choice(list(tiny.WAVES))) / file.name)
    elif kind == "move":
        settings["data.path"] = shutil.move(data, f"{data}-moved")
    elif kind == "set":
        choices = {"eval.limit": 6, "eval.bands": "hp4", "data.seed": 1, "data.crop_pct": 0.8}
        settings.update([generator.choice([*choices.items(), ("model.checkpoint", "second")])])
    else:
        for output in generator.sample(outputs, min(len(outputs), 3)):
            output.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "eval"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_each_launch_refuses_or_equals_one_in_a_new_folder(stripes, trained, command, seed):
    def launch(out, **options):
        words = [f"{key}={value}" for key, value in settings.items()]
        if command == "eval":
            return evaluation("first", *words, out=out)
        return training("", *words, out=out, **options)

    generator, settings = random.Random(f"{command} {seed}"), {"data.path": copy_of(stripes)}
    shutil.copytree(trained, "first")
    checkpoints = Path(shutil.copytree(trained, "second"), "checkpoints")
    weights = torch.load(checkpoints / "last.ckpt")
    weights["state_dict"]["fc.weight"] *= -1
    torch.save(weights, checkpoints / "last.ckpt")
    launch("run", **({"stop_at": 3} if seed % 2 and command == "train" else {}))
    for turn in range(6):
        change_at_random(generator, settings, "move" if turn == 5 else None)
        try:
            again = launch("run")
        except InputError as refusal:
            assert "out=" in str(refusal) or "lightning-freq eval" in str(refusal)  # noqa: PT017
            again = None
        fresh = launch(f"new{turn}")
        if again is None:
            shutil.rmtree("run")
            shutil.move(f"new{turn}", "run")
        else:
            pd.testing.assert_frame_equal(again, fresh)
            records = (pd.read_parquet(f"{out}/records.parquet") for out in ("run", f"new{turn}"))
            pd.testing.assert_frame_equal(*(rows.drop(columns="run") for rows in records))
    # Refusing everything would pass the rest. The last change is one that must be taken.
    assert again is not None
