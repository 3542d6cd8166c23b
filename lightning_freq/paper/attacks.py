"""Claim 4 and the paper's Figures 1, 2, 8 and 9: attacks on each band of a standard model."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from lightning_freq.paper.claims import (
    CONTROLLED,
    PAPERS,
    Row,
    bins,
    claim,
    mean,
    named,
    names,
    only_guesses,
    papers_low_band,
    right_through,
    right_under,
)
from lightning_freq.paper.under_attack import (
    AT_EQUAL_ACCURACY,
    BY_DISTANCE,
    Side,
    by_distance,
    compared,
)
from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.report import examples
from lightning_freq.report.sections.attacks import STAR_NOTE, attack_matrices, budget_curves
from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.keys import (
    DISTANCE,
    WORST_CASE,
    budget_name,
    describe,
    keys_of,
    sorted_bands,
)
from lightning_freq.results.run import Run, stacked
from lightning_freq.results.statistics import proportion
from lightning_freq.spectral import Band
from lightning_freq.spectral.masks import EqualRing, RandomMask


def draw(groups: Mapping[str, Sequence[Run]]) -> Iterator[Figure]:
    attacked, views, adaptive, energy, rings = (
        groups.get(name, ()) for name in ("attack", "views", "adaptive", "energy", "rings")
    )
    yield from _claim_4(views, adaptive, energy, groups.get("distances", ()))
    yield from _claim_on_rings(attacked, views, rings, adaptive, groups.get("ring_distances", ()))
    if attacked:
        yield from _by_band(attacked)
        yield from budget_curves(attacked)
        yield from examples(attacked)
    if views:
        yield from _low_frequency_images(views)
        yield from attack_matrices(views)


def _claim_4(
    views: Sequence[Run], adaptive: Sequence[Run], energy: Sequence[Run], distances: Sequence[Run]
) -> Iterator[Figure]:
    rows = list(map(_transferred_attack, views))
    for name in names(views, adaptive, energy):
        rows += _adaptive_attack(name, named(adaptive, name), "adaptive", "the same L∞")
        rows += _adaptive_attack(name, named(energy, name), "energy", "the same energy")
    for run in distances:
        for low in _low_bands(run):
            sides = (Side(run, band, "full", "adaptive") for band in ("full", low))
            rows += by_distance(Row(run.name, CONTROLLED, "filtered over unfiltered", low), *sides)
    return claim(
        "4",
        "Claim 4. Low-frequency features are more robust",
        "The paper attacks the unfiltered model and filters afterwards, here on images that are "
        "right both ways. The filter discards most of the attack, so that measures transfer. In "
        "the controls the attacker knows the filter. The paper does not say that a filter is a "
        f"defence, so a small controlled difference does not go against it. {AT_EQUAL_ACCURACY} "
        + BY_DISTANCE,
        rows,
        [*views, *adaptive, *energy, *distances],
    )


def _transferred_attack(run: Run) -> Row:
    low = papers_low_band(run)
    chosen = _classified_by(run, low)
    attack = {"attack_band": "full", "placement": "filter_last"}
    full, filtered = (
        run.correct(run.key(band, "fpgd", **attack)).where(chosen) for band in ("full", low)
    )
    row = Row(run.name, PAPERS, "filtered − unfiltered top-1, if F-PGD ignores the filter", low)
    if full.empty or filtered.empty:
        return row.withheld(f"Not measured. It takes F-PGD in full, seen through {low} and full.")
    row = row.noting(f"{mean(filtered):.1%} against {mean(full):.1%}.")
    return row.difference(full, filtered)


def _adaptive_attack(name: str, run: Run | None, group: str, budget: str) -> Iterator[Row]:
    statistic = "filtered − unfiltered top-1, if the attack knows the filter"
    if run is None or not _low_bands(run):
        yield Row(name, CONTROLLED, statistic, budget).lacking(group)
        return
    for low in _low_bands(run):
        sides = (Side(run, band, "full", "adaptive") for band in ("full", low))
        rows, _ = compared(Row(name, CONTROLLED, statistic, f"{low}, {budget}"), *sides)
        yield from rows


def _claim_on_rings(
    attacked: Sequence[Run],
    views: Sequence[Run],
    rings: Sequence[Run],
    adaptive: Sequence[Run],
    distances: Sequence[Run],
) -> Iterator[Figure]:
    rows = [row for run in attacked for row in _rings_of_one_width(run, named(views, run.name))]
    for name in names(attacked, rings):
        rows += _rings_of_equal_bins(name, named(rings, name), named(adaptive, name))
    for run in distances:
        rows += _ring_distances(run)
    return claim(
        "rings",
        "Claim: F-PGD-L harms more in the lowest ring",
        "Top-1 under F-PGD-L in one ring, minus in the lowest, on the images that are right both "
        "unfiltered and through the low band. Above zero, the lowest ring harms more. The paper's "
        "rings have one width, so the outer ones hold many more bins. The controls hold equally "
        "many, and take the budget at which nearest to half of the images survive in all rings. "
        "A ratio of distances above 1 says the same, and needs no budget.",
        rows,
        [*attacked, *rings, *distances],
    )


def _ring_distances(run: Run) -> Iterator[Row]:
    rings = sorted_bands(run.of_family(DISTANCE)["attack_band"])
    if rings and _hold_equally_many_bins(rings):
        lowest, *others = (Side(run, run.info.band, ring, "filter_first") for ring in rings)
        for side in others:
            case = f"{side.attack_band} over {lowest.attack_band}"
            row = Row(run.name, CONTROLLED, "rings of equally many bins", case)
            yield from by_distance(row, lowest, side)


def _rings_of_one_width(run: Run, views: Run | None) -> Iterator[Row]:
    rings = [band for band in _fpgd_l_bands(run) if Band.parse(band).kind == "bp"]
    if views is None or not rings:
        return
    chosen = _classified_by(views, papers_low_band(views))
    lowest, *others = (right_under(run, "fpgd_l", ring).where(chosen) for ring in rings)
    for ring, survivors in zip(rings[1:], others, strict=True):
        note = f"{bins(ring, run):,} bins against {bins(rings[0], run):,}."
        row = Row(run.name, PAPERS, "rings of one width", f"{ring} − {rings[0]}", note=note)
        yield row.difference(lowest, survivors)


def _rings_of_equal_bins(name: str, run: Run | None, filtered: Run | None) -> list[Row]:
    statistic = "rings of equally many bins"
    whole = Row(name, CONTROLLED, statistic)
    if run is None or len(rings := _fpgd_l_bands(run)) < 2:
        return [whole.lacking("rings")]
    if filtered is None or not _low_bands(filtered):
        return [whole.lacking("adaptive")]
    if not _hold_equally_many_bins(rings):
        return [whole.withheld("study.rings must be rings of equally many bins, as ring1:8of8.")]
    low = _low_bands(filtered)[0]
    if reason := only_guesses(filtered, low):
        return [whole.withheld(reason)]
    chosen = _classified_by(filtered, low)
    by_budget = {
        (key.eps, key.norm): [
            right_under(run, "fpgd_l", ring, eps=key.eps).where(chosen) for ring in rings
        ]
        for key in keys_of(run.attacked)
        if (key.attack, key.attack_band) == ("fpgd_l", rings[0])
    }
    survival = {budget: mean(pd.concat(each)) for budget, each in by_budget.items()}
    budget = min(survival, key=lambda one: abs(survival[one] - 0.5))
    if survival[budget] in (0, 1):
        return [whole.withheld("All images fall, or all survive. Add another attack.eps.")]
    lowest, *others = by_budget[budget]
    return [
        Row(name, CONTROLLED, statistic, f"{ring} − {rings[0]}")
        .noting(f"{mean(survivors):.1%} against {mean(lowest):.1%} at {budget_name(*budget)}.")
        .difference(lowest, survivors)
        for ring, survivors in zip(rings[1:], others, strict=True)
    ]


def _hold_equally_many_bins(listed: Sequence[str]) -> bool:
    """Whether they are equal parts of one whole, or random masks of such, from the first part."""
    parsed = map(Band.parse, listed)
    bands = [band.band if isinstance(band, RandomMask) else band for band in parsed]
    rings = [band for band in bands if isinstance(band, EqualRing)]
    wholes = {(ring.parts, ring.disc) for ring in rings}
    return rings == bands and len(wholes) == 1 and rings[0].place == 1


def _fpgd_l_bands(run: Run) -> list[str]:
    return sorted_bands(run.attacked.loc[run.attacked["attack"] == "fpgd_l", "attack_band"])


def _classified_by(run: Run, low: str) -> pd.DataFrame:
    """For each seed, whether an image is right both unfiltered and through the low band."""
    return right_through(run, low) * right_through(run, "full") == 1


def _low_bands(run: Run) -> list[str]:
    return [band for band in run.clean["band"] if band not in ("full", run.info.band)]


def _by_band(runs: Sequence[Run]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: run.attacked[run.attacked["attack"] != WORST_CASE])
    if not len(table):
        return
    norm, eps = min(zip(table["norm"], table["eps"], strict=True))
    least = table[(table["norm"] == norm) & (table["eps"] == eps)]
    shown = least[["run", *TOP1, "attack_band"]].assign(
        attack=describe(least, "attack", without=["run", "attack_band"])
    )
    yield Figure(
        "attack-bands",
        "Accuracy under an attack in each band",
        f"Top-1 at {budget_name(eps, norm)}, with 95% intervals. fpgd leaks out of "
        "its band, and fpgd_l goes past ε. Only strict keeps to both. The table of the attack runs "
        "gives each one's size and leak.",
        shown,
        charts.dots(shown, "attack_band", colour="attack", facet="run"),
    )


def _low_frequency_images(runs: Sequence[Run]) -> Iterator[Figure]:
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


def _seen_through_each_filter(run: Run) -> pd.DataFrame:
    chosen = _classified_by(run, papers_low_band(run))
    cells = run.attacked[run.attacked["attack"] == "fpgd_l"].drop_duplicates(
        ["band", "attack_band"]
    )
    rows = []
    for key, note in zip(keys_of(cells), cells["note"], strict=True):
        if len(right := run.correct(key).where(chosen).dropna(how="all")):
            row = {"band": key.band, "attack_band": key.attack_band, "images": len(right)}
            rows.append(row | proportion(right).columns("top1") | {"note": note})
    return pd.DataFrame(rows)
