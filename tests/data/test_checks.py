"""Images that would reach the model blank, and images that it has seen before."""

import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

from lightning_freq import evaluate, load_config
from tests import tiny
from tests.data.pictures import fill, noise, save, validation
from tests.models.networks import own_file

FILES = [f"data/{split}/{name}/0" for split in ("train", "val") for name in "01"]
FAINT = "next to no contrast"


def save_wide_colour(path, levels):
    """Pillow cannot write a PNG file of 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", *levels.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    Path(path).parent.mkdir(parents=True)
    Path(path).write_bytes(
        b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + rows, b"IEND"]))
    )


@pytest.mark.parametrize(
    ("bits", "kind"), [(10, "png"), (12, "tif"), (14, "png"), (12, "colour.png")]
)
def test_narrow_16_bit_data_is_noticed_and_then_read_in_full(command, bits, kind):
    for file in FILES:
        levels = noise(file).astype(np.uint16) << (bits - 8) | 3
        if kind == "colour.png":
            save_wide_colour(f"{file}.{kind}", levels)
        else:
            save(f"{file}.{kind}", levels[..., 0])
    assert f"data.bit_depth={bits}" in command("check", "data.path=data")[1]
    assert FAINT not in command("check", "data.path=data", f"data.bit_depth={bits}")[1]
    expected = noise(FILES[2]) if kind == "colour.png" else noise(FILES[2])[..., [0, 0, 0]]
    np.testing.assert_array_equal(validation(bit_depth=bits)[0][f"val/0/0.{kind}"], expected)
    status, printed = command("check", "data.path=data", f"data.bit_depth={bits - 1}")
    assert status == 1
    assert "too high for data.bit_depth" in printed


def test_data_that_uses_all_16_bits_or_has_an_ordinary_alpha_raises_no_doubt(command):
    for file in FILES:
        save(f"{file}.png", noise(file)[..., 0].astype(np.uint16) * 257)
        save(f"{file}a.png", np.dstack([noise(file), noise(file)[..., 0]]))
    assert "warning" not in command("check", "data.path=data")[1]


@pytest.mark.parametrize("kind", ["RGBA", "LA", "P"])
def test_a_drawing_in_the_alpha_channel_is_noticed_and_then_seen(command, kind):
    for file in FILES:
        ink = noise(file)[..., 0]
        if kind == "P":
            Path(file).parent.mkdir(parents=True)
            image = Image.fromarray(ink)
            image.putpalette([0] * 768)
            image.save(f"{file}.png", transparency=bytes(range(256)))
        else:
            save(f"{file}.png", np.dstack([0 * ink] * (len(kind) - 1) + [ink]))
    assert "data.alpha=white" in command("check", "data.path=data")[1]
    assert FAINT not in command("check", "data.path=data", "data.alpha=white")[1]
    ink = noise(FILES[2])[..., [0, 0, 0]]
    np.testing.assert_array_equal(validation(alpha="white")[0]["val/0/0.png"], 255 - ink)
    np.testing.assert_array_equal(validation(alpha="only")[0]["val/0/0.png"], ink)
    assert FAINT in command("check", "data.path=data", "data.alpha=black")[1]


def test_faint_images_reach_the_training_report(command):
    for file in FILES:
        for index in range(4):
            save(f"{file}{index}.png", noise((file, index)) // 128)
    settings = (*tiny.settings("data", "run"), "train.epochs=1", "attack.method=none")
    status, printed = command("train", *settings)
    assert status == 0
    assert 'training images from "train"' in printed
    assert "saved on the wrong scale" in Path("run/report.html").read_text()


def warnings_of_an_imagenet_model(path):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
    config = load_config(f"data.path={path}", "data.size=32", "eval.limit=4", "attack.method=none")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        evaluate(config, model)
    return " ".join(str(warning.message) for warning in caught)


def test_imagenets_training_images_are_known_by_their_names(command):
    fill("n01440764", "n02102040")
    assert "pretrained" not in command("check", "data.path=data")[1]
    save("data/n01440764/n01440764_9981.JPEG")
    assert "1 of these 5 images are, as in Imagenette" in warnings_of_an_imagenet_model("data")


def test_a_network_that_is_yet_to_be_trained_is_no_fault_of_the_data(command):
    fill("cat", "dog")
    assert command("check", "data.path=data", f"model.name={own_file()}:Net")[0] == 0


@pytest.mark.slow
def test_imagenette_is_known_under_any_name_and_the_true_validation_images_pass(real_data):
    for number, file in enumerate(real_data.glob("imagenette2-160/val/*/*")):
        link = Path("mine", file.parent.name, f"{number}.jpg")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    assert "Imagenette's validation split" in warnings_of_an_imagenet_model("mine")
    assert "Imagenette" not in warnings_of_an_imagenet_model(real_data / "imagenet-val-500")
