import time
from pathlib import Path

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image

from lightning_freq import BandDataModule
from lightning_freq.data.batches import EpochSampler
from lightning_freq.data.decode import DamagedImage, decode
from lightning_freq.data.sources import index
from lightning_freq.data.sources.demo import CUES, DemoSource, cue_bin
from lightning_freq.data.transforms import CenterCrop
from lightning_freq.evaluation.conditions import default_bands
from tests import reference

GREY = np.add.outer(4 * np.arange(24), 3 * np.arange(40)).astype(np.uint8)


def rotated(path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(GREY)).save(path, "PNG", exif=exif)


SAVERS = {
    "grey": lambda path: Image.fromarray(GREY).save(path, "PNG"),
    "cmyk": lambda path: Image.fromarray(GREY).convert("CMYK").save(path, "JPEG", quality=100),
    "palette": lambda path: Image.fromarray(GREY).convert("P").save(path, "PNG", transparency=0),
    "alpha": lambda path: Image.fromarray(GREY).convert("RGBA").save(path, "PNG"),
    "16-bit": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path, "PNG"),
    "webp": lambda path: Image.fromarray(GREY).save(path, "WEBP", lossless=True),
    "rotated": rotated,
}


@pytest.mark.parametrize("kind", SAVERS)
def test_each_kind_of_file_decodes_to_the_same_pixels_whatever_its_extension(kind):
    SAVERS[kind]("image.JPEG")
    pixels = np.asarray(decode(Path("image.JPEG"), "")) * (255.0 if kind == "16-bit" else 1.0)
    np.testing.assert_allclose(pixels, np.stack([GREY] * 3, -1), atol=2)


def test_real_samples_of_each_format_decode_upright(real_data):
    for file in real_data.glob("image-formats/png/*.png"):
        assert CenterCrop(32)(decode(file, file)).shape == (3, 32, 32)
    files = sorted(real_data.glob("image-formats/exif/*.jpg"))
    first, *others = (np.asarray(decode(file, file), dtype=int) for file in files)
    assert others
    assert all(np.abs(other - first).mean() < 8 for other in others)


def test_a_truncated_or_huge_image_is_named():
    Image.effect_noise((64, 64), 50).save("whole.jpg")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:900])
    with pytest.raises(DamagedImage, match=r"cut\.jpg .*truncated"):
        decode(Path("cut.jpg"), "cut.jpg")
    Path("huge.pbm").write_bytes(b"P4 14000 14000\n")
    with pytest.raises(DamagedImage, match="the limit"):
        decode(Path("huge.pbm"), "huge.pbm")


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (1, 1), (40, 900), (231, 237)])
@pytest.mark.parametrize(("crop_pct", "squash"), [(0.95, False), (0.875, False), (1.0, True)])
def test_the_centre_crop_is_timms(size, crop_pct, squash):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    theirs = timm.data.create_transform(
        224,
        crop_pct=crop_pct,
        crop_mode="squash" if squash else "center",
        interpolation="bicubic",
        normalize=False,
    )(image)
    difference = (CenterCrop(224, crop_pct, "bicubic", squash)(image).int() - theirs.int()).abs()
    assert difference.max() <= 2
    assert difference.float().mean() < 0.02


def test_the_index_is_reused_until_a_file_comes_or_goes(monkeypatch):
    monkeypatch.setattr(index, "_SETTLE_NS", -(10**9))
    Path("data/a").mkdir(parents=True)
    Path("data/a/1.png").touch()
    index.list_images(Path("data"))
    with monkeypatch.context() as patch:
        patch.delattr(index, "_scan")
        assert index.list_images(Path("data")).to_pylist() == ["a/1.png"]
    # Long enough for a coarse clock to move.
    time.sleep(0.05)
    Path("data/a/1.png").rename("data/a/2.png")
    assert index.list_images(Path("data")).to_pylist() == ["a/2.png"]


@pytest.mark.parametrize("processes", [2, 3])
def test_each_global_batch_holds_the_same_images_on_any_number_of_processes(processes):
    one = np.array(list(EpochSampler(40, 6, seed=1, start=(3, 0))))[:, 1].reshape(-1, 6)
    shares = [list(EpochSampler(40, 6, 1, rank, processes, (3, 2))) for rank in range(processes)]
    many = np.hstack([np.array(share)[:, 1].reshape(-1, 6 // processes) for share in shares])
    np.testing.assert_array_equal(np.sort(many), np.sort(one[2:]))
    assert len(np.unique(one)) == 36


def first_batch(stripes, **settings):
    data = BandDataModule(stripes, size=32, batch_size=24, **settings)
    loaded = next(iter(data.train_dataloader()))
    assert loaded.pixels.dtype == torch.uint8
    return data.on_after_batch_transfer(loaded)


def test_a_batch_follows_from_the_seed_and_not_from_the_workers(stripes):
    batch = first_batch(stripes, band="hp4", fill=0.5)
    np.testing.assert_allclose(
        batch.inputs, reference.band_filter(batch.pixels, "hp4", 0.5), atol=1e-6
    )
    assert torch.equal(first_batch(stripes, workers=2).pixels, batch.pixels)
    assert not torch.equal(first_batch(stripes, seed=1).pixels, batch.pixels)


def test_band_augmentation_gives_each_image_one_of_the_bands(stripes):
    batch = first_batch(stripes, random_bands=["lp3:6:3", "hp6"], fill=0.5)
    views = np.stack([reference.band_filter(batch.pixels, b, 0.5) for b in ("lp3", "lp6", "hp6")])
    matches = np.abs(views - batch.inputs.numpy()).max((2, 3, 4)) < 1e-5
    assert (matches.sum(0) == 1).all()
    assert matches.any(1).all()


def test_the_demos_class_is_in_its_cues_and_clear_of_every_default_edge():
    images = DemoSource(224).val()
    edges = np.array([edge for band in default_bands((224, 224)) for edge in (band.low, band.high)])
    for row in range(12):
        pixels = np.asarray(images.read(images.ids[row].as_py()))
        spectrum = np.abs(np.fft.fft2(pixels.mean(-1)))
        assert 0 < pixels.min() <= pixels.max() < 255
        for radius in CUES:
            ring = spectrum * reference.mask(f"bp{radius - 7}-{radius + 7}", 224, 224)
            cue = cue_bin(radius, images.labels[row])
            assert ring[cue] == pytest.approx(ring.max())
            assert np.abs(edges - np.hypot(*cue)).min() >= 3
