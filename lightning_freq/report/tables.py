"""Tables as files, and as text for people."""

from collections.abc import Sized
from typing import Any

import numpy as np
import pandas as pd

from lightning_freq.results.keys import CLEAN, NORMS, UNCHANGED, budget_text, sorted_bands

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {
        "<": "$<$",
        ">": "$>$",
        "[": "{[}",
        "*": "{*}",
        "−": "$-$",
        "×": r"$\times$",
        "·": r"$\cdot$",
        "†": r"$\dagger$",
    }
    | {"ε": r"$\varepsilon$", "∞": r"$_\infty$", "∈": r"$_\in$", "∉": r"$_\notin$"}
)


def is_numeric(column: pd.Series) -> bool:
    """Whether every cell, as shown, is a number or starts with one."""
    return bool(column.astype(str).str.match(r"[-+]?\d[\d.e+-]*($| [\[(])|$").all())


def to_latex(table: pd.DataFrame) -> str:
    """A tabular for the booktabs package."""
    escaped = table.map(_escaped).rename(columns=_escaped).rename_axis(columns=None)
    alignment = "".join("r" if is_numeric(table[name]) else "l" for name in table)
    return escaped.to_latex(index=False, column_format=alignment)


def _escaped(cell: object) -> str:
    return str(cell).translate(_LATEX)


def with_interval(table: pd.DataFrame, name: str, sign: str = "") -> list[str]:
    """Fractions as "72.1 [70.6, 73.5]", in per cent.

    An interval over two seeds says little, so their own values follow it: "(71.0, 73.2)".
    """
    values = 100 * table[[name, f"{name}_low", f"{name}_high"]].to_numpy(dtype=float)
    by_seed = 100 * table.filter(regex=rf"^{name}_seed\d+$").to_numpy(dtype=float)
    cells = []
    for (value, low, high), row in zip(values, by_seed, strict=True):
        cell = f"{value:{sign}.1f} [{low:{sign}.1f}, {high:{sign}.1f}]"
        if len(seeds := row[~np.isnan(row)]) == 2:
            cell += f" ({seeds[0]:{sign}.1f}, {seeds[1]:{sign}.1f})"
        cells.append("" if np.isnan(value) else cell)
    return cells


def accuracy_grid(
    table: pd.DataFrame, rows: str, columns: str, value: str = "top1"
) -> pd.DataFrame:
    """`top1` or `change` with its interval, laid out by two columns of `table`.

    Rows and columns keep their first order, but rows of bands are sorted. A cell whose `note` says
    that the filter removed the attack gets a star.
    """
    cells = with_interval(table, value, "+" if value == "change" else "")
    notes = table["note"] if "note" in table else [""] * len(table)
    cells = [f"{c}*" if note == UNCHANGED else c for c, note in zip(cells, notes, strict=True)]
    grid = table.assign(cell=cells).pivot(index=rows, columns=columns, values="cell")
    order = sorted_bands(table[rows]) if rows == "band" else table[rows].unique()
    return grid.loc[order, table[columns].unique()].fillna("").reset_index()


def formatted(values: pd.Series, pattern: str) -> list[str]:
    return ["" if pd.isna(value) else pattern.format(value) for value in values]


def per_cent(fractions: pd.Series, pattern: str = "{:.1f}") -> list[str]:
    return formatted(100 * fractions.astype(float), pattern)


def accuracy_columns(rows: pd.DataFrame) -> dict[str, list[str]]:
    """Top-1 and, where the data has only some of the model's classes, top-1 among those."""
    columns = {"top-1 % [95%]": with_interval(rows, "top1")}
    if "top1_subset" in rows:
        columns["subset top-1 % [95%]"] = with_interval(rows, "top1_subset")
    return columns


def paired_cells(
    table: pd.DataFrame, first: str = "first", second: str = "second"
) -> dict[str, Any]:
    """The numbers of a `paired_table` as columns for reading, under the names of its two sides."""
    return {
        "images": table["images"],
        f"{first} %": per_cent(table["first_top1"]),
        f"{second} %": per_cent(table["second_top1"]),
        f"{second} − {first} [95%]": with_interval(table, "change", "+"),
        "p": formatted(table["p_value"], "{:.2g}"),
        "Holm p": formatted(table["p_holm"], "{:.2g}"),
    }


def condition_columns(rows: pd.DataFrame) -> dict[str, Any]:
    """The columns that name each row's condition. Those of a clean row are empty."""
    perturbed = rows["family"] != CLEAN
    several_lengths = (rows.groupby("attack")["steps"].nunique() > 1).any()
    budgets = zip(rows["eps"], rows["norm"], strict=True)
    return {
        "band": rows["band"],
        "attack": rows["attack"],
        "variant": rows["variant"],
        "steps": formatted(rows["steps"].where(perturbed & several_lengths), "{:.0f}"),
        "attack band": rows["attack_band"],
        "placement": rows["placement"].where(perturbed, ""),
        "norm": [NORMS.get(norm, norm) for norm in rows["norm"]],
        "ε": [budget_text(eps, norm) if eps or norm else "" for eps, norm in budgets],
    }


def without_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, (table != "").any()] if len(table) else table


def for_reading(rows: pd.DataFrame, columns: dict[str, Any], runs: Sized = ()) -> pd.DataFrame:
    """The columns that are not empty, with each row's run unless `runs` has one, and its seeds."""
    first = {"run": rows["run"]} if "run" in rows and len(runs) != 1 else {}
    last = {"seeds": rows["seeds"].fillna(1).astype(int)} if "seeds" in rows else {}
    return without_empty_columns(pd.DataFrame(first | columns | last))
