"""Columns beside images or videos, by stacking."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ucvme.datasets.examples import Examples
from ucvme.datasets.source import InputSpec, Matrix
from ucvme.datasets.splits import deal
from ucvme.learners.base import CrossFitter, Fit, Learner, Place
from ucvme.learners.folds import cross_fit
from ucvme.predictors.base import Workshop
from ucvme.predictors.wrapped import Beside

FOLDS = 5


@dataclass(frozen=True)
class BesideColumns(CrossFitter):
    """`columns` learns from the files' held-out predictions, which are as good as later ones."""

    files: Learner
    columns: Learner

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        assert examples.columns is not None
        seen = place.stage("files", partial(cross_fit, self.files, examples))
        rows, everything = examples.judged, np.arange(len(examples.units))
        guesses = torch.zeros(examples.targets.shape)
        guesses[rows] = seen.held_out[0]
        inputs = torch.cat([guesses, examples.columns.read(everything)], dim=1)
        source = Matrix(InputSpec("table", inputs.shape[1:]), inputs)
        folds = examples.folds
        if len(folds) == 1:
            part = deal(examples.units[rows], FOLDS)
            folds = tuple(rows[part == number] for number in np.unique(part))
        stacked = replace(examples, source=source, labeled=rows, folds=folds, unlabeled=rows[:0])
        inner = replace(place.within("columns"), workshop=Workshop(source.spec))
        fit = cross_fit(self.columns, stacked, inner)
        whole = Beside({"files": seen.predictor, "columns": fit.predictor})
        whole.notes = seen.predictor.notes | {
            "files_mae": examples.errors(rows, seen.held_out[0])["mae"],
            "columns_mae": examples.errors(stacked.judged, fit.held_out[0])["mae"],
        }
        at = np.argsort(stacked.judged)[np.argsort(np.argsort(rows))]
        return Fit(whole, fit.held_out[:, at])
