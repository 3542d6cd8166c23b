"""Tables as CSV files that are safe to open in a spreadsheet."""

from pathlib import Path
from typing import Any

import pandas as pd

from lightning_freq.store.files import write_text

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A leading quote keeps a spreadsheet from running a class or file name as a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_START) else cell

    texts = table.select_dtypes(exclude="number")
    safe = table.assign(**{str(name): texts[name].map(as_text) for name in texts})
    write_text(path, safe.rename(columns=as_text).to_csv(index=False, lineterminator="\n"))
