"""Reading and writing tables. Cells stay text until a column is asked for as numbers."""

import csv
import io
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from ucvme.errors import UserError, first_line, import_extra, listing
from ucvme.files import atomic

MAX_ROWS, MAX_BYTES = 20_000_000, 4 * 2**30
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")
SUMMARY_ROWS = ("total", "totals", "grand total", "sum")
DELIMITERS = "\t;,|"  # in order of preference: decimal commas can look like delimiters


def _key(name: object) -> str:
    return " ".join(str(name).split()).casefold()


@dataclass(frozen=True)
class Table:
    """`frame`'s index holds the row numbers that a user sees in an editor or a spreadsheet."""

    frame: pd.DataFrame
    name: str
    folder: Path = Path()
    delimiter: str = ","

    def __len__(self) -> int:
        return len(self.frame)

    def rows(self, keep: np.ndarray | slice) -> "Table":
        return Table(self.frame.iloc[keep], self.name, self.folder, self.delimiter)

    def find(self, name: str) -> str | None:
        """The column of that name, whatever its case and padding."""
        matches = [column for column in self.frame.columns if column == name]
        matches = matches or [column for column in self.frame.columns if _key(column) == _key(name)]
        if len(matches) > 1:
            raise UserError(f"{self.name} has {len(matches)} columns named {name!r}; rename one.")
        return matches[0] if matches else None

    def column(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            present = listing(list(self.frame.columns), 20)
            raise UserError(f"{self.name} has no column {name!r}. Its columns are: {present}.")
        return found

    def text(self, name: str) -> pd.Series:
        cells = self.frame[self.column(name)]
        return cells.astype(str).where(cells.notna(), "").str.strip()

    def refuse(self, name: str, bad: np.ndarray, remedy: str) -> None:
        """Raise for the first cell that `bad` marks, if any."""
        if bad.any():
            cells = self.text(name)[bad]
            more = f" ({len(cells) - 1} more rows are like it)" if len(cells) > 1 else ""
            place = f"{self.name}, row {cells.index[0]}, column {name!r}"
            raise UserError(f"{place} holds {cells.iloc[0][:60]!r}{more}. {remedy}")

    def parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The column as float64, NaN where missing; and which cells hold something else."""
        cells = self.frame[self.column(name)]
        if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_complex_dtype(cells):
            values = cells.to_numpy(float, na_value=np.nan)
            return values, np.isinf(values)
        text = self.text(name)
        text = text.mask(text.str.lower().isin(MISSING), "nan")
        try:
            values = text.astype(float).to_numpy()
        except ValueError:
            text = self._with_decimal_points(name, text.str.replace("−", "-"))
            values = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
        return values, ~np.isfinite(values) & (text != "nan").to_numpy()

    def _with_decimal_points(self, name: str, text: pd.Series) -> pd.Series:
        comma = text.str.fullmatch(r"[+-]?\d*,\d+([eE][+-]?\d+)?").to_numpy(bool)
        thousands = text.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}").to_numpy(bool)
        has_points = text.str.fullmatch(r"[+-]?[\d,]*\.[\d,]+").any()
        if has_points or (self.delimiter != ";" and (comma == thousands).all()):
            remedy = "Its comma may mark decimals or thousands: write plain numbers, like 1234.5."
            self.refuse(name, comma, remedy)
        return text.mask(comma, text.str.replace(",", "."))

    def numbers(self, name: str) -> np.ndarray:
        values, other = self.parse(name)
        self.refuse(name, other, "Give a finite number, or leave the cell empty.")
        return values


def _delimited_cells(path: Path) -> tuple[pd.DataFrame, str]:
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")

    def widths(delimiter: str) -> list[int]:
        rows = csv.reader(io.StringIO(text[: 2**22]), delimiter=delimiter)
        return [len(row) for row in islice(rows, 200)]

    def regularity(delimiter: str) -> int:
        return max(Counter(width for width in widths(delimiter) if width > 1).values(), default=0)

    delimiter = max(DELIMITERS, key=regularity)
    if not regularity(delimiter):
        delimiter = ","
    cells = pd.read_csv(
        io.BytesIO(text.encode()),
        sep=delimiter,
        names=range(max([1, *widths(delimiter)])),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        nrows=MAX_ROWS + 1,
    )
    return cells, delimiter


def _below_header(cells: pd.DataFrame, name: str) -> pd.DataFrame:
    """Drop blank rows, blank columns and any title, and name the columns."""
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    filled = cells.apply(lambda column: column.fillna("").astype(str).str.strip() != "")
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
    frame = cells.loc[body, named | used]
    frame.columns = [str(label).strip() for label in cells.loc[header, named | used].fillna("")]
    if len(body) and _key(frame.iloc[-1, 0]).rstrip(":") in SUMMARY_ROWS:
        raise UserError(f"{name}, row {body[-1]} looks like a total, not a sample. Remove it.")
    repeated = (cells.loc[body] == cells.loc[header]).all(axis=1)  # files joined end to end
    return frame[~repeated]


def read_table(source: str | Path | pd.DataFrame | Table) -> Table:
    """A CSV, TSV, Excel or Parquet file, or a data frame."""
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        frame = source.set_axis([str(name) for name in source.columns], axis=1)
        return Table(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), "The table")
    path, delimiter = Path(source), ","
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of a table.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB. Split it.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            if import_extra("pyarrow.parquet", "tables").read_metadata(path).num_rows > MAX_ROWS:
                raise UserError(f"{path} is over the limit of {MAX_ROWS:,} rows. Split it.")
            frame = read_table(pd.read_parquet(path)).frame
        elif path.suffix.lower() in (".xlsx", ".xlsm"):
            import_extra("openpyxl", "tables")
            cells = pd.read_excel(path, header=None, dtype=str, keep_default_na=False)
            frame = _below_header(cells, path.name)
        else:
            cells, delimiter = _delimited_cells(path)
            if len(cells) > MAX_ROWS:
                raise UserError(f"{path} is over the limit of {MAX_ROWS:,} rows. Split it.")
            frame = _below_header(cells, path.name)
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


def write_csv(frame: pd.DataFrame, path: Path | None) -> None:
    """To a file, atomically, or to standard output."""
    safe = pd.concat([_as_text(cells) for _, cells in frame.items()], axis=1)
    header = list(_as_text(pd.Series(frame.columns, dtype=str)))
    with atomic(path) if path else nullcontext(sys.stdout) as place:
        safe.to_csv(place, index=False, header=header)
