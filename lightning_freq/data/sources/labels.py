"""Gives images their labels from a label file."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.data.config import DataConfig
from lightning_freq.data.decode import EXTENSIONS
from lightning_freq.data.sources.splits import role_of
from lightning_freq.data.tables import TOP_ROWS, column_titles, plain_number, read_table, titled
from lightning_freq.errors import InputError, ask, nearest, quoted

_EXTENSION = rf"(?i)(?:{'|'.join(map(re.escape, EXTENSIONS))})$"
_NO_VALUE = r"(?i)#[A-Z/0]+[!?]|#?N/A|NaN"
_MOSTLY = 0.6
_SAMPLED_ROWS = 200
_FILE_TITLES = ("file", "filename", "filepath", "path", "image", "imageid", "imagename", "id")
# Kaggle's ImageNet gives "wnid x1 y1 x2 y2 …" there, and an image's boxes share one class.
_BOXES = "PredictionString"
_LABEL_TITLES = ("label", "labels", "class", "classname", "category", "target", _BOXES)
_NAME_COLUMNS = "Name the columns with data.file_column and data.label_column."


class LabelFile:
    """A table with a column of files and one of labels, under any title and header."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path = path
        self._table = read_table(path)
        given = [str(name) for name in (config.file_column, config.label_column) if name]
        known = [name for name in given if not name.isdigit()] or _FILE_TITLES + _LABEL_TITLES
        self._header, self._titles = column_titles(self._table, known)
        self._file_column = self._given_column("data.file_column", config.file_column)
        self._label_column = self._given_column("data.label_column", config.label_column)
        if self._file_column is not None and self._file_column == self._label_column:
            raise InputError("data.file_column and data.label_column name the same column.")

    def mentions(self, folder: str) -> bool:
        pattern = rf"(?:^|[/\\]){re.escape(folder)}[/\\]"
        return any(cells.str.contains(pattern).any() for _, cells in self._table.items())

    def match(self, ids: pa.Array, root: Path, *, has_splits: bool) -> tuple[np.ndarray, pa.Array]:
        """The positions in `ids` of the listed images, in rising order, and their labels."""
        file_column = self._file_column or self._find_file_column(ids)
        files = self._table[file_column].str.replace("\\", "/").str.removeprefix("./")
        files = files.str.removeprefix(f"{root.absolute()}/")
        rows = self._find(files, ids)
        if (rows < 0).all():
            raise InputError(
                f"{self.path} lists no image of {root}: its column {file_column} has "
                f"{quoted(files, 3)}. {_NAME_COLUMNS}"
            )
        start = self._first_image_row(files, rows)
        body, files, rows = self._table.iloc[start:], files.iloc[start:], rows[start:]
        titles = self._titles or (self._table.iloc[start - 1].to_dict() if start else {})
        self._refuse(files, (files == "").to_numpy(), "has no file name")
        self._refuse(files, rows < 0, f"names a file that is not in {root}")
        label_column = self._label_column or self._find_label_column(body, titles, file_column)
        if not has_splits and self._label_column is None:
            self._refuse_a_split_column(body, file_column, label_column)
        labels = body[label_column]
        if titles.get(label_column) == _BOXES:
            labels = labels.str.replace(r" .*", "", regex=True)
        self._refuse(files, (labels == "").to_numpy(), "has an empty label")
        self._refuse(files, pd.Series(rows).duplicated().to_numpy(), "repeats an earlier file")
        order = np.argsort(rows)
        return rows[order], _text(self._cleaned(labels)).take(order)

    def _given_column(self, key: str, name: str | None) -> int | None:
        if name is None:
            return None
        found = titled(self._titles, [str(name)])
        if not found and str(name).isdigit() and int(name) in self._table:
            return int(name)
        if len(found) != 1:
            header = list(self._titles.values()) or self._table.iloc[0].tolist()
            raise InputError(
                f'{key} "{name}": expected the title of one column of {self.path}, or its number '
                f"from 1. The table starts with {quoted(header, 20)}.{nearest(str(name), header)}"
            )
        return found[0]

    def _find_file_column(self, ids: pa.Array) -> int:
        """The column of file names or, without extensions, the one that names the most images."""
        sample = self._table.tail(_SAMPLED_ROWS)
        columns = [column for column in sample if column != self._label_column]
        columns = [one for one in columns if sample[one].str.contains(_EXTENSION).any()] or columns
        if len(columns) > 1:
            stems = _stems(ids)
            counts = {
                one: pc.sum(pc.is_in(_stems(_text(sample[one])).unique(), stems)).as_py()
                for one in columns
            }
            columns = [one for one in columns if counts[one] == max(counts.values())]
        columns = [one for one in titled(self._titles, _FILE_TITLES) if one in columns] or columns
        # Numbers may be the names of files, and also labels or the numbers of the rows.
        are_numbers = all(sample[one].iloc[-1].isdigit() for one in columns)
        if len(columns) > 1 and are_numbers and self._table.shape[1] > 2:
            raise self._which("file", columns, sample, self._titles)
        return columns[0]

    def _first_image_row(self, files: pd.Series, rows: np.ndarray) -> int:
        """How many rows lie above the images' own. One whose image is missing is not among them."""
        below_header = int((files.index <= self._header).sum())
        found = below_header + int((rows[below_header:] >= 0).argmax())
        if below_header or not found:
            return below_header
        if found > TOP_ROWS or files.iloc[:found].str.contains(_EXTENSION).any():
            return 0
        above, body = self._table.iloc[found - 1], self._table.iloc[found:]
        others = above.drop(files.name)
        others = others[others != ""]
        looks_like_data = re.search(r"\d{2}", files.iloc[found - 1]) or any(
            re.fullmatch(r"n?[\d.]+", cell) or (body[column] == cell).any()
            for column, cell in others.items()
        )
        # A title has fewer cells than a row, or words in columns that the rows leave empty.
        is_title = ((above != "") != (body.iloc[0] != "")).any()
        return found - 1 if looks_like_data and not is_title else found

    def _find_label_column(self, body: pd.DataFrame, titles: dict[int, str], files: int) -> int:
        """The only other column, or the one that its title or its WordNet ids point to."""
        columns = [one for one in body if one != files and (body[one] != "").any()]
        if not columns:
            raise InputError(f"{self.path} has file names and no labels.")
        ways = (
            lambda one: one in titled(titles, ["label"]),
            lambda one: one in titled(titles, _LABEL_TITLES),
            lambda one: body[one].str.fullmatch(r"n\d{8}").all(),
            lambda one: body[one].nunique() > 1 and not _numbers_the_rows(body, one),
            lambda _: True,
        )
        found = next(chosen for way in ways if (chosen := list(filter(way, columns))))
        if len(found) > 1:
            raise self._which("label", found, body, titles)
        after = found[0] + 1
        if after in columns and titles.get(found[0]) and not titles.get(after):
            hint = f" Put quotes round names that hold the separator. Or: {_NAME_COLUMNS}"
            cells = body[after]
            self._refuse(cells, (cells != "").to_numpy(), "has more cells than the header", hint)
        return found[0]

    def _refuse_a_split_column(self, body: pd.DataFrame, files: int, labels: int) -> None:
        """Images that the table sets apart for testing must not be trained on unasked."""
        for column in body.columns.difference([files, labels]):
            values = body[column].unique()[:_SAMPLED_ROWS]
            roles = {role_of(value)[0] for value in values}
            if len(roles) > 1 and None not in roles:
                raise ask(
                    f"{self.path} puts its images in the splits {quoted(values)}, and splits are "
                    "read only from folders. Move the images to a folder for each split, or list "
                    "one split only.",
                    {f"data.label_column={labels}": "take all the images together"},
                )

    def _which(
        self, kind: str, columns: list[int], body: pd.DataFrame, titles: dict[int, str]
    ) -> InputError:
        choices = {}
        for column in columns:
            title = titles.get(column, "")
            is_usable = re.search(r"[^\W\d]", title) and len(titled(titles, [title])) == 1
            setting = shlex.quote(f"data.{kind}_column={title if is_usable else column}")
            choices[setting] = f"the column with {quoted(body[column].unique(), 3)}"
        return ask(f"it is unclear which column of {self.path} holds the {kind}s.", choices)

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
        return pd.Series(written.map(plain_number)).take(codes)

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
                if (rows[files.index > self._header] >= 0).all():
                    return rows
        return rows

    def _refuse(self, cells: pd.Series, faulty: np.ndarray, fault: str, hint: str = "") -> None:
        if faulty.any():
            found = cells[faulty]
            raise InputError(f"{self.path}, row {found.index[0]}, {fault}: {quoted(found)}.{hint}")


def _numbers_the_rows(body: pd.DataFrame, column: int) -> bool:
    steps = pd.to_numeric(body[column], errors="coerce").diff().iloc[1:]
    return column == body.columns[0] and bool((steps == 1).all())


def _stems(paths: pa.Array) -> pa.Array:
    names = pc.replace_substring_regex(pc.utf8_normalize(paths, "NFC"), r"^.*[/\\]", "")
    return pc.replace_substring_regex(names, _EXTENSION, "")


def _text(column: pd.Series) -> pa.Array:
    return pa.table({"text": column})["text"].combine_chunks().cast(pa.string())
