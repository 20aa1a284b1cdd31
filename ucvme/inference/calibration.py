"""Conformal intervals, from held-out residuals divided by the model's own deviation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ucvme.errors import UserError

Bounds = Sequence[float | None]
TIED_SHARE, TIED_ROWS = 0.05, 5


def units_needed(coverage: float) -> int:
    if not 0 < coverage < 1:
        raise UserError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage}.")
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def own_deviation(opinion: Tensor, has_variance: bool) -> Tensor:
    """Before calibration. It is 1 for a model with no variance, whose gain is then its RMSE."""
    variance = opinion[1] + opinion[2]
    return variance.clamp_min(1e-300).sqrt() if has_variance else torch.ones_like(variance)


def tied_ends(labels: np.ndarray) -> Bounds:
    """The least and the greatest label, each only if so many lie on it that it ends the scale."""
    labels = labels[~np.isnan(labels)]
    least = max(TIED_SHARE * len(labels), TIED_ROWS)
    return [
        float(end) if (labels == end).sum() >= least else None
        for end in (labels.min(), labels.max())
    ]


def limits(bounds: Bounds) -> tuple[float, float]:
    low, high = bounds
    return -math.inf if low is None else low, math.inf if high is None else high


def _likeness(scores: np.ndarray, unit: np.ndarray, sizes: np.ndarray) -> float:
    """The variance of a group's mean rank, over a row's: 1 where a group's rows are as one, and
    1 / size where they are independent."""
    ranks = np.searchsorted(np.sort(scores), scores)
    if len(sizes) < 2 or not ranks.var():
        return 1.0
    between = (np.bincount(unit, ranks) / sizes).var(ddof=1) / ranks.var(ddof=1)
    return 1.0 if sizes.max() == 1 else float(np.clip(between, (1 / sizes).mean(), 1))


@dataclass(frozen=True)
class Calibration:
    """For one target. The reported deviation is `gain` times the model's own."""

    gain: float  # makes held-out residuals, in deviations, have a mean square of 1
    scores: list[float]  # those residuals' sizes, ascending
    weights: list[float]  # a group's rows share a weight of 1, so large groups do not dominate
    new_weight: float = 1.0  # that of a new sample, whose score may be the largest
    bounds: list[float | None] = field(default_factory=lambda: [None, None])

    @classmethod
    def learn(
        cls, residuals: np.ndarray, deviation: np.ndarray, units: np.ndarray
    ) -> "Calibration":
        known = ~np.isnan(residuals)
        scores = np.abs(residuals / deviation)[known]
        _, unit, sizes = np.unique(units[known], return_inverse=True, return_counts=True)
        gain = float(np.sqrt(np.mean(scores**2))) if scores.any() else 1.0
        order = np.argsort(scores)
        ranked = (scores[order] / gain).tolist(), (1 / sizes[unit[order]]).tolist()
        return cls(gain, *ranked, _likeness(scores, unit, sizes))

    @property
    def units(self) -> int:
        return round(sum(self.weights))

    def half_width(self, coverage: float) -> float:
        """In reported deviations. Infinite where there are too few units for that coverage."""
        if self.units < units_needed(coverage):
            return math.inf
        wanted = coverage * (self.units + self.new_weight)
        position = np.searchsorted(np.cumsum(self.weights), wanted - 1e-6)
        return self.scores[min(int(position), len(self.scores) - 1)]


def calibrated(
    opinion: Tensor, has_variance: bool, calibration: list[Calibration], half_widths: list[float]
) -> dict[str, Tensor]:
    """The columns that users see, each [rows, targets], from an opinion in the targets' units."""
    mean, aleatoric, epistemic = opinion
    std = own_deviation(opinion, has_variance) * mean.new_tensor([c.gain for c in calibration])
    reach = std * mean.new_tensor([w if w < math.inf else math.nan for w in half_widths])
    low, high = mean.new_tensor([limits(c.bounds) for c in calibration]).T
    mean = mean.clamp(low, high)
    return {
        "prediction": mean,
        "std": std,
        # 0 / 0, so empty, for a model with no variance.
        "aleatoric_std": std * (aleatoric / (aleatoric + epistemic)).sqrt(),
        "epistemic_std": std * (epistemic / (aleatoric + epistemic)).sqrt(),
        "lower": (mean - reach).maximum(low),
        "upper": (mean + reach).minimum(high),
    }
