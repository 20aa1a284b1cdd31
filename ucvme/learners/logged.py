"""Learning the logarithm of a skewed target, such as a price or a count."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ucvme.datasets.examples import Examples
from ucvme.learners.base import CrossFitter, Fit, Learner, Place
from ucvme.learners.folds import cross_fit
from ucvme.predictors.wrapped import Exponential


def _floor(labels: np.ndarray, zero: float) -> float:
    """The target's own zero, or else a little under the least label."""
    least = np.nanmin(labels)
    return zero if least > zero + 1e-9 else least - np.quantile(labels[labels > least] - least, 0.1)


@dataclass(frozen=True)
class Logged(CrossFitter):
    learner: Learner

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        zeros = -np.divide(examples.scaling.center, examples.scaling.scale)
        floor = np.array(list(map(_floor, examples.targets.T, zeros)))
        above = examples.targets - floor
        logs = np.log(above)
        center, scale = np.nanmean(logs, 0), np.nanstd(logs, 0)
        variance = None if examples.variance is None else examples.variance / (above * scale) ** 2
        logged = replace(examples, targets=(logs - center) / scale, variance=variance)
        fit = cross_fit(self.learner, logged, place)
        parts = {"floor": floor, "center": center, "scale": scale, "most": np.nanmax(logs, 0) + 2}
        tensors = {name: torch.tensor(x).float() for name, x in parts.items()}
        whole = Exponential({"inner": fit.predictor}, **tensors)
        held_out = whole.restore(fit.held_out)
        return Fit(whole.to(place.device), held_out)
