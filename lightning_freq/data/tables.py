"""Reads label files and class maps, as spreadsheets and people save them."""

import io
import re
from pathlib import Path

import pandas as pd

from lightning_freq.errors import InputError

MAX_TABLE_BYTES = 500_000_000


def read_table(path: Path) -> pd.DataFrame:
    """Every cell as text, without blank rows or columns. The index is the row's number."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} has over {MAX_TABLE_BYTES:,} bytes, the limit for a table.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    first = re.search(r"\S.*", text)
    if first is None or "\0" in text:
        raise InputError(f'{path} is empty, or is not UTF-8 text. Save it as "CSV UTF-8".')
    unquoted = re.sub(r'"[^"]*"', "", first[0].strip())
    separator = next((mark for mark in "\t;," if mark in unquoted), r"\s+")
    blank_lines = text.count("\n", 0, first.start())
    try:
        table = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            header=None,
            dtype=str,
            na_filter=False,
            skiprows=blank_lines,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        reason = str(error).strip().rpartition("error: ")[2]
        raise InputError(
            f"{path} is not one table: {reason}. Remove any title above the header, and put "
            "quotes round names that hold the separator."
        ) from error
    table = table.fillna("").apply(lambda column: column.str.strip())
    table.index += 1 + blank_lines
    filled = table != ""
    table = table.loc[filled.any(axis=1), filled.any(axis=0)]
    if table.shape[1] < 2:
        raise InputError(
            f"{path} has one column: expected two, split by commas, semicolons, tabs or spaces."
        )
    return table
