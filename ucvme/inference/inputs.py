"""A table's rows, opened as a run takes them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ucvme.datasets.features import FeatureSource
from ucvme.datasets.images import ImageSource
from ucvme.datasets.path_columns import path_column, paths_in
from ucvme.datasets.paths import files_in
from ucvme.datasets.samples import columns_beside, open_source
from ucvme.datasets.source import Source
from ucvme.datasets.tables import Table, read_table
from ucvme.errors import UserError, listing, require_paths
from ucvme.inference.familiarity import Familiarity, appearance
from ucvme.inference.run_folder import RunRecord
from ucvme.inference.seen import row_keys
from ucvme.predictors.scoring import Scorer

type Data = str | Path | pd.DataFrame | Table
type Pictures = Sequence[np.ndarray]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    table: Table
    source: Source
    scorer: Scorer
    cells: FeatureSource | None  # the table's features, whether or not there are files

    def keys(self, rows: np.ndarray, labels: np.ndarray, numbered: bool) -> np.ndarray:
        """A file is known by its content. Features may repeat, so their labels count too."""
        parts = [labels if self.source.spec.kind == "table" else self.source.digests[rows]]
        if self.cells:
            parts.append(self.cells.raw[rows])
        if numbered:
            parts.append(self.table.positions[rows])
        return row_keys(parts)

    def assess(
        self,
        predictor: Callable[..., Tensor],
        familiarity: Familiarity | None,
        rows: np.ndarray,
        warn: bool = True,
    ) -> tuple[Tensor, np.ndarray]:
        """The predictor's opinion of these rows, and which of them are unfamiliar."""

        def with_distance(x: Tensor, *columns: Tensor) -> Tensor:
            opinion = predictor(x, *columns)
            distance = familiarity.distance(appearance(x)) if familiarity else x.new_zeros(len(x))
            return torch.cat([opinion, distance[None, :, None].expand_as(opinion[:1])])

        both = self.scorer.shared(with_distance, self.source, rows)
        unfamiliar, named = (both[3, :, 0] > 1).numpy(), []
        for name, marks in (self.cells.unfamiliar(rows) if self.cells else {}).items():
            unfamiliar |= marks
            named += [f"{name!r} ({marks.sum()})"] * bool(marks.any())
        if warn and unfamiliar.any():
            cause = f" Check the units, spelling and gaps of {listing(named)}." if named else ""
            message = "%d of %d rows are unlike those that trained the run, and get no interval.%s"
            log.warning(message, unfamiliar.sum(), len(rows), cause)
        return both[:3], unfamiliar


def as_table(data: Any, record: RunRecord, keep_empty: bool) -> tuple[Table, Pictures | None]:
    """A table, a folder, a list of paths or pictures as a table; and the pictures themselves."""
    kind, column = record.inputs.kind, record.columns.input
    if isinstance(data, str | Path) and Path(data).is_dir():
        frame = pd.DataFrame({column: files_in(Path(data), kind)})
        return replace(read_table(frame), name=str(data), folder=Path(data)), None
    if kind == "table" or not isinstance(data, list | tuple | np.ndarray | pd.Series):
        return read_table(data, keep_empty and kind == "table"), None
    if record.inputs.features:
        raise UserError("This run also takes columns. Give a table that has them, and the paths.")
    if not (getattr(data, "ndim", 1) and len(data)):
        raise UserError("There is nothing to predict. Give at least one path or picture.")
    if all(isinstance(item, str | PathLike) for item in data):
        return read_table(pd.DataFrame({column: list(map(str, data))})), None
    if kind == "video":
        raise UserError("A run on video takes paths, not arrays.")
    if not all(isinstance(item, np.ndarray) and item.ndim > 1 for item in data) or (
        isinstance(data, np.ndarray) and data.ndim == 3 and data.shape[-1] <= 4
    ):
        raise UserError(
            "Give a list of paths, or pictures as [count, height, width] or "
            "[count, height, width, bands]. Put a single picture in a list."
        )
    return read_table(pd.DataFrame(index=range(len(data)))), list(data)


@contextmanager
def opened(
    table: Table,
    record: RunRecord,
    scorer: Scorer,
    root: str | Path | None,
    pictures: Pictures | None = None,
) -> Iterator[Inputs]:
    require_paths(root=root)
    spec, paths = record.inputs, []
    if pictures is None and (column := record.columns.input):
        root = Path(root or table.folder)
        if table.find(column) is None:
            column = path_column(table, list(table.frame.columns), root) or column
        paths = paths_in(table, column, root)
    source = (
        open_source(spec.kind, table, paths, [], record.config)
        if pictures is None
        else ImageSource(pictures, record.config.size)
    )
    with closing(source):
        source.use(spec)
        beside = columns_beside(table, spec)
        cells = source if isinstance(source, FeatureSource) else beside
        yield Inputs(table, source, replace(scorer, columns=beside), cells)
