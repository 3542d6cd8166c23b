"""Critical-band masking: which octaves' noise breaks a model, beside the human channel."""

import math
from collections.abc import Iterator, Sequence

import altair as alt
import numpy as np
import pandas as pd

from lightning_freq.errors import InputError
from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.results.aggregate import accuracy_by
from lightning_freq.results.run import Run
from lightning_freq.results.statistics import UNKNOWN, Estimate
from lightning_freq.spectral import Band
from lightning_freq.studies.channel import TOO_WIDE, Channel, Trials, fit_channel, gaussian

HUMAN_CENTRE, HUMAN_WIDTH = 40.0, 1.0
"""In cycles per image and in octaves (Subramanian, Sizikova, Majaj and Pelli, NeurIPS 2023)."""
CANNOT_TELL = "cannot tell"
_PEOPLE = "people (published)"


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
