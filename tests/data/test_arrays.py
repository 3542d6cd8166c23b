"""CIFAR's archives and NumPy files give the very pixels and labels that they hold."""

import hashlib
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torchvision

from lightning_freq import BandDataModule, InputError
from lightning_freq.data.config import DataConfig
from lightning_freq.data.head import label_with_outputs
from lightning_freq.data.sources.opening import evaluation_images
from tests.data.pictures import measured, noise, validation

IMAGES = np.stack([noise(index) for index in range(14)])
LABELS = np.arange(14) % 2
NAMES = ["ship", "cat"]


def write_cifar(folder):
    """As its authors describe it: each image is three planes, and the binary labels lead."""
    is_10, is_binary = "-10-" in folder, "bin" in folder
    Path(folder).mkdir(parents=True)
    parts = {f"data_batch_{n + 1}": slice(2 * n, 2 * n + 2) for n in range(5)}
    parts = parts if is_10 else {"train": slice(10)}
    for name, rows in (parts | {"test_batch" if is_10 else "test": slice(10, 14)}).items():
        planes, labels = IMAGES[rows].transpose(0, 3, 1, 2).reshape(-1, 3072), LABELS[rows]
        if is_binary:
            columns = [labels, planes] if is_10 else [1 - labels, labels, planes]
            np.column_stack(columns).astype(np.uint8).tofile(f"{folder}/{name}.bin")
        else:
            batch = {"data": planes, "labels" if is_10 else "fine_labels": labels.tolist()}
            Path(folder, name).write_bytes(pickle.dumps(batch, 2))
    if is_binary:
        file = "batches.meta.txt" if is_10 else "fine_label_names.txt"
        Path(folder, file).write_text("\n".join(NAMES) + "\n\n")
    else:
        meta = {"label_names" if is_10 else "fine_label_names": NAMES}
        Path(folder, "batches.meta" if is_10 else "meta").write_bytes(pickle.dumps(meta, 2))
    return shutil.make_archive("packed", "gztar", Path(folder).parent, Path(folder).name)


def assert_holds(source, images=IMAGES[10:], names=("0", "1"), **settings):
    pixels, classes = validation(source, **settings)
    levels = np.stack(list(pixels.values()))
    white = 255 if levels.dtype == np.uint8 else 1
    np.testing.assert_allclose(levels / white, images / 255, rtol=0, atol=1e-7)
    assert classes == [*names] * 2


@pytest.mark.parametrize(
    "name", ["cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary"]
)
def test_cifar_is_read_packed_unpacked_and_from_the_folder_above(command, name):
    archive = write_cifar(f"root/{name}")
    for path in (archive, f"root/{name}", "root"):
        assert_holds(path, names=NAMES)
    images = label_with_outputs(evaluation_images(DataConfig(archive), 32), None, 2, DataConfig())
    np.testing.assert_array_equal(images.labels, LABELS[10:])
    assert "train: 10 images of 2 classes" in command("check", f"data.path={archive}")[1]


@pytest.mark.parametrize("builtin", ["cifar10", "cifar100"])
def test_builtin_cifar_comes_through_torchvision_once(command, monkeypatch, builtin):
    """From a local file, whose checksums stand in for the published ones."""

    def md5(path):
        return hashlib.md5(Path(path).read_bytes()).hexdigest()

    def fetch(_url, root, **_):
        shutil.unpack_archive("packed.tar.gz", root)

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    theirs = getattr(torchvision.datasets, builtin.upper())
    monkeypatch.setattr(torchvision.datasets.cifar, "download_and_extract_archive", fetch)
    status, printed = command("check", f"data.builtin={builtin}")
    assert status == 2
    assert "could not be downloaded" in printed
    folder = theirs.base_folder
    write_cifar(folder)
    monkeypatch.setitem(theirs.meta, "md5", md5(f"{folder}/{theirs.meta['filename']}"))
    for split in ("train_list", "test_list"):
        sums = [[name, md5(f"{folder}/{name}")] for name, _ in getattr(theirs, split)]
        monkeypatch.setattr(theirs, split, sums)
    assert_holds(DataConfig(builtin=builtin), names=NAMES)
    Path("packed.tar.gz").unlink()
    assert_holds(DataConfig(builtin=builtin), names=NAMES)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_faulty_cifar_is_refused_and_no_code_of_it_runs(command):
    archive = Path(write_cifar("cifar-10-batches-py"))
    archive.write_bytes(archive.read_bytes()[:9000])
    assert "cut short" in command("check", f"data.path={archive}")[1]
    Path("cifar-10-batches-py/data_batch_3").unlink()
    assert '"data_batch_3"' in command("check", "data.path=cifar-10-batches-py")[1]
    Path("cifar-10-batches-py/data_batch_1").write_bytes(pickle.dumps(MakesAFolder()))
    assert "mkdir, which is refused" in command("check", "data.path=cifar-10-batches-py")[1]
    np.savez("objects.npz", x=np.array([MakesAFolder()]), y=[0])
    assert "Python objects" in command("check", "data.path=objects.npz")[1]
    assert not Path("ran").exists()


def keras(images=IMAGES, labels=LABELS):
    train = {"x_train": images[:10], "y_train": labels[:10]}
    return train | {"x_test": images[10:], "y_test": labels[10:]}


@pytest.mark.parametrize(
    "arrays",
    [
        keras(),
        keras(IMAGES.transpose(0, 3, 1, 2), LABELS[:, None]),
        keras(IMAGES.astype(np.float32) / 255, np.eye(2)[LABELS]),
        keras(IMAGES.astype(float), LABELS.astype(float)),
        keras(np.asfortranarray(IMAGES.astype(np.int64))),
        keras(IMAGES.astype(np.uint16) * 257),
        {name.replace("x", "X"): array for name, array in keras().items()},
        {"train_images": IMAGES[:8], "val_images": IMAGES[10:], "test_images": IMAGES[8:10]}
        | {"train_labels": LABELS[:8], "val_labels": LABELS[10:], "test_labels": LABELS[8:10]},
    ],
)
def test_each_way_of_saving_arrays_reads_the_same(arrays):
    np.savez_compressed("data.npz", **arrays)
    assert_holds("data.npz")
    np.savez("plain.npz", **arrays)
    assert_holds("plain.npz")
    Path("data").mkdir()
    for name, array in arrays.items():
        np.save(f"data/{name}.npy", array)
    assert_holds("data")


@pytest.mark.parametrize("grey", [IMAGES[..., 0], IMAGES[..., :1], IMAGES[:, None, ..., 0]])
def test_grey_arrays_become_rgb(grey):
    np.savez("data.npz", **keras(grey))
    assert_holds("data.npz", IMAGES[10:, ..., [0, 0, 0]])


@pytest.mark.parametrize("settings", [{}, {"padding": "black", "flip": False}])
@pytest.mark.parametrize("images", [IMAGES, IMAGES[..., 0]])
def test_a_batch_from_an_array_is_what_its_images_are_one_by_one(images, settings):
    np.savez("data.npz", **keras(images))
    on_device, in_workers = (
        BandDataModule("data.npz", batch_size=4, workers=workers, **settings)
        .train_dataloader()
        .dataset
        for workers in (0, 1)
    )
    for epoch in (0, 1, 0):
        keys = [(epoch, index) for index in (7, 0, 3, 9, 1)]
        batch = on_device.__getitems__(keys)
        for row, together in enumerate(in_workers.__getitems__(keys)):
            alone = in_workers[keys[row]]
            np.testing.assert_array_equal(together.pixels, alone.pixels)
            np.testing.assert_array_equal(batch.pixels[row], alone.pixels)
            assert together[1:] == alone[1:] == tuple(part[row] for part in batch[1:])


def test_one_npy_file_takes_the_labels_beside_it_or_those_named(command):
    np.save("fog.npy", IMAGES)
    assert "data.labels=FILE" in command("check", "data.path=fog.npy")[1]
    np.save("labels.npy", LABELS)
    np.save("other.npy", np.arange(14) % 7)
    assert "14 images of 2 classes" in command("check", "data.path=fog.npy")[1]
    assert "of 7 classes" in command("check", "data.path=fog.npy", "data.labels=other.npy")[1]


def test_a_fourth_channel_is_dropped_only_when_asked():
    np.savez("data.npz", **keras(IMAGES[..., [0, 1, 2, 0]]))
    with pytest.raises(InputError, match=r"fourth channel(?s:.*)data\.alpha=drop"):
        assert_holds("data.npz")
    assert_holds("data.npz", alpha="drop")


@pytest.mark.parametrize("white", [1, 255])
def test_floats_keep_their_precision_unless_they_are_quantised(white):
    pixels = (IMAGES - 0.3) / 255
    np.savez("data.npz", **keras(white * pixels))
    assert measured("data.npz").saw(pixels[10])
    assert_holds("data.npz", quantise=True)


@pytest.mark.parametrize(
    "settings",
    [{}, {"size": 24, "augmentation": "pad_crop"}, {"size": 24, "augmentation": "resized_crop"}],
)
def test_floats_are_cropped_like_8_bit_images(settings):
    np.savez("data.npz", **keras((IMAGES - 0.01) / 255))
    fine, rounded = (
        BandDataModule("data.npz", batch_size=4, quantise=quantise, **settings)
        for quantise in (False, True)
    )
    for loader in ("train_dataloader", "val_dataloader"):
        floats, levels = (next(iter(getattr(data, loader)())).pixels for data in (fine, rounded))
        np.testing.assert_allclose(255 * floats, levels, atol=1.1)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_arrays_are_not_held_in_memory(write):
    images = np.tile(np.linspace(0, 1, 32, dtype=np.float32), (1000, 32, 3, 1)).swapaxes(2, 3)
    write("data.npz", x=images, y=np.arange(1000) % 2)
    tracemalloc.start()
    found = evaluation_images(DataConfig("data.npz"), 32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found.read("images/999"), images[999])
    assert peak < images.nbytes / 5


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (keras(IMAGES / 127.5 - 1), "If they are normalised"),
        (keras(IMAGES * np.nan), "from nan to nan"),
        (keras(IMAGES.reshape(14, -1)), "expected images as"),
        (keras(np.zeros((14, 28, 28, 28), np.uint8)), "expected images as"),
        (keras(labels=np.ones((14, 3))), "several labels"),
        (keras(labels=LABELS[:13]), "one label for each of 4 images"),
        (keras(labels=LABELS - 1), "whole numbers from 0"),
        ({"pictures": IMAGES}, 'holds "pictures"'),
        ({"images": IMAGES, "labels": LABELS, "targets": 1 - LABELS}, '"labels" and "targets"'),
    ],
)
def test_arrays_that_cannot_be_images_with_labels_are_refused(command, arrays, message):
    np.savez("data.npz", **arrays)
    status, printed = command("check", "data.path=data.npz")
    assert status == 2
    assert message in printed
