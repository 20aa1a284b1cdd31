"""Columns that name rows or patients. A model would learn them by heart."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from ucvme.datasets.readings import Reading

INDIVIDUAL = (
    r"(patient|pat|pt|subject|subj|participant|person|individual|donor|animal|mouse|rat|"
    r"customer|client|user|student|speaker|household|case|specimen)"
)
NUMBER = r"(id|no|nr|num|number|code|key|name)"
NAMES_INDIVIDUAL = re.compile(rf"{INDIVIDUAL} ?{NUMBER}|id {INDIVIDUAL}|mrn|u?subjid")
NAMES_IDENTIFIER = re.compile(rf"(.* )?(id|identifier|[gu]?uid|[epsr]id)|id .*|{INDIVIDUAL}")
NAMES_ROW = re.compile(
    rf"(.* )?{NUMBER}|.*(accession|serial|barcode).*|(row|record|sample|obs|line)( ?id| index)?|"
    r"index|idx|level 0|unnamed \d+|#"
)
NAMES_MEASURE = re.compile(
    r"\b(year|month|week|day|date|hour|minute|second|time|timestamp|age|dose|depth|distance|"
    r"temperature|cycle|price|amount)s?\b"
)
NEARLY_ALL, FEWEST_GROUPS = 0.95, 10


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", spaced)).casefold()


def is_running(values: np.ndarray) -> bool:
    """Consecutive whole numbers, in any order."""
    ordered = np.sort(values)
    return len(values) >= 8 and ordered[0] % 1 == 0 and bool((np.diff(ordered) == 1).all())


def _were_handed_out(distinct: np.ndarray, count: int) -> bool:
    """Measurements this close together would often coincide; numbers given out never do."""
    if len(distinct) < 8 or np.abs(distinct).max() > 2**53:
        return False
    step = np.gcd.reduce(np.diff(distinct).astype(np.int64))
    low, high = np.quantile(distinct, [0.25, 0.75])
    expected_repeats = count**2 / (6 * ((high - low) / step + 1))
    share_a_prefix = distinct[0] >= 1e5 and np.ptp(distinct) < distinct[0] / 100
    too_few_repeats = expected_repeats > 10 * (count - len(distinct) + 1)
    return bool(is_running(distinct) or too_few_repeats or share_a_prefix)


def _are_numbered(distinct: pd.Series) -> bool:
    """P001, P002 and so on."""
    prefixes = distinct.str.replace(r"\d+$", "", regex=True)
    return bool(prefixes.nunique() == 1 and prefixes.iloc[0] and (prefixes != distinct).all())


def identifies(
    name: str, reading: Reading, by_name: bool = False
) -> Literal["row", "group", "category"] | None:
    """What the column's values name, if they are no measurement."""
    words, cells = _words(name), reading.cells
    if isinstance(cells, pd.Series):
        present = cells[cells != ""]
        distinct = present.drop_duplicates()
    else:
        present = cells[~np.isnan(cells)]
        if (present % 1).any() or "unit" in reading.style:
            return None
        distinct = np.unique(present)
    individual = NAMES_INDIVIDUAL.fullmatch(words)
    named = individual or NAMES_IDENTIFIER.fullmatch(words)
    if len(distinct) < 2 or (reading.kind == "time" and not named):
        return None
    if individual:
        return "group" if len(distinct) < len(present) else "row"
    if len(distinct) >= NEARLY_ALL * len(present):
        if named or NAMES_ROW.fullmatch(words):
            return "row"
        if reading.kind == "category":
            return None if by_name else "row"
        is_measure = NAMES_MEASURE.search(words)
        return "row" if not is_measure and _were_handed_out(distinct, len(present)) else None
    if named:
        return "group" if len(distinct) >= FEWEST_GROUPS else "category"
    are_small_sets = reading.kind == "category" and len(distinct) >= max(20, len(present) / 20)
    return "group" if are_small_sets and _are_numbered(distinct) else None
