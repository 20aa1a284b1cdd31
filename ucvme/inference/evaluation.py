"""Scoring a table's labelled rows, never with a model that trained on them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import torch

from ucvme.config import Columns
from ucvme.datasets.readings import categories
from ucvme.datasets.roles import split_column
from ucvme.datasets.samples import groups_in, read_split, read_targets, row_names
from ucvme.datasets.tables import Table, read_table
from ucvme.errors import UserError, require
from ucvme.inference.inputs import Data, opened
from ucvme.inference.scores import Scores
from ucvme.inference.seen import SET_ASIDE, TRAINED, Seen

if TYPE_CHECKING:
    from ucvme.inference.model import Model

FEW_NUMBERS, MOST_SUBGROUPS = 20, 200
log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    scores: Scores
    rows: pd.DataFrame


def subgroups(table: Table, name: str, columns: Columns) -> pd.Categorical:
    """Each row's value as it is first written, or its quartile if the column is a measurement."""
    codes, numbers = pd.factorize(categories(table, name)), table.parse(name)
    is_code = columns.meanings.get(table.column(name), {}).get("role") in ("group", "category")
    if len(codes[1]) > FEW_NUMBERS and not numbers.other.any() and not is_code:
        values = pd.Series(numbers.values)
        quartiles = values.groupby(np.searchsorted(values.quantile([0.25, 0.5, 0.75]), values))
        ends = quartiles.transform("min"), quartiles.transform("max")
        text = ends[0].map("{:g}".format) + " to " + ends[1].map("{:g}".format)
        text, order = text.mask(values.isna(), "(empty)"), np.argsort(numbers.values)
    elif len(codes[1]) > MOST_SUBGROUPS:
        raise UserError(f"{name!r} has over {MOST_SUBGROUPS} values. Choose another for --by.")
    else:
        text = table.text(name).groupby(codes[0]).transform("first")
        text = text.mask(codes[1][codes[0]] == "", "(empty)")
        order = np.lexsort([text.to_numpy(str), numbers.values])
    return pd.Categorical(text, text.iloc[order].unique())


def _candidates(model: "Model", table: Table, split: str | None) -> tuple[Table, str | None, bool]:
    """The rows to look among, their split, and whether the run itself drew that split."""
    if split not in (None, "train", "val", "test"):
        raise UserError(f"split must be train, val or test, not {split!r}.")
    columns = model.record.columns
    sides = read_split(table, columns)
    if split == "val" and model.seen and not (sides == "val").any():
        return table.rows(sides == "train"), split, True
    if split_column(table, columns) is None:
        if split:
            table.column(columns.split_column or "split")
        return table, None, False
    return table.rows(sides == (split or "test")), split or "test", False


def _folds(seen: Seen, entries: np.ndarray, split: str | None, is_drawn: bool) -> np.ndarray:
    """Each row's fold: SET_ASIDE if the model may score it, and TRAINED if none is to."""
    is_known = entries >= 0
    folds = np.where(is_known, seen.folds[entries], SET_ASIDE)
    if is_drawn:
        wanted = folds == SET_ASIDE if (seen.folds == SET_ASIDE).any() else folds >= 0
        return np.where(is_known & wanted, folds, TRAINED)
    # The user's own split stands as given, though `fit` found copies on both sides of it.
    return np.where(seen.twinned[entries] & (split in ("val", "test")), SET_ASIDE, folds)


def evaluate(
    model: "Model",
    data: Data,
    root: str | Path | None = None,
    coverage: float | None = None,
    split: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Evaluation:
    record, seen, widths = model.record, model.seen, model.half_widths(coverage)
    table, split, is_drawn = _candidates(model, read_table(data), split)
    truth = read_targets(table, record.columns)
    labeled = ~np.isnan(truth).all(1)
    if not labeled.any():
        which = f"{split} rows. Choose others with --split" if split else "rows"
        raise UserError(f"{table.name} has no labelled {which}.")
    table, truth, everything = table.rows(labeled), truth[labeled], np.arange(labeled.sum())
    require("by", by, (str, list, tuple, type(None)), "a column's name, or a list of them")
    names = [by] if isinstance(by, str) else by or []
    parts = {name: subgroups(table, name, record.columns) for name in names}

    opinion, unfamiliar = np.zeros((3, *truth.shape), np.float32), np.zeros(len(table), bool)
    folds = np.full(len(table), SET_ASIDE)
    with opened(table, record, model.scorer, root) as inputs:
        if seen:
            entries = seen.find(inputs.keys(everything, truth, bool(seen.numbered)))
            folds = _folds(seen, entries, split, is_drawn)
            opinion = seen.opinions[:, entries]
        elif split in (None, "train"):
            log.warning("This run cannot tell which rows trained it. Those will score too well.")
        kept, new = folds != TRAINED, np.flatnonzero(folds == SET_ASIDE)
        if not kept.any():
            raise UserError(
                f"{table.name} has none of the rows that this run held out."
                if is_drawn
                else f"Every row to score in {table.name} trained this run, and none was held out "
                "in a fold. Evaluate other rows, or use --split val."
            )
        opinion[:, new], unfamiliar[new] = inputs.assess(model.predictor, record.familiarity, new)
    if not (kept.all() or is_drawn):
        log.warning("Left out %d rows that trained the run and were in no fold.", (~kept).sum())
    if (folds >= 0).any():
        log.info("%d rows trained the run, so they are scored out of fold.", (folds >= 0).sum())

    about = {"name": row_names(table, record.columns), "out_of_fold": folds >= 0}
    about["group"] = groups_in(table, record.columns.group)
    outputs = record.scaling.outputs(torch.from_numpy(opinion))
    rows = model.beside_labels(outputs, truth, widths, unfamiliar).assign(**about)[kept]
    scores = model.score(rows)
    if parts:
        scores["by"] = {
            name: {str(value): model.score(part) for value, part in rows.groupby(values[kept])}
            for name, values in parts.items()
        }
    if record.inputs.kind == "video":
        scores["clips"] = record.config.clips
    return Evaluation(scores, rows)
