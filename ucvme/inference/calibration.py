"""Conformal intervals, from held-out residuals divided by the model's own deviation."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ucvme.errors import UserError


def units_needed(coverage: float) -> int:
    if not 0 < coverage < 1:
        raise UserError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage}.")
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def own_deviation(opinion: Tensor, has_variance: bool) -> Tensor:
    """Before calibration. It is 1 for a model with no variance, whose gain is then its RMSE."""
    variance = opinion[1] + opinion[2]
    return variance.clamp_min(1e-300).sqrt() if has_variance else torch.ones_like(variance)


@dataclass(frozen=True)
class Calibration:
    """For one target. The reported deviation is `gain` times the model's own."""

    gain: float  # makes held-out residuals, in deviations, have a mean square of 1
    scores: list[float]  # those residuals' sizes, ascending
    weights: list[float]  # a group's rows share a weight of 1, so large groups do not dominate

    @classmethod
    def learn(
        cls, residuals: np.ndarray, deviation: np.ndarray, units: np.ndarray
    ) -> "Calibration":
        known = ~np.isnan(residuals)
        scores = np.abs(residuals / deviation)[known]
        _, unit, sizes = np.unique(units[known], return_inverse=True, return_counts=True)
        gain = float(np.sqrt(np.mean(scores**2))) if scores.any() else 1.0
        order = np.argsort(scores)
        return cls(gain, (scores[order] / gain).tolist(), (1 / sizes[unit[order]]).tolist())

    @property
    def units(self) -> int:
        return round(sum(self.weights))

    def half_width(self, coverage: float) -> float:
        """In reported deviations. Infinite where there are too few units for that coverage."""
        if self.units < units_needed(coverage):
            return math.inf
        # The new sample counts as one more unit, whose score may be the largest.
        position = np.searchsorted(np.cumsum(self.weights), coverage * (self.units + 1) - 1e-6)
        return self.scores[min(int(position), len(self.scores) - 1)]


def calibrated(
    opinion: Tensor, has_variance: bool, calibration: list[Calibration], half_widths: list[float]
) -> dict[str, Tensor]:
    """The columns that users see, each [rows, targets], from an opinion in the targets' units."""
    mean, aleatoric, epistemic = opinion
    std = own_deviation(opinion, has_variance) * mean.new_tensor([c.gain for c in calibration])
    reach = std * mean.new_tensor([w if w < math.inf else math.nan for w in half_widths])
    return {
        "prediction": mean,
        "std": std,
        # 0 / 0, so empty, for a model with no variance.
        "aleatoric_std": std * (aleatoric / (aleatoric + epistemic)).sqrt(),
        "epistemic_std": std * (epistemic / (aleatoric + epistemic)).sqrt(),
        "lower": mean - reach,
        "upper": mean + reach,
    }
