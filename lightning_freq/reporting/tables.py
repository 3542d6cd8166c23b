"""Tables as files, and as text for people."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_freq.reporting.results import budget_curve, per_class, sorted_bands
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


def cell_grid(table: pd.DataFrame, cells: Sequence[str], rows: str, columns: str) -> pd.DataFrame:
    """One cell for each row of `table`, laid out by two of its columns in their first order."""
    grid = table.assign(cell=cells).pivot(index=rows, columns=columns, values="cell")
    return grid.loc[table[rows].unique(), table[columns].unique()].fillna("").reset_index()


def top1_by_band(table: pd.DataFrame, columns: str) -> pd.DataFrame:
    grid = cell_grid(table, with_interval(table, "top1"), "band", columns).set_index("band")
    return grid.loc[sorted_bands(grid.index)].reset_index()


def formatted(values: pd.Series, pattern: str) -> list[str]:
    return ["" if pd.isna(value) else pattern.format(value) for value in values]


def band_table(results: pd.DataFrame) -> pd.DataFrame:
    clean = results[results["attack"] == "none"]
    return pd.DataFrame(
        {
            "band": clean["band"],
            "images": clean["images"],
            "top-1 % [95%]": with_interval(clean, "top1"),
            "top-5 %": formatted(clean["top5"] * 100, "{:.1f}"),
            "against the training band": with_interval(clean, "change", "+"),
        }
    )


def attack_table(results: pd.DataFrame) -> pd.DataFrame:
    attacked = results[~results["attack"].isin(["none", "sinusoid"])]
    table = pd.DataFrame(
        {
            "band": attacked["band"],
            "attack": attacked["attack"],
            "attack band": attacked["attack_band"],
            "placement": attacked["placement"],
            "ε·255": formatted(attacked["eps"] * 255, "{:.3g}"),
            "images": attacked["images"],
            "clean %": formatted(attacked["reference_top1"] * 100, "{:.1f}"),
            "top-1 % [95%]": with_interval(attacked, "top1"),
            "L∞·255": formatted(attacked["linf"] * 255, "{:.2f}"),
            "leak %": formatted(attacked["leak"] * 100, "{:.2f}"),
            "note": attacked["note"],
        }
    )
    return table if attacked["note"].any() else table.drop(columns="note")
