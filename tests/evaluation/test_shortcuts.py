"""Models whose shortcuts are known by construction, through `evaluate` and its report."""

import os
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from lightning_freq import Band, InputError, analyze, evaluate, load_config, load_run, train
from lightning_freq.data.sources.demo import cue_bin
from lightning_freq.errors import Interrupted
from lightning_freq.evaluation.shortcuts import Level, Search, harm_of
from lightning_freq.parsing import from_argument
from lightning_freq.report.sections.shortcuts import Shortcuts
from lightning_freq.studies.definition import load_study
from tests import tiny

SIZE = 24
PLANTED = [[(2, 9), (7, -3)], [(0, 5), (10, 10)], [(6, 0), (3, -11)], [(4, 4), (9, -8)]]
TEMPLATES = torch.randn(4, 1, SIZE, SIZE, generator=torch.Generator().manual_seed(0)).sign()


class ReadsBins(nn.Module):
    """A class's logit is the amplitude of its planted bins."""

    def forward(self, pixels):
        amplitude = torch.fft.fft2(pixels.mean(1), norm="forward").abs()
        return 50 * torch.stack([sum(amplitude[:, y, x] for y, x in own) for own in PLANTED], 1)


class MatchesTemplates(nn.Module):
    """It uses every bin. With a `bias`, weak evidence of any kind gives class 0."""

    def __init__(self, bias=0.0):
        super().__init__()
        self.bias = torch.tensor([bias, 0, 0, 0])

    def forward(self, pixels):
        centred = pixels - pixels.mean((2, 3), keepdim=True)
        return 50 * (centred[:, None] * TEMPLATES).mean((2, 3, 4)) + self.bias


def drawn(label, generator, size=(SIZE, SIZE)):
    y, x = (axis / side for axis, side in zip(np.indices(size), size, strict=True))
    waves = (np.cos(2 * np.pi * (ky * y + kx * x + generator.rand())) for ky, kx in PLANTED[label])
    return 0.5 + 0.1 * sum(waves) + 0.03 * generator.randn(3, *size)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each image holds both its class's waves and its template."""
    root, generator = tmp_path_factory.mktemp("planted"), np.random.RandomState(0)
    for label, index in np.ndindex(4, 24):
        pixels = drawn(label, generator) + 0.1 * TEMPLATES[label].numpy()
        (root / f"class{label}").mkdir(exist_ok=True)
        image = Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8).transpose(1, 2, 0))
        image.save(root / f"class{label}/{index}.png")
    return root


def searched(model, data, out, *more):
    settings = f"data.size={SIZE}", "data.crop_pct=1", "data.workers=0", "trainer.accelerator=cpu"
    asked = "eval.gradient_limit=0", "eval.perturbations=shortcuts:5:16", "model.normalisation=none"
    evaluate(load_config(f"data.path={data}", f"out={out}", *settings, *asked, *more), model)
    return load_run(out)


def planted_mask(label, size=(SIZE, SIZE)):
    mask = torch.zeros(size, dtype=torch.bool)
    for y, x in PLANTED[label]:
        mask[y, x] = mask[-y, -x] = True
    return mask


@pytest.fixture(scope="module")
def planted(data, tmp_path_factory):
    return searched(ReadsBins(), data, tmp_path_factory.mktemp("runs") / "planted")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("size", [(24, 24), (45, 31), (64, 96)])
def test_the_search_finds_exactly_the_planted_bins_in_few_passes(size, device):
    generator, labels = np.random.RandomState(0), torch.arange(4, device=device)
    pixels = torch.tensor(np.stack([drawn(label, generator, size) for label in range(4)]))
    search = Search(size, 4)
    while not search.is_finished:
        side, cells = search.next_cells()
        harm = harm_of(ReadsBins(), pixels.float().to(device), labels, 0.5, side, cells)
        search = Search(size, 4, [*search.levels, Level(side, cells, harm)])
    bins = size[0] * size[1]
    for label in range(4):
        assert torch.equal(search.map(label, 4 / bins), planted_mask(label, size))
        assert 0 <= round(0.3 * bins) - search.map(label, 0.3).sum() <= 1
    assert sum(level.cells.shape[1] for level in search.levels) < min(bins / 4, 250)


def test_planted_bins_are_shortcuts(planted):
    rates = planted.shortcuts
    assert list(rates["verdict"]) == ["shortcut"] * 4
    for label, name in enumerate(rates["map"]):
        stored = np.load(planted.folder.path / f"masks/{name}.npy")
        assert stored[planted_mask(label)].all()
        assert stored.sum() in (28, 29)


def test_rates_are_those_of_the_stored_maps_on_images_that_the_search_did_not_see(planted, data):
    records = planted.records.frame()
    clean = records[records["family"] == "clean"]
    unseen = clean[16:]
    assert set(records[records["family"] == "shortcuts"]["image"]) == set(unseen["image"])
    files = np.stack([np.asarray(Image.open(data / name)) for name in unseen["image"]])
    spectra = np.fft.fft2(files.transpose(0, 3, 1, 2) / 255)
    for row in planted.shortcuts.to_dict("records"):
        mask = Band.parse(row["map"]).mask(SIZE, SIZE).numpy()
        answers = ReadsBins()(torch.tensor(np.fft.ifft2(spectra * mask).real)).argmax(1).numpy()
        hits, own = answers == row["label"], unseen["label"] == row["label"]
        assert (row["tpr"], row["fpr"], row["images"]) == (hits[own].mean(), hits[~own].mean(), 20)
    for name in records[records["attack"] == "random_map"]["attack_band"].unique():
        assert Band.parse(name).bins(SIZE, SIZE) in (28, 29)


def test_the_report_shows_each_map_with_its_examples(planted):
    tiles = planted.charts["shortcut-maps-5"].chart.data
    assert len(tiles) == 4 * 5
    assert "summary-shortcuts" in planted.folder.report.read_text()
    assert planted.folder.metrics.read()[-1].values["shortcuts/5/found"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(("bias", "first"), [(0, "none"), (3, "collapse")])
def test_a_model_that_uses_every_bin_has_no_shortcut(bias, first, data, tmp_path):
    result = searched(MatchesTemplates(bias), data, tmp_path / "run")
    assert result.clean["top1"].item() == 1
    assert list(result.shortcuts["verdict"]) == [first, "none", "none", "none"]
    count = 1 if first == "shortcut" else "none"
    said = [finding.text for finding in Shortcuts().findings(result)]
    assert len(said) == 1
    assert f"{count} of the 4 classes showed a shortcut" in said[0]


@pytest.mark.slow
def test_a_stopped_search_goes_on_from_its_last_level(planted, data, tmp_path):
    class Counted(ReadsBins):
        passes, stop_at = 0, None

        def forward(self, pixels):
            self.passes += len(pixels) == 16
            if self.passes == self.stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().forward(pixels)

    whole, stopped, resumed = Counted(), Counted(), Counted()
    expected = searched(whole, data, tmp_path / "whole")
    stopped.stop_at = whole.passes - 5
    with pytest.raises(Interrupted):
        searched(stopped, data, tmp_path / "run")
    found = searched(resumed, data, tmp_path / "run")
    assert resumed.passes < 0.7 * whole.passes
    assert found.results.equals(expected.results)


@pytest.mark.parametrize("text", ["shortcuts:0", "shortcuts:80", "shortcuts:5:9:1"])
def test_a_bad_request_is_refused(text):
    with pytest.raises(InputError, match=text):
        load_config(f"eval.perturbations={text}")


def test_analyze_keeps_the_search_within_its_limit():
    generator, labels = np.random.RandomState(0), torch.arange(200) % 4
    images = torch.tensor(np.stack([drawn(label, generator) for label in labels])).float()
    found = analyze(ReadsBins(), (images, labels), "full", perturbations="shortcuts:1", limit=16)
    assert list(found.shortcuts["images"]) == [2] * 4
    assert set(found.shortcuts["verdict"]) == {"cannot tell"}


def test_a_rare_class_is_searched_tested_and_pictured():
    generator, labels = np.random.RandomState(0), torch.tensor([0] * 30 + [1] * 28 + [2] * 2)
    images = torch.tensor(np.stack([drawn(label, generator) for label in labels])).float()
    found = analyze(ReadsBins(), (images, labels), "full", perturbations="shortcuts:1:7")
    assert found.shortcuts.set_index("label")["images"].to_dict() == {0: 27, 1: 25, 2: 1}
    shown = found.records.frame().dropna(subset="example")
    assert len(shown.query("label == 2 and variant.str.endswith(':2')")) == 1


def test_the_study_asks_for_each_size_of_map(data):
    [run] = load_study("shortcuts", [], [from_argument(f"data.path={data}")]).runs
    assert "eval.perturbations=shortcuts:1:500,shortcuts:5:500" in run.arguments


@pytest.mark.studies
def test_the_demo_study_finds_the_planted_cues(tmp_path):
    done = tiny.succeed("study", "shortcuts", f"out={tmp_path / 'study'}")
    rates = load_run(tmp_path / "study/maps-test_resnet-seed0").shortcuts
    for label, name in enumerate(rates["map"]):
        assert Band.parse(name).mask(48, 48)[cue_bin(22, label)]
    assert len(rates) == 6
    assert "TPR %" in done.stdout


@pytest.mark.slow
def test_two_processes_find_the_maps_of_one(trained, stripes, tmp_path):
    settings = f"model.checkpoint={trained}", f"data.path={stripes}", "trainer.accelerator=cpu"
    settings += "eval.perturbations=shortcuts:1", "eval.gradient_limit=0"
    evaluate(load_config(*settings, f"out={tmp_path / 'one'}"))
    done = tiny.succeed("eval", *settings, f"out={tmp_path / 'two'}", "trainer.devices=2")
    one, two = (load_run(tmp_path / name).shortcuts for name in ("one", "two"))
    assert one.equals(two)
    assert done.stdout.count("TPR %") == 1
    for name, wave in zip(one["map"], tiny.WAVES.values(), strict=True):
        assert Band.parse(name).mask(32, 32)[wave]


@pytest.mark.slow
def test_a_training_searches_after_each_epoch(stripes, tmp_path):
    more = "eval.perturbations=shortcuts:2", "attack.method=none", "model.name=test_resnet"
    train(load_config(*tiny.settings(stripes, tmp_path / "run"), *more))
    result = load_run(tmp_path / "run")
    assert list(result.shortcuts["class"]) == list(tiny.WAVES)
    assert set(result.records.frame().query("family == 'shortcuts'")["epoch"]) == {0, 1}
