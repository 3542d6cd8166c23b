"""The paper's Table 1 and Figures 1 and 4: models retrained on one band each."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from lightning_freq.errors import quoted
from lightning_freq.paper.figures import MIN_CLASS_IMAGES, class_correlations
from lightning_freq.paper.verdicts.fragility import retrained_models_are_less_robust
from lightning_freq.paper.verdicts.information import every_band_is_informative
from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.figures import TOP1, stacked
from lightning_freq.report.tables import cell_grid, top1_by_band, with_interval
from lightning_freq.results.aggregate import clean_key, paired_columns
from lightning_freq.results.classes import COLLAPSED
from lightning_freq.results.keys import CLEAN, band_order, budget_name
from lightning_freq.results.result import Result
from lightning_freq.results.statistics import Correct, proportion
from lightning_freq.spectral import Band

_PAPER = {"full": "about 73 (inferred)", "lp10": "52 (standard 4.6)", "lp65": "72.1"} | {
    f"bp{low}-{low + 15}": "over 50" for low in range(0, 120, 15)
}
_ATTACKS = {
    "F∈-PGD": ("fpgd", False),
    "F∉-PGD": ("fpgd", True),
    "strict, outside": ("strict", True),
}
_CLEAN, _PLACEMENT = "no attack", "filter_first"
_MAX_CLASS_ROWS, _STRIP_WIDTH = 30, 1000


class _Pair(NamedTuple):
    """Both models' outcomes around one band, by attack."""

    band: str
    retrained: dict[str, Correct]
    standard: dict[str, Correct]


def draw(
    matrix: Sequence[Result], attacked: Sequence[Result], budgets: Sequence[Result] = ()
) -> Iterator[Figure]:
    matrix, attacked = (
        sorted(runs, key=lambda run: band_order(run.info.band)) for runs in (matrix, attacked)
    )
    if matrix:
        yield from _accuracy(matrix)
        yield from every_band_is_informative(matrix)
        yield from class_correlations(matrix)
    yield from retrained_models_are_less_robust(attacked, budgets)
    if attacked:
        yield from _robustness(attacked)
    if matrix:
        yield _transfer(matrix)
        yield _classes(matrix)


def _accuracy(runs: Sequence[Result]) -> Iterator[Figure]:
    clean = stacked(runs, lambda run: run.clean[["band", *TOP1]].assign(trained=run.info.band))
    retrained = clean[clean["band"] == clean["trained"]].assign(model="retrained")
    standard = clean[clean["trained"] == "full"].assign(model="standard")
    table = pd.concat([retrained, standard])[["band", "model", *TOP1]]
    grid = top1_by_band(table.assign(column=table["model"] + " % [95%]"), "column")
    grid.insert(1, "images", grid["band"].map(table.groupby("band")["images"].min()))
    yield Figure(
        "summary-accuracy",
        "Standard against retrained accuracy",
        "Top-1 on each band, for the model retrained on that band and for the standard one, "
        "trained on all frequencies. The paper's figures are for ImageNet at 224×224.",
        grid.assign(**{"paper, ImageNet %": grid["band"].map(_PAPER).fillna("")}),
        numbers=table,
    )
    yield Figure(
        "retraining",
        "What each band holds, and what the standard model uses",
        "A high retrained point says that the band holds the class. A low standard point says "
        "that the usual model cannot decide from that band alone. Bars are 95% intervals.",
        table,
        charts.dots(table, "band", colour="model"),
    )


def _robustness(runs: Sequence[Result]) -> Iterator[Figure]:
    standard = next((run for run in runs if run.info.band == "full"), None)
    pairs = [_pair(run, standard) for run in runs]
    rows = [row for pair in pairs for row in _attacks("retrained", pair.band, pair.retrained)]
    rows += [row for pair in pairs for row in _attacks("standard", pair.band, pair.standard)]
    if not rows:
        return
    table = pd.DataFrame(rows)
    attacked = stacked(runs, lambda run: run.attacked)
    norm, eps = min(zip(attacked["norm"], attacked["eps"], strict=True))
    caption = (
        f"Top-1 at {budget_name(eps, norm)} on {table['images'].min():,} images. "
        "Each model is attacked on the input that it was trained on, inside the band (F∈) and "
        "outside it (F∉). F∉-PGD's sign step leaks back into the band, unlike the strict attack."
    )
    cells = table.assign(column=table["model"] + ", " + table["attack"])
    order = [
        f"{model}, {name}" for model in table["model"].unique() for name in (_CLEAN, *_ATTACKS)
    ]
    grid = top1_by_band(cells, "column").filter(["band", *order])
    yield Figure(
        "summary-attacks", "Attacks inside and outside each band", caption, grid, numbers=table
    )
    yield from _change([pair for pair in pairs if pair.band != "full"])
    chart = charts.dots(table, "band", colour="attack", facet="model", x_title="band")
    yield Figure("attacks", "Accuracy under each attack", caption, table, chart)


def _attacks(model: str, band: str, found: dict[str, Correct]) -> Iterator[dict[str, Any]]:
    for name, correct in found.items():
        row = {"band": band, "model": model, "attack": name, "images": len(correct)}
        yield row | proportion(correct).columns("top1")


def _change(pairs: Sequence[_Pair]) -> Iterator[Figure]:
    rows = [
        {"band": band, "attack": name} | columns
        for band, retrained, standard in pairs
        for name in retrained
        if name in standard and (columns := paired_columns(standard[name], retrained[name]))
    ]
    if rows:
        table = pd.DataFrame(rows)
        yield Figure(
            "summary-paired",
            "Retrained minus standard, under each attack",
            "In points, paired on the same images, with 95% intervals. A retrained model that is "
            "lower with no attack carries that gap into the other columns, so this table does not "
            "say which is more robust.",
            cell_grid(table, with_interval(table, "change", "+"), "band", "attack"),
            numbers=table,
        )


def _pair(run: Result, standard: Result | None) -> _Pair:
    band = run.info.band
    return _Pair(band, _around_band(run, band), _around_band(standard, band) if standard else {})


def _around_band(run: Result, band_name: str) -> dict[str, Correct]:
    """One model's outcomes inside and outside a band, after its clean ones on the same images."""
    band = Band.parse(band_name)
    keys = {
        name: run.key(
            run.info.band, method, attack_band=str(~band if outside else band), placement=_PLACEMENT
        )
        for name, (method, outside) in _ATTACKS.items()
    }
    found = {name: run.correct(key) for name, key in keys.items() if key}
    if not found:
        return {}
    attacked = next(iter(found.values())).index
    return {_CLEAN: run.correct(clean_key(run.info.band)).loc[attacked]} | found


def _transfer(runs: Sequence[Result]) -> Figure:
    table = stacked(runs, lambda run: run.clean[["band", *TOP1]])
    table = table.rename(columns={"run": "training_band", "band": "test_band"})
    return Figure(
        "transfer",
        "Training band × test band",
        "Top-1 in per cent of each retrained model (rows) through each band (columns).",
        table,
        charts.matrix(table, "test_band", "training_band"),
    )


def _own_classes(run: Result) -> pd.DataFrame:
    table = run.classes
    return table[(table["family"] == CLEAN) & (table["band"] == run.info.band)]


def _classes(runs: Sequence[Result]) -> Figure:
    table = stacked(runs, _own_classes)
    table = table[table["images"] >= MIN_CLASS_IMAGES].rename(columns={"run": "training_band"})
    name, title = "classes", "Each class, from band to band"
    if not len(table):
        return Figure(name, title, f"No class has the {MIN_CLASS_IMAGES} images this needs.")
    first = table[table["training_band"] == table["training_band"].iloc[0]]
    ranking = first.sort_values("top1", ascending=False, kind="stable")["label"].tolist()
    rank = table["label"].map({label: place + 1 for place, label in enumerate(ranking)})
    names = table["class"] + " (" + table["label"].astype(str) + ")"
    table = table.assign(**{"class": names, "class_rank": rank}).sort_values(
        "class_rank", kind="stable"
    )
    table = table[["class", "class_rank", "training_band", *TOP1, "precision", "collapsed"]]
    flagged = table[table["collapsed"]]
    collapsed = quoted(flagged["class"] + " in " + flagged["training_band"])
    caption = (
        "Top-1 of each class for the model retrained on each band. Classes are ranked by their "
        f"accuracy in {first['training_band'].iloc[0]}: if bands agree on which classes are easy, "
        "all of them fade in the same direction."
    ) + f" Collapsed: {collapsed}. {COLLAPSED}" * bool(collapsed)
    if len(ranking) <= _MAX_CLASS_ROWS:
        return Figure(name, title, caption, table, charts.matrix(table, "training_band", "class"))
    count = len(ranking)
    step = 10 ** (len(str(count - 1)) - 1)
    ticks = [1, *range(step, count + 1, step)]
    chart = charts.matrix(table, "class_rank", "training_band", labelled=False, x_ticks=ticks)
    # A whole number of pixels for each class avoids moiré.
    width = _STRIP_WIDTH // count * count or _STRIP_WIDTH
    return Figure(name, title, caption, table, chart.properties(width=width))
