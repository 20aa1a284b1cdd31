"""Whether a column holds numbers, times or categories, and reading it that way again later."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ucvme.datasets.numbers import MISSING
from ucvme.datasets.outliers import missing_codes, without
from ucvme.datasets.tables import Table
from ucvme.datasets.times import holds_times, read_times

MAX_CATEGORIES = 64
FEW_VALUES, MOST_UNITS = 10, 6
TRUTHS = {**dict.fromkeys(("true", "yes"), "1.0"), **dict.fromkeys(("false", "no"), "0.0")}


@dataclass(frozen=True)
class Reading:
    cells: np.ndarray | pd.Series  # numbers, with times in days; or categories, as text
    style: dict[str, Any]  # what a run keeps, to read the column the same way

    @property
    def kind(self) -> str:
        if isinstance(self.cells, pd.Series):
            return "category"
        return "time" if "time" in self.style else "number"


def categories(table: Table, name: str) -> pd.Series:
    """One spelling for each value, and an empty one where it is missing."""
    codes, distinct = pd.factorize(table.text(name))
    text = pd.Series(distinct, dtype=str).str.normalize("NFC").str.casefold()
    text = text.str.replace("[\\s\u00a0]+", " ", regex=True)
    text = text.str.replace(r"^(-?\d+)[.,]0{1,2}$", r"\1", regex=True)
    return text.mask(text.isin(MISSING), "").iloc[codes]


def _by_value(text: str) -> str:
    """The same for 02134 and 2134, and for true, yes and 1."""
    try:
        return repr(float(text.replace(",", "."))) if len(text) <= 15 else text
    except ValueError:
        return TRUTHS.get(text, text)


def category_positions(table: Table, name: str, known: list[str]) -> np.ndarray:
    """Each cell's place in `known`, or -1. The nearest spelling wins."""
    codes, distinct = pd.factorize(table.text(name))
    first_rows = np.unique(codes, return_index=True)[1]
    exact = {category: place for place, category in enumerate(known)}
    loose = {_by_value(category): place for category, place in exact.items()}
    spellings = zip(distinct.tolist(), categories(table.rows(first_rows), name), strict=True)
    places = [
        exact.get(written.casefold(), exact.get(plain, loose.get(_by_value(plain), -1)))
        for written, plain in spellings
    ]
    return np.array(places, int)[codes]


def _are_padded_codes(sample: pd.Series) -> bool:
    """Postcodes such as 02134, but not one 05 among numbers."""
    return bool(
        sample.str.isdigit().all()
        and sample.str.len().min() == sample.str.len().max() >= 3
        and sample.str.startswith("0").sum() > 1
        and sample.nunique() <= MAX_CATEGORIES
    )


def _decide(table: Table, name: str) -> Reading:
    cells, sample = table.cells(name), table.sample(name)
    if isinstance(cells.dtype, pd.CategoricalDtype) or sample.isin(("true", "false")).any():
        return Reading(categories(table, name), {})
    # A float would merge neighbours among numbers this long. Only a clock's may be merged.
    if sample.str.fullmatch(r"\d{17,}").any() and "time" not in name.lower():
        return Reading(categories(table, name), {})
    if len(sample) and holds_times(sample.str.removesuffix(".0")):
        days, order = read_times(table, name)
        return Reading(days, {"time": order})
    if len(sample) and not pd.api.types.is_numeric_dtype(cells):
        few_digits = sample.str.contains(r"\d").mean() < 0.3
        if few_digits or _are_padded_codes(sample):
            return Reading(categories(table, name), {})
    numbers = table.parse(name)
    odd = numbers.other | (numbers.unclear[0] if numbers.unclear and numbers.unit_count else False)
    if odd.any():
        readable = numbers.values[np.isfinite(numbers.values)]
        # Grades such as 1, 2, 3a are categories; a stray word among measurements is a slip.
        is_text = numbers.other.sum() >= len(readable) or numbers.unit_count > MOST_UNITS
        if is_text or len(np.unique(readable)) < FEW_VALUES:
            return Reading(categories(table, name), {})
    remedy = "The column is mostly numbers: give one, leave the cell empty, or use --categorical."
    values = table.checked(name, numbers, remedy)
    codes = missing_codes(values)
    return Reading(without(values, codes), numbers.style | ({"missing": codes} if codes else {}))


def read_feature(table: Table, name: str) -> Reading:
    """Decide what the column holds. The table remembers it."""
    if name not in table.readings:
        table.readings[name] = _decide(table, name)
    return table.readings[name]


def read_as(table: Table, name: str, style: dict[str, Any]) -> np.ndarray:
    """A column of numbers or times, in the style that it had in training."""
    earlier = table.readings.get(name)
    if earlier and earlier.kind != "category" and earlier.style == style:
        return earlier.cells
    if "time" in style:
        return read_times(table, name, style["time"])[0]
    return without(table.checked(name, table.parse(name, style)), style.get("missing", []))
