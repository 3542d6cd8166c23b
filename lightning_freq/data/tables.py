"""Reads label files and class maps, as spreadsheets and people save them."""

import io
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd

from lightning_freq.data.decode import EXTENSIONS
from lightning_freq.errors import InputError

MAX_TABLE_BYTES = 500_000_000
TOP_ROWS = 20
"""A header is among this many rows."""
_SAMPLED_LINES = 100


def read_table(path: Path) -> pd.DataFrame:
    """Every cell as text, without blank rows or columns. Rows and columns are numbered from 1."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} has over {MAX_TABLE_BYTES:,} bytes, the limit for a table.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    found = islice(re.finditer(r"\S.*", text), _SAMPLED_LINES)
    lines = [re.sub(r'"[^"]*"', "x", line[0]) for line in found]
    if not lines:
        raise InputError(f"{path} is empty.")
    # The first line may be a title, so the separator is the one that most lines have.
    counts = {mark: sum(mark in line for line in lines) for mark in "\t;,"}
    separator = max(counts, key=counts.__getitem__)
    if 2 * counts[separator] < len(lines):
        separator = r"\s+"
    width = 1 + max(len(re.findall(separator, line)) for line in text.split("\n", 99)[:-1] + lines)
    try:
        table = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            names=range(1, width + 1),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        reason = str(error).strip().rpartition("error: ")[2]
        raise InputError(
            f"{path} is not one table: {reason}. Put quotes round names that hold the separator."
        ) from error
    table = table.fillna("").apply(lambda column: column.str.strip())
    table.index += 1
    filled = table != ""
    table = table.loc[filled.any(axis=1), filled.any(axis=0)]
    if table.shape[1] < 2:
        raise InputError(
            f"{path} has one column: expected two, split by commas, semicolons, tabs or spaces."
        )
    return table


def column_titles(table: pd.DataFrame, known: Collection[str]) -> tuple[int, dict[int, str]]:
    """The number of the header row, and its cells by column. Without a header, 0 and nothing.

    The header is the first of the top rows to have the most `known` titles. A row with a number or
    a file's extension is data, even if its class happens to be called "target" or "file".
    """
    best, most = 0, 0
    for number, row in table.head(TOP_ROWS).iterrows():
        cells = [cell for cell in row if cell]
        count = len(titled(row.to_dict(), known))
        has_number = any(re.fullmatch(r"n?[\d.]+", cell) for cell in cells)
        has_file = any(cell.lower().endswith(EXTENSIONS) for cell in cells)
        if count > most and len(cells) > 1 and not has_file and (count > 1 or not has_number):
            best, most = number, count
    return best, table.loc[best].to_dict() if best else {}


def titled(titles: Mapping[int, str], wanted: Collection[str]) -> list[int]:
    """The columns with one of the `wanted` titles, whatever their case and punctuation."""
    keys = set(map(_key, wanted))
    return [column for column, title in titles.items() if _key(title) in keys]


def plain_number(cell: str) -> str:
    """A whole number such as "3.0e+00" in plain digits. Any other text stays as it is."""
    with suppress(ValueError):
        number = float(cell.replace("_", " "))
        if number.is_integer() and abs(number) < 2**53:
            return str(int(number))
    return cell


def _key(title: str) -> str:
    return re.sub(r"[\W_]", "", title).casefold()
