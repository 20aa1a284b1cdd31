"""What each column is for. It is decided once, when fitting, and the run keeps it."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ucvme.config import Columns
from ucvme.datasets.identifiers import identifies
from ucvme.datasets.path_columns import path_column
from ucvme.datasets.readings import Reading, categories, read_feature
from ucvme.datasets.tables import Table
from ucvme.errors import UserError, listing

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "unlabeled", "unlabelled", ""), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
NAMES_SPLIT = re.compile(r".*(set|split|fold|partition)", re.IGNORECASE)
SAVED_INDEX = ("", "Unnamed: 0")
log = logging.getLogger(__name__)


def _holds_split(table: Table, name: str) -> bool:
    sample = table.sample(name)
    if not sample.isin(SPLIT_NAMES).any():
        return False
    words = set(categories(table, name).unique()) - {""}
    sides = {SPLIT_NAMES[word] for word in words & SPLIT_NAMES.keys()}
    if NAMES_SPLIT.fullmatch(name) or ("train" in sides and len(sides) > 1):
        return len(words) <= 6  # a stray word among them is then refused by its row
    return words <= SPLIT_NAMES.keys() and words != {"valid"}


def split_column(table: Table, columns: Columns | None = None) -> str | None:
    """The column of train, val and test, under whatever name."""
    if columns and columns.split_column and (saved := table.find(columns.split_column)):
        return saved
    taken = {table.find(name) for name in (*columns.named, *columns.meanings)} if columns else set()
    if (named := table.find("split")) and named not in taken:
        return named
    free = [name for name in table.frame.columns if name not in taken and name not in SAVED_INDEX]
    found = [name for name in free if table.cells(name).dtype.kind == "O"]
    found = [name for name in found if _holds_split(table, name)]
    if len(found) > 1:
        raise UserError(
            f"{table.name} has several columns of train and test ({listing(found)}). Choose with "
            "--split-column, or remove the others."
        )
    return found[0] if found else None


def _spelled_as_in(table: Table, columns: Columns) -> Columns:
    def spelled(role: str | list[str]) -> str | list[str]:
        return [table.column(n) for n in role] if isinstance(role, list) else table.column(role)

    roles: Any = {key: spelled(role) for key, role in columns.roles.items()}
    columns = Columns(**roles)
    asked = {*(columns.features or []), *(columns.categorical or [])}
    for key in ("target", "input", "variance", "split_column", "ignore"):
        if both := sorted(asked.intersection(np.atleast_1d(roles.get(key, [])).tolist())):
            flag = key.replace("_", "-")
            raise UserError(f"{both[0]!r} is given as a feature and as --{flag}. Choose one.")
    return columns


def _as_categories(table: Table, name: str) -> None:
    table.readings[name] = Reading(categories(table, name), {})


def _identifiers(table: Table, names: list[str], strict: bool) -> dict[str, str]:
    """Unless `strict`, the columns will go unused, so one that cannot be read is no error."""
    found: dict[str, str] = {}
    for name in names:
        try:
            kind = identifies(name, read_feature(table, name))
        except UserError:
            # A column of identifiers may mix 1041 and 1041b.
            kind = identifies(name, Reading(categories(table, name), {}), by_name=True)
            if strict and kind is None:
                raise
        if kind:
            found[name] = kind
    return found


def _describe(reading: Reading) -> str:
    cells = reading.cells
    if (cells == "").all() if isinstance(cells, pd.Series) else np.isnan(cells).all():
        return "unused: empty"
    return reading.kind


def assign_roles(table: Table, columns: Columns, root: Path) -> tuple[Columns, list[str]]:
    """The columns' roles, with those filled in that the user left open; and the features."""
    table.readings.clear()
    columns = _spelled_as_in(table, columns)
    columns = replace(columns, split_column=split_column(table, columns))
    taken = {*columns.named, *SAVED_INDEX}
    free = [table.column(name) for name in table.frame.columns if name not in taken]
    columns = replace(columns, input=columns.input or path_column(table, free, root))
    free = [name for name in free if name != columns.input]
    takes_all = not columns.input and not columns.features
    identifiers = _identifiers(table, free, takes_all) if takes_all or not columns.group else {}
    groups = [name for name, kind in identifiers.items() if kind == "group"]
    if groups and not columns.group:
        if len(groups) > 1:
            raise UserError(
                f"{table.name} has several repeated identifiers ({listing(groups)}). Name with "
                "--group the one whose rows must stay in one split."
            )
        columns = replace(columns, group=groups[0])

    chosen = {*(columns.features or []), *(columns.categorical or [])}
    if takes_all:
        chosen |= {name for name in free if identifiers.get(name, "category") == "category"}
    features = [name for name in table.frame.columns if name in chosen]
    codes = [name for name, kind in identifiers.items() if kind == "category"]
    for name in [*(columns.categorical or []), *codes]:
        _as_categories(table, name)
    if not columns.input and not features:
        hint = f" {listing(list(identifiers))} only names rows; --features overrides that."
        raise UserError(
            f"{table.name} has no column of features or of paths.{hint if identifiers else ''}"
        )

    roles = dict.fromkeys(table.frame.columns, "unused")
    roles |= {name: "unused: identifier" for name, kind in identifiers.items() if name not in codes}
    for key, names in columns.roles.items():
        role = {"ignore": "unused", "split_column": "split"}.get(key, key)
        roles |= dict.fromkeys(names if isinstance(names, list) else [names], role)
    roles |= {name: _describe(read_feature(table, name)) for name in features}
    return replace(columns, meanings={name: {"role": r} for name, r in roles.items()}), features


def log_meanings(table: Table, columns: Columns) -> None:
    """One line for each thing that columns were taken for."""
    lines: dict[str, list[str]] = {}
    for name, meaning in columns.meanings.items():
        is_feature = meaning["role"] in ("number", "time")
        style = table.readings[name].style if is_feature else meaning
        notes = [style[key] for key in ("unit", "time") if style.get(key)]
        if codes := [f"{code:.12g}" for code in style.get("missing", [])]:
            notes.append(f"{' and '.join(codes)} = missing")
        shown = (name or "(no heading)") + (f" ({', '.join(notes)})" if notes else "")
        lines.setdefault(meaning["role"], []).append(shown)
    rows = [f"  {role:<19}{listing(names, 40)}" for role, names in lines.items()]
    if columns.input and "unused" in lines:
        rows.append("To use a column beside the files, name it with --features.")
    log.info("%s has these columns:\n%s", table.name, "\n".join(rows))
