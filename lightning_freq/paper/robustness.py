"""The paper's open question: does a change in the frequencies a model uses make it robust?"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pandas as pd

from lightning_freq.paper.claims import CONTROLLED, Row, claim, named, names, only_guesses
from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.bands import gradient_curves
from lightning_freq.report.sections.heat_map import HeatMap
from lightning_freq.report.tables import accuracy_grid
from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.keys import CLEAN, UNCHANGED, Key, budget_name, keys_of
from lightning_freq.results.run import Pair, Run, paired_table, stacked

_STARRED = f"A star marks a figure that is {UNCHANGED}: the model's filter removes that band."
_INNER, _OUTER, _RANDOM = "adversarial-inner", "adversarial-outer", "adversarial-random"
_METHOD = (
    "Top-1 under the thorough attack on all frequencies, made through the model's filter if it has "
    "one. The paper asks this question and has no statistic for it. The variance among seeds is "
    "pooled over all kinds of training."
)


def draw(groups: Mapping[str, Sequence[Run]]) -> Iterator[Figure]:
    clean, attacked, thorough = (groups.get(name, ()) for name in ("clean", "attack", "thorough"))
    yield from _claims(attacked, thorough)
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
        yield from HeatMap().figures(clean)


def _claims(attacked: Sequence[Run], thorough: Sequence[Run]) -> Iterator[Figure]:
    runs = [*attacked, *thorough]
    variants = names(runs)
    yield from claim(
        "defences",
        "The robust accuracy that each kind of training gains",
        f"Each kind of training minus the first. {_METHOD}",
        [_gain(thorough, name, variants[0]) for name in variants[1:]],
        runs,
    )
    if {_INNER, _OUTER, _RANDOM, "adversarial-low", "adversarial-high"} & set(variants):
        yield from claim(
            "halves",
            "Which frequencies adversarial training gains from",
            "adversarial-low and adversarial-high attack bands of very unequal size, and so do not "
            f"answer this. {_OUTER} trains against the strict attack in the outer half of the "
            "bins, and is set against the inner half and a random half. The halves meet at a "
            f"radius of 0.4 times the image's side. {_METHOD}",
            [_gain(thorough, _OUTER, rival) for rival in (_INNER, _RANDOM)],
            runs,
        )


def _gain(runs: Sequence[Run], name: str, rival: str) -> Row:
    row = Row(name, CONTROLLED, "gain in robust top-1", f"over {rival}")
    keys = {
        run.name: run.key(run.info.band, "thorough", attack_band="full", placement="adaptive")
        for run in runs
    }
    ours, theirs, key = named(runs, name), named(runs, rival), keys.get(name)
    if ours is None or theirs is None or key is None or keys[rival] is None:
        return row.withheld("Not measured. It takes the study's `thorough` runs of both variants.")
    if reason := only_guesses(ours, ours.info.band) or only_guesses(theirs, theirs.info.band):
        return row.withheld(reason)
    outcomes = {run.name: run.correct(keys[run.name]) for run in runs}
    if outcomes[name].empty or outcomes[rival].empty:
        return row.withheld("Not measured, since a model's gradients are masked.")
    after, before = (
        ", ".join(f"{top1:.1%}" for top1 in outcomes[one].mean()) for one in (name, rival)
    )
    row = row.noting(f"By seed, {after} against {before}, at {budget_name(key.eps, key.norm)}.")
    return row.difference(outcomes[rival], outcomes[name], list(outcomes.values()))


def _worst_case(runs: Sequence[Run]) -> Iterator[Figure]:
    table = stacked(runs, _on_own_band)
    counts = table.groupby(table["input"] == "clean")["images"].min()
    sizes = " and ".join(f"{n:,} {'clean' if clean else 'attacked'}" for clean, n in counts.items())
    yield Figure(
        "summary",
        "Clean and worst-case accuracy",
        f"Top-1 in per cent, with 95% intervals, on {sizes} images. An image counts as robust "
        "only if no attack that respects ε fools it. The attacks go through a model's filter, "
        "unless noted. They are cheaper than the thorough attack, which the tables above use. "
        f"{_STARRED}",
        accuracy_grid(table, "run", "input"),
        numbers=table[["run", "input", *TOP1, "note"]],
    )
    if len(changes := paired_table(runs[1:], partial(_beside, runs[0]), pool_seeds=True)):
        yield Figure(
            "summary-change",
            f"Change from {runs[0].name}",
            "In points, paired on the same images, with 95% intervals that are not corrected for "
            f"their number. {_STARRED}",
            accuracy_grid(changes, "run", "input", "change"),
            numbers=changes,
        )
    shown = table.loc[table["note"] == "", ["run", "input", *TOP1]]
    yield Figure(
        "robustness",
        "Accuracy against robustness",
        "The first table as a chart, without its starred figures.",
        shown,
        charts.dots(shown, "run", colour="input"),
    )


def _on_own_band(run: Run) -> pd.DataFrame:
    """The clean row and the strongest attacks, each named in a column `input`."""
    rows = pd.concat([run.clean, run.strongest])
    rows = rows[rows["band"] == run.info.band]
    return rows.assign(input=list(map(_input_name, keys_of(rows))))


def _input_name(key: Key) -> str:
    if key.family == CLEAN:
        return "clean"
    name = f"attacked in {key.attack_band}, {budget_name(key.eps, key.norm)}"
    return name if key.placement == "adaptive" else f"{name}, {key.placement}"


def _beside(baseline: Run, run: Run) -> Iterator[Pair]:
    theirs = {_input_name(key): key for key in keys_of(_on_own_band(baseline))}
    rows = _on_own_band(run)
    for key, name, note in zip(keys_of(rows), rows["input"], rows["note"], strict=True):
        yield {"input": name, "note": note}, baseline.correct(theirs.get(name)), run.correct(key)
