"""Which rows train, which pick the checkpoint and which calibrate the intervals."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ucvme.datasets.options import SplitOptions
from ucvme.datasets.samples import Samples
from ucvme.errors import UserError

MIN_LABELS = 4
HELD_OUT_SHARE = 0.2
FOLDED_LABELS, FOLD_ROWS = 1000, 2000
MIN_CALIBRATION = 10  # nine is the least that gives a 90% interval
MIN_SELECTION = 8  # fewer would pick a checkpoint by luck; the last one is then kept
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """Row positions. With no `selection` rows, the last checkpoint is kept."""

    labeled: np.ndarray
    unlabeled: np.ndarray
    selection: np.ndarray
    calibration: np.ndarray
    folds: tuple[np.ndarray, ...] = ()  # of labelled training rows, each held out in its turn

    @property
    def training(self) -> np.ndarray:
        return np.union1d(self.labeled, self.unlabeled)

    @property
    def validation(self) -> np.ndarray:
        return np.union1d(self.selection, self.calibration)


def find_units(samples: Samples, digests: np.ndarray) -> np.ndarray:
    """A code for each row. Rows of one group, and duplicates, share it and stay on one side."""
    digests = samples.fingerprints(digests)
    count = len(digests)
    duplicates = pd.factorize(digests)[0]
    groups = duplicates if samples.groups is None else samples.groups
    links = coo_array((np.ones(count), (duplicates, count + groups)), shape=(3 * count,) * 2)
    return connected_components(links, directed=False)[1][duplicates]


def deal(units: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` parts each row falls in, with a unit's rows together."""
    return np.unique(units, return_inverse=True)[1] % count


def check_given_split(samples: Samples, digests: np.ndarray) -> None:
    """Refuse a group that the user's own split cuts in two, and report inputs on both sides."""
    if samples.groups is not None and samples.columns.group:
        sides = pd.Series(samples.split).groupby(samples.groups).transform("nunique")
        remedy = "That group is in more than one split. Move all its rows into one."
        samples.table.refuse(samples.columns.group, (sides > 1).to_numpy(), remedy)
    for side in ("val", "test"):
        twins = (samples.split == side) & np.isin(digests, digests[samples.split == "train"])
        if twins.any():
            first = samples.names(np.flatnonzero(twins)[:1])[0]
            message = "%d %s rows have a duplicate among the training rows, such as %s."
            log.warning(message, twins.sum(), side, first)


def _check_labels(samples: Samples, units: np.ndarray, least: int) -> None:
    for name, values in zip(samples.columns.target, samples.targets.T, strict=True):
        usable = (samples.split == "train") & ~np.isnan(values)
        if (count := len(np.unique(units[usable]))) < least:
            raise UserError(
                f"{name!r} has {count} training label(s), counting a group or duplicates as one "
                f"sample. At least {least} are needed."
            )
        if np.ptp(values[usable]) == 0:
            raise UserError(
                f"Every training label of {name!r} is {values[usable][0]:g}. At least 2 different "
                "values are needed."
            )


def _shuffled_units(
    samples: Samples, rows: np.ndarray, units: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The units of `rows`, in an order whose every stretch holds each target in proportion."""
    distinct, position = np.unique(units[rows], return_inverse=True)
    has_label = pd.DataFrame(~np.isnan(samples.targets[rows])).groupby(position).any().to_numpy()
    rarest = np.where(has_label, has_label.sum(0), np.inf).argmin(1)
    ranks = pd.Series(rng.random(len(distinct))).groupby(rarest)
    return distinct[np.argsort((ranks.rank() - 0.5) / ranks.transform("size"), kind="stable")]


def _check_sides(samples: Samples, training: np.ndarray, held: np.ndarray) -> None:
    for name, values in zip(samples.columns.target, samples.targets.T, strict=True):
        if np.isnan(values[training]).all() or (len(held) and np.isnan(values[held]).all()):
            raise UserError(f"{name!r} needs labels in both the training and the validation rows.")


def _holding_out(
    samples: Samples, units: np.ndarray, selection: np.ndarray, calibration: np.ndarray
) -> Split:
    trains = samples.split == "train"
    held = np.union1d(selection, calibration)
    trains &= ~np.isin(units, units[held[trains[held]]])  # the user's own split stands as given
    labeled = np.flatnonzero(trains & samples.labeled)
    _check_sides(samples, labeled, held)
    return Split(labeled, np.flatnonzero(trains & ~samples.labeled), selection, calibration)


def plan_split(samples: Samples, units: np.ndarray, options: SplitOptions, seed: int) -> Split:
    """With folds, every training label trains, and any validation rows only calibrate."""
    # Salted: data that were themselves drawn from seed 0 would else be split by their first column.
    rng, nothing = np.random.default_rng([seed, 0x5B117]), np.zeros(0, int)
    given = np.flatnonzero(samples.labeled & (samples.split == "val"))
    draws_own = options.folds or not len(given)
    _check_labels(samples, units, 2 if len(given) else MIN_LABELS)
    pool = np.flatnonzero(samples.labeled & (samples.split == "train")) if draws_own else given
    order = _shuffled_units(samples, pool, units, rng)

    def rows_of(chosen: np.ndarray) -> np.ndarray:
        return pool[np.isin(units[pool], chosen)]

    if options.folds:
        parts = np.array_split(order, min(options.folds, len(order)))
        if len(pool) > FOLDED_LABELS:  # one fold then has rows enough
            parts = [order[: max(min(len(order) // 4, len(order) * FOLD_ROWS // len(pool)), 1)]]
        folds = tuple(map(rows_of, parts))
        for fold in folds:
            _check_sides(samples, np.setdiff1d(pool, fold), nothing)
        return replace(_holding_out(samples, units, nothing, given), folds=folds)
    if draws_own:
        least = min(MIN_CALIBRATION, len(order) // 2)
        order = order[: max(round(HELD_OUT_SHARE * len(order)), least)]
    if options.calibration_share == 0:  # as published: every validation row picks the checkpoint
        return _holding_out(samples, units, rows_of(order), rows_of(order))
    picking = len(order) - max(round(options.calibration_share * len(order)), MIN_CALIBRATION)
    picking = min(picking, options.selection_rows * len(order) // len(rows_of(order)))
    if picking < 1 or len(rows_of(order[:picking])) < MIN_SELECTION:
        picking = 0
    return _holding_out(samples, units, rows_of(order[:picking]), rows_of(order[picking:]))
