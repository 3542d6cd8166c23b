"""Tables as files, and as text for people."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_freq.results.aggregate import budget_curve
from lightning_freq.results.classes import per_class
from lightning_freq.results.keys import (
    ATTACKED,
    CLEAN,
    KNOWN_FAMILIES,
    NORMS,
    budget_text,
    sorted_bands,
)
from lightning_freq.store.files import write_text
from lightning_freq.store.records import Records
from lightning_freq.store.run_folder import RunFolder

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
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


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A leading quote keeps a spreadsheet from running a class or file name as a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_START) else cell

    texts = table.select_dtypes(exclude="number")
    safe = table.assign(**{str(name): texts[name].map(as_text) for name in texts})
    write_text(path, safe.rename(columns=as_text).to_csv(index=False, lineterminator="\n"))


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


def write_results(folder: RunFolder, records: Records, results: pd.DataFrame) -> None:
    write_csv(results, folder.results)
    write_csv(per_class(records), folder.path / "classes.csv")
    if len(curve := budget_curve(records)):
        write_csv(curve, folder.path / "budgets.csv")


def with_interval(table: pd.DataFrame, name: str, sign: str = "") -> list[str]:
    """Fractions as "72.1 [70.6, 73.5]", in per cent."""
    values = 100 * table[[name, f"{name}_low", f"{name}_high"]].to_numpy(dtype=float)
    return [
        "" if math.isnan(value) else f"{value:{sign}.1f} [{low:{sign}.1f}, {high:{sign}.1f}]"
        for value, low, high in values
    ]


def with_ends_apart(table: pd.DataFrame) -> pd.DataFrame:
    """Each column of cells like "72.1 [70.6, 73.5]" as three columns of numbers."""
    columns = {}
    for name, cells in table.items():
        parts = cells.astype(str).str.extract(r"^([-+.\d]+) \[([-+.\d]+), ([-+.\d]+)\]$")
        if parts[0].isna().all():
            columns[name] = cells
            continue
        title = str(name).removesuffix(" [95%]")
        for place, end in enumerate(("", " low", " high")):
            columns[title + end] = parts[place].astype(float)
        if (words := cells.where(parts[0].isna(), "")).any():
            columns[f"{title} note"] = words
    return pd.DataFrame(columns)


def cell_grid(table: pd.DataFrame, cells: Sequence[str], rows: str, columns: str) -> pd.DataFrame:
    """One cell for each row of `table`, laid out by two of its columns in their first order."""
    grid = table.assign(cell=cells).pivot(index=rows, columns=columns, values="cell")
    return grid.loc[table[rows].unique(), table[columns].unique()].fillna("").reset_index()


def top1_by_band(table: pd.DataFrame, columns: str) -> pd.DataFrame:
    grid = cell_grid(table, with_interval(table, "top1"), "band", columns).set_index("band")
    return grid.loc[sorted_bands(grid.index)].reset_index()


def formatted(values: pd.Series, pattern: str) -> list[str]:
    return ["" if pd.isna(value) else pattern.format(value) for value in values]


def per_cent(fractions: pd.Series, pattern: str = "{:.1f}") -> list[str]:
    return formatted(100 * fractions.astype(float), pattern)


def result_tables(results: pd.DataFrame) -> list[pd.DataFrame]:
    tables = [band_table(results), attack_table(results)]
    tables += [family_table(rows) for _, rows in other_families(results)]
    return [table for table in tables if len(table)]


def other_families(results: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    rows = results[~results["family"].isin(KNOWN_FAMILIES)]
    return [(str(family), part) for family, part in rows.groupby("family", sort=False)]


def band_table(results: pd.DataFrame) -> pd.DataFrame:
    clean = results[results["family"] == CLEAN]
    columns = {
        "band": clean["band"],
        "bins %": per_cent(clean["bins_kept"], "{:.3g}"),
        "energy %": per_cent(clean["energy_kept"], "{:.3g}"),
        "images": clean["images"],
        "top-1 % [95%]": with_interval(clean, "top1"),
        "top-5 %": per_cent(clean["top5"]),
        "against the training band": with_interval(clean, "change", "+"),
    }
    return _table(clean, columns)


def attack_table(results: pd.DataFrame) -> pd.DataFrame:
    attacked = results[results["family"].isin(ATTACKED)]
    columns = condition_columns(attacked) | {
        "images": attacked["images"],
        "clean %": per_cent(attacked["reference_top1"]),
        "top-1 % [95%]": with_interval(attacked, "top1"),
        "L∞·255": formatted(attacked["linf"] * 255, "{:.2f}"),
        "mean L2": formatted(attacked["l2"].where(attacked["norm"] == "l2"), "{:.3g}"),
        "leak %": per_cent(attacked["leak"], "{:.2f}"),
        "passes": formatted(attacked["passes"], "{:.0f}"),
        "note": attacked["note"],
    }
    return _table(attacked, columns)


def stage_table(stages: pd.DataFrame) -> pd.DataFrame:
    names = {"clean": "wrong when clean", "": "never fooled"}
    columns = condition_columns(stages) | {
        "stage": stages["stage"].replace(names),
        "images": stages["images"],
        "top-1 % after it": per_cent(stages["top1_after"]),
        "passes an image": formatted(stages["mean_passes"], "{:.1f}"),
        "% of all passes": per_cent(stages["share_of_passes"]),
    }
    return _table(stages, columns)


def family_table(rows: pd.DataFrame) -> pd.DataFrame:
    """The table of any perturbation that has none of its own."""
    columns = {
        "band": rows["band"],
        "perturbation": rows["attack"],
        "its band": rows["attack_band"],
        "strength": formatted(rows["eps"].where(rows["eps"] != 0), "{:.3g}"),
        "variant": rows["variant"],
        "placement": rows["placement"] if rows["placement"].nunique() > 1 else "",
        "images": rows["images"],
        "clean %": per_cent(rows["reference_top1"]),
        "top-1 % [95%]": with_interval(rows, "top1"),
        "change": with_interval(rows, "change", "+"),
    }
    return _table(rows, columns)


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


def _table(rows: pd.DataFrame, columns: dict[str, Any]) -> pd.DataFrame:
    first = {"run": rows["run"]} if "run" in rows else {}
    last = {"seeds": rows["seeds"].fillna(1).astype(int)} if "seeds" in rows else {}
    return without_empty_columns(pd.DataFrame(first | columns | last))
