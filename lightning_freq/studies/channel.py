"""Fits the channel of critical-band masking: the octaves whose noise a model cannot ignore.

docs/instruments.md gives the method. Positions and widths are in octaves: log₂ of a radius.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_freq.results.statistics import LEVEL, Estimate, exact_interval

Array = np.ndarray[Any, Any]

MIN_IMAGES_RIGHT, MIN_OCTAVES, MIN_LEVELS = 20, 4, 2
MIN_EXPLAINED = 0.75
"""The share of the sensitivities' variance that the Gaussian must account for."""
MAX_CENTRE_SPREAD, MAX_WIDTH_RATIO = 2.0, 2.0
TOO_WIDE = "wider than can be measured"
_RESAMPLES, _RESAMPLES_AT_ONCE = 1000, 50
_WIDTH_PER_SIGMA = 2.355
_BEYOND_ENDS, _WIDEST = 2.0, 24.0


@dataclass(frozen=True)
class Trials:
    """Whether each image was right, under every noise."""

    noise_free: Array
    """One boolean for each image."""
    noisy: Array
    """images × octaves × levels booleans."""
    octaves: Array
    """The middle of each band of noise, rising."""
    levels: Array
    """The noise's deviations, rising."""
    chance: float
    resolution: float = 1.0
    """The width of a band of noise. No narrower channel can be told from one of this width."""


class Channel(NamedTuple):
    """`centre` and `width` are None where the trials do not fix them, and `reason` says why."""

    centre: Estimate | None
    width: Estimate | None
    reason: str = ""
    sensitivity: Array | None = None
    """Each octave's value, low end and high end: 3 × octaves."""
    height: float = math.nan


def gaussian(octaves: Any, centre: Any, width: Any) -> Array:
    """1 at the centre, and ½ at half the width to either side."""
    return np.asarray(np.exp(-0.5 * ((octaves - centre) * _WIDTH_PER_SIGMA / width) ** 2))


def fit_channel(trials: Trials) -> Channel:
    if reason := _too_little(trials):
        return Channel(None, None, reason)
    # Row 0 is the images as they are, and the others are resamples of them.
    noise_free, noisy = _resampled_accuracy(trials)
    found = sensitivities(noise_free, noisy, trials.levels, trials.chance)
    centres, widths, heights = _best_gaussians(found, trials.octaves, trials.resolution)
    centre, width = (Estimate(*map(float, _with_interval(x))) for x in (centres, widths))
    channel = Channel(centre, width, "", _with_interval(found), float(heights[0]))
    if reason := _why_no_channel(trials, found, centre, width, channel.height):
        return channel._replace(centre=None, width=None, reason=reason)
    if reason := _why_no_width(trials, found[0], centre, width):
        return channel._replace(width=None, reason=reason)
    return channel


def sensitivities(noise_free: Array, noisy: Array, levels: Array, chance: float) -> Array:
    """log₂(2 · strongest level / threshold), from … and … × octaves × levels accuracies.

    The threshold is the deviation at which accuracy has first fallen halfway to chance. Where
    even the strongest noise takes it only part of that way, the sensitivity is that part.
    """
    halfway = np.maximum((noise_free - chance) / 2, 1e-9)[..., None, None]
    fallen = (noise_free[..., None, None] - noisy) / halfway
    fallen = np.concatenate([np.zeros_like(fallen[..., :1]), fallen], axis=-1)
    is_reached, after = (fallen >= 1).any(-1), np.maximum((fallen >= 1).argmax(-1), 1)
    below, above = (
        np.take_along_axis(fallen, i[..., None], -1)[..., 0] for i in (after - 1, after)
    )
    part = np.divide(1 - below, above - below, out=np.ones_like(below), where=is_reached)
    weaker, stronger = levels[np.maximum(after - 2, 0)], levels[after - 1]
    # Between two levels the scale is logarithmic, which it cannot be from no noise to the first.
    threshold = np.where(after > 1, weaker * (stronger / weaker) ** part, stronger * part)
    return np.where(is_reached, np.log2(2 * levels[-1] / threshold), fallen[..., -1].clip(0, 1))


def _resampled_accuracy(trials: Trials) -> tuple[Array, Array]:
    """An image is drawn with all its trials, since they are far from independent."""
    images, generator = len(trials.noise_free), np.random.default_rng(0)
    right = np.column_stack([trials.noise_free, trials.noisy.reshape(images, -1)]).astype(float)
    parts = [right.mean(0, keepdims=True)]
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        draws = generator.multinomial(images, np.full(images, 1 / images), _RESAMPLES_AT_ONCE)
        parts.append(draws @ right / images)
    accuracy = np.concatenate(parts)
    return accuracy[:, 0], accuracy[:, 1:].reshape(-1, *trials.noisy.shape[1:])


def _best_gaussians(found: Array, octaves: Array, narrowest: float) -> tuple[Array, Array, Array]:
    """Each row's least-squares centre, width and height. A fine grid has no local minima."""
    centres, widths = np.meshgrid(
        np.arange(octaves[0] - _BEYOND_ENDS, octaves[-1] + _BEYOND_ENDS, 0.02),
        np.geomspace(narrowest, _WIDEST, 200),
    )
    centres, widths = centres.ravel(), widths.ravel()
    shapes = gaussian(octaves, centres[:, None], widths[:, None])
    norms = np.linalg.norm(shapes, axis=1).clip(1e-100)
    units = (shapes / norms[:, None]).T
    parts = np.array_split(found, _RESAMPLES // _RESAMPLES_AT_ONCE)
    best = np.concatenate([(part @ units).argmax(1) for part in parts])
    return centres[best], widths[best], (found * units.T[best]).sum(1) / norms[best]


def _with_interval(values: Array) -> Array:
    low, high = np.quantile(values[1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    return np.stack([values[0], np.minimum(low, values[0]), np.maximum(high, values[0])])


def _too_little(trials: Trials) -> str:
    right, images = int(trials.noise_free.sum()), len(trials.noise_free)
    if len(trials.octaves) < MIN_OCTAVES or len(trials.levels) < MIN_LEVELS:
        return f"a fit needs {MIN_OCTAVES} bands and {MIN_LEVELS} levels of noise"
    if right < MIN_IMAGES_RIGHT:
        return f"a fit needs {MIN_IMAGES_RIGHT} images that are right without noise, not {right}"
    if exact_interval(right, images)[0] <= trials.chance:
        return "the model is at chance without noise: raise study.contrast"
    return ""


def _why_no_channel(
    trials: Trials, found: Array, centre: Estimate, width: Estimate, height: float
) -> str:
    """Why there may be no single channel at all."""
    octaves = trials.octaves
    if _with_interval(found.max(1))[1] < 1:
        return "no noise is sure to reach a threshold: add stronger study.levels"
    if width.low > octaves[-1] - octaves[0] + trials.resolution:
        return "sensitivity is about the same in all bands"
    if centre.low < octaves[0] + trials.resolution / 2 or (
        centre.high > octaves[-1] - trials.resolution / 2
    ):
        return "sensitivity may peak in the first or last band, or beyond it"
    residuals = found[0] - height * gaussian(octaves, centre.value, width.value)
    if np.mean(residuals**2) > (1 - MIN_EXPLAINED) * found[0].var():
        return "one Gaussian does not describe the sensitivities"
    if centre.high - centre.low > MAX_CENTRE_SPREAD:
        return "resamples of the images disagree on the centre: use more images"
    return ""


def _why_no_width(trials: Trials, found: Array, centre: Estimate, width: Estimate) -> str:
    # A half-maximum outside the bands is the Gaussian's extrapolation, and no measurement.
    room = min(centre.value - trials.octaves[0], trials.octaves[-1] - centre.value)
    if width.value / 2 > room + trials.resolution / 2:
        return TOO_WIDE
    # A peak that is cut off widens the fit, which is harmless only if that is still the narrowest.
    is_cut_off = found.max() > math.log2(2 * trials.levels[-1] / trials.levels[0])
    if is_cut_off and width.high > trials.resolution:
        return "a threshold lies under the weakest noise: add weaker study.levels"
    if width.high > MAX_WIDTH_RATIO * width.low:
        return "resamples of the images disagree on the width: use more images"
    return ""
