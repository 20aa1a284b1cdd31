"""Calibrating a predictor, and scoring it, on rows that it did not train on."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ucvme.datasets.examples import Examples
from ucvme.datasets.features import FeatureSource
from ucvme.datasets.samples import Samples
from ucvme.datasets.source import spread
from ucvme.datasets.splits import Split
from ucvme.inference.calibration import Calibration, limits, own_deviation, tied_ends
from ucvme.inference.familiarity import MOST_ROWS, Familiarity, appearance
from ucvme.inference.inputs import Inputs
from ucvme.inference.model import DEFAULT_COVERAGE, Model
from ucvme.inference.scores import for_json
from ucvme.inference.seen import SET_ASIDE, TRAINED, Seen
from ucvme.predictors.scoring import Scorer

ENOUGH_VALIDATION = 100  # units, which then calibrate without the folds' help
MANY_COPIES = 0.1


def _inputs(model: Model, samples: Samples, examples: Examples) -> Inputs:
    source, spec = examples.source, model.record.inputs
    cells = source if spec.kind == "table" else examples.columns
    if cells and not isinstance(cells, FeatureSource):  # the card holds only the encoded features
        cells = FeatureSource(samples.table, [])
        cells.use(spec)
    assert cells is None or isinstance(cells, FeatureSource)
    return Inputs(samples.table, source, replace(model.scorer, columns=examples.columns), cells)


def _familiarity(model: Model, examples: Examples, rows: np.ndarray) -> Familiarity:
    rows = spread(rows, MOST_ROWS)
    seen = Scorer(model.device, "float32", 1)(appearance, examples.source, rows)
    return Familiarity.learn(seen, examples.units[rows])


def _seen(
    samples: Samples, inputs: Inputs, units: np.ndarray, split: Split, out_of_fold: Tensor
) -> Seen:
    """The opinions of the rows that were set aside are still to be filled in."""
    in_fold = np.concatenate([split.labeled[:0], *split.folds])
    parts = [*split.folds, np.setdiff1d(split.labeled, in_fold), split.validation]
    folds = np.repeat([*range(len(split.folds)), TRAINED, SET_ASIDE], list(map(len, parts)))
    rows, given, digests = np.concatenate(parts), samples.targets.copy(), inputs.source.digests
    given[samples.suspect] = samples.suspect_labels
    keys = inputs.keys(rows, given[rows], numbered=False)
    numbered = pd.Series(keys).duplicated().mean() > MANY_COPIES and samples.repeats(digests)
    opinions = np.full((3, *given[rows].shape), np.nan, np.float32)
    opinions[:, : len(in_fold)] = out_of_fold.numpy()
    twinned = np.isin(digests[rows], digests[samples.split != "train"])
    keys = inputs.keys(rows, given[rows], numbered=True) if numbered else keys
    return Seen(keys, rows, units[rows], folds, twinned, opinions, np.array(numbered))


def held_out_rows(
    model: Model, samples: Samples, unfamiliar: np.ndarray | None = None
) -> pd.DataFrame:
    """The fitted table's rows that have a held-out prediction, by position, with their labels."""
    seen = model.seen
    assert seen is not None
    at = np.flatnonzero(seen.folds != TRAINED)
    at = at[np.argsort(seen.positions[at])]
    rows, outputs = seen.positions[at], torch.from_numpy(seen.opinions[:, at])
    widths = [target.half_width(DEFAULT_COVERAGE) for target in model.record.calibration]
    about = {
        "row": samples.table.frame.index[rows],
        "name": samples.names(rows),
        "group": rows if samples.groups is None else samples.groups[rows],
        "out_of_fold": seen.folds[at] >= 0,
    }
    marks = None if unfamiliar is None else np.isin(rows, unfamiliar)
    ours = model.beside_labels(
        model.record.scaling.outputs(outputs), samples.targets[rows], widths, marks
    )
    return pd.DataFrame(about).join(ours).set_axis(rows)


def calibrate(
    model: Model, samples: Samples, examples: Examples, split: Split, out_of_fold: Tensor
) -> tuple[Model, pd.DataFrame]:
    """The finished model, and its held-out predictions beside their labels."""
    record, validation, inputs = model.record, split.validation, _inputs(model, samples, examples)
    labeled = np.union1d(split.labeled, validation)
    familiarity = _familiarity(model, examples, labeled)
    seen = _seen(samples, inputs, examples.units, split, out_of_fold)
    opinion, unfamiliar = inputs.assess(model.predictor, familiarity, validation, warn=False)
    seen.opinions[:, seen.folds == SET_ASIDE] = opinion.numpy()

    calibrates = np.isin(seen.positions, split.calibration)
    if len(np.unique(examples.units[split.calibration])) < ENOUGH_VALIDATION:
        calibrates |= seen.folds >= 0
    rows = seen.positions[calibrates]
    opinion = record.scaling.restore(torch.from_numpy(seen.opinions[:, calibrates]))
    deviations = own_deviation(opinion, model.predictor.has_variance).numpy()
    calibration = []
    for target, labels in enumerate(samples.targets.T):
        bounds = record.config.bounds or tied_ends(labels[labeled])
        residuals = labels[rows] - opinion[0, :, target].numpy().clip(*limits(bounds))
        learned = Calibration.learn(residuals, deviations[:, target], examples.units[rows])
        calibration.append(replace(learned, bounds=list(bounds)))
    medians = np.nanmedian(samples.targets[split.labeled], axis=0).tolist()
    record = replace(record, calibration=calibration, familiarity=familiarity, medians=medians)
    model = replace(model, record=record, seen=seen)

    held_out = held_out_rows(model, samples, validation[unfamiliar])
    uses = [held_out.index.isin(rows), held_out["out_of_fold"]]
    held_out.insert(2, "purpose", np.select(uses, ["calibration", "fold"], "selection"))
    scores = model.score(validation_rows(held_out))
    suspect = [
        {"name": name, "labels": list(map(for_json, labels))}
        for name, labels in zip(samples.names(samples.suspect), samples.suspect_labels, strict=True)
    ]
    model.record = replace(record, result=record.result | {"val": scores, "suspect": suspect})
    return model, held_out


def validation_rows(held_out: pd.DataFrame) -> pd.DataFrame:
    """Those that were set aside, or else those of the folds."""
    return held_out if held_out["out_of_fold"].all() else held_out[~held_out["out_of_fold"]]
