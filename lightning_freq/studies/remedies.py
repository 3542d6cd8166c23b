"""Training ideas beside a baseline: what each gains on clean, corrupted and attacked images."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure
from lightning_freq.report.sections.corruptions import gain_figure
from lightning_freq.report.tables import paired_cells, with_interval, without_empty_columns
from lightning_freq.results.aggregate import clean_key
from lightning_freq.results.corruptions import image_accuracy
from lightning_freq.results.keys import budget_name, keys_of
from lightning_freq.results.run import Pair, Run, paired_table
from lightning_freq.results.statistics import ALPHA

_BASELINE = "baseline"
_THROUGH = "through "
_NO_CORRUPTIONS = (
    'Corruptions were left out. To measure them, run pip install ".[corruptions]" in the '
    "lightning_freq checkout and repeat the study's command, or add study.corruptions=FOLDER for "
    "a stored set such as CIFAR-10-C."
)


def draw(groups: Mapping[str, Sequence[Run]]) -> Iterator[Figure]:
    tested, corrupted = (
        {run.name: run for run in groups.get(group, ())} for group in ("test", "corrupted")
    )
    ideas = [run for name, run in tested.items() if name != _BASELINE]
    if _BASELINE not in tested or not ideas:
        text = "There is nothing to compare until the baseline and one idea have been tested."
        yield Figure("gains", "No comparison yet", text, finding=text)
        return
    outcomes = {name: _outcomes(run, corrupted.get(name)) for name, run in tested.items()}

    def pairs(idea: Run) -> Iterator[Pair]:
        for measure, after in outcomes[idea.name].items():
            if (before := outcomes[_BASELINE].get(measure)) is not None:
                seeds = min(before.shape[1], after.shape[1])
                yield {"measure": measure, "seeds": seeds}, before, after

    table = paired_table(ideas, pairs, pool_seeds=True)
    table["effect"] = _effects(table)
    measures = list(dict.fromkeys(measure for own in outcomes.values() for measure in own))
    for place, idea in enumerate(ideas, 1):
        yield _summary(place, idea.name, table[table["run"] == idea.name], measures)
    yield _chart(table)
    if not corrupted:
        yield Figure("corruptions", "Corruptions", _NO_CORRUPTIONS, finding=_NO_CORRUPTIONS)
    elif _BASELINE in corrupted:
        baseline = corrupted.pop(_BASELINE)
        if gain := gain_figure([baseline, *corrupted.values()]):
            yield gain


def _outcomes(run: Run, corrupted: Run | None) -> dict[str, pd.DataFrame]:
    """Images × seeds for each measure, under a name that completes "It helped …"."""
    own = run.info.band
    found = {"on clean images": run.correct(clean_key(own))}
    if corrupted is not None:
        found["on corrupted images"] = image_accuracy(corrupted)
    for key in keys_of(run.strongest):
        if key.band == own:
            attack = f"under attack in {key.attack_band} at {budget_name(key.eps, key.norm)}"
            if key.placement != "adaptive":
                attack += f", {key.placement}"
            found[attack] = run.correct(key)
    for band in run.clean["band"]:
        if band != own:
            found[_THROUGH + band] = run.correct(clean_key(band))
    return found


def _effects(table: pd.DataFrame) -> np.ndarray:
    """One seed shows that two models differ, and not that the idea made them differ."""
    is_clear = (table["p_holm"] < ALPHA) & (table["seeds"] > 1)
    return np.where(is_clear, np.where(table["change"] > 0, "helped", "hurt"), "unclear")


def _chart(table: pd.DataFrame) -> Figure:
    shown = table[["run", "measure", "images", "change", "change_low", "change_high"]]
    return Figure(
        "gains",
        "Each idea minus the baseline",
        "Top-1 in points, paired on the same images. Bars are 95% intervals, each for its own "
        "comparison, so one that just clears zero may be chance.",
        shown,
        charts.dots(shown, "measure", "change", colour="run"),
        numbers=table,
        finding=(
            f'"Helped" and "hurt" allow for all {len(table)} comparisons with the baseline: the '
            f"chance that luck alone gives any of them is at most {ALPHA:.0%}. An unclear "
            "difference may still be as large as its interval."
        ),
    )


def _summary(place: int, name: str, rows: pd.DataFrame, measures: Sequence[str]) -> Figure:
    columns = {"measure": rows["measure"], "effect": rows["effect"]}
    columns |= paired_cells(rows, _BASELINE, "idea") | {"seeds": rows["seeds"]}
    sentences = [*_effects_in_words(name, rows)]
    if missing := [measure for measure in measures if measure not in set(rows["measure"])]:
        sentences.append(f"It has no comparison {_listed(missing)}.")
    attacked = rows[rows["measure"].str.startswith("under attack")]
    if len(attacked) and not attacked[["first_top1", "second_top1"]].any(axis=None):
        sentences.append("The attack fools both on every image, so try a smaller attack.eps.")
    return Figure(
        f"summary-{place}",
        f"{name} against the baseline",
        "Top-1, and its difference in points, as means over the seeds. Intervals cover images and "
        "seeds, whose variance is pooled over all the study's trainings. Holm's p allows for all "
        f"the study's comparisons, and an effect is named where it is under {ALPHA:.2f}. Corrupted "
        "accuracy is the mean over corruptions and severities.",
        without_empty_columns(pd.DataFrame(columns)),
        numbers=rows,
        finding=" ".join(sentences),
    )


def _effects_in_words(name: str, rows: pd.DataFrame) -> Iterator[str]:
    changes = pd.Series(with_interval(rows, "change", "+"), rows.index)
    cited = rows["measure"] + " (" + changes + " points)"
    is_band = rows["measure"].str.startswith(_THROUGH)
    if rows["seeds"].max() == 1:
        yield f'One seed cannot show whether "{name}" helped, since trainings differ by luck too.'
        yield f"Its model differs from the baseline's {_listed(cited[~is_band])}."
        yield "Add study.seeds=0,1,2."
        return
    is_unclear = rows["effect"] == "unclear"
    effects = []
    for effect in ("helped", "hurt"):
        if len(measures := rows.loc[rows["effect"] == effect, "measure"]):
            effects.append(f"{effect} {_listed(_with_bands_joined(measures))}")
    # One sentence, since only the first one opens the page.
    yield f'"{name}" {", but ".join(effects) or "neither clearly helped nor clearly hurt"}.'
    if effects:
        yield f"It differs from the baseline {_listed(cited[~is_unclear])}."
    if is_unclear.any():
        unclear = cited.where(~is_band, rows["measure"])[is_unclear]
        yield f"The difference is unclear {_listed(_with_bands_joined(unclear))}."


def _with_bands_joined(measures: pd.Series) -> list[str]:
    """With "through lp4 and lp9" in the place of "through lp4" and "through lp9"."""
    is_band = measures.str.startswith(_THROUGH)
    if not is_band.any():
        return list(measures)
    return [*measures[~is_band], _THROUGH + _listed(measures[is_band].str.removeprefix(_THROUGH))]


def _listed(texts: Sequence[str] | pd.Series) -> str:
    *others, last = texts
    return f"{', '.join(others)} and {last}" if others else last
