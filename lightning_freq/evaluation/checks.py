"""What only all the records of an epoch show: false robustness, and a model at chance."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.attacks import BLACK_BOX_METHODS
from lightning_freq.attacks.checks import MASKED, hides_the_figure
from lightning_freq.results.keys import ATTACK, ATTACKED, CLEAN, DISTANCE, THREAT
from lightning_freq.store.records import CONDITION, Records

_ENOUGH_IMAGES = 10
# Budgets at which an attack on every frequency fools some images of any ordinary model.
_TELLING_EPS = {"linf": 8 / 255, "l2": 1.0}
_NEAR_CHANCE = 0.05


def without_false_robustness(records: Records) -> Records:
    """One epoch's records, with no `rank` or `fooled_step` where an attack measured nothing.

    Warnings say where that is, and name the upper bounds that are plainly loose.
    """
    table = records.table
    if "masked" not in table.column_names:
        return records
    is_attacked = pc.is_in(table["family"], pa.array([*ATTACKED, DISTANCE]))
    columns = [*CONDITION, "family", "image", "label", "rank", "fooled_step", "masked"]
    rows = table.select(columns).filter(is_attacked).to_pandas()
    rows.index = np.flatnonzero(is_attacked.to_numpy())
    rows = rows.assign(right=rows["rank"] == 1, masked=rows["masked"].eq(True))
    # Behind a masked gradient, the change that fooled an image is not the smallest.
    rows["right"] |= rows["masked"] & (rows["family"] == DISTANCE)
    # Made without the filter that follows it, a perturbation need not do any harm.
    rows["is_bound"] = (
        (rows["family"] == ATTACK)
        & (rows["placement"] != "filter_last")
        & rows["attack"].isin(records.info.bounded)
    )
    unmeasured, warnings = np.zeros(len(table), bool), []
    for _, group in rows.groupby(CONDITION, sort=False):
        left_out, warning = _unmeasured(group)
        if len(left_out):
            unmeasured[left_out] = True
            warnings.append(warning)
    bounds = rows[rows["is_bound"] & ~unmeasured[rows.index]]
    warnings += [*_against_budget(bounds), *_against_black_box(bounds)]
    for name in ("rank", "fooled_step"):
        kept = pc.if_else(pa.array(unmeasured), None, table[name])
        table = table.set_column(table.column_names.index(name), name, kept)
    return _with_warnings(replace(records, table=table), warnings)


def _unmeasured(rows: pd.DataFrame) -> tuple[pd.Index, str]:
    """Those of one condition's records that say nothing of robustness, and why."""
    first, right = rows.iloc[0], rows[rows["right"]]
    attacked = rows[rows["fooled_step"] != 0]
    if len(right) and hides_the_figure(attacked["masked"].sum(), len(attacked)):
        return rows.index, f"Some attacks are not measured, since they were masked. {MASKED}"
    # At L∞ ε = 0.5 every image can become the same grey one, which has only one class.
    has_no_limit = first["norm"] == "linf" and first["eps"] >= 0.5
    is_unfiltered = first["band"] == first["attack_band"] == "full"
    if first["is_bound"] and has_no_limit and is_unfiltered and right["label"].nunique() > 1:
        return rows.index, (
            f"{_name(first)} is not measured at ε = 0.5: images of several classes withstood it, "
            "though that budget can turn any image grey."
        )
    return right.index[right["masked"]], (
        "An attack was masked on a few images, whose gradient is zero, NaN or misleading. Its "
        "figure is for the other images."
    )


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
                    f"{small:.3g} to {large:.3g}. It is an upper bound on robust accuracy, and "
                    "probably a loose one. Try a larger ε, and attack.method=thorough."
                )
                break


def _against_black_box(rows: pd.DataFrame) -> Iterator[str]:
    """An attack that knows the gradient can do all that one without it can."""
    for _, threat in rows.groupby(THREAT):
        is_blind = threat["attack"].isin(BLACK_BOX_METHODS)
        survives = threat[~is_blind].groupby("image")["right"].all()
        for _, blind in threat[is_blind].groupby("attack"):
            both = survives.align(blind.groupby("image")["right"].all(), join="inner")
            if _clearly_more(*both):
                yield (
                    f"The black-box attack {_name(blind.iloc[0])} fools the model on more images "
                    "than all attacks that follow the gradient, so those are loose upper bounds. "
                    "Read the row worst_case, or use attack.method=thorough."
                )


def _clearly_more(first: pd.Series, second: pd.Series) -> bool:
    """Whether more images are right in the first, by two standard errors of a paired test."""
    only_first, only_second = (first & ~second).sum(), (second & ~first).sum()
    return bool(only_first - only_second > 2 * (only_first + only_second) ** 0.5)


def _name(row: pd.Series) -> str:
    through = "" if row["band"] == "full" else f" on {row['band']} input"
    return f"{row['attack']} in {row['attack_band']}{through}"


def with_chance_warning(records: Records, outputs: int) -> Records:
    """A model that only guesses has most often been loaded wrongly."""
    band = records.info.band
    clean = records.table.filter((pc.field("band") == band) & (pc.field("family") == CLEAN))
    top1 = (clean["rank"].to_numpy() == 1).mean()
    if top1 > 1 / outputs + _NEAR_CHANCE:
        return records
    check = "Check" if band == "full" else f"If {band} should hold the class, check"
    warning = (
        f"The model is at chance on clean images: {top1:.1%} with {outputs:,} outputs. "
        f"{check} its weights, its normalisation, and which output each label means "
        "(data.first_label, data.class_map)."
    )
    return _with_warnings(records, [warning])


def _with_warnings(records: Records, more: Iterable[str]) -> Records:
    warnings = list(dict.fromkeys([*records.info.warnings, *more]))
    return replace(records, info=replace(records.info, warnings=warnings))
