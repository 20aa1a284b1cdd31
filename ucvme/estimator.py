"""The scikit-learn interface."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.model_selection import BaseCrossValidator, GroupKFold, KFold
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import nn

from ucvme.datasets.examples import Outputs
from ucvme.datasets.identifiers import is_running
from ucvme.datasets.outliers import missing_codes, without
from ucvme.datasets.tables import read_table
from ucvme.errors import UserError, require
from ucvme.fitting import fit

ALLOW_GAPS = {"ensure_all_finite": "allow-nan"}


class LabeledKFold(BaseCrossValidator):
    """Shuffled folds of the labelled rows; the unlabelled rows always train.

    With it, a search may use any `scoring`, and the labels may sit anywhere in `y`.
    """

    def __init__(self, n_splits: int = 5, random_state: int = 0) -> None:
        self.n_splits = n_splits
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def _iter_test_indices(self, X: Any, y: Any, groups: Any = None) -> Iterator[np.ndarray]:
        labels = np.asarray(y, float).reshape(len(y), -1).T
        labels = np.stack([without(values, missing_codes(values)) for values in labels])
        rows = np.flatnonzero(~np.isnan(labels).any(0))
        splitter = KFold if groups is None else GroupKFold
        folds = splitter(self.n_splits, shuffle=True, random_state=self.random_state)
        for _, held in folds.split(rows, groups=None if groups is None else np.take(groups, rows)):
            yield rows[held]

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[np.ndarray, ...]]:
        for train, test in super().split(X, y, groups):
            if groups is not None:  # a held-out patient's unlabelled rows stay out too
                train = train[~np.isin(np.take(groups, train), np.take(groups, test))]
            yield train, test


def _column_names(X: Any, count: int, reserved: list[str]) -> list[str]:
    """A frame's own names, which can tell an identifier; else the columns' positions."""
    names = list(X.columns) if isinstance(X, pd.DataFrame) else []
    keys = {" ".join(name.split()).casefold() for name in names if isinstance(name, str)}
    usable = len(keys - {*reserved, "split", ""}) == count
    return names if usable else [f"x{i}" for i in range(count)]


class UCVMERegressor(RegressorMixin, BaseEstimator):
    """Regression with few labels. NaN in `y` marks a missing label.

    `X` is an array of features, or a data frame, which may hold text, gaps, or one column of image
    or video paths. A parameter left at None is chosen from the data. `settings` is a dictionary
    of any further fields of `ucvme.config.Config`.
    """

    def __init__(
        self,
        method: str | None = None,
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
        if X is None or type(X) in (str, dict):
            raise UserError(f"X must be an array or a data frame, not {type(X).__name__}.")
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return X.reset_index(drop=True)
        try:
            return pd.DataFrame(validate_data(self, X, reset=reset, **ALLOW_GAPS))
        except ValueError as error:
            raise UserError(str(error)) from None

    def fit(self, X: Any, y: Any, groups: Any = None) -> "UCVMERegressor":
        """Rows with equal `groups` are held out together when the intervals are calibrated."""
        if y is None:
            raise UserError("UCVMERegressor requires y to be passed, but the target y is None.")
        table = self._frame(X, reset=True)
        require("settings", self.settings, (dict, type(None)), "a dictionary")
        try:
            y = check_array(y, ensure_2d=False, dtype=float, input_name="y", **ALLOW_GAPS)
            check_consistent_length(table, y, groups)
        except (ValueError, TypeError) as error:
            raise UserError(f"y must hold a number or NaN for each row of X: {error}") from None
        self.target_shape_ = y.shape[1:]
        targets = {f"y{i}": labels for i, labels in enumerate(y.reshape(len(y), -1).T)}
        settings = self.get_params(deep=False)
        settings |= settings.pop("settings") or {}
        seed = settings.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        settings = {"seed": seed} | {k: v for k, v in settings.items() if v is not None}
        self.columns_ = _column_names(X, table.shape[1], [*targets, "group"])
        is_bare = list(table.columns) != self.columns_
        table = table.set_axis(self.columns_, axis=1)
        if is_bare and all(dtype.kind in "fiu" for dtype in table.dtypes):
            # With no names to go by, only a running number is left out.
            kept = [n for n in table if not is_running(table[n].to_numpy(float, na_value=np.nan))]
            settings.setdefault("features", kept or self.columns_)
        if groups is not None:
            table, settings["group"] = table.assign(group=np.asarray(groups)), "group"
        self.model_ = fit(table.assign(**targets), target=list(targets), **settings)
        return self

    def _assess(self, X: Any) -> tuple[Outputs, np.ndarray]:
        check_is_fitted(self)
        table = self._frame(X, reset=False).set_axis(self.columns_, axis=1)  # by position
        return self.model_.assess(read_table(table), root=None)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), *self.target_shape_)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        outputs = self._assess(X)[0]
        columns = self.model_.calibrated(outputs, [0.0])
        mean, std = self._shaped(columns["prediction"]), self._shaped(columns["std"])
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Lower and upper ends: [n, 2], or [n, targets, 2]. An unfamiliar row's are NaN."""
        outputs, unfamiliar = self._assess(X)
        columns = self.model_.calibrated(outputs, self.model_.half_widths(coverage), unfamiliar)
        return np.stack([self._shaped(columns[end]) for end in ("lower", "upper")], axis=-1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² over the labelled entries, so that a grid search can hold unlabelled rows."""
        predicted = self.model_.calibrated(self._assess(X)[0], [0.0])["prediction"]
        truth = np.asarray(y, float).reshape(predicted.shape)
        weights = np.ones(len(truth)) if sample_weight is None else np.asarray(sample_weight)
        columns, scores = self.model_.record.columns, []
        for name, given, guess in zip(columns.target, truth.T, predicted.T, strict=True):
            has = ~np.isnan(without(given, columns.meanings[name].get("missing", [])))
            if has.sum() > 1:
                scores.append(r2_score(given[has], guess[has], sample_weight=weights[has]))
        if not scores:  # NaN would spoil the mean over folds, and so every candidate's rank
            message = "Fewer than two labels to score, so R² is 0. Use cv=LabeledKFold()."
            warnings.warn(message, stacklevel=2)
        return float(np.mean(scores or [0]))
