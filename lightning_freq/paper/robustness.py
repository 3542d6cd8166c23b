"""The paper's open question: does a change in the frequencies a model uses make it robust?"""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lightning_freq.paper.verdicts import defences
from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.figures import TOP1, gradient_curves, heat_maps, stacked
from lightning_freq.report.tables import cell_grid, with_interval
from lightning_freq.results.aggregate import paired_columns
from lightning_freq.results.keys import CLEAN, UNCHANGED, Key, budget_name, keys_of
from lightning_freq.results.result import Result

_STARRED = f"A star marks a figure that is {UNCHANGED}: the model's filter removes that band."


def draw(
    clean: Sequence[Result], attacked: Sequence[Result], thorough: Sequence[Result] = ()
) -> Iterator[Figure]:
    yield from defences.training_gains_robustness(attacked, thorough)
    yield from defences.high_frequencies_give_the_gain(attacked, thorough)
    if attacked:
        yield from _worst_case(attacked)
    if clean:
        table = stacked(clean, lambda run: run.clean[["band", *TOP1]])
        yield Figure(
            "bands",
            "Accuracy through each band",
            "Top-1 in per cent of each kind of training (rows) through each band (columns).",
            table,
            charts.matrix(table, "band", "run"),
        )
        yield from gradient_curves(clean)
        yield from heat_maps(clean)


def _worst_case(runs: Sequence[Result]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: _columns(run, runs[0]))
    counts = table.groupby(table["input"] == "clean")["images"].min()
    sizes = " and ".join(f"{n:,} {'clean' if clean else 'attacked'}" for clean, n in counts.items())
    yield Figure(
        "summary",
        "Clean and worst-case accuracy",
        f"Top-1 in per cent, with 95% intervals, on {sizes} images. An image counts as robust "
        "only if no attack that respects ε fools it. The attacks go through a model's filter, "
        "unless noted. They are cheaper than the thorough attack, which the verdicts use. "
        f"{_STARRED}",
        _starred_grid(table, with_interval(table, "top1")),
        numbers=table[["run", "input", *TOP1, "note"]],
    )
    if len(runs) > 1:
        yield Figure(
            "summary-change",
            f"Change from {runs[0].name}",
            "In points, paired on the same images, with 95% intervals that are not corrected for "
            f"their number. {_STARRED}",
            _starred_grid(table, with_interval(table, "change", "+")).iloc[1:],
            numbers=table[table["run"] != runs[0].name].drop(columns=TOP1[1:]),
        )
    shown = table.loc[table["note"] == "", ["run", "input", *TOP1]]
    yield Figure(
        "robustness",
        "Accuracy against robustness",
        "The first table as a chart, without its starred figures.",
        shown,
        charts.dots(shown, "run", colour="input"),
    )


def _starred_grid(table: pd.DataFrame, cells: Sequence[str]) -> pd.DataFrame:
    starred = [cell + "*" * bool(note) for cell, note in zip(cells, table["note"], strict=True)]
    return cell_grid(table, starred, "run", "input")


def _columns(run: Result, reference: Result) -> pd.DataFrame:
    ours, theirs = _on_own_band(run), _on_own_band(reference)
    rows = []
    for name, (key, row) in ours.items():
        before = reference.correct(theirs[name][0] if name in theirs else None)
        rows.append({"input": name} | row | paired_columns(before, run.correct(key)))
    return pd.DataFrame(rows)


def _on_own_band(run: Result) -> dict[str, tuple[Key, dict[Any, Any]]]:
    rows = pd.concat([run.clean, run.strongest])
    rows = rows[rows["band"] == run.info.band]
    found = {}
    for key, row in zip(keys_of(rows), rows[[*TOP1, "note"]].to_dict("records"), strict=True):
        attack = f"attacked in {key.attack_band}, {budget_name(key.eps, key.norm)}"
        attack += f", {key.placement}" * (key.placement != "adaptive")
        found["clean" if key.family == CLEAN else attack] = key, row
    return found
