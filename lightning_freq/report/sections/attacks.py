"""Attacks, their worst cases and their controls: what breaks the model, and in which band."""

import math
from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.findings import fall_text, falls
from lightning_freq.report.page import Figure, Finding
from lightning_freq.report.sections.base import Section, named_rows
from lightning_freq.report.tables import (
    condition_columns,
    for_reading,
    formatted,
    per_cent,
    with_interval,
)
from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.keys import (
    ATTACK,
    ATTACKED,
    NORMS,
    THREAT,
    UNCHANGED,
    WORST_CASE,
    budget_name,
    describe,
    keys_of,
    sorted_bands,
)
from lightning_freq.results.run import Run, each_seed, stacked
from lightning_freq.results.statistics import ALPHA, paired
from lightning_freq.spectral import Band

STAR_NOTE = f"A star marks a cell that is {UNCHANGED}: the filter removes the attack's band."
_THOROUGH = "thorough"


class Attacks(Section):
    families = ATTACKED
    order = 20

    def tables(self, runs: Sequence[Run]) -> Iterator[Figure]:
        if len(rows := self.rows(runs)):
            yield Figure(
                "attacks",
                "Accuracy under attack",
                "An image counts only if it is right when clean and under the attack, except that "
                "filter_last, 8bit and noise rows are the plain accuracy after all steps. A "
                "stronger attack could only lower a figure, so each is an upper bound. L∞ is the "
                "largest change of a pixel, and the leak is the mean share of the perturbation's "
                "energy outside the attack band.",
                attack_table(rows, runs),
                numbers=rows,
            )
        members = each_seed(runs)
        if len(stages := stacked(members, lambda run: run.stages)):
            yield Figure(
                "stages",
                "Stages of the thorough attack",
                "Each stage attacks the images that are left, and a row counts those that it "
                "fooled. Their cost is in passes through the model, forwards and backwards, over "
                "all stages. If the last stages still fool many images, a longer attack would "
                "fool more.",
                _stage_table(stages, members),
                numbers=stages,
            )

    def figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        yield from budget_curves(runs)
        if len(runs) == 1:
            yield from attack_matrices(runs)

    def findings(self, run: Run) -> Iterator[Finding]:
        return _worst_attack(run)

    def terminal(self, run: Run) -> list[pd.DataFrame]:
        return [attack_table(run.attacked)]

    def metrics(self, run: Run) -> dict[str, float]:
        own, rows = run.info.band, run.attacked
        metrics: dict[str, float] = {}
        for name, row in named_rows(ATTACK, rows, own):
            if row["images"]:
                metrics |= {name: row["top1"], "val/attacked_images": row["images"]}
        inside = Band.parse(own).plain
        for role, band in {"in": inside, "out": ~inside}.items():
            alike = rows[(rows["band"] == own) & (rows["attack_band"] == str(band))]
            # A control or a black-box attack must not stand in for an attack that was masked.
            lost = alike[(alike["images"] == 0) & (alike["family"] == ATTACK)]
            has_worst_case = WORST_CASE in {*alike["attack"]} - {*lost["attack"]}
            if alike["images"].any() and (lost.empty or has_worst_case):
                metrics[f"val/attack_{role}"] = alike["top1"].min()
        return metrics

    def files(self, run: Run) -> dict[str, pd.DataFrame]:
        return {"budgets.csv": run.budgets}


def attack_table(attacked: pd.DataFrame, runs: Sequence[Run] = ()) -> pd.DataFrame:
    columns = condition_columns(attacked) | {
        "images": attacked["images"],
        "not measured": formatted(attacked["not_measured"].replace(0, None), "{:.0f}"),
        "clean %": per_cent(attacked["reference_top1"]),
        "top-1 % [95%]": with_interval(attacked, "top1"),
        "L∞·255": formatted(attacked["linf"] * 255, "{:.2f}"),
        "mean L2": formatted(attacked["l2"].where(attacked["norm"] == "l2"), "{:.3g}"),
        "leak %": per_cent(attacked["leak"], "{:.2f}"),
        "passes": formatted(attacked["passes"], "{:.0f}"),
        "note": attacked["note"],
    }
    return for_reading(attacked, columns, runs)


def _stage_table(stages: pd.DataFrame, runs: Sequence[Run]) -> pd.DataFrame:
    names = {"clean": "wrong when clean", "": "never fooled"}
    columns = condition_columns(stages) | {
        "stage": stages["stage"].replace(names),
        "images": stages["images"],
        "top-1 % after it": per_cent(stages["top1_after"]),
        "passes an image": formatted(stages["mean_passes"], "{:.1f}"),
        "% of all passes": per_cent(stages["share_of_passes"]),
    }
    return for_reading(stages, columns, runs)


def budget_curves(runs: Sequence[Run]) -> Iterator[Figure]:
    """A figure for each norm, since their budgets share no axis."""
    for norm, table in stacked(runs, lambda run: run.budgets).groupby("norm", sort=False):
        table = table.sort_values(["band", "attack_band"], key=_band_places, kind="stable")
        panels = describe(table, "attack", without=["attack_band", "eps"])
        in_grey_levels = norm == "linf"
        x = "budget" if in_grey_levels else f"{norm}_budget"
        budgets = table.pop("budget") * (255 if in_grey_levels else 1)
        table = table.assign(**{x: budgets, "panel": panels})
        table = table.drop_duplicates(["panel", "attack_band", x])
        norm_name = NORMS.get(str(norm))
        allowed = "a pixel by ε" if in_grey_levels else f"an image by ε in {norm_name}"
        caption = (
            f"The share of images still right when an attack in each band may change {allowed}. "
            "Only the marked budgets were measured, and a line stays level until the next one. "
            "A stronger attack could only lower a curve."
        )
        if "fpgd_l" in {*table["attack"]}:
            caption += " For fpgd_l, ε is the mean change and not a bound."
        yield Figure(
            "budget" if in_grey_levels else f"budget-{norm}",
            "Accuracy against ε" if in_grey_levels else f"Accuracy against ε in {norm_name}",
            caption,
            table.drop(columns=["eps", "steps", "family"]),
            charts.lines(
                table[["panel", "attack_band", x, *TOP1]],
                x,
                colour="attack_band",
                facet="panel",
                # Between two measured budgets, only the lower one's accuracy is a bound.
                steps=True,
            ),
        )


def _band_places(names: pd.Series) -> pd.Series:
    return names.map(sorted_bands(names).index)


def attack_matrices(runs: Sequence[Run]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: run.attacked.dropna(subset="top1"))
    if table["band"].nunique() < 2:
        return
    table["panel"] = describe(table, "attack", "placement", without=["band", "attack_band"])
    clean = table.drop_duplicates(["panel", "band"]).assign(attack_band="no attack", note="")
    table = pd.concat([clean.assign(top1=clean["reference_top1"]), table])
    table = table[["panel", "band", "attack_band", "images", "top1", "note"]]
    yield Figure(
        "attack-matrix",
        "Attack band × input band",
        f"Top-1 in per cent. A row is where the attack acts, and a column is what the model is "
        f"shown. {STAR_NOTE}",
        table,
        charts.matrix(table, "band", "attack_band", facet="panel"),
    )


def upper_bound(runs: Sequence[Run]) -> Iterator[Finding]:
    """Said unless the thorough attack has repeated every attack, as an attacker could make it."""
    cheap = [run for run in runs if _has_cheap_attacks(run)]
    unreached = [run for run in runs if _lacks_adaptive_attack(run)]
    if not cheap and not unreached:
        return
    text = (
        "Accuracy under these attacks is an upper bound: a stronger attack may fool more images. "
        "Before you publish it, "
    )
    if unreached:
        text += (
            "measure an attacker who changes the image before the model's filter: evaluate with "
            "attack.method=thorough attack.placement=adaptive attack.bands=full."
        )
        if cheap:
            text += " Repeat any other row that you quote with attack.method=thorough."
    else:
        text += "evaluate again with attack.method=thorough."
    yield Finding(text, "attacks", "upper bound", is_caveat=True)


def _has_cheap_attacks(run: Run) -> bool:
    rows = run.of_family(ATTACK).dropna(subset="top1")
    is_thorough = (rows["attack"] == _THOROUGH).groupby([rows[name] for name in THREAT])
    return not is_thorough.any().all()


def _lacks_adaptive_attack(run: Run) -> bool:
    """Whether a model with a filter of its own was attacked, but never thoroughly through it."""
    if run.info.band == "full" or run.of_family(ATTACK).empty:
        return False
    return run.key(run.info.band, _THOROUGH, attack_band="full", placement="adaptive") is None


def _worst_attack(run: Run) -> Iterator[Finding]:
    rows = run.results[(run.results["family"] == ATTACK) & (run.results["note"] == "")]
    if run.info.band in {*rows["band"]}:
        rows = rows[rows["band"] == run.info.band]
    # fpgd_l goes far past its ε, so it speaks only where no other attack does.
    bounded = rows[rows["attack"].isin([WORST_CASE, *run.info.bounded])]
    rows = bounded if len(bounded) else rows
    fallen = falls(rows)
    if not len(fallen):
        return
    # Seeds may agree on a small fall and vary on a large one, which must not go unnamed.
    budget = fallen[["norm", "eps"]].sort_values(["norm", "eps"]).iloc[0]
    at_budget = rows[(rows[["norm", "eps"]] == budget).all(axis=1)]
    worst = at_budget.sort_values("change", kind="stable").iloc[0]
    is_joined = worst["attack"] == WORST_CASE
    name = "the worst case of its attacks" if is_joined else f"the {worst['attack']} attack"
    place = "all frequencies" if worst["attack_band"] == "full" else worst["attack_band"]
    through = f" through {worst['band']}" if worst["band"] != run.info.band else ""
    yield Finding(
        f"The model breaks under {name} in {place}: at {budget_name(worst['eps'], worst['norm'])} "
        f"its accuracy{through} falls {fall_text(worst)}, on {worst['images']:,} images.",
        "attacks",
        "attack",
    )
    alike = ["band", "attack", "placement", "eps", "norm", "steps", "variant"]
    rivals = rows[(rows[alike] == worst[alike]).all(axis=1)].set_index("attack_band", drop=False)
    own = Band.parse(run.info.band).plain
    inside, outside = str(own), str(~own)
    if not through and {inside, outside} <= {*rivals.index}:
        yield from _inside_and_outside(run, rivals.loc[[inside, outside]], fallen)
    else:
        yield from _weakest_band(run, rivals[rivals["attack_band"] != "full"], len(rows))


def _inside_and_outside(run: Run, rows: pd.DataFrame, fallen: pd.DataFrame) -> Iterator[Finding]:
    inside, outside = keys_of(rows)
    pair = paired(run.correct(inside), run.correct(outside))
    if pair is None:
        return
    names = (", F∈-PGD", ", F∉-PGD") if inside.attack == "fpgd" else ("", "")
    text = (
        f"An attack inside the training band ({inside.attack_band}{names[0]}) leaves "
        f"{pair.first:.1%}, and one outside it ({outside.attack_band}{names[1]}) "
        f"{pair.second:.1%}. "
    )
    if pair.p_value < ALPHA:
        text += f"The one {'inside' if pair.change.value > 0 else 'outside'} does more harm."
    else:
        text += "These images cannot tell which does more harm."
    if outside in keys_of(fallen) and outside.placement == "filter_first":
        leak = rows["leak"].iloc[1]
        text += (
            f" But {leak:.0%} of the outer attack's energy leaks into the training "
            "band. attack.method=strict tells whether unseen frequencies alone fool the model."
            if leak >= 0.005
            else " So frequencies that the model never saw in training can still fool it."
        )
    yield Finding(text, "attacks", "attack bands")


def _weakest_band(run: Run, rows: pd.DataFrame, tried: int) -> Iterator[Finding]:
    if len(rows) < 2:
        return
    weakest, *_, safest = keys_of(rows.sort_values("top1", kind="stable"))
    pair = paired(run.correct(weakest), run.correct(safest))
    # The two extremes were picked from all pairs of attacks.
    if pair and pair.p_value * math.comb(tried, 2) < ALPHA:
        bins = [Band.parse(key.attack_band).bins(*run.info.size) for key in (weakest, safest)]
        yield Finding(
            f"The same attack does more harm in {weakest.attack_band} ({bins[0]:,} bins) than in "
            f"{safest.attack_band} ({bins[1]:,} bins): it leaves {pair.first:.1%} against "
            f"{pair.second:.1%}.",
            "attacks",
            "attack bands",
        )
