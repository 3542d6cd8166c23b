"""`eval`, `analyze` and the callback give what a plain loop gives, image for image, or refuse."""

import random
import re
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_freq import BandEvaluation, InputError, analyze, evaluate, load_config, load_run
from tests import tiny

SIDE, OUTPUTS, BAND, RADIUS = 12, 5, "hp3", 3
IMAGENET_MEAN = (0.485, 0.456, 0.406)
FORMS = {
    "analyze": ["folder", "npz", "uint8", "pixels", "normalised", "levels", "loader", "collated"],
    "eval": ["folder", "npz"],
    "callback": ["uint8", "pixels", "normalised", "loader", "collated"],
}


class Network(nn.Module):
    def __init__(self, channels, normalise):
        super().__init__()
        self.normalise = normalise
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(400, OUTPUTS)
        )

    def forward(self, images):
        assert images.shape[1] == self.layers[0].in_channels
        return 4 * self.layers(self.normalise(images))


class Project(LightningModule):
    def __init__(self, network, preprocess):
        super().__init__()
        self.network, self.preprocess = network, preprocess

    def forward(self, images):
        return self.network(images)

    def validation_step(self, batch, index):
        self(self.preprocess(batch[0]))


@dataclass
class Draw:
    entry: str
    form: str
    model_channels: int
    data_channels: int
    normalises_itself: bool
    declares: bool
    mean: list
    std: list
    levels: torch.Tensor
    labels: torch.Tensor

    @classmethod
    def of(cls, seed):
        pick = random.Random(seed)
        torch.manual_seed(seed)
        entry = pick.choice(["analyze", "analyze", "eval", "callback"])
        form, channels = pick.choice(FORMS[entry]), pick.choice([1, 3])
        # A Trainer's own step, and a normalisation, need the channels that the model takes.
        is_free = entry != "callback" and form in ("folder", "npz", "uint8", "pixels")
        data_channels = pick.choice([1, 3]) if is_free else channels
        classes = sorted(pick.sample(range(OUTPUTS), pick.choice([2, 3, OUTPUTS])))
        labels = [label for label in classes for _ in range(pick.randint(1, 5))]
        pick.shuffle(labels)
        darkest = pick.choice([0, 90])
        return cls(
            entry,
            form,
            channels,
            data_channels,
            normalises_itself=form != "normalised" and pick.random() < 0.4,
            declares=pick.random() < 0.7,
            mean=[round(pick.uniform(0.3, 0.6), 2) for _ in range(channels)],
            std=[round(pick.uniform(0.2, 0.5), 2) for _ in range(channels)],
            levels=torch.randint(darkest, 256, (len(labels), data_channels, SIDE, SIDE)).byte(),
            labels=torch.tensor(labels),
        )

    def normalise(self, pixels):
        mean, std = (torch.tensor(values)[:, None, None] for values in (self.mean, self.std))
        return (pixels - mean) / std

    @property
    def takes_pixels(self):
        """Floats in [0, 1] that a user hands to their own module reach it as they are."""
        is_handed = self.form in ("pixels", "loader", "collated") and self.entry == "analyze"
        return self.normalises_itself or (is_handed and not self.declares)

    @property
    def declaration(self):
        if not self.declares:
            return {}
        if self.normalises_itself:
            return {"normalisation": "none"}
        return {"mean": self.mean, "std": self.std}

    def data(self):
        """The images in their form, and the id that each one has in the records."""
        levels, labels = self.levels, self.labels
        ids = [str(row) for row in range(len(labels))]
        last = levels.permute(0, 2, 3, 1).squeeze(3).numpy()
        if self.form == "folder":
            ids = [f"{label}/{row}.png" for row, label in enumerate(labels.tolist())]
            for name, image in zip(ids, last, strict=True):
                Path("data", name).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(f"data/{name}")
            return "data", ids
        if self.form == "npz":
            np.savez("data.npz", x_test=last, y_test=labels)
            return "data.npz", [f"test/{row}" for row in ids]
        images = {"uint8": levels, "levels": levels.float()}.get(self.form, levels / 255)
        if self.form == "normalised":
            images = self.normalise(images)
        if self.form == "collated":
            rows = TensorDataset(labels, images)
            return DataLoader(rows, 4, collate_fn=lambda some: default_collate(some)[::-1]), ids
        if self.form == "loader" or self.entry == "callback":
            return DataLoader(TensorDataset(images, labels), 3, shuffle=True), ids
        return (images, labels), ids

    def measure(self, network, data):
        if self.entry == "analyze":
            return analyze(network, data, [BAND], gradient_limit=0, **self.declaration)
        if self.entry == "eval":
            typed = [f"model.{key}={value}" for key, value in self.declaration.items()]
            usual = f"data.path={data}", f"eval.bands={BAND}", "eval.gradient_limit=0", "out=out"
            evaluate(load_config(*usual, *typed), network)
            return load_run("out")
        options = {"bands": [BAND], "attack": {"method": "none"}, "gradient_limit": 0}
        callback = BandEvaluation(out="out", **options, **self.declaration)
        trainer = Trainer(callbacks=[callback], **tiny.QUIET)
        trainer.validate(Project(network, self.as_the_step_does), data, verbose=False)
        return load_run("out")

    def as_the_step_does(self, images):
        if self.form == "normalised":
            return images
        pixels = images / 255 if self.form == "uint8" else images
        return pixels if self.normalises_itself else self.normalise(pixels)

    def plain_loop(self, network):
        """The logits of each image in turn, unfiltered and high-passed."""
        frequencies = np.fft.fftfreq(SIDE, 1 / SIDE)
        kept = np.hypot(frequencies[:, None], frequencies) >= RADIUS
        grey = IMAGENET_MEAN if self.model_channels == 3 else [0.5]
        fill = np.reshape(grey if self.takes_pixels else self.mean, (-1, 1, 1))
        found = {"full": [], BAND: []}
        for image in self.levels.numpy() / 255:
            if len(image) > self.model_channels:
                image = np.tensordot([0.299, 0.587, 0.114], image, 1)[None]
            image = np.broadcast_to(image, (self.model_channels, SIDE, SIDE))
            filtered = fill + np.fft.ifft2(np.fft.fft2(image) * kept).real
            for band, view in (("full", image), (BAND, filtered)):
                pixels = torch.tensor(view, dtype=torch.float32)[None]
                found[band].append(network(pixels if self.takes_pixels else self.normalise(pixels)))
        return {band: torch.cat(logits).detach() for band, logits in found.items()}


def is_right_or_refused(seed):
    """Whether the call was accepted."""
    draw = Draw.of(seed)
    network = Network(
        draw.model_channels, draw.normalise if draw.normalises_itself else nn.Identity()
    )
    data, ids = draw.data()
    try:
        found = draw.measure(network, data)
    except InputError:
        return False
    present = draw.labels.unique()
    for band, logits in draw.plain_loop(network).items():
        rows = tiny.records_of(found, band)
        assert sorted(rows.index) == sorted(ids), seed
        rows = rows.loc[ids]
        assert rows["label"].tolist() == draw.labels.tolist(), seed
        assert rows["prediction"].tolist() == logits.argmax(1).tolist(), seed
        confidence = logits.softmax(1).amax(1).tolist()
        assert rows["confidence"].tolist() == pytest.approx(confidence, abs=1e-4), seed
        if len(present) < OUTPUTS:
            among = present[logits[:, present].argmax(1)] == draw.labels
            assert (rows["rank_subset"] == 1).tolist() == among.tolist(), seed
    return True


@pytest.mark.parametrize("first", [0, pytest.param(40, marks=pytest.mark.slow)])
def test_any_model_on_any_data_equals_a_plain_loop_or_is_refused(first, tmp_path, monkeypatch):
    accepted = []
    for seed in range(first, 40 if first == 0 else 300):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        accepted.append(is_right_or_refused(seed))
    assert len(accepted) / 2 <= sum(accepted) < len(accepted)


def test_the_three_entry_points_give_the_same_records_and_warnings(stripes):
    network = tiny.network(classes=3)
    shutil.copytree(stripes / "val", "data")
    for number, folder in enumerate(sorted(Path("data").iterdir())):
        folder.rename(f"data/{number}")
    attack = {"method": "fpgd", "eps": 0.01, "steps": 2, "bands": "lp6"}
    settings = [f"attack.{key}={value}" for key, value in attack.items()]
    settings += ["data.path=data", "model.mean=0.4", "model.std=0.2", "eval.bands=full"]
    evaluate(load_config(*settings, "out=eval"), network)
    analyze(network, "data", "full", mean=0.4, std=0.2, attack=attack, out="analyze")
    files = sorted(stripes.glob("val/*/*"))
    images = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    loader = DataLoader(TensorDataset(images, torch.arange(12) // 4), 5)
    callback = BandEvaluation(mean=0.4, std=0.2, bands=["full"], attack=attack, out="callback")
    project = Project(network, lambda levels: (levels / 255 - 0.4) / 0.2)
    Trainer(callbacks=[callback], **tiny.QUIET).validate(project, loader, verbose=False)
    first, *others = map(load_run, ("eval", "analyze", "callback"))
    assert any("at chance" in text for text in first.info.warnings)
    for other in others:
        pd.testing.assert_frame_equal(other.results, first.results, atol=1e-5)
        assert other.info.warnings == first.info.warnings


def choices_in(refusal):
    """The keywords of each choice that needs no value of the user's own."""
    typed = re.findall(r"^  (?:.*in Python, )?(.*?)\)?: ", str(refusal.value), re.M)
    return [eval(f"dict({words})") for words in typed if "…" not in words]


class Level(nn.Module):
    """Says whether the mean of its input is above a threshold."""

    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, images):
        lead = images.mean((1, 2, 3)) - self.threshold
        return torch.stack([-lead, lead], 1)


BRIGHT = torch.linspace(0.55, 0.95, 16).view(-1, 1, 1, 1).repeat(1, 3, 8, 8)
ABOVE = (BRIGHT.mean((1, 2, 3)) > 0.7).long()


def top1(model, data, **options):
    with warnings.catch_warnings(action="ignore"):
        return analyze(model, data, "full", gradient_limit=0, **options).results["top1"].item()


def test_one_dark_pixel_among_all_the_images_shows_that_they_are_normalised():
    pixels = BRIGHT.clone()
    pixels[-1, 0, 0, 0] = 0.1
    loader = DataLoader(TensorDataset((pixels - 0.5) / 0.5, ABOVE), 2)
    assert top1(Level(0.4), loader, mean=0.5, std=0.5) == 1


def test_normalised_images_within_the_pixel_range_are_declared():
    data = (BRIGHT - 0.5) / 0.5, ABOVE
    assert top1(Level(0.4), data, mean=0.5, std=0.5, inputs="normalised") == 1
    with pytest.raises(InputError, match="needs images of floats, and their mean and std"):
        top1(Level(0.4), data, inputs="normalised")


def test_a_slight_overshoot_is_refused_and_each_choice_works():
    images = BRIGHT.clone()
    images[0, 0, 0, 0] = -0.05
    with pytest.raises(InputError, match="whether they are normalised already") as refusal:
        top1(Level(0.7), (images, ABOVE), mean=0.5, std=0.5)
    as_normalised, as_pixels = choices_in(refusal)
    assert top1(Level(0.7), (images, ABOVE), mean=0.5, std=0.5, **as_normalised) == 1
    assert top1(Level(0.4), (images, ABOVE), mean=0.5, std=0.5, **as_pixels) == 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_bare_module_is_not_given_floats_of_our_making_until_a_choice_is_pasted(dtype):
    data = (BRIGHT * 255).round().to(dtype), ABOVE
    with pytest.raises(InputError, match="nothing records how the input") as refusal:
        top1(Level(0.7), data)
    none, imagenet = choices_in(refusal)
    assert top1(Level(0.7), data, **none) == 1
    assert top1(Level((0.7 - 0.449) / 0.226), data, **imagenet) == 1


@pytest.mark.parametrize("place", ["attribute", "buffer", "dict"])
def test_a_tensor_that_forward_cached_in_inference_mode_does_not_stop_gradients(place):
    class Caching(Level):
        def forward(self, images):
            if not hasattr(self, "cache"):
                if place == "buffer":
                    self.register_buffer("cache", torch.ones(8), persistent=False)
                else:
                    self.cache = {8: torch.ones(8)} if place == "dict" else torch.ones(8)
            return super().forward(images * (self.cache[8] if place == "dict" else self.cache))

    model = Caching(0.7)
    with torch.inference_mode():
        model(BRIGHT)
    attack = {"method": "fpgd", "eps": 0.1, "bands": "full"}
    robust = ((BRIGHT[:, 0, 0, 0] - 0.7).abs() > 0.1).float().mean().item()
    found = analyze(model, (BRIGHT, ABOVE), "full", attack=attack)
    assert found.attacked["top1"].item() == pytest.approx(robust)


@pytest.mark.parametrize(
    ("attack", "method"),
    [({"eps": 0.01}, "thorough"), ({"steps": 10}, "fpgd"), (True, "thorough"), (None, None)],
)
def test_an_attack_without_a_method_is_thorough_unless_it_has_steps(attack, method):
    pixels = BRIGHT[:2] + 0.14
    found = analyze(Level(0.689), (pixels, torch.ones(2).long()), "full", attack=attack, limit=1)
    assert found.attacked["attack"].tolist() == ([method] if method else [])


def test_eval_attacks_when_a_setting_asks_and_not_for_a_preset():
    def method(*settings, files=()):
        return load_config(*settings, files=files).attack.with_method().method

    assert method("attack.eps=1/255") == ["thorough"]
    assert method("attack.steps=10") == ["fpgd"]
    assert method() is method(files=["demo"]) is method("attack.eps=0.1", "attack.method=") is None
