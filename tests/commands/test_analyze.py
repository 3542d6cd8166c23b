import copy
import importlib.util
import random
import warnings
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from nbclient import NotebookClient
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from lightning_freq import (
    FPGD,
    Band,
    InputError,
    ResultWarning,
    analyze,
    evaluate,
    load_classifier,
    load_config,
    load_run,
)
from tests import tiny

MEAN, STD = (0.4, 0.5, 0.3), (0.2, 0.25, 0.1)
LEVELS = torch.randint(256, (12, 3, 14, 18), generator=torch.Generator().manual_seed(0)).byte()
PIXELS = LEVELS / 255
NORMALISED = (PIXELS - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
MODEL = tiny.network()
LABELS = MODEL(NORMALISED).argmax(1)
LAST = LEVELS.permute(0, 2, 3, 1).numpy()


def confidence(result, band="full"):
    rows = tiny.records_of(result, band)
    return torch.tensor(rows.loc[sorted(rows.index, key=int), "confidence"].to_numpy())


def high_passed(images, radius):
    ky, kx = (torch.fft.fftfreq(side) * side for side in images.shape[-2:])
    return torch.fft.ifft2(torch.fft.fft2(images) * (ky[:, None].hypot(kx) >= radius)).real


FORMS = {
    "float tensors": lambda: (PIXELS, LABELS),
    "uint8 tensors": lambda: [LEVELS, LABELS.int()],
    "Keras arrays": lambda: (LAST, LABELS.numpy().astype(np.uint8)[:, None]),
    "float64 to 255, one-hot": lambda: (LAST.astype(float), np.eye(4)[LABELS]),
    "lists": lambda: (list(LAST), LABELS.tolist()),
    "normalised": lambda: (NORMALISED, LABELS),
    "data set": lambda: TensorDataset(PIXELS, LABELS),
    "PIL images": lambda: list(zip(map(Image.fromarray, LAST), LABELS.tolist(), strict=True)),
    "dicts": lambda: [{"img": x, "label": y} for x, y in zip(LAST, LABELS.tolist(), strict=True)],
    "shuffling loader": lambda: DataLoader(TensorDataset(LEVELS, LABELS), 5, shuffle=True),
    "normalising loader": lambda: DataLoader(TensorDataset(NORMALISED, LABELS), 5),
    "generator of batches": lambda: iter(DataLoader(TensorDataset(PIXELS, LABELS), 6)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_what_a_plain_pass_gives(form):
    found = analyze(MODEL, FORMS[form](), ["full", "hp2.5"], mean=MEAN, std=STD)
    assert found.results[["band", "images"]].values.tolist() == [["full", 12], ["hp2.5", 12]]
    assert found.results["top1"][0] == 1
    for band, inputs in (("full", NORMALISED), ("hp2.5", high_passed(NORMALISED, 2.5))):
        torch.testing.assert_close(confidence(found, band), MODEL(inputs).softmax(1).amax(1))


@pytest.mark.filterwarnings("ignore:The model")
@pytest.mark.parametrize("channels", [1, 3])
def test_grey_images_reach_a_grey_or_a_colour_model_from_arrays_and_folders(channels):
    grey, labels = LEVELS[:, 0, :, :14].numpy(), np.arange(12) % 4
    for number, image in enumerate(grey):
        Path(f"digits/{labels[number]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"digits/{labels[number]}/{number}.png")
    model = nn.Sequential(nn.Flatten(), nn.Linear(channels * 14 * 14, 4))
    inputs = (torch.tensor(grey)[:, None].repeat(1, channels, 1, 1) / 255 - 0.2) / 0.3
    np.savez("digits.npz", x_test=grey, y_test=labels)
    for data in ((grey, labels), "digits", Path("digits.npz")):
        found = analyze(model, data, "hp3", mean=0.2, std=0.3)
        expected = model(high_passed(inputs, 3)).softmax(1).amax(1).tolist()
        confidence = tiny.records_of(found, "hp3")["confidence"]
        assert sorted(confidence) == pytest.approx(sorted(expected), abs=1e-5)


def test_an_attack_is_one_more_argument_in_any_of_its_forms():
    images, labels = tiny.labelled(MODEL, 24)
    robust = FPGD("lp5", 0.02, 3)(MODEL, images, labels).robust.float().mean()
    for attack in ({"bands": "lp5", "eps": 0.02, "steps": 3}, FPGD("lp5", 0.02, 3)):
        found = analyze(MODEL, (images, labels), attack=attack)
        assert found.attacked[["band", "attack_band"]].values.tolist() == [["full", "lp5"]]
        assert 0 < found.attacked["top1"].item() == pytest.approx(robust) != 1
        assert len(found.clean) > 4
    more = {"perturbations": "hybrid:3", "limit": 8, "mean": MEAN, "std": STD}
    found = analyze(MODEL, (NORMALISED, LABELS), Band.parse("lp4"), attack="fpgd", **more)
    assert found.results["family"].tolist() == ["clean", "clean", "attack", "hybrid"]
    assert set(found.results["images"]) == {8}


def test_it_leaves_the_model_the_process_and_the_disk_as_they_were():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), tiny.network())
    model[2][0].requires_grad_(False)

    def state():
        return (
            [tensor.tolist() for tensor in model.state_dict().values()],
            [(part.requires_grad, part.grad, part.stride()) for part in model.parameters()],
            [part.training for part in model.modules()],
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),  # noqa: NPY002
            (torch.is_grad_enabled(), torch.backends.cudnn.allow_tf32, torch.get_num_threads()),
            list(Path().iterdir()),
        )

    labels = copy.deepcopy(model).eval()(PIXELS).argmax(1)
    before, shuffling = state(), DataLoader(TensorDataset(PIXELS, labels), 5, shuffle=True)
    with torch.inference_mode(), warnings.catch_warnings(action="ignore"):
        found = analyze(model, shuffling, "lp4", attack={"eps": 0.1, "steps": 2})
    assert found.attacked["top1"].item() < 1 == found.results["top1"][0]
    with pytest.raises(InputError):
        analyze(model, (PIXELS, LABELS + 9))
    assert state() == before


def test_a_loaded_classifier_gives_what_eval_gives_and_saves_as_a_run(trained, stripes):
    classifier, bands = load_classifier(trained), ["lp2", "hp8"]
    found = analyze(classifier, stripes, bands, out="saved")
    settings = f"model.checkpoint={trained}", "eval.bands=lp2,hp8", "trainer.accelerator=cpu"
    evaluate(load_config(*settings, "out=eval"))
    pd.testing.assert_frame_equal(
        *(load_run(run).select(["band", "label", "confidence"]) for run in ("saved", "eval"))
    )
    assert found.info.classes == ["across", "down", "slanted"]
    assert found.info.band == "lp10"


def test_an_image_folder_with_some_of_the_classes_is_matched_by_name(trained, stripes):
    Path("some").mkdir()
    for name in ("down", "slanted"):
        Path("some", name).symlink_to(stripes / "val" / name)
    found = analyze(load_classifier(trained), ImageFolder("some", ToTensor()), "lp10")
    assert (set(found.labels), found.results["top1"][0]) == ({1, 2}, 1)


def test_a_timm_module_can_take_the_normalisation_of_its_published_weights():
    model = timm.create_model("test_vit", img_size=(14, 18), patch_size=2, num_classes=4).eval()
    with pytest.raises(InputError, match='normalisation="published"'):
        analyze(model, (LEVELS, LABELS), "full")
    found = analyze(model, (LEVELS, LABELS), "full", normalisation="published", gradient_limit=0)
    torch.testing.assert_close(confidence(found), model(2 * PIXELS - 1).softmax(1).amax(1))


def test_it_warns_of_a_model_at_chance():
    with pytest.warns(ResultWarning, match="at chance"):
        analyze(MODEL, (PIXELS, (LABELS + 1) % 4), "full", mean=MEAN, std=STD)
    with warnings.catch_warnings(action="error", category=ResultWarning):
        analyze(copy.deepcopy(MODEL).double(), (PIXELS, LABELS), "full", mean=MEAN, std=STD)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "resnet18"}, "expected an nn.Module"),
        ({"model": nn.Linear(5, 2)}, r"cannot take pixels of shape \(2, 3, 14, 18\)"),
        ({"data": PIXELS}, r"expected \(images, labels\)"),
        ({"data": (PIXELS, LABELS[:5])}, "one label for each of 12"),
        ({"data": (PIXELS[:0], LABELS[:0])}, "expected numbers as"),
        ({"data": (NORMALISED, LABELS)}, "whether they are normalised already"),
        ({"data": [(PIXELS[0], 0), (PIXELS[1, :, :9], 1), (PIXELS[2], 1)]}, "crops them to one"),
        ({"data": {"x": PIXELS}}, "the data is a dict"),
        ({"data": []}, "no images"),
        ({"data": "nowhere", "normalisation": "none"}, "not a folder"),
        ({"mean": MEAN}, "give both"),
        ({"mean": (124, 116, 104), "std": STD}, "Divide them by 255"),
        ({"mean": (0.5, 0.5), "std": 1}, "have 3 channels"),
        ({"bands": "hp40"}, "empty at 14×18"),
        ({"size": 32}, "is for a folder"),
        ({"limt": 3}, 'Did you mean "limit"'),
        ({"eps": 0.1}, "belongs to the attack"),
        ({"attack": {"step": 3}}, 'Did you mean "steps"'),
        ({"inputs": "normalized"}, 'Did you mean "normalised"'),
        ({"data": (LEVELS.to(torch.uint16), LABELS)}, "which value is white"),
        ({"classes": ["a", "b"]}, "2 names"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        analyze(**{"model": MODEL, "data": (PIXELS, LABELS)} | changes)


@pytest.mark.cuda
def test_a_gpu_gives_the_cpus_answers_and_the_model_stays_where_it_is():
    options = {"mean": MEAN, "std": STD, "attack": {"steps": 2}}
    on_cpu = analyze(MODEL, (PIXELS, LABELS), "hp3", **options)
    on_gpu = analyze(MODEL, (PIXELS.cuda(), LABELS.cuda()), "hp3", device="cuda", **options)
    torch.testing.assert_close(confidence(on_gpu, "hp3"), confidence(on_cpu, "hp3"))
    assert next(MODEL.parameters()).is_cpu


PUBLISHED = {
    "resnet20": ("resnet20-12fca82f.th", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 9173),
    "resnet2b": ("adv-resnet2b.pth", (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616), 6925),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_cifar_10_models_get_their_published_accuracy(real_data, name):
    file, mean, std, right = PUBLISHED[name]
    source = importlib.util.spec_from_file_location("nets", real_data / "cifar10-models/nets.py")
    source.loader.exec_module(nets := importlib.util.module_from_spec(source))
    weights = torch.load(real_data / "cifar10-models" / file, map_location="cpu")["state_dict"]
    model = getattr(nets, name)()
    model.load_state_dict({key.removeprefix("module."): value for key, value in weights.items()})
    found = analyze(model, real_data / "cifar10-test", "full", mean=mean, std=std)
    assert found.results["images"].item() == 10_000
    assert found.results["top1"].item() * 10_000 == pytest.approx(right, abs=2.01)


@pytest.mark.slow
def test_the_example_notebook_runs_and_saves_its_figure():
    notebook = nbformat.read(tiny.CHECKOUT / "examples/own_model.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": "."}}).execute()
    assert Path("band-curve.pdf").read_bytes().startswith(b"%PDF")
    saved = load_run("runs/own-model")
    top1 = saved.clean.set_index("band")["top1"]
    assert top1["lp2"] < 0.5 < 0.9 < top1["full"]
    assert saved.attacked["top1"].min() < top1["full"] - 0.05
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    assert any("Accuracy against radius" in data.get("text/html", "") for data in shown)


def test_one_process_of_a_group_can_call_it_alone():
    def member(rank, port):
        torch.distributed.init_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank
        )
        wrapped = nn.parallel.DistributedDataParallel(nn.Sequential(MODEL, nn.BatchNorm1d(4)))
        if rank == 0:
            found = analyze(wrapped, (PIXELS, LABELS), "full", mean=MEAN, std=STD)
            assert found.results["correct"].item() == 12

    torch.multiprocessing.start_processes(member, (tiny.free_port(),), 2, start_method="fork")
