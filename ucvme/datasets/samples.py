"""A table, checked and read by the roles of its columns."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ucvme.config import Columns, Config
from ucvme.datasets.features import FeatureSource
from ucvme.datasets.images import ImageSource
from ucvme.datasets.paths import files_in, kind_of, path_column, paths_in
from ucvme.datasets.source import Kind, Source
from ucvme.datasets.tables import MISSING, Table
from ucvme.datasets.video import VideoSource
from ucvme.errors import UserError
from ucvme.losses import inverse_propensity

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "unlabeled", "unlabelled", ""), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Samples:
    """One entry a row, in the user's units."""

    table: Table
    columns: Columns  # spelled as the table spells them
    kind: Kind
    paths: list[Path]  # empty for a table of features
    features: list[str]  # empty for files
    targets: np.ndarray  # [rows, targets], NaN where missing
    split: np.ndarray  # train, val or test
    groups: np.ndarray | None
    variance: np.ndarray | None
    propensity: np.ndarray | None

    @property
    def labeled(self) -> np.ndarray:
        return ~np.isnan(self.targets).all(1)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """Inverse propensities of labelled rows, with mean 1."""
        if self.propensity is None:
            return np.ones(len(rows))
        scores = torch.tensor(self.propensity[rows])
        return inverse_propensity(scores, torch.ones(len(rows), dtype=torch.bool)).numpy()

    def names(self, rows: np.ndarray) -> list[str]:
        """What a user would call these rows."""
        if self.columns.input:
            return list(self.table.rows(rows).text(self.columns.input))
        return [f"row {number}" for number in self.table.frame.index[rows]]


def read_split(table: Table) -> np.ndarray:
    if table.find("split") is None:
        return np.full(len(table), "train")
    split = table.text("split").str.lower().map(SPLIT_NAMES)
    table.refuse("split", split.isna().to_numpy(), "Write train, val or test.")
    return split.to_numpy(str)


def read_numbers(table: Table, names: list[str]) -> np.ndarray:
    return np.stack([table.numbers(name) for name in names], axis=1)


def _read_groups(table: Table, column: str) -> np.ndarray:
    """A code for each group. A row with no group is one of its own."""
    text = table.text(column).str.casefold()
    codes = pd.factorize(text)[0]
    return np.where(text.isin(MISSING), len(text) + np.arange(len(text)), codes)


def _spelled_as_in(table: Table, columns: Columns) -> Columns:
    def spelled(role: str | list[str] | None) -> str | list[str] | None:
        if isinstance(role, list):
            return [table.column(str(name)) for name in role]
        return role and table.column(role)

    return Columns(**{key: spelled(role) for key, role in vars(columns).items()})  # type: ignore[arg-type]


def _with_folder(table: Table, column: str, known: list[Path], folder: Path) -> Table:
    """Add, as unlabelled rows, the folder's files that the table does not already list."""
    listed = {path.resolve() for path in known}
    found = ((folder / name).resolve() for name in files_in(folder, kind_of(known)))
    added = pd.DataFrame({column: [str(path) for path in found if path not in listed]}, dtype=str)
    added.index += table.frame.index[-1] + 1
    return replace(table, frame=pd.concat([table.frame, added]))


def read_samples(
    table: Table, columns: Columns, root: Path | None = None, unlabeled: Path | None = None
) -> Samples:
    if not len(table):
        raise UserError(f"{table.name} has no rows.")
    columns, root = _spelled_as_in(table, columns), root or table.folder
    roles = [*columns.target, *(columns.variance or []), columns.propensity, table.find("split")]
    # A first column with no heading is a saved index.
    reserved = {*roles, columns.group, *(columns.ignore or []), "", "Unnamed: 0"}
    features = [table.column(name) for name in table.frame.columns if name not in reserved]
    columns = replace(columns, input=columns.input or path_column(table, features, root))
    paths = paths_in(table, columns.input, root) if columns.input else []
    if unlabeled is not None:
        if not columns.input:
            raise UserError("--unlabeled is for files. Add unlabelled rows to the table itself.")
        table = _with_folder(table, columns.input, paths, unlabeled)
        paths = paths_in(table, columns.input, root)
    if not paths and not features:
        raise UserError(f"{table.name} has no column of features or of paths.")

    targets, split = read_numbers(table, columns.target), read_split(table)
    targets[split == "test"] = np.nan  # nothing downstream can read a test label
    trains = ~np.isnan(targets) & (split == "train")[:, None]
    variance = propensity = None
    if columns.variance:
        if len(columns.variance) != len(columns.target):
            raise UserError("Give one --variance column for each target, in the same order.")
        variance = read_numbers(table, columns.variance)
        for name, bad in zip(columns.variance, (trains & ~(variance >= 0)).T, strict=True):
            table.refuse(name, bad, "Each label needs a variance of 0 or more.")
    if columns.propensity:
        propensity = table.numbers(columns.propensity)
        bad = ~np.isnan(targets).all(1) & ~((propensity >= 0) & (propensity <= 1))
        table.refuse(columns.propensity, bad, "Each label needs a propensity from 0 to 1.")
    return Samples(
        table,
        columns,
        kind_of(paths) if paths else "table",
        paths,
        [] if paths else features,
        targets,
        split,
        _read_groups(table, columns.group) if columns.group else None,
        variance,
        propensity,
    )


def open_source(
    kind: Kind, table: Table, paths: list[Path], features: list[str], config: Config
) -> Source:
    """Read and check every input."""
    if kind == "image":
        return ImageSource(paths, config.size)
    if kind == "video":
        return VideoSource(paths, config.size, config.frames, config.frame_step)
    return FeatureSource(table, features)
