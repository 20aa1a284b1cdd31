"""What a learner is given: the inputs, the labels in standard units, and each row's purpose."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ucvme.datasets.options import InputOptions
from ucvme.datasets.samples import Samples
from ucvme.datasets.source import Source
from ucvme.datasets.splits import Split


class Outputs(NamedTuple):
    """Each is [rows, targets], in the targets' units. A predictor without variances has zeros."""

    mean: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray


@dataclass(frozen=True)
class TargetScaling:
    """Learners fit (y − center) / scale, one entry a target."""

    center: list[float]
    scale: list[float]

    @classmethod
    def learn(cls, labels: np.ndarray, options: InputOptions) -> Self:
        center, scale = np.nanmean(labels, 0), np.nanstd(labels, 0)
        if options.target_center is not None:
            center[:] = options.target_center
        if options.target_scale is not None:
            scale[:] = options.target_scale
        return cls(center.tolist(), scale.tolist())

    def restore(self, opinion: Tensor) -> Tensor:
        """A predictor's [3, rows, targets], in the targets' units."""
        center, scale = torch.tensor([self.center, self.scale], dtype=torch.float64)
        return torch.cat([opinion[:1].double() * scale + center, opinion[1:].double() * scale**2])

    def outputs(self, opinion: Tensor) -> Outputs:
        return Outputs(*self.restore(opinion).numpy())


@dataclass(frozen=True)
class Examples:
    """The arrays have one entry for each row of the table. The rest are row positions."""

    source: Source
    scaling: TargetScaling
    targets: np.ndarray  # [rows, targets], standardised, NaN where missing
    weights: np.ndarray  # inverse propensities
    variance: np.ndarray | None  # the labels' known variance
    units: np.ndarray  # equal for rows that must stay on one side of a split
    labeled: np.ndarray
    unlabeled: np.ndarray
    selection: np.ndarray  # may choose between models, and never trains
    folds: tuple[np.ndarray, ...] = ()  # parts of `labeled`
    fold: int | None = None  # the one that has been taken out
    columns: Source | None = None  # features beside the files
    # The unlabelled rows that a teacher is asked about.
    pool: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    taught: Tensor | None = None  # [folds + 1, 2, pool, targets]: its mean and log-variance

    @classmethod
    def of(
        cls,
        samples: Samples,
        source: Source,
        units: np.ndarray,
        split: Split,
        options: InputOptions,
    ) -> Self:
        scaling = TargetScaling.learn(samples.targets[split.labeled], options)
        targets, weights = np.full_like(samples.targets, np.nan), np.ones(len(units))
        for rows in (split.labeled, split.selection):
            targets[rows] = (samples.targets[rows] - scaling.center) / scaling.scale
            weights[rows] = samples.weights(rows)
        variance = None if samples.variance is None else samples.variance / np.square(scaling.scale)
        rows_by_purpose = (split.labeled, split.unlabeled, split.selection, split.folds)
        return cls(source, scaling, targets, weights, variance, units, *rows_by_purpose)

    @property
    def judged(self) -> np.ndarray:
        """The labelled rows that get a prediction from a model which did not train on them."""
        return np.concatenate([*self.folds, self.selection])

    def without_fold(self, number: int) -> Self:
        held = self.units[self.folds[number]]
        labeled, unlabeled = (
            rows[~np.isin(self.units[rows], held)] for rows in (self.labeled, self.unlabeled)
        )
        taught = None if self.taught is None else self.taught[number, None]
        return replace(
            self, labeled=labeled, unlabeled=unlabeled, folds=(), fold=number, taught=taught
        )

    def errors(self, rows: np.ndarray, mean: Tensor) -> dict[str, float]:
        """In the target's units; several targets count in units of their scales."""
        errors = np.abs(mean.numpy() - self.targets[rows])
        errors *= self.scaling.scale if errors.shape[1] == 1 else 1
        known, weights = ~np.isnan(errors), np.broadcast_to(self.weights[rows, None], errors.shape)
        mae, mse = np.average([errors[known], errors[known] ** 2], 1, weights[known]).tolist()
        return {"mae": mae, "rmse": mse**0.5}
