"""What a run shows in a terminal, or in a log when its output is piped."""

import logging
import sys
import time
from collections.abc import Iterable

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from lightning_freq.report.tables import is_numeric

_SECONDS_BETWEEN_LINES = 30

log = logging.getLogger(__name__)


class Progress:
    """A bar in a terminal, and an occasional plain line anywhere else."""

    def __init__(self, title: str, total: int, unit: str, *, done: int = 0, shown: bool) -> None:
        self._title, self._total, self._unit, self._done = title, total, unit, done
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=f" {unit}",
            leave=False,
            dynamic_ncols=True,
            disable=None if shown else True,
        )
        self._logs = shown and self._bar.disable
        self._last_line = time.monotonic()
        self._status = ""

    def advance(self, count: int = 1, status: str | None = None) -> None:
        self._done += count
        if status is not None:
            self._status = status
            self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(count)
        if self._logs and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            counts = f"{self._done:,} of {self._total:,} {self._unit}"
            log.info(f"{self._title}: {', '.join(filter(None, [counts, self._status]))}")

    def close(self) -> None:
        self._bar.close()


def print_table(frame: pd.DataFrame) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in frame:
        table.add_column(Text(str(name)), justify="right" if is_numeric(frame[name]) else "left")
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(str(cell)) for cell in row))
    # Wider than any terminal, since a squeezed table would cut numbers short.
    Console(file=sys.stdout, width=1000).print(table)


def print_findings(sentences: Iterable[object]) -> None:
    """One to a line, unwrapped, so that a setting in one can be copied."""
    for sentence in sentences:
        print(f"- {sentence}")
