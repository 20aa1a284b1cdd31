"""Tables of features. scikit-learn learns the scaling, and the run keeps it as plain numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ucvme.datasets.readings import (
    FEW_VALUES,
    MAX_CATEGORIES,
    categories,
    category_positions,
    read_as,
    read_feature,
)
from ucvme.datasets.source import InputSpec, Source, spread
from ucvme.datasets.tables import Table
from ucvme.datasets.times import cycles_in
from ucvme.errors import UserError

QUANTILES, SOFT_LIMIT = 32, 6.0
RARE_SHARE = 0.01  # of rows outside the kept categories, from which another one is no surprise
LEAST_MARGIN, FALSE_ALARMS = 0.5, 0.005  # in training ranges; and the share of held-out rows
SHRUNK, WHOLE_COLUMN = 20, 20  # a factor that shows other units; the rows that show a column's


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
        "unknown": 1 - len(present) / len(values),
        "least": float(np.abs(present[present != 0]).min(initial=np.abs(present).max())),
        "usual": float(np.median(np.abs(present[present != 0]))) if present.any() else 0.0,
    }


def _encode(values: Tensor, feature: dict[str, Any]) -> Tensor:
    """[rows] to [rows, width]. A category is given by its position in the feature's list."""
    values = values[:, None]
    if "categories" in feature:
        return (values == torch.arange(len(feature["categories"]))).float()
    gaps = values.isnan()
    for code in feature.get("style", {}).get("missing", []):  # an exported model gets raw cells
        gaps = gaps | (values == code)
    filled = values.masked_fill(gaps, feature["median"])
    scaled = (filled - feature["mean"]) / feature["deviation"]
    knots, levels = scaled.new_tensor(feature["knots"]), scaled.new_tensor(feature["levels"])
    passed = ((scaled - knots[:-1]) / (knots[1:] - knots[:-1]).clamp_min(1e-12)).clamp(0, 1)
    rank = levels[0] + (passed * (levels[1:] - levels[:-1])).sum(1, keepdim=True)
    limited = SOFT_LIMIT * torch.tanh(scaled / SOFT_LIMIT)
    parts = [limited, rank] + [gaps.to(rank.dtype)] * feature["has_gaps"]
    for period in feature.get("cycles", []):
        turns = filled / period
        angle = (turns - turns.floor()) * (2 * torch.pi)
        parts += [angle.sin().masked_fill(gaps, 0), angle.cos().masked_fill(gaps, 0)]
    return torch.cat(parts, 1).float()


def encode_features(raw: Tensor, features: list[dict[str, Any]]) -> Tensor:
    """A number becomes its value with outliers softly limited, its rank, and whether it was
    missing; a time, in days, also its place in each cycle; a category becomes one-hot.
    In torch, so that an exported model holds it too."""
    return torch.cat([_encode(raw[:, i], feature) for i, feature in enumerate(features)], dim=1)


def raw_names(features: list[dict[str, Any]]) -> list[str]:
    return [feature["name"] for feature in features]


def _category_spec(cells: pd.Series) -> dict[str, Any]:
    counts = cells.value_counts()
    # A value seen once teaches nothing about another row.
    kept = counts[counts > 1].sort_index().sort_values(ascending=False, kind="stable")
    kept = kept.iloc[:MAX_CATEGORIES]
    return {
        "categories": sorted(kept.index),
        "has_gaps": "" in counts.index,
        "unknown": float(1 - kept.drop("", errors="ignore").sum() / len(cells)),
        "has_rare": bool(kept.sum() < (1 - RARE_SHARE) * len(cells)),
    }


def _outside_the_others(values: np.ndarray) -> np.ndarray:
    """How far each value lies beyond the range of the others, in units of that range."""
    beyond, order = np.zeros(len(values)), np.argsort(values)[: np.isfinite(values).sum()]
    for rows in (order, order[::-1]) if len(order) > 2 else ():
        end, neighbour, other_end = values[rows[[0, 1, -1]]]
        if neighbour != other_end:
            beyond[rows[0]] = (end - neighbour) / (neighbour - other_end)
    return beyond


def _outside(values: np.ndarray, feature: dict[str, Any], margin: float) -> np.ndarray:
    """Beyond the training range by `margin` times it, or far smaller than any training value."""
    low, high = (feature["mean"] + feature["deviation"] * feature["knots"][i] for i in (0, -1))
    room = (high - low) * margin + 1e-6 * max(abs(low), abs(high))
    least, sizes = feature.get("least", low), np.abs(values)
    had_zeros = low < least / 2  # `low` is rounded, so a zero may have come back as 1e-16
    shrunk = (sizes < least / SHRUNK) & (least > (high - low) / 100) & ~((sizes == 0) & had_zeros)
    return (values < low - room) | (values > high + room) | shrunk


def _is_all_wrong(raw: np.ndarray, feature: dict[str, Any]) -> bool:
    """Cells that are usual alone are wrong in a column that is all unknown, or on another scale."""
    if len(raw) < WHOLE_COLUMN:
        return False
    named = [place for place, category in enumerate(feature.get("categories", [])) if category]
    unknown = ~np.isin(raw, named) if "categories" in feature else np.isnan(raw)
    if unknown.all():
        return feature.get("unknown", 0) ** len(raw) < 1e-6
    values = raw[~unknown & (raw != 0)]  # zero is zero in any unit
    if "usual" not in feature or "time" in feature["style"] or len(pd.unique(values)) < FEW_VALUES:
        return False
    is_tiny = np.abs(values).max() < feature["usual"] / SHRUNK
    return bool(is_tiny or _outside(values, feature, 0).mean() > 2 / 3)


class FeatureSource(Source):
    """The columns `names` of a table. To read by a run's spec, `names` may be empty."""

    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self.table, self.names = table, names

    @property
    def digests(self) -> np.ndarray:  # type: ignore[override]
        cells = {name: np.asarray(read_feature(self.table, name).cells) for name in self.names}
        return pd.util.hash_pandas_object(pd.DataFrame(cells), index=False).to_numpy()

    def learn_spec(self, rows: np.ndarray) -> InputSpec:
        rows, features, width = spread(rows, 100_000), [], 0
        beyond = np.zeros(len(rows))
        for name in self.names:
            reading = read_feature(self.table, name)
            if isinstance(reading.cells, pd.Series):
                spec = _category_spec(reading.cells.iloc[rows])
            elif np.isnan(values := reading.cells[rows]).all():
                continue
            else:
                spec = _numeric_spec(values) | {"style": reading.style}
                beyond = np.maximum(beyond, _outside_the_others(values))
                if reading.kind == "time":
                    spec["cycles"] = cycles_in(values[~np.isnan(values)])
            if added := _encode(torch.zeros(1), spec).shape[1]:
                features.append({"name": name, **spec})
                width += added
        if not features:
            raise UserError(
                f"{self.table.name} has no usable feature. If a column holds paths, name it "
                "with --input."
            )
        # Long tails and many columns make far values usual. Each row, held out, shows how usual.
        margin = max(LEAST_MARGIN, float(np.quantile(beyond, 1 - FALSE_ALARMS, method="higher")))
        features = [each | {"margin": margin} if "knots" in each else each for each in features]
        return InputSpec("table", (width,), features=features)

    def _raw(self, feature: dict[str, Any]) -> np.ndarray:
        name = feature["name"]
        if "categories" in feature:
            return category_positions(self.table, name, feature["categories"]).astype(float)
        return read_as(self.table, name, feature.get("style", {}))

    def unfamiliar(self, rows: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """For each feature of the spec in use, which of `rows` have a cell unlike any in training:
        a new category, a gap where there was none, or a number far outside the range."""
        marks, rows = {}, np.arange(len(self.raw)) if rows is None else rows
        for feature, raw in zip(self.spec.features, self.raw[rows].T, strict=True):
            if "categories" in feature:
                gaps = raw < 0
                gaps[gaps] = categories(self.table.rows(rows[gaps]), feature["name"]) == ""
                strange = (raw < 0) & ~gaps & (not feature.get("has_rare"))
            else:
                gaps = np.isnan(raw)
                strange = _outside(raw, feature, feature.get("margin", LEAST_MARGIN))
            strange |= gaps & (not feature.get("has_gaps"))
            marks[feature["name"]] = strange | _is_all_wrong(raw, feature)
        return marks

    def use(self, spec: InputSpec) -> None:
        self.raw = np.stack([self._raw(feature) for feature in spec.features], axis=1)
        parts = torch.from_numpy(self.raw).split(4096)
        self.matrix = torch.cat([encode_features(part, spec.features) for part in parts])
        super().use(spec)

    def read(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        return self.matrix[torch.tensor(rows)]
