"""Signs in the records that a figure misleads: false robustness, or a model at chance."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import pandas as pd
import pyarrow.compute as pc

from lightning_freq.attacks import BLACK_BOX_METHODS
from lightning_freq.store.records import CONDITION, Records

_THREAT = ["band", "attack_band", "placement", "eps", "norm"]
_ENOUGH_IMAGES = 10
# Budgets at which an attack on every frequency fools some images of any ordinary model.
_TELLING_EPS = {"linf": 8 / 255, "l2": 1.0}
_ADVICE = "Its gradients may be masked, or the attack too weak. Use attack.method=thorough."


def with_attack_warnings(records: Records) -> Records:
    """One epoch's records, with a warning for each sign that they overstate robustness."""
    attacked = records.table.filter(
        (pc.field("family") == "attack")
        # Made without the filter that follows it, a perturbation need not do any harm.
        & (pc.field("placement") != "filter_last")
    )
    rows = attacked.select([*CONDITION, "image", "label", "rank", "fooled_step"]).to_pandas()
    rows = rows[rows["attack"].isin(records.info.bounded)].assign(right=rows["rank"] == 1)
    found = [*_against_budget(rows), *_at_any_cost(rows), *_against_black_box(rows)]
    warnings = list(dict.fromkeys([*records.info.warnings, *found]))
    return replace(records, info=replace(records.info, warnings=warnings))


def _against_budget(rows: pd.DataFrame) -> Iterator[str]:
    """Whatever an attack may do within a budget, it may do within a larger one."""
    for _, series in rows.groupby([name for name in CONDITION if name != "eps"]):
        first = series.iloc[0]
        right = series.pivot(index="image", columns="eps", values="right").dropna().astype(bool)
        fooled = (series["fooled_step"] > 0).groupby(series["eps"]).sum()
        for small, large in pairwise(right.columns):
            is_level = _ENOUGH_IMAGES <= right[small].sum() <= right[large].sum()
            should_fall = (
                first["attack_band"] == "full"
                and large >= 1.99 * small
                and (fooled[small] >= _ENOUGH_IMAGES or large >= _TELLING_EPS[first["norm"]])
            )
            if _clearly_more(right[large], right[small]) or (is_level and should_fall):
                yield (
                    f"The model's accuracy under {_name(first)} does not fall as ε grows from "
                    f"{small:.3g} to {large:.3g}. Unless every image that is left lies far from "
                    "the model's boundary, robust accuracy is overstated. Try a larger ε, and "
                    "attack.method=thorough."
                )
                break


def _at_any_cost(rows: pd.DataFrame) -> Iterator[str]:
    """At L∞ ε = 0.5 every image can become the same grey one, which has only one class."""
    unbounded = rows.query("norm == 'linf' and eps >= 0.5 and band == attack_band == 'full'")
    for _, group in unbounded.groupby(CONDITION):
        if group.loc[group["right"], "label"].nunique() > 1:
            yield (
                f"The model withstands {_name(group.iloc[0])} at ε = 0.5, which is enough to turn "
                f"any image grey. {_ADVICE}"
            )


def _against_black_box(rows: pd.DataFrame) -> Iterator[str]:
    """An attack that knows the gradient can do all that one without it can."""
    for _, threat in rows.groupby(_THREAT):
        is_blind = threat["attack"].isin(BLACK_BOX_METHODS)
        survives = threat[~is_blind].groupby("image")["right"].all()
        for _, blind in threat[is_blind].groupby("attack"):
            both = survives.align(blind.groupby("image")["right"].all(), join="inner")
            if _clearly_more(*both):
                yield (
                    f"The black-box attack {_name(blind.iloc[0])} fools the model on more images "
                    f"than all attacks that follow the gradient. {_ADVICE}"
                )


def _clearly_more(first: pd.Series, second: pd.Series) -> bool:
    """Whether more images are right in the first, by two standard errors of a paired test."""
    only_first, only_second = (first & ~second).sum(), (second & ~first).sum()
    return bool(only_first - only_second > 2 * (only_first + only_second) ** 0.5)


def _name(row: pd.Series) -> str:
    through = "" if row["band"] == "full" else f" on {row['band']} input"
    return f"{row['attack']} in {row['attack_band']}{through}"


_MARGIN = 0.05


def with_chance_warning(records: Records, outputs: int) -> Records:
    """A model that only guesses has most often been loaded wrongly."""
    band = records.info.band
    clean = records.table.filter((pc.field("band") == band) & (pc.field("family") == "clean"))
    top1 = (clean["rank"].to_numpy() == 1).mean()
    if top1 > 1 / outputs + _MARGIN:
        return records
    check = "Check" if band == "full" else f"If {band} should hold the class, check"
    doubt = (
        f"The model is at chance on clean images: {top1:.1%} with {outputs:,} outputs. "
        f"{check} its weights, its normalisation, and which output each label means."
    )
    warnings = list(dict.fromkeys([*records.info.warnings, doubt]))
    return replace(records, info=replace(records.info, warnings=warnings))
