"""How good predictions are, in the target's units."""

import math

import numpy as np
import torch

from ucvme.metrics import noisy_target_gaussian_nll


def point_scores(truth: np.ndarray, prediction: np.ndarray) -> dict[str, float]:
    errors = prediction - truth
    mse = np.mean(errors**2)
    r2 = 1 - mse / truth.var() if truth.var() > 0 else math.nan
    return {"mae": float(np.abs(errors).mean()), "rmse": math.sqrt(mse), "r2": float(r2)}


def all_scores(truth: np.ndarray, columns: dict[str, np.ndarray]) -> dict[str, float | None]:
    """Over the rows that have a label. What cannot be computed is None, which JSON can hold."""
    known = ~np.isnan(truth)
    if not known.any():
        return {"n": 0}
    truth = truth[known]
    prediction, std, lower, upper = (
        columns[n][known] for n in ("prediction", "std", "lower", "upper")
    )
    tensors = (torch.tensor(x) for x in (prediction, std**2, truth, np.zeros_like(std)))
    covered = (lower <= truth) & (truth <= upper)
    scores = point_scores(truth, prediction) | {
        "nll": noisy_target_gaussian_nll(*tensors, min_variance=0).item(),
        "coverage": float(covered.mean()) if np.isfinite(lower).any() else math.nan,
        "interval_width": float(np.mean(upper - lower)),
    }
    return {"n": len(truth)} | {k: v if math.isfinite(v) else None for k, v in scores.items()}
