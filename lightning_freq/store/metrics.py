"""metrics.csv: one row for each logged number, in the order of logging."""

import csv
import io
import os
import re
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from lightning_freq.store.files import move_aside, write_text, writing

EVALUATED = "val/images"
"""The metric that marks the end of an epoch's evaluation."""
_HEADER = "epoch,step,metric,value\n"
_ROW = re.compile(r"(?i)\d+,\d+,.+,-?([\d.]+(e[-+]?\d+)?|nan|inf)\n")


class Logged(NamedTuple):
    """The numbers of one moment: `step` optimiser steps into the run, during or after `epoch`."""

    epoch: int
    step: int
    values: Mapping[str, float]

    @property
    def is_training(self) -> bool:
        return EVALUATED not in self.values

    def moments(self) -> list["Logged"]:
        """A step that ends an epoch has two: its training, and the evaluation after it."""
        training = {k: v for k, v in self.values.items() if self.is_training or k[:6] == "train/"}
        after = {name: value for name, value in self.values.items() if name not in training}
        return [self._replace(values=values) for values in (training, after) if values]


class MetricsFile:
    """The run reads a hidden copy, so the user may edit the file itself at any time."""

    def __init__(self, path: Path) -> None:
        self.path, self._copy = path, path.with_name(f".{path.name}")

    def append(self, logged: Logged) -> None:
        text = io.StringIO()
        rows = [(logged.epoch, logged.step, *item) for item in logged.values.items()]
        csv.writer(text, lineterminator="\n").writerows(rows)
        if _bytes_of(self.path) != _bytes_of(self._copy) or not self._copy.exists():
            self.truncate(len(self))
        for path in (self._copy, self.path):
            with writing(path), path.open("ab") as file:
                file.write(text.getvalue().encode())
                file.flush()
                os.fsync(file.fileno())

    def read(self) -> list[Logged]:
        rows = list(csv.reader(self._rows()))
        return [
            moment
            for (epoch, step), group in groupby(rows, lambda row: (int(row[0]), int(row[1])))
            for moment in Logged(epoch, step, {row[2]: float(row[3]) for row in group}).moments()
        ]

    def __len__(self) -> int:
        return len(self._rows())

    def truncate(self, rows: int) -> None:
        """Forget what was logged after a checkpoint, since the run will log it again."""
        text = _HEADER + "".join(self._rows()[:rows])
        # The file is written second and cut first, so even after a kill it is a start of the copy.
        if not (_bytes_of(self._copy) or text.encode()).startswith(_bytes_of(self.path)):
            move_aside(self.path)
        for path in (self.path, self._copy):
            write_text(path, text, checked=True)

    def _rows(self) -> list[str]:
        """Without one that a kill or a concurrent write has cut short."""
        text = (_bytes_of(self._copy) or _bytes_of(self.path)).decode(errors="replace")
        return [line for line in io.StringIO(text, newline=None) if _ROW.fullmatch(line)]


def _bytes_of(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""
