"""Calibrating a predictor, and scoring it, on rows that it did not train on."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ucvme.datasets.examples import Examples
from ucvme.datasets.samples import Samples
from ucvme.datasets.splits import Split
from ucvme.inference.calibration import Calibration, limits, own_deviation, tied_ends
from ucvme.inference.model import DEFAULT_COVERAGE, Model

ENOUGH_VALIDATION = 100  # units, which then calibrate without the folds' help


def calibrate(
    model: Model, samples: Samples, examples: Examples, split: Split, out_of_fold: Tensor
) -> tuple[Model, pd.DataFrame]:
    """The finished model, and its held-out predictions beside their labels."""
    record, validation = model.record, split.validation
    rows = np.concatenate([*split.folds, validation])
    scorer = replace(model.scorer, columns=examples.columns)
    opinion = torch.cat(
        [out_of_fold, scorer.shared(model.predictor, examples.source, validation)], dim=1
    )
    outputs, truth, units = (
        record.scaling.outputs(opinion),
        samples.targets[rows],
        examples.units[rows],
    )
    in_fold, calibrates = ~np.isin(rows, validation), np.isin(rows, split.calibration)
    if len(np.unique(units[calibrates])) < ENOUGH_VALIDATION:
        calibrates |= in_fold
    deviations = own_deviation(
        record.scaling.restore(opinion), model.predictor.has_variance
    ).numpy()
    calibration = []
    for target, known in enumerate(samples.targets[np.union1d(split.labeled, validation)].T):
        bounds = record.config.bounds or tied_ends(known)
        residuals = truth[:, target] - outputs.mean[:, target].clip(*limits(bounds))
        held = (each[calibrates] for each in (residuals, deviations[:, target], units))
        calibration.append(replace(Calibration.learn(*held), bounds=list(bounds)))
    model = replace(model, record=replace(record, calibration=calibration))

    widths = [target.half_width(DEFAULT_COVERAGE) for target in calibration]
    scored = ~in_fold if len(validation) else in_fold
    scores = model.scores_for(
        record.scaling.outputs(opinion[:, torch.from_numpy(scored)]), truth[scored], widths
    )
    model.record = replace(model.record, result=record.result | {"val": scores})
    about = {
        "row": samples.table.frame.index[rows],
        "name": samples.names(rows),
        "purpose": np.select([calibrates, in_fold], ["calibration", "fold"], "selection"),
    }
    labels = {prefix + "label": y for prefix, y in zip(model.prefixes, truth.T, strict=True)}
    return model, pd.DataFrame(about | labels).join(model.columns_for(outputs, widths))
