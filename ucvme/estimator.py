"""The scikit-learn interface."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import nn

from ucvme.datasets.tables import read_table
from ucvme.fitting import fit
from ucvme.inference.outputs import Outputs

ALLOW_GAPS = {"ensure_all_finite": "allow-nan"}


class UCVMERegressor(RegressorMixin, BaseEstimator):
    """Regression with few labels. NaN in `y` marks a missing label.

    `X` is an array of features, or a data frame, which may hold text, gaps, or one column of image
    or video paths. A parameter left at None is chosen from the data. `settings` is a dictionary
    of any further fields of `ucvme.config.Config`.
    """

    def __init__(
        self,
        method: str = "ucvme",
        encoder: str | nn.Module | None = None,
        steps: int | None = None,
        lr: float | None = None,
        dropout: float | None = None,
        unlabeled_weight: float | None = None,
        device: str = "auto",
        settings: dict[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.method = method
        self.encoder = encoder
        self.steps = steps
        self.lr = lr
        self.dropout = dropout
        self.unlabeled_weight = unlabeled_weight
        self.device = device
        self.settings = settings
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = True
        return tags

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = pd.DataFrame(validate_data(self, X, reset=reset, **ALLOW_GAPS))
        # By position, as in scikit-learn: no feature can be taken for a split or a target.
        return X.set_axis([f"x{i}" for i in range(X.shape[1])], axis=1).reset_index(drop=True)

    def fit(self, X: Any, y: Any, groups: Any = None) -> "UCVMERegressor":
        """Rows with equal `groups` are held out together when the intervals are calibrated."""
        if y is None:
            raise ValueError("UCVMERegressor requires y to be passed, but the target y is None.")
        table = self._frame(X, reset=True)
        y = check_array(y, ensure_2d=False, dtype=float, input_name="y", **ALLOW_GAPS)
        check_consistent_length(table, y, groups)
        self.target_shape_ = y.shape[1:]
        targets = {f"y{i}": labels for i, labels in enumerate(y.reshape(len(y), -1).T)}
        settings = self.get_params(deep=False)
        settings |= settings.pop("settings") or {}
        seed = settings.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        settings = {"seed": seed} | {k: v for k, v in settings.items() if v is not None}
        if groups is not None:
            table, settings["group"] = table.assign(group=np.asarray(groups)), "group"
        self.model_ = fit(table.assign(**targets), target=list(targets), **settings)
        return self

    def _outputs(self, X: Any) -> Outputs:
        check_is_fitted(self)
        return self.model_.outputs(read_table(self._frame(X, reset=False)), root=None)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), *self.target_shape_)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        outputs = self._outputs(X)
        mean = self._shaped(outputs.mean)
        return (mean, self._shaped(self.model_.calibrated_std(outputs))) if return_std else mean

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Lower and upper ends: [n, 2], or [n, targets, 2]."""
        mean, std = self.predict(X, return_std=True)
        reach = std * self.model_.half_widths(coverage)
        return np.stack([mean - reach, mean + reach], axis=-1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² over the labelled entries, so that a grid search can hold unlabelled rows."""
        predicted = self._outputs(X).mean
        truth = np.asarray(y, float).reshape(predicted.shape)
        weights = np.ones(len(truth)) if sample_weight is None else np.asarray(sample_weight)
        columns = zip(truth.T, predicted.T, ~np.isnan(truth.T), strict=True)
        scores = [r2_score(t[has], p[has], sample_weight=weights[has]) for t, p, has in columns]
        return float(np.mean(scores))
