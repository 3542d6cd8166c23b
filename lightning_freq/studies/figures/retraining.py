"""The paper's Table 1 and Figures 1 and 4: models retrained on one band each."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lightning_freq.reporting import charts
from lightning_freq.reporting.figures import TOP1, stacked
from lightning_freq.reporting.page import Figure
from lightning_freq.reporting.results import accuracy_by, band_order, class_names
from lightning_freq.reporting.run import Run
from lightning_freq.reporting.tables import top1_by_band
from lightning_freq.spectral import Band
from lightning_freq.studies.figures import claims

_PAPER = {"full": "about 73 (inferred)", "lp10": "52 (standard 4.6)", "lp65": "72.1"} | {
    f"bp{low}-{low + 15}": "over 50" for low in range(0, 120, 15)
}
_ATTACKS = {
    "F∈-PGD": ("fpgd", False),
    "F∉-PGD": ("fpgd", True),
    "strict, outside": ("strict", True),
}
_MAX_CLASS_ROWS = 30


def draw(matrix: Sequence[Run], attacked: Sequence[Run]) -> Iterator[Figure]:
    matrix = sorted(matrix, key=lambda run: band_order(run.info.band))
    if matrix:
        yield from _accuracy(matrix)
        yield from claims.every_band_is_informative(matrix)
    if attacked:
        yield from _robustness(sorted(attacked, key=lambda run: band_order(run.info.band)))
    if matrix:
        yield _transfer(matrix)
        yield _classes(matrix)


def _accuracy(runs: Sequence[Run]) -> Iterator[Figure]:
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
    standard = next((run for run in runs if run.info.band == "full"), None)
    rows: list[dict[str, Any]] = []
    for run in runs:
        band = Band.parse(run.info.band)
        for model, source in (("retrained", run), ("standard", standard)):
            if source is None or not len(source.attacked):
                continue
            results = source.attacked[source.attacked["eps"] == source.attacked["eps"].min()]
            results = results[results["band"] == source.info.band]
            results = results[results["placement"] == "filter_first"]
            shared = {"band": str(band), "model": model, "eps": results["eps"].min()}
            for name, (method, outside) in _ATTACKS.items():
                target = str(~band if outside else band)
                found = results[(results["attack"] == method) & (results["attack_band"] == target)]
                rows += [shared | {"attack": name} | row for row in found[TOP1].to_dict("records")]
    if not rows:
        return
    table = pd.DataFrame(rows)
    caption = (
        f"Top-1 at ε = {255 * table.pop('eps').min():.3g}/255 on {table['images'].min():,} images. "
        "Each model is attacked on the input that it was trained on, inside the band (F∈) and "
        "outside it (F∉). F∉-PGD's sign step leaks back into the band, unlike the strict attack."
    )
    grid = top1_by_band(table.assign(column=table["model"] + ", " + table["attack"]), "column")
    yield Figure("summary-attacks", "Attacks inside and outside each band", caption, grid)
    chart = charts.dots(table, "band", colour="attack", facet="model")
    yield Figure("attacks", "Accuracy under each attack", caption, table, chart)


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


def _classes(runs: Sequence[Run]) -> Figure:
    table = stacked(runs, lambda run: accuracy_by(run.under(run.info.band), ["label"]))
    table = table[table["images"] >= claims.MIN_CLASS_IMAGES].rename(
        columns={"run": "training_band"}
    )
    name, title = "classes", "Each class, from band to band"
    if not len(table):
        return Figure(name, title, f"No class has the {claims.MIN_CLASS_IMAGES} images this needs.")
    first = table[table["training_band"] == table["training_band"].iloc[0]]
    ranking = first.sort_values("top1", ascending=False, kind="stable")["label"].tolist()
    rank = table["label"].map({label: place + 1 for place, label in enumerate(ranking)})
    names = [
        f"{n} ({i})"
        for n, i in zip(class_names(table["label"], runs[0].info), table["label"], strict=True)
    ]
    table = table.assign(**{"class": names, "class_rank": rank}).sort_values(
        "class_rank", kind="stable"
    )
    table = table[["class", "class_rank", "training_band", *TOP1]]
    caption = (
        "Top-1 of each class for the model retrained on each band. Classes are ranked by their "
        f"accuracy in {first['training_band'].iloc[0]}: if bands agree on which classes are easy, "
        "all of them fade in the same direction."
    )
    if len(ranking) <= _MAX_CLASS_ROWS:
        return Figure(name, title, caption, table, charts.matrix(table, "training_band", "class"))
    chart = charts.matrix(table, "class_rank", "training_band", labelled=False)
    return Figure(name, title, caption, table, chart.properties(width=900))
