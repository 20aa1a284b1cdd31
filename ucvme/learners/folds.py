"""Held-out predictions for any learner, by training it once more for each fold."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ucvme import devices
from ucvme.datasets.examples import Examples
from ucvme.learners.base import CrossFitter, Fit, Learner, Place
from ucvme.predictors.base import Predictor
from ucvme.predictors.blend import Average


class Discarded(Predictor):
    """Stands for a fold's model of which only the predictions are kept."""


@dataclass(frozen=True)
class Folds(CrossFitter):
    """The predictor is trained on every label by `final`, or else is the folds' models' mean."""

    learner: Learner
    final: Learner | None

    def _fit(self, learner: Learner, examples: Examples, rows: np.ndarray, place: Place) -> Fit:
        predictor = devices.place(learner.learn(examples, place), place.device).eval()
        return Fit(predictor, place.scorer.shared(predictor, examples.source, rows))

    def _fold(self, examples: Examples, number: int, place: Place) -> Fit:
        fit = self._fit(self.learner, examples.without_fold(number), examples.folds[number], place)
        return fit._replace(predictor=Discarded()) if self.final else fit

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        count = len(examples.folds)
        fits = [
            place.stage(f"fold {number + 1} of {count}", partial(self._fold, examples, number))
            for number in range(count)
        ]
        if self.final:
            whole = self._fit(self.final, examples, examples.selection, place)
        else:
            mean = Average({str(number): fit.predictor for number, fit in enumerate(fits)})
            whole = Fit(mean, place.scorer.shared(mean, examples.source, examples.selection))
        return Fit(whole.predictor, torch.cat([fit.held_out for fit in [*fits, whole]], dim=1))


def cross_fit(learner: Learner, examples: Examples, place: Place) -> Fit:
    fitter = learner if isinstance(learner, CrossFitter) else Folds(learner, learner)
    return fitter.cross_fit(examples, place)


def fold_networks(name: str, learner: Learner, examples: Examples, place: Place) -> Fit:
    """The stage `name`: one model a fold, whose mean predicts."""
    return place.stage(name, partial(Folds(learner, final=None).cross_fit, examples))
