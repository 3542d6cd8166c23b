"""Accuracy under common corruptions, set against the frequencies that each one changes."""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure, Finding
from lightning_freq.report.sections.base import Section
from lightning_freq.report.tables import accuracy_grid, formatted, with_interval
from lightning_freq.results.corruptions import (
    ALEXNET_ERRORS,
    CORRUPTION,
    averaged,
    by_corruption,
    corruptions_of,
    image_accuracy,
    mce,
    mean_error,
    mean_frequencies,
    origins,
    sensitivity,
    spectra,
)
from lightning_freq.results.run import Pair, Run, paired_table, stacked
from lightning_freq.results.statistics import Estimate, paired

_COMPUTED = (
    "Computed corruptions have ImageNet-C's constants at any image size, so their figures are not "
    "those of a published set."
)
_PANEL_WIDTH, _PANEL_HEIGHT, _PANELS_IN_ROW = 150, 90, 5


class Corruptions(Section):
    families = (CORRUPTION,)
    order = 30
    listed = False

    def tables(self, runs: Sequence[Run]) -> Iterator[Figure]:
        if runs := _measured(runs):
            yield _summary(runs)
            yield _by_severity(runs)

    def figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        if runs := _measured(runs):
            yield _spectra([run for run in runs if run.info.size == runs[0].info.size])

    def comparison_figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        if gain := gain_figure(runs):
            yield gain

    def findings(self, run: Run) -> Iterator[Finding]:
        if not (names := averaged(run)):
            return
        text = f"Under {_described(run)} the mean error is {_per_cent(mean_error(run))}"
        if (relative := mce(run)) is not None:
            text += f", and mCE is {_per_cent(relative)}"
        if len(names) > 1:
            worst = max(names, key=lambda name: mean_error(run, name).value)
            text += f". It is highest under {worst}, at {100 * mean_error(run, worst).value:.1f}%"
        yield Finding(f"{text}.", "corruptions-mean", CORRUPTION)

    def comparison_findings(self, runs: Sequence[Run]) -> Iterator[Finding]:
        for run in runs[1:]:
            names = [name for name in shared_corruptions(runs[0], run) if name in averaged(run)]
            if not names:
                continue
            if pair := paired(image_accuracy(runs[0], *names), image_accuracy(run, *names)):
                value, low, high = (100 * end for end in pair.change)
                yield Finding(
                    f"Under {_count(names)}, the accuracy of {run.name} minus that of "
                    f"{runs[0].name} is {value:+.1f} points [{low:+.1f}, {high:+.1f}].",
                    "corruptions-gain",
                    CORRUPTION,
                )

    def metrics(self, run: Run) -> dict[str, float]:
        if not (names := corruptions_of(run)):
            return {}
        found = {f"corruptions/top1/{name}": 1 - mean_error(run, name).value for name in names}
        found["corruptions/mean_error"] = mean_error(run).value
        if (relative := mce(run)) is not None:
            found["corruptions/mce"] = relative.value
        return found

    def files(self, run: Run) -> dict[str, pd.DataFrame]:
        return {"corruptions.csv": by_corruption(run)}


def shared_corruptions(first: Run, second: Run) -> list[str]:
    """Those that both were measured under, with the same stored images or both computed."""
    ours, theirs = (origins(run)["corruption_digest"] for run in (first, second))
    return [name for name in corruptions_of(first) if ours[name] == theirs.get(name)]


def corruption_gains(runs: Sequence[Run]) -> pd.DataFrame:
    """Each later run against the first, under each corruption that the two share."""
    baseline = runs[0]

    def pairs(run: Run) -> Iterator[Pair]:
        for name in shared_corruptions(baseline, run):
            yield {CORRUPTION: name}, image_accuracy(baseline, name), image_accuracy(run, name)

    return paired_table(runs[1:], pairs)


def gain_figure(runs: Sequence[Run]) -> Figure | None:
    """Each run's gain over the first against each corruption's mean frequency, if any is shared."""
    baseline, table = runs[0], corruption_gains(runs)
    if table.empty:
        return None
    table.insert(2, "mean_frequency", table[CORRUPTION].map(mean_frequencies(baseline)))
    table = table.sort_values("mean_frequency", kind="stable", ignore_index=True)
    table["place"] = list(map(_with_frequency, table[CORRUPTION], table["mean_frequency"]))
    axis = "corruption, by rising mean frequency (cycles per image)"
    return Figure(
        "corruptions-gain",
        "Gain against each corruption's frequency",
        f"The change in top-1 from {baseline.name} on the same images, over the five severities, "
        "with its 95% interval. A slope means that robustness at some frequencies was traded for "
        "that at others (Yin et al., 2019).",
        table,
        charts.dots(table, "place", "change", colour="run", x_title=axis),
    )


def _measured(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if corruptions_of(run)]


def _with_frequency(name: str, frequency: float) -> str:
    return f"{name} ({frequency:.1f})"


def _count(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names)} corruptions"


def _described(run: Run) -> str:
    origin = origins(run)["corruption_set"].iloc[0]
    return f"{_count(averaged(run))} ({origin})"


def _per_cent(estimate: Estimate) -> str:
    return "{:.1f}% [{:.1f}, {:.1f}]".format(*(100 * end for end in estimate))


def _summary(runs: Sequence[Run]) -> Figure:
    def means(run: Run) -> pd.DataFrame:
        rows = by_corruption(run)
        row = {"over": _described(run), "images": rows["images"].min()}
        row |= {"clean_error": 1 - rows["reference_top1"].iloc[0]}
        row |= mean_error(run).columns("mean_error")
        if (relative := mce(run)) is not None:
            row |= relative.columns("mce")
        return pd.DataFrame([row])

    table = stacked(runs, means)
    shown = table[["run", "over", "images"] if len(runs) > 1 else ["over", "images"]].copy()
    shown["clean error %"] = formatted(100 * table["clean_error"], "{:.1f}")
    shown["mean error % [95%]"] = with_interval(table, "mean_error")
    caption = (
        "The error over five severities of each corruption. All copies of an image count as that "
        "one image in the interval."
    )
    if "mce" in table:
        shown["mCE % [95%]"] = with_interval(table, "mce")
        caption += " mCE divides each corruption's error by AlexNet's."
    if any(set(corruptions_of(run)) > set(ALEXNET_ERRORS) for run in runs):
        caption += " As in the benchmark, the mean leaves out all but its own 15."
    if any((origins(run)["corruption_digest"] == "").any() for run in runs):
        caption += f" {_COMPUTED}"
    return Figure("corruptions-mean", "Error under corruptions", caption, shown, numbers=table)


def _by_severity(runs: Sequence[Run]) -> Figure:
    def grid(run: Run) -> pd.DataFrame:
        cells = by_corruption(run)
        cells["severity"] = "severity " + cells["severity"].astype(str)
        shown = accuracy_grid(cells, CORRUPTION, "severity").rename_axis(columns=None)
        errors = [mean_error(run, name) for name in shown[CORRUPTION]]
        means = [
            Estimate(1 - one.value, 1 - one.high, 1 - one.low).columns("top1") for one in errors
        ]
        return shown.assign(mean=with_interval(pd.DataFrame(means), "top1"))

    shown = stacked(runs, grid)
    return Figure(
        "corruptions",
        "Top-1 by corruption and severity",
        "In per cent, with 95% intervals. A corruption comes before the model's own filter.",
        shown if len(runs) > 1 else shown.drop(columns="run"),
        numbers=stacked(runs, by_corruption),
    )


def _spectra(runs: Sequence[Run]) -> Figure:
    models = {f"sensitivity of {run.name}": sensitivity(run) for run in runs}
    frequencies = mean_frequencies(runs[0]).sort_values()
    amplitudes, parts = spectra(runs[0]), []
    for name, frequency in frequencies.dropna().items():
        label = _with_frequency(name, frequency)
        for curve, values in {"the corruption": amplitudes.loc[name], **models}.items():
            # A change of brightness at radius 0 would dwarf the rest.
            part = (values / values[1:].max())[1:].rename_axis("radius")
            parts.append(part.reset_index(name="amplitude").assign(corruption=label, curve=curve))
    title = "Each corruption's spectrum"
    if not parts:
        return Figure("corruptions-spectra", title, "No corruption changed the images.")
    table = pd.concat(parts, ignore_index=True)
    chart = charts.lines(
        table, "radius", "amplitude", colour="curve", facet=CORRUPTION, points=False
    )
    chart.spec.width, chart.spec.height, chart.columns = _PANEL_WIDTH, _PANEL_HEIGHT, _PANELS_IN_ROW
    return Figure(
        "corruptions-spectra",
        f"{title}, beside the model's sensitivity",
        "A corruption's curve is the mean of |FFT(corrupted − clean)| at each radius (Yin et al., "
        "2019), and its mean frequency follows its name. Sensitivity is the amplitude of the "
        "model's input gradient, times the gain of its filter. Each curve has a peak of 1.",
        table,
        chart,
    )
