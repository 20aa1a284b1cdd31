"""Reading and writing tables. Cells stay text until a column is asked for as numbers."""

import codecs
import csv
import io
import re
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ucvme.datasets.numbers import (
    MISSING,
    NOT_A_NUMBER,
    Habits,
    Numbers,
    parse_numbers,
    usual_decimal_mark,
)
from ucvme.errors import UserError, first_line, import_extra, listing, require
from ucvme.files import atomic

MAX_ROWS, MAX_COLUMNS, MAX_BYTES = 20_000_000, 20_000, 4 * 2**30
EXCEL_SUFFIXES, PARQUET_SUFFIXES = (".xlsx", ".xlsm"), (".parquet", ".pq")
TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum)( \(.*\))?:?")
STATISTIC = re.compile(r"(overall )?(averages?|avg|means?|median|std|stdev|sd)\.?( \(.*\))?:?")
SAMPLE_ROWS = 1000
DELIMITERS = "\t;,|"  # in order of preference: decimal commas can look like delimiters


def _key(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def _stripped(cells: pd.Series) -> pd.Series:
    return (
        cells.astype(str).where(cells.notna(), "") if cells.hasnans else cells.astype(str)
    ).str.strip()


@dataclass(frozen=True)
class Table:
    """`frame`'s index holds the row numbers that a user sees in an editor or a spreadsheet."""

    frame: pd.DataFrame
    name: str
    folder: Path = Path()
    delimiter: str = ","
    readings: dict[str, Any] = field(default_factory=dict, repr=False)  # see `read_feature`
    first_number: int | None = None  # of the whole table's first row, in a part of it
    _samples: dict[str, pd.Series] = field(default_factory=dict, repr=False, init=False)

    def __len__(self) -> int:
        return len(self.frame)

    def rows(self, keep: np.ndarray | slice) -> "Table":
        first = self.first_number or next(iter(self.frame.index), None)
        return Table(self.frame.iloc[keep], self.name, self.folder, self.delimiter, {}, first)

    @property
    def positions(self) -> np.ndarray:
        """Each row's distance from the top of the whole table."""
        return self.frame.index.to_numpy() - (self.first_number or self.frame.index[0])

    @cached_property
    def _headings(self) -> dict[str, list[str]]:
        headings: dict[str, list[str]] = {}
        for column in self.frame.columns:
            headings.setdefault(_key(column), []).append(column)
        return headings

    @cached_property
    def _habits(self) -> Habits:
        corner = self.frame.iloc[:200, :200].to_numpy(object).ravel()
        cells = pd.Series([cell.strip() for cell in corner if isinstance(cell, str)], dtype=str)
        return Habits(self.delimiter, usual_decimal_mark(cells))

    def find(self, name: str) -> str | None:
        """The column of that name, whatever its case and padding."""
        alike = self._headings.get(_key(name), [])
        matches = [column for column in alike if column == name] or alike
        if len(matches) > 1:
            raise UserError(f"{self.name} has {len(matches)} columns named {name!r}; rename one.")
        return matches[0] if matches else None

    def column(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            present = listing(list(self.frame.columns), 20)
            raise UserError(f"{self.name} has no column {name!r}. Its columns are: {present}.")
        return found

    def cells(self, name: str) -> pd.Series:
        return self.frame[self.column(name)]

    def text(self, name: str) -> pd.Series:
        return _stripped(self.cells(name))

    def sample(self, name: str) -> pd.Series:
        """Filled cells from all over the column, in lower case: enough to tell what it holds."""
        if name not in self._samples:
            self._samples[name] = self._sampled(name)
        return self._samples[name]

    def _sampled(self, name: str) -> pd.Series:
        cells = self.cells(name)
        step = max(len(cells) // SAMPLE_ROWS, 1) | 1  # odd, so that it meets alternating rows
        text = _stripped(cells.iloc[::step]).str.lower()
        text = text[~text.isin(MISSING)]
        if step > 1 and len(text) < SAMPLE_ROWS // 10:  # a sparse column
            text = _stripped(cells.dropna()).str.lower()
            text = text[~text.isin(MISSING)].iloc[:SAMPLE_ROWS]
        return text

    def refuse(self, name: str, bad: np.ndarray, remedy: str) -> None:
        """Raise for the first cell that `bad` marks, if any."""
        if bad.any():
            cells = self.text(name)[bad]
            more = f" ({len(cells) - 1} more rows are like it)" if len(cells) > 1 else ""
            place = f"{self.name}, row {cells.index[0]}, column {name!r}"
            raise UserError(f"{place} holds {cells.iloc[0][:60]!r}{more}. {remedy}")

    def parse(self, name: str, style: dict[str, Any] | None = None) -> Numbers:
        cells = self.cells(name)
        if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_complex_dtype(cells):
            values = cells.to_numpy(float, na_value=np.nan)
            return Numbers(values, np.isinf(values))
        return parse_numbers(self.text(name), self._habits, style or {})

    def checked(self, name: str, numbers: Numbers, remedy: str = NOT_A_NUMBER) -> np.ndarray:
        self.refuse(name, numbers.other, remedy)
        if numbers.unclear:
            self.refuse(name, *numbers.unclear)
        return numbers.values

    def numbers(self, name: str) -> np.ndarray:
        """The column as float64, NaN where missing."""
        return self.checked(name, self.parse(name))


def _check_size(name: object, rows: int = 0, columns: int = 0) -> None:
    if rows > MAX_ROWS:
        raise UserError(f"{name} is over the limit of {MAX_ROWS:,} rows. Split it.")
    if columns > MAX_COLUMNS:
        raise UserError(f"{name} is over the limit of {MAX_COLUMNS:,} columns. Keep fewer.")


def _delimited_cells(path: Path, keep_empty: bool) -> tuple[pd.DataFrame, str]:
    """The cells, indexed by their row's number."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    with path.open(encoding=encoding) as lines:
        head = lines.read(2**22)
    if "\0" in head:
        raise UnicodeError("it holds NUL bytes")

    def widths(delimiter: str) -> list[int]:
        rows = csv.reader(io.StringIO(head), delimiter=delimiter)
        return [len(row) for row in islice(rows, 200)]

    def regularity(delimiter: str) -> int:
        return max(Counter(width for width in widths(delimiter) if width > 1).values(), default=0)

    delimiter = max(DELIMITERS, key=regularity)
    if not regularity(delimiter):
        delimiter = ","
    width = max([1, *widths(delimiter)])
    _check_size(path, columns=width)
    text = path.read_text(encoding=encoding)
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    cells = pd.read_csv(
        io.BytesIO(text.encode()),
        sep=delimiter,
        names=range(width),
        low_memory=width < 100,  # its chunks shrink as rows widen, which takes quadratic time
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        nrows=MAX_ROWS + 1,
    )
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    if keep_empty and width > 1 and re.search(r"\n[ ]*\n", text):
        # A blank line is no row, while a line of delimiters is one.
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        blank = [number for number, row in enumerate(rows, 1) if row in ([], [""])]
        cells = cells.drop(blank, errors="ignore")
    return cells, delimiter


def _refuse_summary_rows(frame: pd.DataFrame, name: str) -> None:
    """A closing row whose first word, found nowhere above it, is Total or Average."""
    for position in range(max(len(frame) - 4, 1), len(frame)):
        row = _stripped(frame.iloc[position]).to_numpy()
        first = int((row != "").argmax())
        word = _key(row[first])
        if not (TOTAL.fullmatch(word) or STATISTIC.fullmatch(word)):
            continue
        if (_stripped(frame.iloc[:, first]).str.casefold() == word).sum() > 1:
            continue
        # In a short table, "average" may be a grade. Its numbers then show whether it is.
        if STATISTIC.fullmatch(word) and position < 20:
            numbers = frame.iloc[: position + 1].apply(pd.to_numeric, errors="coerce")
            last, means = numbers.iloc[-1].astype(float), numbers.iloc[:-1].mean().astype(float)
            close = np.isclose(last, means, rtol=0.005, atol=0.005)[last.notna() & means.notna()]
            if position < 2 or not (len(close) and close.all()):
                continue
        raise UserError(
            f"{name}, row {frame.index[position]} looks like a total or an average "
            f"({row[first]!r}), not a sample. Remove it."
        )


def _below_header(cells: pd.DataFrame, name: str, keep_empty: bool) -> pd.DataFrame:
    """Drop blank rows, blank columns and any title, and name the columns."""
    filled = pd.DataFrame(
        np.array([(_stripped(column) != "").to_numpy(bool) for _, column in cells.items()]).T,
        cells.index,
        cells.columns,
        bool,
    )
    counts = pd.Series(filled.to_numpy(bool).sum(1), cells.index).loc[lambda count: count > 0]
    if len(counts) < 2:
        raise UserError(f"{name} has no rows below a header.")
    # A title fills fewer cells than a header. An index column's header is itself blank.
    widest = counts.iloc[:200].max()
    is_header = (counts > widest / 2) | ((counts == widest - 1) & ~filled.iloc[:, 0][counts.index])
    header = is_header.idxmax()
    body = counts.index[counts.index > header]
    named, used = filled.loc[header], filled.loc[body].any()
    stray = used & ~named
    stray.iloc[0] = False
    if stray.any():
        row = filled.loc[body, stray].any(axis=1).idxmax()
        raise UserError(
            f"{name}, row {row} has a cell under no heading. Name its column in row {header}, "
            "or put quotes around text that holds the delimiter."
        )
    if keep_empty and len(body):
        body = cells.index[(cells.index > header) & (cells.index <= body[-1])]
    frame, heading = cells.loc[body, named | used], cells.loc[header, named | used].fillna("")
    frame.columns = [str(label).strip() for label in heading]
    # Files joined end to end repeat their header.
    alike = frame[frame.iloc[:, -1] == heading.iloc[-1]]
    repeated = alike.index[(alike.to_numpy(object) == heading.to_numpy(object)).all(1)]
    return frame.drop(repeated) if len(repeated) else frame


def _parquet_frame(path: Path) -> pd.DataFrame:
    metadata = import_extra("pyarrow.parquet", "tables").read_metadata(path)
    _check_size(path, metadata.num_rows, metadata.num_columns)
    frame = pd.read_parquet(path)
    if frame.index.names != [None] or not frame.index.equals(pd.RangeIndex(len(frame))):
        # An index holds identifiers. With no name, it is like a CSV file's saved index.
        names = [name or "" for name in frame.index.names]
        index = frame.index.to_frame(index=False).set_axis(names, axis=1)
        index = index.drop(columns=[name for name in names if name in frame.columns])
        frame = pd.concat([index, frame.reset_index(drop=True)], axis=1)
    return _numbered(frame)


def _numbered(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.set_axis([str(name) for name in frame.columns], axis=1)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def read_table(source: str | Path | pd.DataFrame | Table, keep_empty: bool = False) -> Table:
    """A CSV, TSV, Excel or Parquet file, or a data frame.

    `keep_empty` keeps rows of empty cells amid the others, so that a result lines up with the file.
    """
    require("The table", source, (str, PathLike, pd.DataFrame, Table), "a path or a data frame")
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        _check_size("The table", columns=source.shape[1])
        return Table(_numbered(source), "The table")
    path, delimiter = Path(source), ","
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of a table.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB. Split it.")
    try:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            frame = _parquet_frame(path)
        elif path.suffix.lower() in EXCEL_SUFFIXES:
            import_extra("openpyxl", "tables")
            cells = pd.read_excel(path, header=None, dtype=str, keep_default_na=False)
            cells.index += 1
            frame, delimiter = _below_header(cells, path.name, keep_empty), ""
        else:
            cells, delimiter = _delimited_cells(path, keep_empty)
            _check_size(path, len(cells))
            frame = _below_header(cells, path.name, keep_empty)
        _refuse_summary_rows(frame, path.name)
    except UserError:
        raise
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or .xlsx.") from None
    except Exception as error:  # each reader has its own types for a malformed file
        raise UserError(f"Could not read {path} as a table: {first_line(error)}") from None
    return Table(frame, path.name, path.parent, delimiter)


def _as_text(cells: pd.Series) -> pd.Series:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells
    text = cells.astype(str)
    risky = text.str.match(r"\s*[=+\-@]|[\t\r]", na=False)
    risky &= ~text.str.fullmatch(r"\s*[+-][\d.,]*([eE][+-]?\d+)?\s*", na=False)
    return text.mask(risky, "'" + text).where(cells.notna()) if risky.any() else cells


def write_csv(frame: pd.DataFrame, path: Path | None, delimiter: str = ",") -> None:
    """To a file, atomically, or to standard output."""
    safe = pd.concat([_as_text(cells) for _, cells in frame.items()], axis=1)
    header = list(_as_text(pd.Series(frame.columns, dtype=str)))
    with atomic(path) if path else nullcontext(sys.stdout) as place:
        safe.to_csv(place, sep=delimiter, index=False, header=header)
