"""Writing a result in the format that its file's name asks for."""

from pathlib import Path

import pandas as pd

from ucvme.datasets.tables import EXCEL_SUFFIXES, PARQUET_SUFFIXES, write_csv
from ucvme.errors import UserError, first_line, import_extra
from ucvme.files import atomic

UNWRITTEN = (".xls", ".xlsm", ".xlsb", ".ods", ".json", ".jsonl", ".feather", ".h5", ".pkl", ".npy")
SHEET_ROWS, SHEET_COLUMNS = 2**20 - 1, 2**14
# Leading zeros, and digits past the fifteenth of a whole number, would not survive as numbers.
PLAIN_NUMBER = r"(-?(0|[1-9]\d{0,14})(\.\d*[1-9]|\.0)?)?"


def check_format(path: Path) -> None:
    """Refuse, before any work, a format that cannot be written."""
    suffix = path.suffix.lower()
    if suffix in UNWRITTEN:
        raise UserError(f"Cannot write {suffix} files. Name a .csv, .tsv, .xlsx or .parquet file.")
    if suffix in EXCEL_SUFFIXES + PARQUET_SUFFIXES:
        import_extra("openpyxl" if suffix in EXCEL_SUFFIXES else "pyarrow", "tables")


def _typed(cells: pd.Series) -> pd.Series:
    """A text file's cells are all text; those that are plain numbers become numbers again."""
    if cells.dtype.kind != "O":
        return cells
    text = cells.astype(str).where(cells.notna(), "")
    if text.str.fullmatch(PLAIN_NUMBER).all():
        return pd.to_numeric(text.mask(text == ""))
    return text.where(cells.notna())


def _for_sheet(cells: pd.Series) -> pd.Series:
    """A sheet holds no time zone, no long whole number and no control character."""
    too_long = cells.dtype.kind in "iu" and (cells.abs() >= 10**15).any()
    if too_long or cells.dtype.kind == "O" or isinstance(cells.dtype, pd.DatetimeTZDtype):
        text = cells.astype(str).str.replace(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", " ", regex=True)
        return text.where(cells.notna())
    return cells


def _write_sheet(frame: pd.DataFrame, path: Path) -> None:
    if len(frame) > SHEET_ROWS or frame.shape[1] > SHEET_COLUMNS:
        raise UserError(f"The result is too large for {path.name}. Write .csv or .parquet.")
    frame = pd.concat([_for_sheet(cells) for _, cells in frame.items()], axis=1)
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        frame.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type == "f":  # text that starts with "=" must not run
                    cell.data_type = "s"


def write_table(frame: pd.DataFrame, path: Path | None) -> None:
    """CSV, unless the suffix says otherwise. With no path, to standard output."""
    suffix = path.suffix.lower() if path else ""
    if path is None or suffix not in EXCEL_SUFFIXES + PARQUET_SUFFIXES:
        return write_csv(frame, path, "\t" if suffix == ".tsv" else ",")
    frame = pd.concat([_typed(cells) for _, cells in frame.items()], axis=1)
    with atomic(path) as scratch:
        if suffix in EXCEL_SUFFIXES:
            return _write_sheet(frame, scratch)
        try:
            frame.to_parquet(scratch, index=False)
        except ValueError as error:
            raise UserError(f"Could not write {path.name}: {first_line(error)}") from None
