"""Which unlabelled rows are most worth labelling next."""

from numbers import Integral
from pathlib import Path

import numpy as np
import pandas as pd

from ucvme.datasets.samples import read_split, read_targets
from ucvme.errors import UserError, require
from ucvme.inference.model import Data, Model


def spread_by_doubt(prediction: np.ndarray, doubt: np.ndarray, count: int, seed: int) -> np.ndarray:
    """One row from each of `count` bands of the prediction, drawn in proportion to its doubt. The
    most doubtful rows alone are outliers, and alike."""
    ticket = doubt / np.random.default_rng(seed).exponential(size=len(doubt))
    bands = np.array_split(np.argsort(prediction, kind="stable"), min(count, len(doubt)))
    chosen = np.array([band[ticket[band].argmax()] for band in bands])
    return chosen[np.argsort(-doubt[chosen], kind="stable")]


def suggest(
    model: Model, data: Data, root: str | Path | None = None, count: int = 50
) -> pd.DataFrame:
    """Varied unlabelled training rows with high epistemic variance, which labels can reduce."""
    require("count", count, Integral, "a whole number")
    if count < 1:
        raise UserError("count must be at least 1.")
    table, targets = model.read(data, keep_empty=False), model.record.columns.target
    open_rows = read_split(table, model.record.columns) == "train"
    if all(table.find(name) for name in targets):
        open_rows &= np.isnan(read_targets(table, model.record.columns)).any(1)
    if not open_rows.any():
        raise UserError(f"{table.name} has no unlabelled training rows.")
    table = table.rows(open_rows)
    outputs = model.outputs(table, root)
    doubt = (outputs.epistemic / np.square(model.record.scaling.scale)).sum(1)
    if not doubt.any():
        raise UserError(
            f"{model.record.config.method} has no epistemic variance. Train with ucvme."
        )
    order = spread_by_doubt(outputs.mean[:, 0], doubt, count, model.record.config.seed)
    return model.predict(table.rows(order), root)
