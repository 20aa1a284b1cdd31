"""Intervals that widen along the features where a table's errors grow."""

from dataclasses import dataclass

import numpy as np
import torch

from ucvme.datasets.examples import Examples
from ucvme.datasets.splits import deal
from ucvme.learners.base import CrossFitter, Fit, Place
from ucvme.predictors.wrapped import Widened

LEAST_ROWS, MOST_ROWS, PARTS = 100, 2000, 5
SHRINKAGE = 2.0  # expects the features to change an error's size by about half, in all
LEAST_GAIN = 0.015  # in Laplace log-likelihood a row, which is about the gain in width


def _slopes(x: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of the sizes' logarithm, with its level last."""
    from sklearn.linear_model import GammaRegressor  # slow to import

    model = GammaRegressor(alpha=SHRINKAGE * x.shape[1] / len(x), max_iter=300).fit(x, sizes)
    return np.append(model.coef_, model.intercept_)


def _one_target(x: np.ndarray, sizes: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Slopes without each part, then with all. They are zeros unless held-out rows gain by them."""
    nothing = np.zeros((PARTS + 1, x.shape[1] + 1))
    rows = np.flatnonzero(np.isfinite(sizes))[:MOST_ROWS]
    if len(rows) < LEAST_ROWS or len(np.unique(parts[rows])) < PARTS or not sizes[rows].any():
        return nothing
    x, sizes, parts = x[rows], sizes[rows] / sizes[rows].mean() + 1e-3, parts[rows]
    slopes = np.array([_slopes(x[parts != n], sizes[parts != n]) for n in range(PARTS + 1)])
    logs = (x * slopes[parts, :-1]).sum(1) + slopes[parts, -1]
    gain = sizes.mean() - np.mean(logs + sizes / np.exp(logs.clip(-9, 9)))
    return slopes if gain > LEAST_GAIN else nothing


@dataclass(frozen=True)
class Spread(CrossFitter):
    """A row that calibrates is widened by slopes that were fitted to other groups' errors."""

    learner: CrossFitter

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        fit, rows = self.learner.cross_fit(examples, place), examples.judged
        x, (mean, *variances) = examples.source.read(rows).cpu(), fit.held_out.numpy()
        sizes = np.abs(examples.targets[rows] - mean) / np.sqrt(sum(variances))
        parts = deal(examples.units[rows], PARTS)
        fitted = [_one_target(x.double().numpy(), own, parts) for own in sizes.T]
        slopes = torch.tensor(np.stack(fitted, axis=-1)).float()
        if not slopes.any():
            return fit
        held_out = fit.held_out.clone()
        for part in range(PARTS):
            own = torch.from_numpy(parts == part)
            held_out[:, own] = Widened(slopes=slopes[part]).widen(held_out[:, own], x[own])
        whole = Widened({"inner": fit.predictor}, slopes=slopes[-1].clone())
        whole.notes = fit.predictor.notes
        return Fit(whole.to(place.device), held_out)
