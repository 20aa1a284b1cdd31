"""The labelled rows of a run, kept as hashes, so that none is scored by a model that saw it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch

from ucvme.weights import load_tensors, save_tensors

TRAINED, SET_ASIDE = -1, -2  # in place of a fold: a row that always trained, and one that never did


def row_keys(parts: list[np.ndarray]) -> np.ndarray:
    """A hash of each row of [rows, ...] arrays. Floats count to the digits that any file keeps."""
    columns = (
        np.where(np.isnan(x), np.inf, x + 0.0).astype(np.float32) if x.dtype.kind == "f" else x
        for x in parts
    )
    frame = pd.concat(map(pd.DataFrame, columns), axis=1, ignore_index=True)
    return pd.util.hash_pandas_object(frame, index=False).to_numpy().view(np.int64)


@dataclass(frozen=True)
class Seen:
    """One entry for each labelled row, those that trained first."""

    keys: np.ndarray
    positions: np.ndarray  # in the table that was fitted
    units: np.ndarray  # equal for rows that stayed on one side of every split
    folds: np.ndarray
    twinned: np.ndarray  # whether that table had a copy of the row among its val or test rows
    opinions: np.ndarray  # [3, rows, targets], from a model that did not train on the row, or NaN
    numbered: np.ndarray  # true if rows repeat by chance, so that a key includes the row's position

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's entry, or -1."""
        distinct, first = np.unique(self.keys, return_index=True)
        at = np.searchsorted(distinct, keys).clip(max=len(distinct) - 1)
        return np.where(distinct[at] == keys, first[at], -1)

    def write(self, path: Path) -> None:
        save_tensors(path, {name: torch.tensor(x) for name, x in vars(self).items()})

    @classmethod
    def read(cls, path: Path) -> Self:
        tensors = load_tensors(path, "Restore it from a copy, or delete it.")[0]
        return cls(**{name: x.numpy() for name, x in tensors.items()})
