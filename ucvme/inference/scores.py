"""How good predictions are, in the target's units.

A frame of `rows` has a `group` column and, after each target's prefix, the columns of `PARTS`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from ucvme.metrics import noisy_target_gaussian_nll

PARTS = ("label", "prediction", "std", "lower", "upper")
RESAMPLES, LEAST_GROUPS, MOST_GROUPS = 2000, 5, 1000
Scores = dict[str, Any]


def prefixes_of(targets: Sequence[str]) -> list[str]:
    return [f"{name}_" for name in targets] if len(targets) > 1 else [""]


def of_target(rows: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """The rows that have this target's label, with its columns under their plain names."""
    return rows.assign(**{part: rows[prefix + part] for part in PARTS}).dropna(subset="label")


def mean_intervals(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[k, 2]: the 95% interval of each mean of [k, rows] values, by resampling whole groups."""
    from scipy import stats  # slow to import

    group = pd.factorize(groups)[0]
    if (count := min(group.max() + 1, MOST_GROUPS)) < LEAST_GROUPS:
        return np.full((len(values), 2), np.nan)
    rng = np.random.default_rng(0)
    # Beyond the most, groups are pooled at random, which keeps the variance and bounds the time.
    group = rng.permutation(group.max() + 1)[group] % count
    sums, sizes = np.stack([np.bincount(group, each) for each in values]), np.bincount(group)
    # Percentiles are too narrow for few groups; Hesterberg (2015) widens them as Student's t does.
    reach = math.sqrt(count / (count - 1)) * stats.t.ppf(0.975, count - 1)
    result = stats.bootstrap(
        (np.arange(count),),
        lambda drawn, axis: sums[:, drawn].sum(axis) / sizes[drawn].sum(axis),
        n_resamples=RESAMPLES,
        confidence_level=2 * stats.norm.cdf(reach) - 1,
        method="percentile",
        rng=rng,
    )
    return np.transpose(result.confidence_interval)


def for_json(value: Any) -> Any:
    """A number or a pair of them. What cannot be computed is None."""
    return np.asarray(value).tolist() if np.isfinite(value).all() else None


def point_scores(truth: np.ndarray, prediction: np.ndarray) -> dict[str, float]:
    errors = prediction - truth
    mse = np.mean(errors**2)
    r2 = 1 - mse / truth.var() if truth.var() > 0 else math.nan
    return {"mae": float(np.abs(errors).mean()), "rmse": math.sqrt(mse), "r2": float(r2)}


def _agreement(rows: pd.DataFrame, median: float) -> Scores:
    truth, prediction = rows["label"].to_numpy(), rows["prediction"].to_numpy()
    errors = prediction - truth
    values = np.stack([np.abs(errors), errors**2, errors])
    mae, mse, bias = mean_intervals(values, rows["group"].to_numpy())
    return point_scores(truth, prediction) | {
        "mae_interval": mae,
        "rmse_interval": np.sqrt(mse),
        "bias": errors.mean(),
        "bias_interval": bias,
        "limits_of_agreement": errors.mean() + np.array([-1.96, 1.96]) * pd.Series(errors).std(),
        "baseline_mae": np.abs(truth - median).mean(),
    }


def _uncertainty(rows: pd.DataFrame) -> Scores:
    truth, prediction, std = (torch.tensor(rows[part].to_numpy()) for part in PARTS[:3])
    nll = noisy_target_gaussian_nll(prediction, std**2, truth, 0 * truth, min_variance=0)
    given = rows.dropna(subset="lower")
    return {
        "nll": nll.item(),
        "coverage": given["label"].between(given["lower"], given["upper"]).mean(),
        "interval_width": (given["upper"] - given["lower"]).mean(),
    }


def _counts(rows: pd.DataFrame) -> Scores:
    marks = {f"n_{mark}": int(rows[mark].sum()) for mark in ("out_of_fold", "unfamiliar")}
    return {"n": len(rows)} | marks


def _one_target(rows: pd.DataFrame, median: float) -> Scores:
    if not len(rows):
        return {"n": 0}
    found = _agreement(rows, median) | _uncertainty(rows)
    scores = _counts(rows) | {name: for_json(value) for name, value in found.items()}
    if rows["group"].duplicated().any():
        means = rows.groupby("group", as_index=False)[["label", "prediction"]].mean()
        found = {name: for_json(value) for name, value in _agreement(means, median).items()}
        scores["per_group"] = {"n": len(means)} | found
    return scores


def all_scores(rows: pd.DataFrame, targets: list[str], medians: list[float]) -> Scores:
    """With several targets, each has its own scores, and the top level has their means."""
    pairs = zip(prefixes_of(targets), medians or [math.nan] * len(targets), strict=True)
    each = [_one_target(of_target(rows, prefix), median) for prefix, median in pairs]
    if len(each) == 1:
        return each[0]
    means = {}
    for name in (name for name in max(each, key=len) if name != "per_group"):
        known = [scores[name] for scores in each if scores.get(name) is not None]
        means[name] = np.mean(known, axis=0).tolist() if known else None
    return means | _counts(rows) | {"targets": dict(zip(targets, each, strict=True))}
