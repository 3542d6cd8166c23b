"""Conditions as tables see them: their families, their order, and their names for people."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from lightning_freq.errors import InputError
from lightning_freq.spectral import Band

CLEAN, ATTACK, CONTROL, DISTANCE = "clean", "attack", "control", "distance"
ATTACKED = [ATTACK, CONTROL]
WORST_CASE = "worst_case"
UNCHANGED = "unchanged by construction"
BLACK_BOX = ["zoo", "square"]
"""The attacks that use no gradient."""
THREAT = ["band", "attack_band", "placement", "eps", "norm"]
"""Attacks that agree in these were allowed the same, so their worst case means something."""
NORMS = {"linf": "L∞", "l2": "L2"}


class Key(NamedTuple):
    """The columns of `store.records.CONDITION`, and the family."""

    band: str
    attack: str
    attack_band: str
    placement: str
    eps: float
    steps: int
    norm: str
    variant: str
    family: str

    def order(self) -> tuple[Any, ...]:
        family = {CLEAN: (0, ""), ATTACK: (1, ""), CONTROL: (1, "")}.get(self.family)
        bands = band_order(self.band), band_order(self.attack_band)
        rest = self.norm, self.eps, self.attack, self.steps, _variant_order(self.variant)
        return family or (2, self.family), self.placement, *bands, *rest


KEY = list(Key._fields)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?")


def keys_of(table: pd.DataFrame) -> list[Key]:
    return [Key(*row) for row in table[KEY].itertuples(index=False)]


def band_order(name: str) -> tuple[Any, ...]:
    """Bands in their own order, and then whatever else a perturbation names."""
    try:
        return 0, Band.parse(name).sort_key
    except InputError:
        return 1, name


def _variant_order(variant: str) -> list[tuple[float, str]]:
    """A perturbation's settings, with numbers by their value: 2 before 16."""
    parts = variant.split(":")
    return [(float(part) if _NUMBER.fullmatch(part) else math.inf, part) for part in parts]


def sorted_bands(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=band_order)


def budget_text(eps: float, norm: str) -> str:
    """An L∞ budget is quoted in grey levels, and any other on the pixel scale of [0, 1]."""
    return f"{255 * eps:.3g}/255" if norm == "linf" else f"{eps:.3g}"


def budget_name(eps: float, norm: str) -> str:
    return f"{NORMS.get(norm, norm)} ε = {budget_text(eps, norm)}"


def describe(table: pd.DataFrame, *always: str, without: Iterable[str] = ()) -> list[str]:
    """A name for each row's condition, from the parts that vary and those named in `always`."""
    perturbed = table[table["family"] != CLEAN]
    varies = {
        "band": table["band"].nunique() > 1,
        "eps": len(perturbed[["eps", "norm"]].drop_duplicates()) > 1,
        # Methods differ in their steps anyway, and their names tell them apart.
        "steps": (perturbed.groupby("attack")["steps"].nunique() > 1).any(),
        "run": "run" in table and table["run"].nunique() > 1,
    } | {
        name: perturbed[name].nunique() > 1
        for name in ("attack", "attack_band", "placement", "variant")
    }
    shown = ({name for name in varies if varies[name]} | set(always)) - set(without)
    return [_name(row, shown) for row in table.to_dict("records")]


def _name(row: Mapping[Any, Any], shown: set[str]) -> str:
    parts = {"run": row.get("run"), "attack": "clean", "band": f"on {row['band']}"}
    if row["family"] != CLEAN:
        strength = budget_name(row["eps"], row["norm"]) if row["norm"] else f"{row['eps']:.3g}"
        parts = {
            "run": row.get("run"),
            "attack": row["attack"],
            "attack_band": row["attack_band"] and f"in {row['attack_band']}",
            "band": parts["band"],
            "placement": row["placement"],
            "eps": strength if row["eps"] or row["norm"] else "",
            "steps": row["steps"] and f"{row['steps']} steps",
            "variant": row["variant"],
        }
    texts = [text for name, text in parts.items() if text and name in shown]
    return ", ".join(texts).replace(", in ", " in ")
