"""What a run's records show, in plain sentences. Each rests on a paired test.

The tests behind one sentence are a family, corrected so that the sentence appears by chance at
most one time in twenty.
"""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from lightning_freq.report.page import Finding
from lightning_freq.results.aggregate import clean_key
from lightning_freq.results.keys import (
    ATTACK,
    CLEAN,
    WORST_CASE,
    budget_name,
    describe,
    keys_of,
)
from lightning_freq.results.result import Result
from lightning_freq.results.statistics import LEVEL, Paired, holm, paired
from lightning_freq.spectral import Band

ALPHA = 1 - LEVEL
_MAY_LOSE = 0.1
"""A band is enough if it keeps all but this share of the model's lead over guessing."""


def findings(run: Result) -> list[Finding]:
    lead = _lead_over_guessing(run)
    if lead is None:
        return []
    seen = f"{lead.second:.1%} of {lead.images:,} images"
    seen += f" through its training band, {run.info.band}" * (run.info.band != "full")
    if lead.p_value >= ALPHA or lead.change.value <= 0:
        text = (
            f"The model is right on {seen}, which is not clearly better than always naming the "
            f"commonest class ({lead.first:.1%}). Until it is, bands and attacks say little."
        )
        return [Finding(text, "bands", "accuracy")]
    text = (
        f"The model is right on {seen}. Always naming the commonest class gives {lead.first:.1%}."
    )
    return [
        Finding(text, "bands", "accuracy"),
        *_needed_bands(run),
        *_sufficient_band(run, lead),
        *_attack_findings(run),
    ]


def collapse_findings(run: Result, classes: pd.DataFrame) -> Iterator[Finding]:
    """Backed by a test on the other classes' images: is the class named more often than usual?"""
    clean = classes[classes["family"] == CLEAN]
    flagged = clean[clean["collapsed"] & (clean["band"] != run.info.band)]
    if not len(flagged):
        return
    worst = flagged.sort_values("false_positive_rate").iloc[-1]
    usual, filtered = (
        run.select(["label", "prediction"], family=CLEAN, band=band)
        for band in (run.info.band, worst["band"])
    )
    others = usual[usual["label"] != worst["label"]]
    pair = paired(*(part["prediction"] == worst["label"] for part in (others, filtered)))
    if pair and pair.change.value > 0 and pair.p_value * len(clean) < ALPHA:
        more = flagged["band"].nunique() - 1
        yield Finding(
            f'Through {worst["band"]} the model names class "{worst["class"]}" for '
            f"{pair.second:.0%} of the other classes' images, against {pair.first:.0%} on its "
            "training band. That class's accuracy there is a collapse, and no sign that the band "
            "holds it."
            + f" Classes also collapse in {more} other band{'s' * (more > 1)}."
            * bool(more),
            "classes",
            "collapse",
        )


def _lead_over_guessing(run: Result) -> Paired | None:
    correct = run.correct(clean_key(run.info.band))
    labels = run.labels.reindex(correct.index)
    return paired(labels == labels.mode()[0], correct) if len(labels) else None


def _falls(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows whose accuracy is below their reference's, beyond chance."""
    rows = rows.dropna(subset="p_value")
    return rows[(holm(rows["p_value"]) < ALPHA) & (rows["change"] < 0)]


def _fall(row: Any) -> str:
    return f"from {row['reference_top1']:.1%} to {row['reference_top1'] + row['change']:.1%}"


def _needed_bands(run: Result) -> Iterator[Finding]:
    others = run.clean[run.clean["band"] != run.info.band]
    # Of the bands whose loss hurts, the one that takes least away says most.
    falls = _falls(others).sort_values("bins_kept", ascending=False, kind="stable")
    needs = {}
    for row in falls.to_dict("records") if run.info.band == "full" else ():
        band = Band.parse(row["band"])
        missing = {
            "low-pass": f"from radius {band.radius:g} up",
            "high-pass": f"below radius {band.radius:g}",
            "band-stop": f"from radius {band.low:g} to {band.high:g}",
        }.get(band.series or "")
        if missing and band.series not in needs:
            needs[band.series] = f"those {missing} ({band}) it falls {_fall(row)}"
    if needs:
        text = "; without ".join(needs.values())
        text = f"The model needs these frequencies, counted in cycles per image: without {text}."
        yield Finding(text, "bands", "needs")
    elif len(falls):
        worst = others.sort_values("change").iloc[0]
        yield Finding(
            f"It does worse through {len(falls)} of the {len(others)} other bands than through "
            f"{run.info.band}. The largest fall is through {worst['band']}, {_fall(worst)}.",
            "bands",
            "needs",
        )


def _sufficient_band(run: Result, lead: Paired) -> Iterator[Finding]:
    """A test of non-inferiority: few images must not make every band look as good as all."""
    own = run.clean[run.clean["band"] == run.info.band]["bins_kept"].item()
    narrower = run.clean[run.clean["bins_kept"] < own].sort_values("bins_kept", kind="stable")
    # A smooth mask weakens the other frequencies without removing them.
    narrower = narrower.loc[[Band.parse(name).is_projection for name in narrower["band"]]]
    reference = run.correct(clean_key(run.info.band))
    for key, share in zip(keys_of(narrower), narrower["bins_kept"], strict=True):
        pair = paired(reference, run.correct(key), level=1 - ALPHA / len(narrower))
        if pair and pair.change.low > -_MAY_LOSE * lead.change.value:
            yield Finding(
                f"{key.band} alone is nearly enough: from {100 * share:.3g}% of the frequency bins "
                f"the model gets {pair.second:.1%}, against {pair.first:.1%}.",
                "bands",
                "enough",
            )
            return


def _attack_findings(run: Result) -> Iterator[Finding]:
    rows = run.results[(run.results["family"] == ATTACK) & (run.results["note"] == "")]
    if run.info.band in {*rows["band"]}:
        rows = rows[rows["band"] == run.info.band]
    # fpgd_l goes far past its ε, so it speaks only where no other attack does.
    bounded = rows[rows["attack"].isin([WORST_CASE, *run.info.bounded])]
    rows = bounded if len(bounded) else rows
    falls = _falls(rows)
    if not len(falls):
        return
    # Seeds may agree on a small fall and vary on a large one, which must not go unnamed.
    budget = falls[["norm", "eps"]].sort_values(["norm", "eps"]).iloc[0]
    at_budget = rows[(rows[["norm", "eps"]] == budget).all(axis=1)]
    worst = at_budget.sort_values("change", kind="stable").iloc[0]
    is_joined = worst["attack"] == WORST_CASE
    name = "the worst case of its attacks" if is_joined else f"the {worst['attack']} attack"
    place = "all frequencies" if worst["attack_band"] == "full" else worst["attack_band"]
    through = f" through {worst['band']}" * (worst["band"] != run.info.band)
    yield Finding(
        f"The model breaks under {name} in {place}: at {budget_name(worst['eps'], worst['norm'])} "
        f"its accuracy{through} falls {_fall(worst)}, on {worst['images']:,} images.",
        "attacks",
        "attack",
    )
    alike = ["band", "attack", "placement", "eps", "norm", "steps", "variant"]
    rivals = rows[(rows[alike] == worst[alike]).all(axis=1)].set_index("attack_band", drop=False)
    inside, outside = run.info.band, str(~Band.parse(run.info.band))
    if not through and {inside, outside} <= {*rivals.index}:
        yield from _inside_and_outside(run, rivals.loc[[inside, outside]], falls)
    else:
        yield from _weakest_band(run, rivals[rivals["attack_band"] != "full"], len(rows))


def _inside_and_outside(run: Result, rows: pd.DataFrame, falls: pd.DataFrame) -> Iterator[Finding]:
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
    if outside in keys_of(falls) and outside.placement == "filter_first":
        leak = rows["leak"].iloc[1]
        text += (
            f" But {leak:.0%} of the outer attack's energy leaks into the training "
            "band. attack.method=strict tells whether unseen frequencies alone fool the model."
            if leak >= 0.005
            else " So frequencies that the model never saw in training can still fool it."
        )
    yield Finding(text, "attacks", "attack bands")


def _weakest_band(run: Result, rows: pd.DataFrame, tried: int) -> Iterator[Finding]:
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


def comparison_findings(table: pd.DataFrame, *, one_seed: bool) -> Iterator[Finding]:
    """From the table of `comparison.compare`."""
    doubt = " With one seed, a gap may be the luck of one training." * one_seed
    attacked = table[(table["family"] == ATTACK) & (table["note"] == "")]
    for topic, rows in (
        ("On clean images", table[table["on_own_bands"]]),
        ("Under attack", attacked),
    ):
        if not len(rows):
            continue
        reference, differ = rows["reference"].iloc[0], rows[rows["p_holm"] < ALPHA]
        if not len(differ):
            text = f"{topic}, no run can be told from {reference}. That does not make them equal."
            yield Finding(text, "comparison", topic)
            continue
        is_attack = rows is attacked
        names = describe(differ, "attack", "attack_band", "eps", without=["run"])
        differ = differ.assign(condition=[f" ({name})" * is_attack for name in names])
        parts = []
        for word, side in (("above", differ["change"] > 0), ("below", differ["change"] < 0)):
            if side.any():
                far = differ.loc[differ.loc[side, "change"].abs().idxmax()]
                count = differ.loc[side, "run"].nunique()
                who = f"{count} runs are" if count > 1 else f"{far['run']} is"
                furthest = f", and {far['run']} most" * (count > 1)
                parts.append(
                    f"{who} {word} {reference}{furthest}{far['condition']}, at "
                    f"{far['second_top1']:.1%} against {far['first_top1']:.1%}"
                )
        yield Finding(f"{topic}, {'; '.join(parts)}.{doubt}", "comparison", topic)
        doubt = ""
