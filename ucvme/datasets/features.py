"""Tables of features. scikit-learn learns the scaling, and the run keeps it as plain numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ucvme.datasets.source import InputSpec, Source, spread
from ucvme.datasets.tables import MISSING, Table
from ucvme.errors import UserError

QUANTILES, MAX_CATEGORIES, SOFT_LIMIT = 32, 64, 6.0


def _numeric_spec(values: np.ndarray) -> dict[str, Any]:
    from sklearn.preprocessing import QuantileTransformer, StandardScaler  # slow to import

    present = values[~np.isnan(values), None]
    scaler = StandardScaler().fit(present)
    ranks = QuantileTransformer(n_quantiles=min(QUANTILES, len(present)), subsample=None)
    knots, tied = np.unique(ranks.fit(present).quantiles_[:, 0], return_inverse=True)
    levels = np.bincount(tied, ranks.references_) / np.bincount(tied)
    return {
        "mean": scaler.mean_.item(),
        "deviation": scaler.scale_.item(),
        "knots": scaler.transform(knots[:, None])[:, 0].tolist(),
        "levels": ((levels - 0.5) * 12**0.5).tolist(),
        "median": float(np.median(present)),
        "has_gaps": len(present) < len(values),
    }


def _encode(values: Tensor, feature: dict[str, Any]) -> Tensor:
    """[rows] to [rows, width]. A category is given by its position in the feature's list."""
    values = values[:, None]
    if "categories" in feature:
        return (values == torch.arange(len(feature["categories"]))).float()
    gaps = values.isnan()
    scaled = (values.masked_fill(gaps, feature["median"]) - feature["mean"]) / feature["deviation"]
    knots, levels = scaled.new_tensor(feature["knots"]), scaled.new_tensor(feature["levels"])
    passed = ((scaled - knots[:-1]) / (knots[1:] - knots[:-1]).clamp_min(1e-12)).clamp(0, 1)
    rank = levels[0] + (passed * (levels[1:] - levels[:-1])).sum(1, keepdim=True)
    limited = SOFT_LIMIT * torch.tanh(scaled / SOFT_LIMIT)
    return torch.cat([limited, rank] + [gaps.to(rank.dtype)] * feature["has_gaps"], 1).float()


def encode_features(raw: Tensor, features: list[dict[str, Any]]) -> Tensor:
    """A number becomes its value with outliers softly limited, its rank, and whether it was
    missing; a category becomes one-hot. In torch, so that an exported model holds it too."""
    return torch.cat([_encode(raw[:, i], feature) for i, feature in enumerate(features)], dim=1)


def raw_names(features: list[dict[str, Any]]) -> list[str]:
    return [feature["name"] for feature in features]


def _categories(table: Table, name: str) -> pd.Series:
    text = table.text(name).str.casefold()
    return text.mask(text.isin(MISSING), "")


def _numbers_or_text(table: Table, name: str) -> np.ndarray | pd.Series:
    cells = table.frame[table.column(name)]
    if not pd.api.types.is_numeric_dtype(cells):
        is_code = table.text(name).iloc[:1000].str.fullmatch(r"0\d+").any()  # 007 is not 7
        if is_code or isinstance(cells.dtype, pd.CategoricalDtype):
            return _categories(table, name)
    values, other = table.parse(name)
    numbers = values[np.isfinite(values)]
    # Grades such as 1, 2, 3a are categories; a stray word among measurements is a slip.
    if other.any() and (other.sum() >= len(numbers) or len(np.unique(numbers)) < 10):
        return _categories(table, name)
    table.refuse(name, other, "The column is mostly numbers: give one, or leave the cell empty.")
    return values


class FeatureSource(Source):
    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self.table, self.names = table, names
        self.cells: dict[str, np.ndarray | pd.Series] = {}

    def _parsed(self) -> dict[str, np.ndarray | pd.Series]:
        self.cells = self.cells or {name: _numbers_or_text(self.table, name) for name in self.names}
        return self.cells

    @property
    def digests(self) -> np.ndarray:  # type: ignore[override]
        frame = pd.DataFrame({name: np.asarray(cells) for name, cells in self._parsed().items()})
        return pd.util.hash_pandas_object(frame, index=False).to_numpy()

    def learn_spec(self, rows: np.ndarray) -> InputSpec:
        rows, features, width = spread(rows, 100_000), [], 0
        for name, cells in self._parsed().items():
            if isinstance(cells, pd.Series):
                counts = cells.iloc[rows].value_counts()
                # A value seen once, as every identifier is, teaches nothing about another row.
                spec = {"categories": sorted(counts[counts > 1].index[:MAX_CATEGORIES])}
                added = len(spec["categories"])
            elif np.isnan(cells[rows]).all():
                continue
            else:
                spec = _numeric_spec(cells[rows])
                added = _encode(torch.zeros(1), spec).shape[1]
            if added:
                features.append({"name": name, **spec})
                width += added
        if not features:
            raise UserError(
                f"{self.table.name} has no usable feature. If a column holds paths, name it "
                "with --input."
            )
        return InputSpec("table", (width,), features=features)

    def _raw(self, feature: dict[str, Any]) -> np.ndarray:
        name = feature["name"]
        if "categories" in feature:
            codes = pd.Index(feature["categories"]).get_indexer(_categories(self.table, name))
            return codes.astype(float)
        return np.asarray(self.cells[name]) if name in self.cells else self.table.numbers(name)

    def use(self, spec: InputSpec) -> None:
        raw = torch.from_numpy(np.stack([self._raw(feature) for feature in spec.features], axis=1))
        self.matrix = torch.cat([encode_features(part, spec.features) for part in raw.split(4096)])
        super().use(spec)

    def read(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        return self.matrix[torch.tensor(rows)]
