"""Claim 1, and the paper's Table 1 and Figures 1 and 4: models retrained on one band each."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd
from scipy import stats

from lightning_freq.errors import quoted
from lightning_freq.paper.claims import (
    CONTROLLED,
    MIN_CLASS_IMAGES,
    PAPERS,
    Row,
    claim,
    clean_column,
    data_beside_the_papers,
    has_column,
    mean,
    named,
    names,
    only_guesses,
    right_through,
    right_under,
    standard_model,
)
from lightning_freq.paper.under_attack import (
    AT_EQUAL_ACCURACY,
    BY_DISTANCE,
    Side,
    by_distance,
    compared,
)
from lightning_freq.report import charts
from lightning_freq.report.findings import border_share
from lightning_freq.report.page import Figure
from lightning_freq.report.tables import accuracy_grid
from lightning_freq.results.aggregate import COLLAPSED, TOP1
from lightning_freq.results.keys import CLEAN, Key, band_order, budget_name
from lightning_freq.results.run import Run, stacked
from lightning_freq.results.statistics import LEVEL, Estimate, proportion
from lightning_freq.spectral import Band
from lightning_freq.spectral.masks import EqualRing, Ring

_PAPER = {"full": "about 73 (inferred)", "lp10": "52 (standard 4.6)", "lp65": "72.1"} | {
    f"bp{low}-{low + 15}": "over 50" for low in range(0, 120, 15)
}
_PAPERS_REACH = 120 / 224
"""Where the paper's rings end, as a share of the image's side."""
_MIN_CLASSES = 5
_ATTACKS = {
    "F∈-PGD": ("fpgd", False),
    "F∉-PGD": ("fpgd", True),
    "strict, outside": ("strict", True),
}
_CLEAN, _PLACEMENT = "no attack", "filter_first"
_MAX_CLASS_ROWS, _STRIP_WIDTH = 30, 1000


def draw(groups: Mapping[str, Sequence[Run]]) -> Iterator[Figure]:
    trained, matrix, attacked, budgets, adaptive = (
        sorted(groups.get(name, ()), key=lambda run: band_order(run.info.band))
        for name in ("train", "matrix", "attack", "budgets", "adaptive")
    )
    if matrix:
        yield from _accuracy(matrix)
        yield from _claim_1(matrix, trained)
    yield from _claim_on_robustness(attacked, budgets, adaptive, groups.get("distances", ()))
    if attacked:
        yield from _robustness(attacked)
    if matrix:
        yield _transfer(matrix)
        yield _classes(matrix)


def _claim_1(runs: Sequence[Run], trained: Sequence[Run]) -> Iterator[Figure]:
    rings = [run for run in runs if _is_ring(_plain_band(run))]
    beyond = [run.name for run in rings if _reaches_past_the_papers(run)]
    standard, rows = standard_model(runs), []
    peers = [right_through(run, run.info.band) for run in runs]
    for run in (run for run in rings if run.name not in beyond):
        row = Row(run.name, PAPERS, "top-1 after retraining on a ring", paper="over 50")
        rows.append(row.top1(right_through(run, run.info.band)).noting(_border(run)))
        if standard is not None:
            rows += _class_correlation(run, standard)
            rows.append(_share_of_the_lead(run, standard, peers).noting(_halfway(run, trained)))
    method = (
        "A lead is top-1 minus the share of the largest class, so a ring's share of the standard "
        "model's lead allows for how hard the task is. It describes this recipe at this length: a "
        "short training may hold the faint rings back, and a weak one makes all rings look alike. "
        "Rings of one width differ in their number of bins, and those named _disc do not."
    )
    if beyond:
        method += f" Left out, since they reach past the paper's rings: {quoted(beyond)}."
    return claim("1", "Claim 1. Every band carries similar information", method, rows, runs)


def _plain_band(run: Run) -> Band:
    """The frequencies of its training band, which are also where it is attacked."""
    return Band.parse(run.info.band).plain


def _is_ring(band: Band) -> bool:
    return isinstance(band, EqualRing) or (isinstance(band, Ring) and band.kind == "bp")


def _reaches_past_the_papers(run: Run) -> bool:
    # Scaled radii are rounded, so the reach is rounded too.
    corners = Ring("hp", low=round(_PAPERS_REACH * min(run.info.size)))
    return _plain_band(run).overlaps(corners, *run.info.size)


def _border(run: Run) -> str:
    share = border_share(run, run.info.band)
    return "" if pd.isna(share) else f"The images' border is {share:.0%} of the ring's energy."


def _class_correlation(run: Run, standard: Run) -> list[Row]:
    """Pearson's r with Fisher's interval. Resampling images would add noise, and so shrink r."""
    table = pd.concat(map(_class_accuracies, (run, standard)), axis=1, join="inner")
    if len(table) < _MIN_CLASSES or table.nunique().min() < 2:
        return []
    found = stats.pearsonr(*table.to_numpy().T)
    estimate = Estimate(found.statistic, *found.confidence_interval(LEVEL))
    note = f"The interval covers the choice of its {len(table):,} classes."
    statistic = "correlation of its accuracy by class with the standard model's"
    return [Row(run.name, PAPERS, statistic, note=note, estimate=estimate, unit="r")]


def _class_accuracies(run: Run) -> pd.Series:
    classes = right_through(run, run.info.band).mean(axis=1).groupby(run.labels)
    return classes.mean()[classes.size() >= MIN_CLASS_IMAGES]


def _share_of_the_lead(run: Run, standard: Run, peers: Sequence[pd.DataFrame]) -> Row:
    statistic = "its share of the standard model's lead"
    row = Row(run.name, CONTROLLED, statistic, paper="over 68 (inferred)")
    ours, theirs = right_through(run, run.info.band), right_through(standard, "full")
    chance = standard.labels.value_counts(normalize=True).max()
    if mean(theirs) <= chance:
        return row.withheld("The standard model has no lead on chance.")
    row = row.noting(f"{mean(ours):.1%} against {mean(theirs):.1%}.")
    return row.ratio(ours - chance, theirs - chance, peers).withheld(only_guesses(standard, "full"))


def _halfway(run: Run, trained: Sequence[Run]) -> str:
    """How far both models had come in the middle of training, to show which was still learning."""
    levels = []
    for one in (named(trained, run.name), standard_model(trained)):
        if one is None:
            return ""
        epochs = one.epochs[(one.epochs["family"] == CLEAN) & (one.epochs["band"] == one.info.band)]
        if len(epochs) < 2:
            return ""
        levels.append(epochs.sort_values("epoch").iloc[len(epochs) // 2 - 1])
    ours, theirs = levels
    return (
        f"After epoch {ours['epoch'] + 1} of {len(epochs)}, {ours['top1']:.1%} against "
        f"{theirs['top1']:.1%}."
    )


def _claim_on_robustness(
    attacked: Sequence[Run],
    budgets: Sequence[Run],
    adaptive: Sequence[Run],
    distances: Sequence[Run],
) -> Iterator[Figure]:
    runs, rows = [*attacked, *budgets, *adaptive, *distances], []
    for name in names(run for run in runs if run.info.band != "full"):
        rows += _under_fpgd(named(attacked, name), standard_model(attacked))
        rows += _attacked_in_its_band(name, budgets)
        rows += _attacked_before_its_filter(name, adaptive)
        if (run := named(distances, name)) and (standard := standard_model(distances)):
            sides = (Side(one, one.info.band, "full", "adaptive") for one in (standard, run))
            rows += by_distance(Row(name, CONTROLLED, "retrained over standard"), *sides)
    return claim(
        "retrained",
        "Claim: a model retrained on a band is less robust",
        f"Top-1 under attack, of the retrained model minus the standard one. {AT_EQUAL_ACCURACY} "
        "No row controls for amplitude: one ε is a far larger share of a faint band than of the "
        "whole image, so any model that is confined to an outer band will be less robust in it. "
        + BY_DISTANCE,
        rows,
        runs,
    )


def _under_fpgd(run: Run | None, standard: Run | None) -> list[Row]:
    if run is None or standard is None:
        return []
    before, after = (right_under(one, "fpgd", str(_plain_band(run))) for one in (standard, run))
    if before.empty or after.empty:
        return []
    note = f"{mean(after):.1%} against {mean(before):.1%}."
    return [
        Row(
            run.name, PAPERS, "top-1 under F∈-PGD minus the standard model's", note=note
        ).difference(before, after)
    ]


def _attacked_in_its_band(name: str, runs: Sequence[Run]) -> list[Row]:
    row = Row(name, CONTROLLED, "attacked inside the band")
    run, standard = named(runs, name), standard_model(runs)
    if run is None or standard is None:
        return [row.lacking("budgets")]
    sides = (Side(one, one.info.band, str(_plain_band(run)), _PLACEMENT) for one in (standard, run))
    (first, *rest), attack = compared(row, *sides)
    return [first.noting(_share_of_the_amplitude(attack, run, standard)), *rest]


def _share_of_the_amplitude(attack: Key | None, run: Run, standard: Run) -> str:
    if attack is None or attack.norm != "linf":
        return ""
    if not (has_column(run, "rms") and has_column(standard, "rms")):
        return ""
    band, whole = (mean(clean_column(one, one.info.band, "rms")) for one in (run, standard))
    return (
        f"ε is {attack.eps / band:.1%} of the band's amplitude, and {attack.eps / whole:.1%} of "
        "the whole image's."
    )


def _attacked_before_its_filter(name: str, runs: Sequence[Run]) -> list[Row]:
    row = Row(name, CONTROLLED, "attacked in all frequencies, before the filter")
    run, standard = named(runs, name), standard_model(runs)
    if run is None or standard is None:
        return [row.lacking("adaptive")]
    sides = (Side(one, one.info.band, "full", "adaptive") for one in (standard, run))
    rows, _ = compared(row, *sides)
    return rows


def _accuracy(runs: Sequence[Run]) -> Iterator[Figure]:
    clean = stacked(runs, lambda run: run.clean[["band", *TOP1]].assign(trained=run.info.band))
    retrained = clean[clean["band"] == clean["trained"]].assign(model="retrained")
    standard = clean[clean["trained"] == "full"].assign(model="standard")
    table = pd.concat([retrained, standard])[["band", "model", *TOP1]]
    grid = accuracy_grid(table.assign(column=table["model"] + " % [95%]"), "band", "column")
    grid.insert(1, "images", grid["band"].map(table.groupby("band")["images"].min()))
    yield Figure(
        "summary-accuracy",
        "Standard against retrained accuracy",
        "Top-1 on each band, for the model retrained on that band and for the standard one, "
        f"trained on all frequencies. {data_beside_the_papers(runs)}",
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


def _robustness(runs: Sequence[Run]) -> Iterator[Figure]:
    standard = standard_model(runs)
    models = [("retrained", run, run.info.band) for run in runs]
    if standard is not None:
        models += [("standard", standard, run.info.band) for run in runs]
    table = pd.DataFrame(
        {"band": band, "model": model, "attack": name, "images": len(right)}
        | proportion(right).columns("top1")
        for model, run, band in models
        for name, right in _around_band(run, band).items()
    )
    if not len(table):
        return
    attacked = stacked(runs, lambda run: run.attacked)
    norm, eps = min(zip(attacked["norm"], attacked["eps"], strict=True))
    caption = (
        f"Top-1 at {budget_name(eps, norm)} on {table['images'].min():,} images. "
        "Each model is attacked on the input that it was trained on, inside the band (F∈) and "
        "outside it (F∉). F∉-PGD's sign step leaks back into the band, unlike the strict attack. "
        "The claim's table has the attacker who changes the image before the filter."
    )
    cells = table.assign(column=table["model"] + ", " + table["attack"])
    order = [
        f"{model}, {name}" for model in table["model"].unique() for name in (_CLEAN, *_ATTACKS)
    ]
    grid = accuracy_grid(cells, "band", "column").filter(["band", *order])
    yield Figure(
        "summary-attacks", "Attacks inside and outside each band", caption, grid, numbers=table
    )
    chart = charts.dots(table, "band", colour="attack", facet="model", x_title="band")
    yield Figure("attacks", "Accuracy under each attack", caption, table, chart)


def _around_band(run: Run, band_name: str) -> dict[str, pd.DataFrame]:
    """One model's outcomes inside and outside a band, after its clean ones on the same images."""
    band, found = Band.parse(band_name).plain, {}
    for name, (method, outside) in _ATTACKS.items():
        if len(right := right_under(run, method, str(~band if outside else band))):
            found[name] = right
    if not found:
        return {}
    attacked = next(iter(found.values())).index
    return {_CLEAN: right_through(run, run.info.band).loc[attacked]} | found


def _transfer(runs: Sequence[Run]) -> Figure:
    table = stacked(runs, lambda run: run.clean[["band", *TOP1]])
    table = table.rename(columns={"run": "training_band", "band": "test_band"})
    return Figure(
        "transfer",
        "Training band × test band",
        "Top-1 in per cent of each retrained model (rows) through each band (columns).",
        table,
        charts.matrix(table, "test_band", "training_band"),
    )


def _own_classes(run: Run) -> pd.DataFrame:
    table = run.per_class(CLEAN)
    return table[table["band"] == run.info.band]


def _classes(runs: Sequence[Run]) -> Figure:
    table = stacked(runs, _own_classes)
    table = table[table["images"] >= MIN_CLASS_IMAGES].rename(columns={"run": "training_band"})
    name, title = "classes", "Each class, from band to band"
    if not len(table):
        return Figure(name, title, f"No class has the {MIN_CLASS_IMAGES} images this needs.")
    first = table[table["training_band"] == table["training_band"].iloc[0]]
    ranking = first.sort_values("top1", ascending=False, kind="stable")["label"].tolist()
    rank = table["label"].map({label: place + 1 for place, label in enumerate(ranking)})
    labelled = table["class"] + " (" + table["label"].astype(str) + ")"
    table = table.assign(**{"class": labelled, "class_rank": rank}).sort_values(
        "class_rank", kind="stable"
    )
    table = table[["class", "class_rank", "training_band", *TOP1, "precision", "collapsed"]]
    flagged = table[table["collapsed"]]
    collapsed = quoted(flagged["class"] + " in " + flagged["training_band"])
    caption = (
        "Top-1 of each class for the model retrained on each band. Classes are ranked by their "
        f"accuracy in {first['training_band'].iloc[0]}: if bands agree on which classes are easy, "
        "all of them fade in the same direction."
    )
    if collapsed:
        caption += f" Collapsed: {collapsed}. {COLLAPSED}"
    if len(ranking) <= _MAX_CLASS_ROWS:
        return Figure(name, title, caption, table, charts.matrix(table, "training_band", "class"))
    count = len(ranking)
    step = 10 ** (len(str(count - 1)) - 1)
    ticks = [1, *range(step, count + 1, step)]
    chart = charts.matrix(table, "class_rank", "training_band", labelled=False, x_ticks=ticks)
    # A whole number of pixels for each class avoids moiré.
    width = _STRIP_WIDTH // count * count or _STRIP_WIDTH
    return Figure(name, title, caption, table, chart.properties(width=width))
