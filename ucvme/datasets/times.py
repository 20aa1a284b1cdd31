"""Dates, as days since 1970; and times of day and durations, as days."""

import warnings

import numpy as np
import pandas as pd

from ucvme.datasets.numbers import MISSING
from ucvme.datasets.tables import Table

CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
DURATION = r"-?\d+ days?(?: \+?\d\d:\d\d:[\d.]+)?|\d+:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
THEN_CLOCK = r"(?:[ t,]+\d{1,2}:\d\d.*)?"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
DAY = r"\d{1,2}(?:st|nd|rd|th)?"
YEAR_LAST = rf"^(\d{{1,2}})[/.-](\d{{1,2}})[/.-](\d{{4}}|\d\d)({THEN_CLOCK})$"
FORMS = (
    rf"\d{{4}}[/.-]\d{{1,2}}[/.-]\d{{1,2}}{THEN_CLOCK}",
    # 1.2.10 is a version number.
    rf"(?:\d{{1,2}}[/-]\d{{1,2}}[/-](?:\d\d){{1,2}}|\d{{1,2}}\.\d{{1,2}}\.\d{{4}}){THEN_CLOCK}",
    rf"\d\d\.\d\d\.\d\d{THEN_CLOCK}",
    rf"(?:[a-z]{{3,9}},? )?(?:{DAY}[ .-]*{MONTH}|{MONTH} {DAY})[ ,-]*(?:\d\d){{1,2}}{THEN_CLOCK}",
    rf"{MONTH}[ -]\d{{4}}",
    CLOCK,
    r"(?:-?\d+ days \+?)?\d+:[0-5]\d(?::[\d.]+)?",
)
# These could be codes or amounts, so every cell must fit: 2024-03, and 20240331.
SHORT_FORMS = r"(?:19|20)\d\d(?:-(?:0[1-9]|1[0-2])|(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01]))"
EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")


def holds_times(sample: pd.Series) -> bool:
    """`sample` is some of a column's filled cells, in lower case."""
    forms = "|".join(f"(?:{form})" for form in FORMS)
    return bool(sample.str.fullmatch(forms).mean() > 0.5 or sample.str.fullmatch(SHORT_FORMS).all())


def _days(moments: pd.Series) -> np.ndarray:
    return ((moments - EPOCH) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan, copy=True)


def _year_first(
    table: Table, name: str, text: pd.Series, order: str | None
) -> tuple[pd.Series, str | None]:
    """Rewrite 31/01/24 or 01/31/2024 as 2024-01-31, by the order that the column shows."""
    written = text.str.fullmatch(YEAR_LAST).to_numpy(bool)
    if not written.any():
        return text, order
    first, second, year, clock = (
        text[written].str.replace(YEAR_LAST, rf"\{part}", regex=True) for part in range(1, 5)
    )
    first_number, second_number = first.astype(int), second.astype(int)
    shown = {"day first": (first_number > 12).sum(), "month first": (second_number > 12).sum()}
    if any(shown.values()):
        order = max(shown, key=shown.__getitem__)
    elif order is None:
        doubtful = written.copy()
        doubtful[written] = first_number != second_number
        table.refuse(name, doubtful, "Day and month could be swapped: write it like 2024-01-31.")
    day, month = (first, second) if order == "day first" else (second, first)
    against = written.copy()
    against[written] = month.astype(int) > 12
    table.refuse(name, against, f"Other dates have the {order}: write all like 2024-01-31.")
    year = year.mask(year.str.len() == 2, year.mask(year < "50", "20" + year).str.rjust(3, "9"))
    iso = year.str.rjust(4, "1") + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + clock
    return text.mask(written, iso), order


def _durations(table: Table, name: str, text: pd.Series) -> np.ndarray:
    """37:11 counts as hours and minutes. If it means minutes and seconds, only the unit is off."""
    short = text.str.fullmatch(r"\d+:\d\d").to_numpy(bool)
    if text.str.fullmatch(r"\d+:\d\d:.*").any():
        table.refuse(name, short, "Other cells have seconds: write all like 01:30:00.")
    lengths = pd.to_timedelta(text.mask(short, text + ":00"), errors="coerce")
    return (lengths / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)


def read_times(table: Table, name: str, order: str | None = None) -> tuple[np.ndarray, str | None]:
    """Days, NaN where missing; and whether the day or the month comes first, if that matters."""
    cells = table.cells(name)
    if pd.api.types.is_datetime64_any_dtype(cells):
        return _days(pd.to_datetime(cells, utc=True)), order
    if cells.dtype.kind == "m":
        return (cells / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan), order
    text = table.text(name).str.lower().str.replace(r"^(\d{8})\.0$", r"\1", regex=True)
    present = ~text.isin((*MISSING, "nat")).to_numpy()
    if text[present].str.fullmatch(DURATION).all():
        return _durations(table, name, text.where(present, "nan")), order
    text, order = _year_first(table, name, text, order)
    text = text.mask(text.str.fullmatch(CLOCK), "1970-01-01 " + text).str.upper()
    days = _days(pd.to_datetime(text.where(present), format="ISO8601", utc=True, errors="coerce"))
    # Month names and AM or PM need the slow parser, which would also make a date of any number.
    worded = present & np.isnan(days) & text.str.contains(r"[A-Z:]").to_numpy(bool)
    worded &= text.str.contains(r"\d").to_numpy(bool)
    with warnings.catch_warnings(action="ignore"):
        moments = pd.to_datetime(text[worded], format="mixed", utc=True, errors="coerce")
    days[worded] = _days(moments)
    remedy = "The column holds dates or times: give one like 2024-01-31 14:30, or leave it empty."
    table.refuse(name, present & np.isnan(days), remedy)
    return days, order


def cycles_in(days: np.ndarray) -> list[float]:
    """The periods, of a day, a week and a year, that these times both resolve and go round."""
    distinct = np.unique(days)
    if len(distinct) < 3:
        return []
    step, span = np.diff(distinct).min(), np.ptp(distinct)
    return [period for period in (1.0, 7.0, 365.2425) if 2 * step < period < span / 0.8]
