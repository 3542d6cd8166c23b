"""The paper's Figures 1, 2, 8 and 9: attacks on each band of a standard model."""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.paper import figures
from lightning_freq.paper.verdicts import fragility
from lightning_freq.paper.verdicts.outcomes import papers_low_band
from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.figures import (
    STAR_NOTE,
    TOP1,
    attack_matrices,
    budget_curves,
    examples,
    stacked,
)
from lightning_freq.report.tables import attack_table, cell_grid, with_interval
from lightning_freq.results.aggregate import accuracy_by, paired_columns
from lightning_freq.results.keys import WORST_CASE, budget_name, describe, sorted_bands
from lightning_freq.results.result import Result
from lightning_freq.results.seeds import seed_by_seed
from lightning_freq.spectral import Band


def draw(
    attacked: Sequence[Result],
    views: Sequence[Result],
    adaptive: Sequence[Result] = (),
    energy: Sequence[Result] = (),
    rings: Sequence[Result] = (),
) -> Iterator[Figure]:
    yield from fragility.low_frequencies_are_more_robust(views, adaptive, energy)
    yield from figures.transferred_attack(views)
    yield from fragility.the_lowest_ring_harms_most(attacked, rings, adaptive)
    yield from figures.rings_of_one_width(attacked, views)
    if attacked:
        yield from _by_band(attacked)
        yield from _against_the_lowest_band(attacked)
        yield from budget_curves(attacked)
        yield from examples(attacked)
    if views:
        yield from seed_by_seed(_low_frequency_images, views)
        yield from attack_matrices(views)


def _by_band(runs: Sequence[Result]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: run.attacked[run.attacked["attack"] != WORST_CASE])
    if not len(table):
        return
    norm, eps = min(zip(table["norm"], table["eps"], strict=True))
    least = table[(table["norm"] == norm) & (table["eps"] == eps)]
    shown = least[["run", *TOP1, "attack_band"]].assign(
        attack=describe(least, "attack", without=["run", "attack_band"])
    )
    results = stacked(runs, lambda run: run.attacked)
    yield Figure(
        "attack-bands",
        "Accuracy under an attack in each band",
        f"Top-1 at {budget_name(eps, norm)}, with 95% intervals. fpgd leaks out of "
        "its band, and fpgd_l goes past ε. Only strict keeps to both.",
        shown,
        charts.dots(shown, "attack_band", colour="attack", facet="run"),
    )
    yield Figure(
        "summary",
        "Size and leak of each attack",
        "L∞ is the largest change of a pixel. It can be below ε, since an attack stops once it has "
        "fooled an image. The leak is the mean share of a perturbation's energy outside the "
        "attack band.",
        attack_table(results).drop(columns=["band", "placement"]),
        numbers=results,
    )


def _against_the_lowest_band(runs: Sequence[Result]) -> Iterator[Figure]:
    table = stacked(runs, _changes_from_the_lowest_band)
    if len(table):
        table["model, attack"] = table["run"] + ", " + table["attack"]
        yield Figure(
            "summary-rings",
            "Each ring against the lowest one",
            "Top-1 under an attack in one band-pass band, minus top-1 under the same attack in the "
            "lowest. Below zero, the higher band harms more. In points, paired on the same images, "
            "with 95% intervals that are not corrected for their number. The rings differ in "
            "their bins too.",
            cell_grid(table, with_interval(table, "change", "+"), "model, attack", "bands"),
            numbers=table.drop(columns="model, attack"),
        )


def _changes_from_the_lowest_band(run: Result) -> pd.DataFrame:
    rows = []
    for attack in run.attacked["attack"].unique():
        keys = {
            band: run.key(run.info.band, attack, attack_band=band, placement="filter_first")
            for band in run.attacked["attack_band"].unique()
        }
        correct = {band: run.correct(key) for band, key in keys.items() if key}
        rings = sorted_bands(name for name in correct if Band.parse(name).kind == "bp")
        rows += [
            {"attack": attack, "bands": f"{ring} − {rings[0]}"}
            | paired_columns(correct[rings[0]], correct[ring])
            for ring in rings[1:]
        ]
    return pd.DataFrame(rows)


def _low_frequency_images(runs: Sequence[Result]) -> Iterator[Figure]:
    table = stacked(runs, _seen_through_each_filter)
    if len(table):
        yield Figure(
            "low-frequency-images",
            "F-PGD-L on images that low frequencies classify",
            "Top-1 in per cent on the images that are right both unfiltered and through "
            f"{' or '.join(dict.fromkeys(map(papers_low_band, runs)))}, attacked in one band "
            f"(rows) and then filtered (columns). {STAR_NOTE}",
            table,
            charts.matrix(table, "band", "attack_band", facet="run"),
        )


def _seen_through_each_filter(run: Result) -> pd.DataFrame:
    chosen = figures.classified_by_low_frequencies(run)
    images = chosen.index[chosen.all(axis=1)]
    cells = run.attacked[run.attacked["attack"] == "fpgd_l"]
    parts = []
    for cell in cells.drop_duplicates(["band", "attack_band"]).to_dict("records"):
        records = run.under(cell["band"], "fpgd_l", attack_band=cell["attack_band"])
        accuracy = accuracy_by(records[records.index.isin(images)], ["band", "attack_band"])
        parts.append(accuracy.drop(columns="correct").assign(note=cell["note"]))
    return pd.concat(parts) if parts else pd.DataFrame()
