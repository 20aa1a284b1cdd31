"""Split conformal prediction, on residuals divided by the model's own deviation."""

import math
from dataclasses import dataclass

import numpy as np

from ucvme.errors import UserError


def units_needed(coverage: float) -> int:
    if not 0 < coverage < 1:
        raise UserError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage}.")
    return math.ceil(coverage / (1 - coverage) - 1e-9)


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
