"""Which unlabelled rows are most worth labelling next."""

from pathlib import Path

import numpy as np
import pandas as pd

from ucvme.datasets.samples import read_numbers, read_split
from ucvme.errors import UserError
from ucvme.inference.model import Data, Model


def suggest(
    model: Model, data: Data, root: str | Path | None = None, count: int = 50
) -> pd.DataFrame:
    """The unlabelled training rows with the most epistemic variance, which labels can reduce."""
    if count < 1:
        raise UserError("count must be at least 1.")
    table, targets = model.read(data), model.record.columns.target
    open_rows = read_split(table) == "train"
    if all(table.find(name) for name in targets):
        open_rows &= np.isnan(read_numbers(table, targets)).any(1)
    if not open_rows.any():
        raise UserError(f"{table.name} has no unlabelled training rows.")
    table = table.rows(open_rows)
    outputs = model.outputs(table, root)
    doubt = (outputs.epistemic / np.square(model.record.scaling.scale)).sum(1)
    if not doubt.any():
        raise UserError(
            f"{model.record.config.method} has no epistemic variance. Train with ucvme."
        )
    order = np.argsort(-doubt, kind="stable")[:count]
    return model.beside_inputs(table, outputs, model.half_widths(None)).iloc[order]
