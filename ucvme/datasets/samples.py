"""A table, checked and read by the roles of its columns."""

import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ucvme.config import Columns, Config
from ucvme.datasets.features import FeatureSource, raw_names
from ucvme.datasets.images import ImageSource
from ucvme.datasets.outliers import WILD_SHARE, missing_codes, wild, without
from ucvme.datasets.path_columns import paths_in
from ucvme.datasets.paths import files_in, kind_of
from ucvme.datasets.readings import categories, read_as, read_feature
from ucvme.datasets.roles import SPLIT_NAMES, assign_roles, log_meanings, split_column
from ucvme.datasets.source import InputSpec, Kind, Source
from ucvme.datasets.tables import Table
from ucvme.datasets.video import VideoSource
from ucvme.errors import UserError, listing
from ucvme.losses import inverse_propensity

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Samples:
    """One entry a row, in the user's units."""

    table: Table
    columns: Columns  # spelled as the table spells them
    kind: Kind
    paths: list[Path]  # empty for a table of features
    features: list[str]  # beside files, only those that were asked for
    targets: np.ndarray  # [rows, targets], NaN where missing
    split: np.ndarray  # train, val or test
    groups: np.ndarray | None
    variance: np.ndarray | None
    propensity: np.ndarray | None
    # Rows with a wild label, which is NaN in `targets`; and their labels as given, [rows, targets].
    suspect: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    suspect_labels: np.ndarray = field(default_factory=lambda: np.zeros((0, 1)))

    @property
    def labeled(self) -> np.ndarray:
        return ~np.isnan(self.targets).all(1)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """Inverse propensities of labelled rows, with mean 1."""
        if self.propensity is None:
            return np.ones(len(rows))
        scores = torch.tensor(self.propensity[rows])
        return inverse_propensity(scores, torch.ones(len(rows), dtype=torch.bool)).numpy()

    def repeats(self, digests: np.ndarray) -> bool:
        """Whether the features take so few values that new rows will repeat these by chance."""
        if self.kind != "table":
            return False
        distinct = len(pd.unique(digests[self.labeled]))
        heads = (np.asarray(read_feature(self.table, n).cells[:10_000]) for n in self.features)
        log_combinations = sum(math.log(len(pd.unique(cells))) for cells in heads)
        return distinct < 10 or (distinct < 100 and log_combinations <= math.log(10 * distinct))

    def fingerprints(self, digests: np.ndarray) -> np.ndarray:
        """Equal for rows that are copies of one sample, given a digest of each row's input.

        Rows that repeat by chance are separate measurements, and holding them out together would
        widen the intervals for nothing.
        """
        if not self.repeats(digests):
            return digests
        rows = pd.DataFrame(self.targets).assign(features=digests)
        return pd.util.hash_pandas_object(rows, index=False).to_numpy()

    def names(self, rows: np.ndarray) -> list[str]:
        return row_names(self.table.rows(rows), self.columns)


def row_names(table: Table, columns: Columns) -> list[str]:
    """What a user would call these rows."""
    if columns.input and table.find(columns.input):
        return list(table.text(columns.input))
    names = [f"row {number}" for number in table.frame.index]
    own = [n for n, meaning in columns.meanings.items() if meaning["role"] == "unused: identifier"]
    for column in (name for name in [*own, columns.group] if name and table.find(name)):
        return [f"{name}: {cell}" for name, cell in zip(names, table.text(column), strict=True)]
    return names


def read_split(table: Table, columns: Columns | None = None) -> np.ndarray:
    if (name := split_column(table, columns)) is None:
        return np.full(len(table), "train")
    split = categories(table, name).map(SPLIT_NAMES)
    table.refuse(name, split.isna().to_numpy(), "Write train, val or test.")
    return split.to_numpy(str)


def read_targets(table: Table, columns: Columns) -> np.ndarray:
    """A later table's labels, read as `fit` read its own."""
    labels = []
    for name in columns.target:
        values = read_as(table, name, columns.meanings.get(name, {}))
        labels.append(without(values, _announced_codes(name, values)))
    return np.stack(labels, axis=1)


def _announced_codes(name: str, values: np.ndarray) -> list[float]:
    codes = missing_codes(values)
    for code in codes:
        message = "%r is %.12g in %d rows, apart from all its other values: taken as unlabelled."
        log.warning(message, name, code, (values == code).sum())
    return codes


def _learn_targets(
    table: Table, columns: Columns, split: np.ndarray
) -> tuple[Columns, np.ndarray, np.ndarray, np.ndarray]:
    """The columns with each target's style; the labels as given and as used; the wild ones."""
    meanings, found = dict(columns.meanings), []
    for name in columns.target:
        numbers = table.parse(name)
        # Nothing downstream can read a test label.
        given = np.where(split == "test", np.nan, table.checked(name, numbers))
        codes = _announced_codes(name, given)
        meanings[name] = meanings[name] | numbers.style | ({"missing": codes} if codes else {})
        labels, trains = without(given, codes), split == "train"
        # Validation labels have no say in which labels train.
        odd = np.where(trains, wild(np.where(trains, labels, np.nan)), wild(labels))
        coded = np.isin(given, codes)
        if coded.sum() <= WILD_SHARE * np.isfinite(given).sum():  # so few may be typing errors
            odd |= coded
        found.append((given, np.where(odd, np.nan, labels), odd))
    given, usable, odd = (np.stack(part, axis=1) for part in zip(*found, strict=True))
    return replace(columns, meanings=meanings), given, usable, odd


def _read_groups(table: Table, column: str) -> np.ndarray:
    """A code for each group. A row with no group is one of its own."""
    text = categories(table, column)
    return np.where(text == "", len(text) + np.arange(len(text)), pd.factorize(text)[0])


def groups_in(table: Table, column: str | None) -> np.ndarray:
    """Of a later table, which may lack the run's column of groups."""
    if column and table.find(column):
        return _read_groups(table, column)
    if column:
        log.warning("%s has no column %r, so each row counts as a group.", table.name, column)
    return np.arange(len(table))


def _refuse_cut_groups(table: Table, column: str, groups: np.ndarray, split: np.ndarray) -> None:
    sides = pd.Series(pd.factorize(split)[0]).groupby(groups).transform("nunique")
    remedy = (
        "That identifier is in more than one split. Move its rows into one, or, if that is meant, "
        "name the column with --ignore or --categorical."
    )
    table.refuse(column, (sides > 1).to_numpy(), remedy)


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
    root, asked_group = root or table.folder, columns.group
    columns, features = assign_roles(table, columns, root)
    paths = paths_in(table, columns.input, root) if columns.input else []
    if unlabeled is not None:
        if not columns.input:
            raise UserError("--unlabeled is for files. Add unlabelled rows to the table itself.")
        if features:
            raise UserError("--unlabeled files have no --features. Add their rows to the table.")
        table = _with_folder(table, columns.input, paths, unlabeled)
        paths = paths_in(table, columns.input, root)

    split = read_split(table, columns)
    columns, given, targets, is_wild = _learn_targets(table, columns, split)
    trains = ~np.isnan(targets) & (split == "train")[:, None]
    variance = propensity = None
    if columns.variance:
        if len(columns.variance) != len(columns.target):
            raise UserError("Give one --variance column for each target, in the same order.")
        variance = np.stack([table.numbers(name) for name in columns.variance], axis=1)
        for name, bad in zip(columns.variance, (trains & ~(variance >= 0)).T, strict=True):
            table.refuse(name, bad, "Each label needs a variance of 0 or more.")
    if columns.propensity:
        propensity = table.numbers(columns.propensity)
        bad = ~np.isnan(targets).all(1) & ~((propensity >= 0) & (propensity <= 1))
        table.refuse(columns.propensity, bad, "Each label needs a propensity from 0 to 1.")
    groups = _read_groups(table, columns.group) if columns.group else None
    if columns.group and groups is not None and not asked_group:
        _refuse_cut_groups(table, columns.group, groups, split)
    log_meanings(table, columns)
    kind, suspect = kind_of(paths) if paths else "table", np.flatnonzero(is_wild.any(1))
    facts = (targets, split, groups, variance, propensity, suspect, given[suspect])
    samples = Samples(table, columns, kind, paths, features, *facts)
    if len(suspect):
        first = given[suspect, is_wild[suspect].argmax(1)]
        shown = [f"{name} ({y:g})" for name, y in zip(samples.names(suspect), first, strict=True)]
        log.warning("Labels far from all the others are left out: %s.", listing(shown))
    return samples


def check_bounds(samples: Samples, bounds: list[float] | None) -> None:
    low, high = bounds or (-np.inf, np.inf)
    for name, labels in zip(samples.columns.target, samples.targets.T, strict=True):
        outside = (labels < low) | (labels > high)
        samples.table.refuse(name, outside, "That label is outside --bounds. Correct either.")


def open_source(
    kind: Kind, table: Table, paths: list[Path], features: list[str], config: Config
) -> Source:
    """Read and check every input."""
    if kind == "image":
        return ImageSource(paths, config.size)
    if kind == "video":
        return VideoSource(paths, config.size, config.frames, config.frame_step)
    return FeatureSource(table, features)


def columns_beside(table: Table, spec: InputSpec) -> FeatureSource | None:
    """The features that a run on files also takes."""
    if spec.kind == "table" or not spec.features:
        return None
    columns = FeatureSource(table, raw_names(spec.features))
    columns.use(spec)
    return columns
