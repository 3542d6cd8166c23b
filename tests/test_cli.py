import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image, ImageStat

from lightning_freq import InputError, load_config
from lightning_freq.commands.check import check
from lightning_freq.commands.compare import print_comparison
from lightning_freq.commands.show import show
from tests import tiny


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("from lightning_freq import Band", {"lightning", "timm", "wandb"}),
        ("import lightning_freq.cli as cli; cli._parser()", {"torch", "pandas", "omegaconf"}),
    ],
)
def test_light_imports_stay_light(code, unwanted):
    script = f"{code}; import sys; print(*sys.modules)"
    assert not unwanted & set(tiny.succeed("-c", script, command=[sys.executable]).stdout.split())


def test_bad_input_gives_one_line_and_no_folder():
    done = tiny.run("train", "band=lp-65")
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert 'Did you mean "lp65"' in done.stderr
    assert not Path("runs").exists()


@pytest.mark.slow
def test_make_passes_awkward_paths_as_typed_and_the_log_is_plain(stripes, tmp_path):
    data = tmp_path / "my données $HOME $(x) 'q'"
    data.symlink_to(stripes)
    arguments = " ".join(tiny.settings("", tmp_path / "out")[1:])
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MAKE")}
    done = tiny.succeed(
        *("-C", tiny.CHECKOUT, "train", f"VENV={sys.prefix}", "INSTALLED=pyproject.toml"),
        *("--assume-old=pyproject.toml", f"DATA={data}", f"ARGS={arguments}"),
        command=["make", "--silent"],
        env=environment,
    )
    assert yaml.safe_load(Path("out/config.yaml").read_text())["data"]["path"] == str(data)
    assert "Epoch 2/2: top-1" in done.stdout
    assert done.stdout.endswith("out/report.html\n")
    assert "\x1b" not in done.stdout
    assert all(line.startswith("warning: ") for line in done.stderr.splitlines())


def test_show_draws_each_band_and_each_attack(stripes, trained):
    image = stripes / "val/down/val_down_00.png"
    bands = show(image, load_config("eval.bands=lp10,hp10", "out=bands.png"))
    attacks = show(image, load_config(f"model.checkpoint={trained}", "eval.bands=lp10,hp10"))
    assert Image.open(attacks).height > 1.8 * Image.open(bands).height
    # The stripes are inside lp10, so the tiles full and lp10 show them, and hp10 does not.
    tiles = (Image.open(bands).convert("L").crop((x, 60, x + 200, 240)) for x in (20, 252, 484))
    full, low, high = (ImageStat.Stat(tile).stddev[0] for tile in tiles)
    assert min(full, low) > 30 > high


def test_show_never_overwrites_its_input(stripes):
    shutil.copy(stripes / "val/down/val_down_00.png", "image.png")
    with pytest.raises(InputError, match="not the image itself"):
        show(Path("image.png"), load_config("out=image.png"))


def test_check_names_each_fault(stripes, capsys):
    assert check(load_config(f"data.path={stripes}"))
    shutil.copytree(stripes, "data")
    Path("data/train/down/broken.jpg").write_bytes(b"\xff\xd8\xff")
    Path("data/val/down").rename("data/val/dwon")
    assert not check(load_config("data.path=data", "band=hp30"))
    printed = capsys.readouterr().out
    assert '48 images are so small that band "hp30"' in printed
    for part in ("train: 49 images of 3 classes", "broken.jpg", '"dwon"', "Faults: 4"):
        assert part in printed


def test_a_run_compared_with_itself_differs_by_nothing(trained, capsys):
    print_comparison(trained, trained)
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith(" lp")]
    assert len(rows) == 5
    assert all("+0.0 [" in row for row in rows)
