"""Images that would lose their picture, and images that a model has seen before."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import functional as F

from lightning_freq import InputError
from lightning_freq.commands import show
from lightning_freq.data.checks import highest_radius, imagenet_training_images
from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import decode
from lightning_freq.data.sources.opening import evaluation_images
from lightning_freq.data.transforms import CenterCrop
from tests import tiny
from tests.data.pictures import choices, fill, measured, noise, save, validation
from tests.models.networks import own_file

FILES = [f"data/{split}/{name}/0" for split in ("train", "val") for name in "01"]
FAINT = "next to no contrast"


def save_wide_colour(path, levels):
    """Pillow cannot write a PNG file of 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    kind = {2: 4, 3: 2, 4: 6}[levels.shape[2]]
    header = b"IHDR" + struct.pack(">IIBBBBB", *levels.shape[1::-1], 16, kind, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(
        b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + rows, b"IEND"]))
    )


@pytest.mark.parametrize(
    ("bits", "kind"), [(10, "png"), (12, "tif"), (14, "png"), (12, "colour.png")]
)
def test_narrow_16_bit_data_is_asked_about_and_then_read_in_full(command, bits, kind):
    for file in FILES:
        levels = noise(file).astype(np.uint16) << (bits - 8) | 3
        if kind == "colour.png":
            save_wide_colour(f"{file}.{kind}", levels)
        else:
            save(f"{file}.{kind}", levels[..., 0])
    with pytest.raises(InputError) as refusal:
        validation()
    assert choices(refusal.value) == [[f"data.bit_depth={n}"] for n in range(bits, 17, 2)]
    assert command("check", "data.path=data")[0] == 1
    for words in choices(refusal.value):
        assert command("check", "data.path=data", *words)[0] == 0
    expected = noise(FILES[2]) if kind == "colour.png" else noise(FILES[2])[..., [0, 0, 0]]
    rounded = validation(bit_depth=bits, quantise=True)[0][f"val/0/0.{kind}"]
    np.testing.assert_array_equal(rounded, expected)
    assert measured(bit_depth=bits).saw((expected.astype(int) << (bits - 8) | 3) / (2**bits - 1))
    status, printed = command("check", "data.path=data", f"data.bit_depth={bits - 1}")
    assert status == 1
    assert "too high for data.bit_depth" in printed


def test_true_16_bit_files_and_opaque_ones_are_measured_side_by_side_with_no_setting(command):
    wide = noise("wide")[..., 0].astype(np.uint16) * 250 + 7
    for file in FILES:
        save(f"{file}a.png", np.dstack([noise(file), np.full((32, 32), 255, np.uint8)]))
    save("data/val/0/wide.png", wide)
    status, printed = command("check", "data.path=data")
    assert status == 0
    assert "warning" not in printed
    model = measured()
    assert model.saw(np.dstack([wide] * 3) / 65535)
    assert model.saw(noise(FILES[2]) / 255)


@pytest.mark.parametrize("channels", [2, 4])
def test_16_bit_files_with_alpha_keep_their_precision(channels):
    levels = np.random.default_rng(0).integers(2**16, size=(8, 12, channels))
    save_wide_colour("wide.png", levels)
    colours, alpha = levels[..., :-1] / 65535, levels[..., -1:] / 65535
    expected = np.broadcast_to(alpha * colours + 1 - alpha, (8, 12, 3))
    found = decode(Path("wide.png"), "", DataConfig(alpha="white"))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["alpha", "bit_depth"])
def test_one_such_file_among_many_is_found(kind):
    for index in range(150):
        save(f"data/{index % 2}/{index:03}.png", noise(index, 8))
    cut_out = np.dstack([noise(0, 8), 255 * np.eye(8, dtype=np.uint8)])
    narrow = noise(0, 8)[..., 0].astype(np.uint16) * 16
    save("data/0/002.png", cut_out if kind == "alpha" else narrow)
    with pytest.raises(InputError, match=f"data.{kind}="):
        evaluation_images(DataConfig("data"), 8)


@pytest.mark.parametrize("kind", ["RGBA", "LA", "P"])
def test_a_drawing_in_the_alpha_channel_is_asked_about_and_then_seen(command, kind):
    for file in FILES:
        ink = noise(file)[..., 0]
        if kind == "P":
            Path(file).parent.mkdir(parents=True)
            image = Image.fromarray(ink)
            image.putpalette([0] * 768)
            image.save(f"{file}.png", transparency=bytes(range(256)))
        else:
            save(f"{file}.png", np.dstack([0 * ink] * (len(kind) - 1) + [ink]))
    with pytest.raises(InputError, match="transparent") as refusal:
        validation()
    assert len(choices(refusal.value)) == 4
    for ((key, value),) in ([word.split("=") for word in one] for one in choices(refusal.value)):
        assert evaluation_images(DataConfig("data", **{key[5:]: value}), 32)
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


def test_imagenets_training_images_are_known_by_their_names(command):
    fill("n01440764", "n02102040")
    assert "ImageNet" not in command("check", "data.path=data")[1]
    save("data/n01440764/n01440764_9981.JPEG")
    assert "1 of the 5 images" in command("check", "data.path=data")[1]
    images = evaluation_images(DataConfig("data"), 32)
    assert images.ids.filter(imagenet_training_images(images)).to_pylist() == [
        "n01440764/n01440764_9981.JPEG"
    ]


def test_imagenette_without_its_file_names_is_refused():
    labels = np.repeat(range(10), [387, 395, 357, 386, 409, 394, 389, 419, 399, 390])
    np.savez("data.npz", x=noise(0, 8)[None].repeat(len(labels), 0), y=labels)
    with pytest.raises(InputError, match=r"Imagenette(?s:.*)eval\.training_images=keep"):
        imagenet_training_images(evaluation_images(DataConfig("data.npz"), 8))


def test_check_names_a_class_of_one_image(command):
    fill("cat", "dog")
    fill("lone", count=1)
    assert 'class "lone" has one image' in command("check", "data.path=data")[1]


def test_the_highest_radius_is_the_corner_of_the_largest_files_crop(command):
    save("data/a/0.png", noise(0, 100))
    save("data/b/0.png", noise(1, 120))
    images = evaluation_images(DataConfig("data"), 224)
    assert highest_radius(images, CenterCrop(224, 0.5)) == pytest.approx(np.hypot(30, 30))
    assert highest_radius(images, CenterCrop(120, 1.0)) == np.inf
    status, printed = command("check", "data.path=data", "band=hp75")
    assert (status, '1 images are so small that band "hp75"' in printed) == (0, True)
    assert command("check", "data.path=data", "band=hp90")[0] == 1


def test_show_reads_an_image_as_eval_does(command):
    levels = noise(0)[..., 0]
    save("narrow.png", levels)
    save("wide.png", levels.astype(np.uint16) << 4)
    assert "data.bit_depth=12" in command("show", "wide.png", "eval.bands=lp4")[1]
    assert command("show", "narrow.png", "eval.bands=lp4")[0] == 0
    settings = ("eval.bands=lp4", "data.bit_depth=12", "data.quantise=true")
    assert command("show", "wide.png", *settings)[0] == 0
    assert Path("wide-bands.png").read_bytes() == Path("narrow-bands.png").read_bytes()


@pytest.mark.parametrize(("settings", "crop_pct"), [([], 1.0), (["data.crop_pct=0.5"], 0.5)])
def test_show_leaves_an_image_of_the_models_size_as_it_is(command, monkeypatch, settings, crop_pct):
    shown, draw = [], show.draw_conditions
    monkeypatch.setattr(
        show, "draw_conditions", lambda *a, **k: shown.append(a[0]) or draw(*a, **k)
    )
    save("image.png", noise(0, 100))
    assert command("show", "image.png", "data.size=100", "eval.bands=lp4", *settings)[0] == 0
    resized = F.resize(Image.fromarray(noise(0, 100)), int(100 / crop_pct))
    expected = F.to_tensor(F.center_crop(resized, 100))
    np.testing.assert_allclose(shown[0][0], expected, atol=1.1 / 255)


def test_check_matches_the_classes_to_a_runs_model(command, stripes, trained):
    assert command("check", f"data.path={stripes}", f"model.checkpoint={trained}")[0] == 0
    fill("across", "round")
    status, printed = command("check", "data.path=data", f"model.checkpoint={trained}")
    assert (status, 'fault: class "round" is not among' in printed) == (1, True)


def test_a_network_that_is_yet_to_be_trained_is_no_fault_of_the_data(command):
    fill("cat", "dog")
    assert command("check", "data.path=data", f"model.name={own_file()}:Net")[0] == 0


@pytest.mark.slow
def test_imagenette_has_134_true_validation_images(real_data):
    for folder, unseen in (("imagenette2-160", 134), ("imagenet-val-500", 500)):
        images = evaluation_images(DataConfig(str(real_data / folder)), 224)
        assert (~imagenet_training_images(images)).sum() == unseen
