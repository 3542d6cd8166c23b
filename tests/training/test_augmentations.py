"""Each built-in augmentation against torchvision's output, or its definition in float64."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms import v2

from lightning_freq import BandModule, InputError, load_config
from tests import reference

PIXELS = torch.rand(5, 3, 12, 11, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 3, 1])
X = PIXELS.double().numpy()


def augmented(name, pixels=PIXELS, seed=0):
    module = BandModule(nn.Identity(), num_classes=4, augment=name, fill=0.3)
    torch.manual_seed(seed)
    return module.ideas.augment(pixels, LABELS[: len(pixels)])


def partners(found, definition):
    """For each image, the partner with which the definition gives what was found."""
    errors = [
        [abs(found[own].numpy() - definition(own, other)).max() for other in range(len(X))]
        for own in range(len(X))
    ]
    assert np.min(errors, 1).max() < 1e-5
    return np.argmin(errors, 1).tolist()


def recombined(phase_of, amplitude_of):
    phase, amplitude = np.angle(np.fft.fftn(phase_of)), abs(np.fft.fftn(amplitude_of))
    return np.fft.ifftn(amplitude * np.exp(1j * phase)).real


def blurred(image, sigma=0.5):
    taps = np.exp(-(np.arange(-1, 2) ** 2) / (2 * sigma**2))
    kernel = np.outer(taps, taps) / taps.sum() ** 2
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1)), "reflect")
    return sum(kernel[y, x] * padded[:, y : y + 12, x : x + 11] for y, x in np.ndindex(3, 3))


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("mixup:0.4", v2.MixUp(alpha=0.4, num_classes=4)), ("cutmix", v2.CutMix(num_classes=4))],
)
def test_mixing_is_torchvisions(name, theirs):
    found = augmented(name)
    torch.manual_seed(0)
    torch.testing.assert_close(found, tuple(theirs(PIXELS, LABELS)), rtol=0, atol=0)
    assert not torch.equal(found[0], PIXELS)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("randaugment:3:12", v2.RandAugment(3, 12)),
        ("trivial_augment", v2.TrivialAugmentWide()),
        ("augmix:5", v2.AugMix(5)),
        ("erasing:1", v2.RandomErasing(1)),
    ],
)
def test_a_policy_is_torchvisions_with_a_draw_for_each_image(name, theirs):
    same = PIXELS[:1].repeat(5, 1, 1, 1)
    pixels, labels = augmented(name, same)
    torch.manual_seed(0)
    assert torch.equal(pixels, torch.stack([theirs(image) for image in same]))
    assert len(pixels.flatten(1).unique(dim=0)) > 2
    assert torch.equal(labels, LABELS)


def test_apr_keeps_the_phase_and_the_label_and_takes_a_partners_amplitude():
    pixels, labels = augmented("apr:1")
    order = partners(pixels, lambda own, other: recombined(X[own], X[other]))
    assert sorted(order) == [0, 1, 2, 3, 4] != order
    assert torch.equal(labels, LABELS)


def test_hybrid_augment_adds_a_partners_high_part_to_the_low_part():
    def hybrid(own, other):
        return blurred(X[own], 0.8) + X[other] - blurred(X[other], 0.8)

    pixels, labels = augmented("hybrid_augment:1:0.8")
    order = partners(pixels, hybrid)
    assert sorted(order) == [0, 1, 2, 3, 4] != order
    assert torch.equal(labels, LABELS)


def test_hybrid_augment_plus_recombines_the_low_parts():
    low, found = [blurred(image) for image in X], augmented("hybrid_augment_plus:1")[0].numpy()
    amplitudes = []
    for own in range(5):
        (amplitude,) = (
            first
            for first, second in itertools.product(range(5), repeat=2)
            if abs(recombined(low[own], low[first]) + X[second] - low[second] - found[own]).max()
            < 1e-4
        )
        amplitudes.append(amplitude)
    assert sorted(amplitudes) == [0, 1, 2, 3, 4] != amplitudes


@pytest.mark.parametrize("name", ["apr", "hybrid_augment"])
def test_six_batches_in_ten_are_changed(name):
    ideas = BandModule(nn.Identity(), num_classes=4, augment=name).ideas
    torch.manual_seed(0)
    changed = [not torch.equal(ideas.augment(PIXELS, LABELS)[0], PIXELS) for _ in range(400)]
    assert np.mean(changed) == pytest.approx(0.6, abs=0.06)


def test_noise_lies_in_its_band_and_has_its_deviation():
    found = augmented("noise:hp3:8/255")[0].double().numpy() - X
    torch.manual_seed(0)
    noise = reference.band_filter(torch.randn_like(PIXELS), "hp3", 0)
    expected = noise * 8 / 255 / np.sqrt((noise**2).mean((1, 2, 3), keepdims=True))
    assert abs(found - expected).max() < 1e-6
    drawn = (augmented("noise:full:0.1:0")[0] - PIXELS).square().mean((1, 2, 3)).sqrt()
    assert drawn.max() < 0.1
    assert drawn.std() > 0.01


def test_afa_adds_one_plane_wave_to_each_channel():
    flat = torch.zeros(5, 3, 16, 16)
    found = augmented("afa:3", flat)[0].numpy()
    torch.manual_seed(0)
    frequency = torch.randint(1, 17, (5, 3, 1, 1)).numpy()
    direction = np.pi * torch.rand(5, 3, 1, 1).double().numpy()
    strength = 3 * torch.empty(5, 3, 1, 1).exponential_().double().numpy()
    y, x = np.mgrid[:16, :16] / 16
    along = y * np.cos(direction) + x * np.sin(direction)
    wave = np.sin(2 * np.pi * frequency * along - np.pi / 4)
    wave /= np.linalg.norm(wave, axis=(2, 3), keepdims=True)
    assert abs(found - wave * strength * 16 / 32).max() < 1e-4


def test_random_bands_give_each_image_one_of_the_bands():
    views = np.stack([reference.band_filter(PIXELS, band, 0.3) for band in ("lp3", "hp3")])
    matches = abs(views - augmented("random_bands:lp3:hp3")[0].numpy()).max((2, 3, 4)) < 1e-5
    assert (matches.sum(0) == 1).all()
    assert matches.any(1).all()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.augment=mixp", 'Did you mean "mixup"'),
        ("train.augment=apr,paired", "give it as train.objective"),
        ("train.objective=mixup", "give it as train.augment"),
        ("train.augment=apr:2", "probability=2.0: expected a number from 0 to 1"),
        ("train.augment=mixup:much", "expected a number.*Its form is mixup:ALPHA"),
        ("train.augment=apr:0.5:3", "Its form is apr:PROBABILITY"),
        ("train.augment=noise:hp4:8", "8/255"),
        ("train.augment=random_bands", "one band or more"),
        ("train.augment=my.py", "FILE.py:FACTORY"),
        ("train.objective=sensitivity", "Its form is sensitivity:BAND:WEIGHT"),
        ("train.objective=trades:high", 'band "high"'),
    ],
)
def test_a_bad_name_or_argument_is_refused_with_the_settings(setting, message):
    with pytest.raises(InputError, match=message):
        load_config(setting)
