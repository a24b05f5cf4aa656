"""CSV, Parquet and Excel files as batches of cells, with their row numbers for error messages."""

import csv
import itertools
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast_learner.datasets.arrays import DataError
from rollcast_proto.errors import missing_extra
from rollcast_proto.spaces import Array

try:
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet
    from python_calamine import CalamineError, CalamineWorkbook
except ImportError:
    raise missing_extra("a table", "tables") from None

SEPARATORS = ",;\t|"
MOST_TITLE_ROWS = 100
MOST_LINE_BYTES = 1 << 20
MOST_WORKBOOK_BYTES = 1 << 30
_BATCH_ROWS = 1 << 15

Cells = tuple[Array, list[Any]]
"""The rows' numbers, counted from 1, and an Arrow array for each column that was asked for."""


def plain_name(name: Any) -> str:
    """A column name or a choice, normalised for case, white space and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").casefold().split())


def _slug(name: Any) -> str:
    return re.sub(r"[\s_]+", "_", plain_name(name))


class TableFile:
    header: list[str]
    decimal: str | None = None
    """The decimal mark, if the file's format determines it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def batches(self, names: Sequence[str]) -> Iterator[Cells]:
        try:
            yield from self._batches([self._place(name) for name in names])
        except (pa.ArrowException, OSError) as error:
            raise _unreadable(self.path, error) from None

    def _batches(self, places: list[int]) -> Iterator[Cells]:
        raise NotImplementedError

    def _place(self, name: str) -> int:
        exact = [place for place, own in enumerate(self.header) if own.strip() == name]
        places = exact or [place for place, own in enumerate(self.header) if _slug(own) == _slug(name)]
        if len(places) != 1:
            count = f"{len(places)} columns" if places else "no column"
            raise DataError(
                f"{self.path.name} has {count} named {name!r}. Its columns are {listed(self.header)}. "
                "Give each column a name of its own, and use those names under `columns`."
            )
        return places[0]


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name.strip()[:60]) for name in names[:100] if name.strip()) or "none"


def open_table(path: Path, names: Sequence[str], sheet: str | None) -> TableFile:
    """Open a table. Its header is taken to be the row that has the most of these `names`."""
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _Parquet(path)
        if path.suffix.lower().startswith((".xls", ".ods")):
            return _Workbook(path, names, sheet)
        return _Csv(path, names)
    except (pa.ArrowException, CalamineError, OSError, UnicodeError, csv.Error) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> DataError:
    if isinstance(error, UnicodeError) or "UTF8" in str(error):
        return DataError(f"{path.name} is not UTF-8 text. Save it as CSV UTF-8, or as a workbook.")
    return DataError(f"{path.name} cannot be read ({str(error)[:200]}). Save the file again.")


def _header_score(row: Sequence[Any], names: Sequence[str]) -> tuple[int, int]:
    cells = [_slug(cell) for cell in row if str(cell).strip()]
    return len(set(cells) & set(map(_slug, names))), len(cells)


class _Csv(TableFile):
    def __init__(self, path: Path, names: Sequence[str]) -> None:
        super().__init__(path)
        with path.open(encoding="utf-8-sig") as file:
            lines = [file.readline(MOST_LINE_BYTES) for _ in range(2 * MOST_TITLE_ROWS)]
        splits = {own: [next(csv.reader([line], delimiter=own), []) for line in lines] for own in SEPARATORS}
        self._skipped, self._separator = max(
            itertools.product(range(MOST_TITLE_ROWS), SEPARATORS),
            key=lambda choice: _header_score(splits[choice[1]][choice[0]], names),
        )
        self.header, *below = splits[self._separator][self._skipped :]
        first = next((row for row in below if any(map(str.strip, row))), self.header)
        has_trailing_separator = not "".join(self.header[len(first) :] + first[len(self.header) :])
        self._width = len(first if has_trailing_separator else self.header)
        has_no_commas = self._separator == "," and not any("," in cell for row in below for cell in row)
        self.decimal = "." if has_no_commas else None

    def _batches(self, places: list[int]) -> Iterator[Cells]:
        blank: list[int] = []
        broken: list[Any] = []

        def on_other_width(row: Any) -> str:
            is_blank = not row.text.strip(SEPARATORS + ' "\x1a')
            (blank if is_blank else broken).append(row.number if is_blank else row)
            return "skip" if is_blank else "error"

        names, first = [str(place) for place in range(self._width)], self._skipped + 2
        wanted = [str(place) for place in sorted(set(places))]
        read = pa.csv.ReadOptions(
            use_threads=False, block_size=4 * MOST_LINE_BYTES, skip_rows=self._skipped + 1, column_names=names
        )
        parse = pa.csv.ParseOptions(
            delimiter=self._separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_other_width,
        )
        convert = pa.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
        )
        try:
            for batch in pa.csv.open_csv(self.path, read, parse, convert):
                rows = np.setdiff1d(first + np.arange(len(batch) + len(blank)), blank, True)[: len(batch)]
                first = rows[-1] + 1 if len(rows) else first
                yield rows, [batch[str(place)] for place in places]
        except pa.ArrowInvalid as error:
            if "Empty CSV" in str(error):
                return
            if not broken:
                raise
            raise DataError(
                f"row {broken[0].number} of {self.path.name} has {broken[0].actual_columns} cells, but the "
                f"table has {self._width} columns: {broken[0].text[:80]!r}. Correct or delete that row."
            ) from None


class _Parquet(TableFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.header = pa.parquet.read_schema(path).names

    def _batches(self, places: list[int]) -> Iterator[Cells]:
        names, first = [self.header[place] for place in places], 1
        with pa.parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=sorted(set(names)), use_threads=False):
                yield np.arange(first, first := first + len(batch)), [batch[name] for name in names]


class _Workbook(TableFile):
    decimal = "."

    def __init__(self, path: Path, names: Sequence[str], sheet: str | None) -> None:
        super().__init__(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MOST_WORKBOOK_BYTES:
                    raise DataError(
                        f"{path.name} unpacks to more than 1 GiB. Save the table as CSV or Parquet."
                    )
        with warnings.catch_warnings(action="ignore"), CalamineWorkbook.from_path(path) as book:
            titles = [own for own in book.sheet_names if sheet is None or _slug(own) == _slug(sheet)]
            if not titles:
                raise DataError(f"columns.sheet is {sheet!r}, but the sheets are {listed(book.sheet_names)}.")
            sheets = {own: book.get_sheet_by_name(own).to_python(False) or [[]] for own in titles}
        headers = {
            title: max(
                (_header_score(row, names), -place) for place, row in enumerate(rows[:MOST_TITLE_ROWS])
            )
            for title, rows in sheets.items()
        }
        if names and len(full := [own for own in titles if headers[own][0][0] == len(set(names))]) > 1:
            raise DataError(f"the sheets {listed(full)} all have the columns. Choose one with columns.sheet.")
        title = max(titles, key=headers.__getitem__)
        self._skipped = -headers[title][1]
        header, *self._rows = sheets[title][self._skipped :]
        self.header = list(map(_text, header))

    def _batches(self, places: list[int]) -> Iterator[Cells]:
        columns = [pa.array([_text(row[place]) for row in self._rows], pa.string()) for place in places]
        yield self._skipped + 2 + np.arange(len(self._rows)), columns


def _text(cell: Any) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
