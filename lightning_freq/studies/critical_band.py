"""Critical-band masking: fits the channel whose noise breaks a model, beside the human one.

docs/instruments.md gives the method. Positions and widths are in octaves: log₂ of a radius.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import altair as alt
import numpy as np
import pandas as pd

from lightning_freq.errors import InputError
from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.results.aggregate import accuracy_by
from lightning_freq.results.run import Run
from lightning_freq.results.statistics import LEVEL, UNKNOWN, Estimate, exact_interval
from lightning_freq.spectral import Band

Array = np.ndarray[Any, Any]

MIN_IMAGES_RIGHT, MIN_OCTAVES, MIN_LEVELS = 20, 4, 2
MIN_EXPLAINED = 0.75
"""The share of the sensitivities' variance that the Gaussian must account for."""
MAX_CENTRE_SPREAD, MAX_WIDTH_RATIO = 2.0, 2.0
TOO_WIDE = "wider than can be measured"
_RESAMPLES, _RESAMPLES_AT_ONCE = 1000, 50
_WIDTH_PER_SIGMA = 2.355
_BEYOND_ENDS, _WIDEST = 2.0, 24.0
HUMAN_CENTRE, HUMAN_WIDTH = 40.0, 1.0
"""In cycles per image and in octaves (Subramanian, Sizikova, Majaj and Pelli, NeurIPS 2023)."""
CANNOT_TELL = "cannot tell"
_PEOPLE = "people (published)"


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


def draw(runs: Sequence[Run]) -> Iterator[Figure]:
    stimuli = _stimuli(runs)
    if not stimuli:
        return
    trials = {name: _trials(run, records) for name, (run, records) in stimuli.items()}
    channels = {name: fit_channel(one) for name, one in trials.items()}
    yield _summary(trials, channels)
    if measured := {name: one for name, one in channels.items() if one.sensitivity is not None}:
        yield _curves(trials, measured)
    table = pd.concat(_accuracy(records).assign(run=name) for name, (_, records) in stimuli.items())
    yield Figure(
        "masking",
        "Accuracy under noise in each octave",
        "Top-1 in per cent on grey images with Gaussian noise in one band (columns) of a given "
        "deviation (rows), on the pixel scale of [0, 1]. Every cell holds the same images.",
        table,
        charts.matrix(table, "noise_band", "deviation", facet="run"),
    )


def _stimuli(runs: Sequence[Run]) -> dict[str, tuple[Run, pd.DataFrame]]:
    """The masking records of each run at each contrast, through the model's own band."""
    found = {}
    columns = ["attack_band", "deviation", "contrast", "label", "prediction"]
    for run in (run for run in runs if "contrast" in run.record_columns):
        records = run.select(columns, family="masking", band=run.info.band).reset_index()
        for contrast, part in records.groupby("contrast"):
            is_alone = len(part) == len(records)
            found[run.name if is_alone else f"{run.name}, contrast {contrast}"] = run, part
    return found


def _trials(run: Run, records: pd.DataFrame) -> Trials:
    noisy = records[records["deviation"] > 0]
    noise_free = records[records["deviation"] == 0].groupby("image")["correct"].first()
    right = noisy.pivot(index="image", columns=["attack_band", "deviation"], values="correct")
    corner = math.hypot(*run.info.size) / 2
    rings = [band for band in map(Band.parse, noisy["attack_band"].unique()) if _is_ring(band)]
    rings.sort(key=lambda band: band.low * band.high)
    edges = np.log2([[band.low, min(band.high, corner)] for band in rings]).reshape(-1, 2)
    levels = np.sort(noisy["deviation"].unique())
    grid = [(str(band), level) for band in rings for level in levels]
    if noise_free.empty or not set(grid) <= set(right.columns):
        raise InputError(
            f'figure "critical-band" needs masking:full:0:CONTRAST and every band at every level '
            f'in eval.perturbations, and run "{run.name}" lacks some. See critical-band.yaml.'
        )
    cells = right.reindex(noise_free.index)[grid].to_numpy(bool)
    outputs = max(len(run.info.classes), 1 + records[["label", "prediction"]].to_numpy().max())
    return Trials(
        noise_free=noise_free.to_numpy(bool),
        noisy=cells.reshape(len(noise_free), len(rings), len(levels)),
        octaves=edges.mean(1),
        levels=levels,
        chance=1 / outputs,
        resolution=round(float(np.median(np.diff(edges))), 1) if rings else 1.0,
    )


def _is_ring(band: Band) -> bool:
    """Only a ring with two edges has a place on an axis of octaves."""
    return band.kind == "bp" and band.low > 0


def _summary(trials: dict[str, Trials], channels: dict[str, Channel]) -> Figure:
    rows, numbers = [], []
    for name, channel in channels.items():
        right, centre, width = trials[name].noise_free, channel.centre, channel.width
        note, width_cell = channel.reason, _cell(width)
        if channel.reason == TOO_WIDE:
            note, width_cell = "a half-maximum lies outside the bands", TOO_WIDE
        if width is not None and width.value == trials[name].resolution:
            note = "as narrow as these bands can show, or narrower"
        radius = None if centre is None else Estimate(*np.exp2(centre))
        accuracy = f"{100 * right.mean():.1f}"
        rows.append((name, str(len(right)), accuracy, _cell(radius), width_cell, note))
        fit = (radius or UNKNOWN).columns("centre") | (width or UNKNOWN).columns("width")
        numbers.append({"run": name, "images": len(right), "top1": right.mean(), **fit})
    rows.append((_PEOPLE, "", "", f"{HUMAN_CENTRE:.0f}", f"{HUMAN_WIDTH:.1f}", "another task"))
    columns = ["run", "images", "noise-free %", "centre [95%]", "width [95%]", "note"]
    return Figure(
        "summary",
        "The channel that noise masks",
        "A Gaussian fitted to each octave's log sensitivity: its centre in cycles per image, and "
        "its full width at half height in octaves. The intervals come from resampling the "
        "images. The figures for people are those of Subramanian, Sizikova, Majaj and Pelli "
        "(2023), at 224×224 and 20% contrast, with 16 classes and another kind of band-pass noise.",
        pd.DataFrame(rows, columns=columns),
        numbers=pd.DataFrame(numbers),
        finding=" ".join(
            _finding(name, centre, width)
            for name, _, _, centre, width, _ in rows[:-1]
            if CANNOT_TELL not in (centre, width)
        ),
    )


def _finding(name: str, centre: str, width: str) -> str:
    extent = f"in a channel that is {TOO_WIDE}" if width == TOO_WIDE else f"over {width} octaves"
    return f"Noise masks {name} most at {centre} cycles per image, {extent}."


def _cell(estimate: Estimate | None) -> str:
    return CANNOT_TELL if estimate is None else "{:.1f} [{:.1f}, {:.1f}]".format(*estimate)


def _curves(trials: dict[str, Trials], channels: dict[str, Channel]) -> Figure:
    octaves = np.concatenate([trials[name].octaves for name in channels])
    fine = np.linspace(octaves.min() - 0.5, max(octaves.max(), math.log2(HUMAN_CENTRE)) + 1, 160)
    names = ["sensitivity", "sensitivity_low", "sensitivity_high"]
    # A run without a curve still takes its colour from here.
    points, fits = [], {name: np.full_like(fine, np.nan) for name in channels}
    for name, channel in channels.items():
        values = pd.DataFrame(np.transpose(np.asarray(channel.sensitivity)), columns=names)
        points.append(values.assign(run=name, radius=np.exp2(trials[name].octaves)))
        if channel.centre and channel.width:
            fits[name] = channel.height * gaussian(fine, channel.centre.value, channel.width.value)
    table = pd.concat(points, ignore_index=True)[["run", "radius", *names]]
    height = max(1, table["sensitivity"].max())
    fits[_PEOPLE] = height * gaussian(fine, math.log2(HUMAN_CENTRE), HUMAN_WIDTH)
    curves = pd.DataFrame(fits).assign(radius=np.exp2(fine))
    return Figure(
        "channel",
        "Sensitivity to noise in each octave",
        "Points are measured, with 95% intervals: each step up halves the noise that takes "
        "accuracy halfway to chance, and at 1 the strongest noise just does. A curve is drawn "
        "where the data fix it. That of people is scaled to the highest point, so compare only "
        "its place and width.",
        table,
        _chart(table, curves.melt("radius", var_name="run", value_name="sensitivity")),
    )


def _chart(points: pd.DataFrame, curves: pd.DataFrame) -> charts.Chart:
    octaves = alt.Axis(values=[2**octave for octave in range(12)], tickCount=12)
    across = alt.X("radius:Q", title="radius (cycles per image)", axis=octaves).scale(nice=False)
    measured = alt.Chart(points).encode(across, color="run:N")
    up = alt.Y("sensitivity:Q", title="sensitivity")
    return alt.layer(
        measured.mark_point(filled=True, size=55, opacity=1).encode(up),
        measured.mark_rule().encode(y="sensitivity_low:Q", y2="sensitivity_high:Q"),
        charts.lines(curves, "radius", "sensitivity", colour="run", log=["radius"], points=False),
    )


def _accuracy(records: pd.DataFrame) -> pd.DataFrame:
    table = accuracy_by(records[records["deviation"] > 0], ["attack_band", "deviation"])
    order = [Band.parse(name).sort_key for name in table["attack_band"]]
    table = table.assign(order=order).sort_values(["order", "deviation"]).drop(columns="order")
    return table.rename(columns={"attack_band": "noise_band"})
