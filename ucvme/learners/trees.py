"""scikit-learn's extra trees and gradient boosting, turned into arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ucvme.datasets.examples import Examples
from ucvme.learners.base import Place
from ucvme.predictors.trees import Forest

# Each tree draws at most these many rows and columns, so that a large table costs little more.
TREE_ROWS, TREE_COLUMNS = 4000, 64
LEAST_LEAF = 2  # a leaf of one row would be a copy of its label
# A threshold between 1 and 3 lies on 2, which rounding would send another way on each device.
MARGIN = 1e-4


def _forest(trees: list[Any], gains: np.ndarray, level: np.ndarray) -> Forest:
    roots = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
    branches = []
    for root, tree in zip(roots, trees, strict=True):
        below = np.stack([tree.children_left, tree.children_right], axis=1)
        branches.append(root + np.where(below < 0, np.arange(len(below))[:, None], below))
    indices = {
        "roots": roots,
        "feature": np.concatenate([tree.feature for tree in trees]).clip(0),
        "branches": np.concatenate(branches).ravel(),
    }
    numbers = {
        "threshold": np.concatenate([tree.threshold for tree in trees]) + MARGIN,
        "value": np.concatenate([tree.value.ravel() for tree in trees]),
        "gains": gains,
        "level": level,
    }
    parts: dict[str, Any] = {name: torch.tensor(x).long() for name, x in indices.items()}
    parts |= {name: torch.tensor(x).float() for name, x in numbers.items()}
    return Forest(depth=max(tree.max_depth for tree in trees), **parts)


@dataclass(frozen=True)
class Trees:
    boosted: bool
    seed: int

    def _grow(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[list, float, float]:
        """The trees, what each is multiplied by, and what is added to their sum."""
        from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor  # slow

        shared = {"min_samples_leaf": LEAST_LEAF, "random_state": self.seed % 2**32}
        if self.boosted and len(y) > 1:
            is_small = len(y) <= TREE_ROWS // 2
            model = GradientBoostingRegressor(
                n_estimators=120 if is_small else 160,
                learning_rate=0.07 if is_small else 0.1,
                max_depth=4 if is_small else 6,
                subsample=min(0.7, 2 * TREE_ROWS / len(y)),
                max_features=min(max(x.shape[1] // 3, 1), TREE_COLUMNS),
                **shared,
            ).fit(x, y, weights)
            trees = [tree.tree_ for tree in model.estimators_[:, 0]]
            return trees, model.learning_rate, model.init_.constant_.item()
        drawn = {"bootstrap": True, "max_samples": TREE_ROWS} if len(y) > 2 * TREE_ROWS else {}
        columns = min(x.shape[1], TREE_COLUMNS)
        model = ExtraTreesRegressor(64, max_depth=14, max_features=columns, **drawn, **shared)
        return [tree.tree_ for tree in model.fit(x, y, weights).estimators_], 1 / 64, 0.0

    def learn(self, examples: Examples, place: Place) -> Forest:
        count = examples.targets.shape[1]
        trees, gains, level = [], [], np.zeros(count)
        for target, y in enumerate(examples.targets.T):
            rows = examples.labeled[~np.isnan(y[examples.labeled])]
            weights = examples.weights[rows]
            if examples.variance is not None:
                weights = weights / (examples.variance[rows, target] + 0.1)
            x = examples.source.read(rows).cpu().numpy()
            own, gain, level[target] = self._grow(x, y[rows], weights / weights.mean())
            trees += own
            gains += [gain * np.eye(count)[target]] * len(own)
        return _forest(trees, np.array(gains), level)
