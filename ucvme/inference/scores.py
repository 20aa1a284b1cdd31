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


def all_scores(
    truth: np.ndarray, prediction: np.ndarray, std: np.ndarray, half_width: float
) -> dict[str, float | None]:
    """Over the rows that have a label. What cannot be computed is None, which JSON can hold."""
    known = ~np.isnan(truth)
    if not known.any():
        return {"n": 0}
    truth, prediction, std = truth[known], prediction[known], std[known]
    tensors = (torch.tensor(x) for x in (prediction, std**2, truth, np.zeros_like(std)))
    covered = np.abs(truth - prediction) <= half_width * std
    scores = point_scores(truth, prediction) | {
        "nll": noisy_target_gaussian_nll(*tensors, min_variance=0).item(),
        "coverage": float(covered.mean()) if math.isfinite(half_width) else math.nan,
        "interval_width": float(2 * half_width * std.mean()),
    }
    return {"n": len(truth)} | {k: v if math.isfinite(v) else None for k, v in scores.items()}


def clinical_scores(ef: np.ndarray, predicted: np.ndarray) -> dict[str, float | None]:
    """Bland-Altman bias and 95% limits of agreement, and the AUC for detecting a low EF."""
    from sklearn.metrics import roc_auc_score  # slow to import

    bias, reach = float(np.mean(predicted - ef)), 1.96 * float(np.std(predicted - ef, ddof=1))
    scores: dict[str, float | None] = {"bias": bias}
    scores |= {"lower_limit": bias - reach, "upper_limit": bias + reach}
    for limit in (40, 50):
        low = ef < limit
        both = 0 < low.sum() < len(low)
        scores[f"auc_under_{limit}"] = round(roc_auc_score(low, -predicted), 4) if both else None
    return scores
