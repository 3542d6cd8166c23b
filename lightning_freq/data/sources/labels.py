"""Gives images their labels from a label file."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.data.sources.index import EXTENSIONS
from lightning_freq.data.tables import read_table
from lightning_freq.errors import InputError, nearest, quoted

_EXTENSION = rf"(?i)({'|'.join(map(re.escape, EXTENSIONS))})$"
_NO_VALUE = r"(?i)#[A-Z/0]+[!?]|#?N/A|NaN"
_MOSTLY = 0.6
_NAME_COLUMNS = "Name the columns with data.file_column and data.label_column."


class LabelFile:
    def __init__(self, path: Path, file_column: str | None, label_column: str | None) -> None:
        self.path = path
        table = read_table(path)
        header = table.iloc[0].tolist()
        files, labels = self._choose_columns(header, file_column, label_column)
        self._may_have_header = file_column is None and label_column is None
        body = table if self._may_have_header else table.iloc[1:]
        if (
            self._may_have_header
            and _are_files(body.iloc[:, 1])
            and not _are_files(body.iloc[:, 0])
        ):
            files, labels = labels, files
        self._labels = body.iloc[:, labels]
        if header[labels] == "PredictionString":
            # Kaggle's ImageNet gives "wnid x1 y1 x2 y2 …", and an image's boxes share one class.
            self._labels = self._labels.str.replace(r" .*", "", regex=True)
        self._files = body.iloc[:, files].str.replace("\\", "/").str.removeprefix("./")

    def mentions(self, folder: str) -> bool:
        return bool(self._files.str.contains(f"(?:^|/){re.escape(folder)}/").any())

    def match(self, ids: pa.Array, root: Path) -> tuple[np.ndarray, pa.Array]:
        """The positions in `ids` of the listed images, in rising order, and their labels."""
        files, labels = self._files.str.removeprefix(f"{root.absolute()}/"), self._labels
        rows = self._find(files, ids)
        if self._may_have_header and rows[0] < 0 and self._starts_with_header():
            files, labels, rows = files.iloc[1:], labels.iloc[1:], rows[1:]
        if not len(rows):
            raise InputError(f"{self.path} lists no image.")
        unnamed = (files == "").to_numpy()
        self._refuse(files, unnamed, "has no file name")
        hint = f" {_NAME_COLUMNS}" if (rows < 0).all() else ""
        if files.iloc[:1][rows[:1] < 0].str.fullmatch(r"[^\d.]+").any():
            hint += " If that is the header, remove the rows above it."
        self._refuse(files, rows < 0, f"names a file that is not in {root}", hint)
        self._refuse(files, (labels == "").to_numpy(), "has an empty label")
        self._refuse(files, pd.Series(rows).duplicated().to_numpy(), "repeats an earlier file")
        order = np.argsort(rows)
        return rows[order], _text(self._cleaned(labels)).take(order)

    def _cleaned(self, labels: pd.Series) -> pd.Series:
        """Whole numbers in plain digits. A slip in a cell would otherwise become a class."""
        codes, written = labels.factorize()
        self._refuse(labels, written.str.fullmatch(_NO_VALUE)[codes], "has no label, but")
        numbers = pd.to_numeric(written.str.normalize("NFKC"), errors="coerce").to_numpy(float)
        is_number, counts = np.isfinite(numbers), np.bincount(codes)
        if counts[is_number].sum() < _MOSTLY * len(labels):
            return labels
        lone_text = ~is_number & (counts == 1)
        self._refuse(labels, lone_text[codes], "has text where the other labels are numbers")
        plain = [
            f"{number:.0f}" if number.is_integer() and abs(number) < 2**53 else text
            for text, number in zip(written, numbers.tolist(), strict=True)
        ]
        return pd.Series(plain).take(codes)

    def _choose_columns(
        self, header: list[str], file_column: str | None, label_column: str | None
    ) -> tuple[int, int]:
        files = self._position(header, "data.file_column", file_column)
        labels = self._position(header, "data.label_column", label_column)
        if files is not None and labels is not None and files != labels:
            return files, labels
        if len(header) == 2 and (files is None or labels is None):
            return (1, 0) if files == 1 or labels == 0 else (0, 1)
        raise InputError(
            f"{self.path} has {len(header)} columns: {quoted(header, 20)}. {_NAME_COLUMNS} "
            "If that row is a title, remove it."
        )

    def _position(self, header: list[str], key: str, name: str | None) -> int | None:
        if name is None:
            return None
        found = [i for i, title in enumerate(header) if title.casefold() == name.casefold()]
        if len(found) != 1:
            raise InputError(
                f'{key} "{name}": expected exactly one such column in {self.path}, whose first '
                f"row is {quoted(header, 20)}.{'' if found else nearest(name, header)}"
            )
        return found[0]

    def _starts_with_header(self) -> bool:
        """Tell a header from a first row whose image is missing."""
        file, label = self._files.iloc[0], self._labels.iloc[0]
        return not (
            re.search(_EXTENSION + r"|\d{2}", file)
            or re.fullmatch(r"n?[\d.]+", label)
            or (self._labels.iloc[1:] == label).any()
        )

    def _find(self, files: pd.Series, ids: pa.Array) -> np.ndarray:
        """Each file's position in `ids`, or −1. A name may lack its folders or its extension."""
        wanted = pc.utf8_normalize(_text(files), "NFC")
        paths = pc.utf8_normalize(ids, "NFC")
        rows = np.full(len(files), -1)
        for depth in np.unique(pc.count_substring(wanted, "/").to_numpy()):
            tails = pc.replace_substring_regex(paths, rf"^.*/((?:[^/]*/){{{depth}}}[^/]*)$", r"\1")
            for names in (tails, pc.replace_substring_regex(tails, _EXTENSION, "")):
                first, last = (
                    pc.index_in(wanted, value_set=values).fill_null(-1).to_numpy()
                    for values in (names, names[::-1])
                )
                new = (rows < 0) & (first >= 0)
                twice = new & (first != len(names) - 1 - last)
                self._refuse(files, twice, "fits several images", " Give its folder and extension.")
                rows[new] = first[new]
                if (rows[int(self._may_have_header) :] >= 0).all() and (
                    rows[0] >= 0 or self._starts_with_header()
                ):
                    return rows
        return rows

    def _refuse(self, files: pd.Series, faulty: np.ndarray, fault: str, hint: str = "") -> None:
        if faulty.any():
            found = files[faulty]
            raise InputError(f"{self.path}, row {found.index[0]}, {fault}: {quoted(found)}.{hint}")


def _are_files(column: pd.Series) -> bool:
    return bool(re.search(_EXTENSION, column.iloc[-1]))


def _text(column: pd.Series) -> pa.Array:
    return pa.table({"text": column})["text"].combine_chunks().cast(pa.string())
