"""Rates through each class's dominant-frequency map, beside their controls, and the verdict."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
from PIL import Image

from lightning_freq.errors import quoted
from lightning_freq.report import charts
from lightning_freq.report.page import Figure, Finding, data_url
from lightning_freq.report.pictures import png_bytes
from lightning_freq.report.sections.base import Section, seed_by_seed
from lightning_freq.results.aggregate import class_names
from lightning_freq.results.keys import CLEAN
from lightning_freq.results.run import Run
from lightning_freq.results.statistics import exact_interval
from lightning_freq.spectral import Band

_FAMILY = "shortcuts"
SHORTCUT, COLLAPSE, NONE, CANNOT_TELL = "shortcut", "collapse", "none", "cannot tell"
CONTROLS = {"unfiltered": "unfiltered", "random": "random masks", "others": "other classes' maps"}
HIGH_TPR = 0.5
_COLUMNS = ["band", "attack", "attack_band", "variant", "label", "prediction"]
_MAX_CLASSES = 12
_TILE, _GAP = 128, 8
_HEADINGS = ("map", "its image", "through the map", "another class", "through the map")


class Shortcuts(Section):
    families = (_FAMILY,)
    order = 60

    def tables(self, runs: Sequence[Run]) -> Iterator[Figure]:
        """Its table stands among its figures, since each seed finds maps of its own."""
        return iter(())

    def figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        return seed_by_seed(shortcut_figures, runs)

    def findings(self, run: Run) -> Iterator[Finding]:
        """Each seed finds maps of its own, so several seeds have no one sentence."""
        if len(run.seeds) > 1 or not len(rates := shortcut_rates(run)):
            return
        for percent, table in rates[rates["band"] == run.info.band].groupby("percent"):
            found = table.loc[table["verdict"] == SHORTCUT, "class"].tolist()
            text = f"In maps of {percent:g}% of the bins, {len(found) or 'none'} of the "
            text += f"{len(table)} classes showed a shortcut"
            text += f": {quoted(found, 3)}." if found else "."
            yield Finding(text, "", f"{_FAMILY} {percent}")

    def terminal(self, run: Run) -> list[pd.DataFrame]:
        found = (shortcut_rates(one) for one in run.seeds.values())
        return [shortcut_table(rates) for rates in found if len(rates)]

    def metrics(self, run: Run) -> dict[str, float]:
        """For each size of map, the number of shortcuts and the mean rates over the classes."""
        metrics = {}
        rates = shortcut_rates(run)
        for (band, percent), table in rates.groupby(["band", "percent"]) if len(rates) else ():
            name = f"{_FAMILY}/{percent:g}"
            if band != run.info.band:
                name += f"/on_{band}"
            metrics[f"{name}/found"] = float((table["verdict"] == SHORTCUT).sum())
            for rate in ("tpr", "fpr", "tpr_random", "fpr_random"):
                metrics[f"{name}/{rate}"] = table[rate].mean()
        return metrics

    def files(self, run: Run) -> dict[str, pd.DataFrame]:
        return {"shortcuts.csv": shortcut_rates(run)}


def shortcut_rates(run: Run) -> pd.DataFrame:
    """A row for each map of the last epoch, with fractions of the images that no search saw.

    `tpr` is the share of the class's images that get its label through its map, and `fpr` that
    of the other images. `tpr_random` and so on are the same under each of `CONTROLS`.
    """
    if run.of_family(_FAMILY).empty:
        return pd.DataFrame()
    tested = run.select(_COLUMNS, family=_FAMILY)
    rows = []
    requests = tested["variant"].str.replace(r":\d+$", "", regex=True)
    for (band, request), frame in tested.groupby(["band", requests], sort=False):
        clean = run.select(_COLUMNS, family=CLEAN, band=band)
        maps = frame[frame["attack"] == "map"]
        unfiltered = _Answers(clean[clean.index.isin(maps.index)])
        random, all_maps = _Answers(frame[frame["attack"] != "map"]), _Answers(maps)
        classes = maps["label"].nunique()
        for variant, own in maps.groupby("variant"):
            label, answers = int(str(variant).rpartition(":")[2]), _Answers(own)
            row = {"band": band, "percent": float(str(request).partition(":")[0]), "label": label}
            row |= {"class": class_names([label], run.info)[0]}
            row |= {"map": own["attack_band"].iloc[0], "variant": variant}
            counts = answers.counts(label)
            row |= {"images": counts["tpr"][1], "other_images": counts["fpr"][1]}
            for rate, (hits, images) in counts.items():
                pooled_hits, pooled = all_maps.counts(label)[rate]
                for name, (k, n) in {
                    rate: (hits, images),
                    f"{rate}_unfiltered": unfiltered.counts(label)[rate],
                    f"{rate}_random": random.counts(label)[rate],
                    f"{rate}_others": (pooled_hits - hits, pooled - images),
                }.items():
                    row |= _rate(name, k, n, images)
            rows.append(row | {"verdict": _verdict(row, 1 / classes)})
    return pd.DataFrame(rows).sort_values(["percent", "label"], ignore_index=True)


class _Answers:
    """How often each label was the truth, the answer, and both."""

    def __init__(self, frame: pd.DataFrame) -> None:
        labels, predictions = frame["label"], frame["prediction"]
        self._total = len(frame)
        self._tallies = [
            column.value_counts() for column in (labels, predictions, labels[labels == predictions])
        ]

    def counts(self, label: int) -> dict[str, tuple[int, int]]:
        own, answered, right = (int(tally.get(label, 0)) for tally in self._tallies)
        return {"tpr": (right, own), "fpr": (answered - right, self._total - own)}


def _rate(name: str, hits: int, trials: int, images: int) -> dict[str, float]:
    """A control may show each image through many masks, which makes it no more images."""
    if not trials:
        return {name: float("nan"), f"{name}_low": 0.0, f"{name}_high": 1.0}
    low, high = exact_interval(hits * images / trials, images)
    return {name: hits / trials, f"{name}_low": float(low), f"{name}_high": float(high)}


def _verdict(row: dict[str, Any], chance: float) -> str:
    """A shortcut's map gives its class to most of its own images, and to many others too."""
    if row["tpr_high"] < HIGH_TPR or row["fpr_high"] < chance:
        return NONE
    bar = max(chance, *(row[f"fpr_{control}_high"] for control in CONTROLS))
    if row["tpr_low"] >= HIGH_TPR and row["fpr_low"] > bar:
        return SHORTCUT
    controls = [row[f"fpr_{control}"] for control in CONTROLS]
    is_matched = any(control >= row["fpr"] for control in controls)
    return COLLAPSE if row["fpr_low"] > chance and is_matched else CANNOT_TELL


def shortcut_table(rates: pd.DataFrame) -> pd.DataFrame:
    """The rates, formatted for reading."""

    def percents(pattern: str, *columns: str) -> list[str]:
        cells = (pattern.format(*row) for row in 100 * rates[list(columns)].to_numpy())
        return [cell.replace("nan", "–") for cell in cells]

    table = rates[["class", "verdict", "images"]].copy()
    if rates["band"].nunique() > 1:
        table.insert(0, "band", rates["band"])
    table.insert(0, "map %", rates["percent"].map("{:g}".format))
    for rate in ("tpr", "fpr"):
        interval = percents("{:.1f} [{:.1f}, {:.1f}]", rate, f"{rate}_low", f"{rate}_high")
        table[f"{rate.upper()} %"] = interval
    for control, words in CONTROLS.items():
        table[words] = percents("{:.0f} / {:.0f}", f"tpr_{control}", f"fpr_{control}")
    return table.assign(map=rates["map"])


def shortcut_figures(runs: Sequence[Run]) -> Iterator[Figure]:
    for place, run in enumerate(runs, 1):
        if (rates := shortcut_rates(run)).empty:
            continue
        suffix, of_run = (f"-{place}", f": {run.name}") if len(runs) > 1 else ("", "")
        yield _summary(rates, f"summary-shortcuts{suffix}", f"Shortcuts{of_run}")
        for key, table in rates.groupby(["band", "percent"], sort=False):
            band, percent = key
            on_band = [str(band)] if rates["band"].nunique() > 1 else []
            name = "-".join([f"{percent:g}{suffix}", *on_band])
            title = " on ".join([f"maps of {percent:g}% of the bins", *on_band]) + of_run
            shown = _most_telling(table)
            yield _rates(shown, f"shortcut-rates-{name}", f"Rates through {title}")
            yield _gallery(run, shown, f"shortcut-maps-{name}", title[0].upper() + title[1:])


def _most_telling(table: pd.DataFrame) -> pd.DataFrame:
    """Shortcuts first, and then by false-positive rate."""
    ranked = table.assign(flagged=table["verdict"] == SHORTCUT)
    order = ranked.sort_values(["flagged", "fpr"], ascending=False, kind="stable").index
    return table.loc[order[:_MAX_CLASSES]]


def _summary(rates: pd.DataFrame, name: str, title: str) -> Figure:
    return Figure(
        name,
        title,
        "Images that the search did not see are filtered to a class's map. TPR is the share of "
        "its own images that then get its label, and FPR that of all other images. Each control "
        "gives TPR / FPR in per cent. A shortcut has a TPR of at least 50% and an FPR above "
        "chance and above every control's, by the 95% intervals. Collapse means that a control "
        "has as high an FPR, so the answer does not come from this map. The last column names "
        "the map's file in the run's folder masks/.",
        shortcut_table(rates),
        numbers=rates,
    )


def _rates(shown: pd.DataFrame, name: str, title: str) -> Figure:
    views = {"": "its map"} | {f"_{control}": words for control, words in CONTROLS.items()}
    table = pd.concat(
        shown[["class"]].assign(
            through=words,
            rate=f"{kind}-positive rate",
            **{f"share{end}": shown[f"{rate}{view}{end}"] for end in ("", "_low", "_high")},
        )
        for rate, kind in (("tpr", "true"), ("fpr", "false"))
        for view, words in views.items()
    )
    return Figure(
        name,
        title,
        "How often a class is the answer, with 95% intervals: for its own images, and for the "
        f"others. A shortcut's map stands high in both. At most {_MAX_CLASSES} classes are shown, "
        "shortcuts first and then by false-positive rate.",
        table,
        charts.dots(table, "class", "share", colour="through", facet="rate"),
    )


def _gallery(run: Run, shown: pd.DataFrame, name: str, title: str) -> Figure:
    columns = ["variant", "label", "prediction", "example"]
    wanted = {"band": shown["band"].iloc[0], "variant": shown["variant"].tolist()}
    examples = run.select(columns, family=_FAMILY, attack="map", **wanted)
    examples = examples[examples["example"].notna()]
    tiles: list[dict[str, Any]] = []
    for row in shown.to_dict("records"):
        mask = np.fft.fftshift(Band.parse(row["map"]).mask(*run.info.size).numpy())
        cells = {0: (Image.fromarray(mask), row["verdict"])}
        for example in examples[examples["variant"] == row["variant"]].to_dict("records"):
            pair = Image.open(io.BytesIO(example["example"]))
            half, column = pair.width // 2, 1 if example["label"] == row["label"] else 3
            truth, answer = class_names([example["label"], example["prediction"]], run.info)
            cells[column] = pair.crop((0, 0, half, pair.height)), truth
            cells[column + 1] = pair.crop((half, 0, 2 * half, pair.height)), f"answer: {answer}"
        tiles += [
            {"class": row["class"], "column": column, "url": _url(picture), "note": note}
            for column, (picture, note) in cells.items()
        ]
    return Figure(
        name,
        title,
        "Each class's map, with frequency 0 at the centre and the kept bins in white. The "
        "examples are the first unseen image of the class and of another, not chosen by their "
        "answers. Filtered images are stretched to full contrast.",
        shown[["class", "map", "verdict", "tpr", "fpr"]],
        _sheet(pd.DataFrame(tiles)),
    )


def _sheet(tiles: pd.DataFrame) -> charts.Chart:
    """A chart and not a picture, so that it is exported and logged as the others are."""
    plain: dict[str, Any] = {"title": None, "ticks": False, "domain": False}
    across = alt.Axis(orient="top", labelAngle=0, labelExpr=f"{[*_HEADINGS]}[datum.value]", **plain)
    base = alt.Chart(tiles).encode(
        alt.X("column:O", axis=across), alt.Y("class:N", sort=None, axis=alt.Axis(**plain))
    )
    pictures = base.mark_image(width=_TILE, height=_TILE, aria=False).encode(url="url:N")
    notes = base.mark_text(dy=_TILE // 2 + _GAP, limit=_TILE, fontSize=11).encode(text="note:N")
    steps = {"width": alt.Step(_TILE + _GAP), "height": alt.Step(_TILE + 4 * _GAP)}
    return (pictures + notes).properties(**steps)


def _url(picture: Image.Image) -> str:
    """Enlarged without smoothing, so that single bins stay sharp."""
    scale = -(-_TILE // max(picture.size))
    enlarged = picture.resize(
        (scale * picture.width, scale * picture.height), Image.Resampling.NEAREST
    )
    return data_url("png", png_bytes(enlarged))
