"""Numbers as people write them: with a currency, a unit, brackets, or thousands marks."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")
CURRENCY = r"(?:us|[acr])?[$€£¥₹₩₽]|usd|eur|gbp|chf|jpy|cad|aud|inr|cny"
WRITTEN = (
    rf"^(?P<sign>[+-]?) ?(?P<currency>{CURRENCY})? ?(?P<inner_sign>[+-]?)"
    r"(?P<digits>\d{1,3}(?:[ ']\d{3})+(?:[.,]\d+)?|[\d.,]*\d\.?)(?P<exponent>e[+-]?\d+)?"
    rf"(?P<last_sign>-?) ?(?P<unit>{CURRENCY}|[%‰]|[a-zμ°][a-zμ°/]{{0,11}}[23]?)?$"
)
# By decimal mark: what can be read with it.
VALID = {
    ".": r"(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?",
    ",": r"(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?",
}
AMBIGUOUS = r"[1-9]\d{0,2}[.,]\d{3}"
MULTIPLIERS = ("%", "‰", "k", "m")  # a bare number beside these may be on either scale
NOT_A_NUMBER = "Give a finite number, or leave the cell empty."
UNCLEAR_MARK = "Its mark may stand for decimals or thousands: write plain numbers, like 1234.5."


@dataclass(frozen=True)
class Numbers:
    """A column read as numbers. `style` has its unit and decimal mark, where it shows them."""

    values: np.ndarray  # float64, NaN where missing or not a number
    other: np.ndarray  # cells that hold something else
    style: dict[str, str] = field(default_factory=dict)
    unclear: tuple[np.ndarray, str] | None = None  # cells with two readings, and the remedy
    unit_count: int = 0


@dataclass(frozen=True)
class Habits:
    """What the rest of a file says about a mark that one column leaves in doubt."""

    delimiter: str  # empty for a workbook, whose numbers always come with a decimal point
    decimal: str | None


def _only_with(digits: pd.Series) -> dict[str, np.ndarray]:
    point, comma = (digits.str.fullmatch(VALID[mark]).to_numpy(bool) for mark in ".,")
    return {".": point & ~comma, ",": comma & ~point}


def usual_decimal_mark(cells: pd.Series) -> str | None:
    counts = {mark: only.sum() for mark, only in _only_with(cells.str.lstrip("+-")).items()}
    return None if counts["."] == counts[","] else max(counts, key=counts.__getitem__)


def _decimal_mark(
    digits: pd.Series, unit: str, habits: Habits, known: str | None
) -> tuple[str | None, np.ndarray]:
    """The column's mark, and the cells that stay in doubt."""
    only, settled = _only_with(digits), np.zeros(len(digits), bool)
    if only["."].any() and only[","].any():
        return None, min(only[","], only["."], key=np.sum)
    if only["."].any() or only[","].any():
        return "." if only["."].any() else ",", settled
    doubtful = digits.str.fullmatch(AMBIGUOUS).to_numpy(bool)
    marks = set(digits[doubtful].str[-4])
    # 950 beside 1,200 shows thousands: as decimals they would be 800 times apart.
    lengths = digits[digits.str.isdigit()].str.len()
    grouped = len(lengths) > 0 and lengths.max() == 3
    if marks == {","}:
        usual = "," if habits.delimiter == ";" else "." if grouped or unit in ("$", "£") else None
        mark = habits.decimal or known or usual
    elif marks == {"."}:
        semicolons = habits.delimiter == ";" and not habits.decimal
        if habits.delimiter and habits.decimal == ",":
            mark = known or ("," if grouped else None)
        else:
            mark = (known or ("," if grouped else ".")) if semicolons else "."
    else:
        mark = None
    return mark, settled if mark else doubtful


def _unit(units: pd.Series, known: str | None) -> tuple[str, np.ndarray]:
    """The column's unit, and the cells that disagree with it."""
    counts = units[units != ""].value_counts()
    if counts.empty:
        return "", np.zeros(len(units), bool)
    unit, bare = known or counts.index[0], (units == "").to_numpy(bool)
    # A letter on a few cells is a slip, such as 1O for 10.
    is_slip = unit.isalpha() and not known and bare.sum() >= counts.sum()
    if is_slip or (unit in MULTIPLIERS and bare.sum() > counts.sum()):
        return unit, ~bare
    return unit, (units != unit).to_numpy(bool) & (~bare | (unit in MULTIPLIERS))


def _written_numbers(text: pd.Series, habits: Habits, known: dict[str, str]) -> Numbers:
    codes, distinct = pd.factorize(text)
    cells = pd.Series(distinct).str.normalize("NFKC").str.replace(r"\s+", " ", regex=True)
    cells = cells.str.replace("[−–]", "-", regex=True).str.replace("\u2019", "'")
    cells = cells.str.replace(rf"^((?:{CURRENCY})? ?)\((.*)\)", r"-\1\2", regex=True)
    if cells.isin(("true", "false", "0", "1", "nan")).all():
        cells = cells.replace({"true": "1", "false": "0"})
    parts = cells.str.extract(WRITTEN).fillna("")
    digits = parts["digits"].str.replace("[ ']", "", regex=True)
    units = parts["currency"] + parts["unit"].str.replace(r"(\w\w)s$", r"\1", regex=True)
    has_size = digits.str.contains("[1-9]").to_numpy(bool)  # zero is zero in any unit
    unit, strays = _unit(units[has_size], known.get("unit"))
    mark, doubtful = _decimal_mark(digits, unit, habits, known.get("decimal"))

    valid = digits.str.fullmatch(VALID[mark or "."]).to_numpy(bool) | doubtful
    plain = digits.str.replace("." if mark == "," else ",", "").str.replace(",", ".")
    signs = parts["sign"] + parts["inner_sign"] + parts["last_sign"]
    values = pd.to_numeric((signs + plain + parts["exponent"]).where(valid), errors="coerce")
    numbers = values.to_numpy(float, na_value=np.nan)
    other = ~np.isfinite(numbers) & (cells != "nan").to_numpy(bool) & ~doubtful
    unclear = None
    if strays.any():
        mixed = np.zeros(len(cells), bool)
        mixed[has_size] = strays
        then = f" (it was {unit!r} in training)" if "unit" in known else ""
        unclear = mixed[codes], f"Give the whole column in one unit{then}."
    elif doubtful.any():
        unclear = doubtful[codes], UNCLEAR_MARK
    style = {key: value for key, value in (("unit", unit), ("decimal", mark)) if value}
    return Numbers(numbers[codes], other[codes], style, unclear, units[units != ""].nunique())


def parse_numbers(text: pd.Series, habits: Habits, known: dict[str, str]) -> Numbers:
    """`known` is the style that the column had in training."""
    text = text.str.lower()
    text = text.mask(text.isin(MISSING), "nan")
    points_may_group = habits.decimal == "," or (habits.delimiter == ";" and not habits.decimal)
    if not (points_may_group and text.str.fullmatch(rf"[+-]?{AMBIGUOUS}").any()):
        with suppress(ValueError):
            values = text.astype(float).to_numpy()
            return Numbers(values, ~np.isfinite(values) & (text != "nan").to_numpy())
    return _written_numbers(text, habits, known)
