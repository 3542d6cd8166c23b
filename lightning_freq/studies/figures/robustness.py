"""The paper's open question: does a change in the frequencies a model uses make it robust?"""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.reporting import charts
from lightning_freq.reporting.figures import TOP1, gradient_curves, heat_maps, stacked
from lightning_freq.reporting.page import Figure
from lightning_freq.reporting.results import UNCHANGED, WORST_CASE, paired_columns
from lightning_freq.reporting.run import Run
from lightning_freq.reporting.tables import cell_grid, with_interval

_STARRED = f"A star marks a figure that is {UNCHANGED}: the model's filter removes that band."


def draw(clean: Sequence[Run], attacked: Sequence[Run]) -> Iterator[Figure]:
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


def _worst_case(runs: Sequence[Run]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: _columns(run, runs[0]))
    counts = table.groupby(table["input"] == "clean")["images"].min()
    sizes = " and ".join(f"{n:,} {'clean' if clean else 'attacked'}" for clean, n in counts.items())
    yield Figure(
        "summary",
        "Clean and worst-case accuracy",
        f"Top-1 in per cent, with 95% intervals, on {sizes} images. An image counts as robust "
        "only if no attack that respects ε fools it. The attacks go through a model's filter, "
        f"unless noted. {_STARRED}",
        _starred_grid(table, with_interval(table, "top1")),
    )
    if len(runs) > 1:
        yield Figure(
            "summary-change",
            f"Change from {runs[0].name}",
            f"In points, paired on the same images, with 95% intervals. {_STARRED}",
            _starred_grid(table, with_interval(table, "change", "+")).iloc[1:],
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


def _columns(run: Run, reference: Run) -> pd.DataFrame:
    methods = run.info.bounded if len(run.info.bounded) < 2 else [WORST_CASE]
    own = run.results[run.results["attack"].isin(["none", *methods])]
    rows = []
    for row in own[own["band"] == run.info.band].to_dict("records"):
        condition = {key: row[key] for key in ("attack", "attack_band", "placement", "eps")}
        outcomes = (r.under(r.info.band, **condition)["correct"] for r in (reference, run))
        attack = f"attacked in {row['attack_band']}, ε = {255 * row['eps']:.3g}/255"
        attack += f", {row['placement']}" * (row["placement"] != "adaptive")
        name = "clean" if row["attack"] == "none" else attack
        rows.append(
            {"input": name} | {k: row[k] for k in (*TOP1, "note")} | paired_columns(*outcomes)
        )
    return pd.DataFrame(rows)
