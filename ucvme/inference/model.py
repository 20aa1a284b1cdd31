"""A trained model: its method, its preprocessing and its calibration."""

import logging
import math
from contextlib import closing
from copy import copy
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from ucvme.config import Clips, Precision, checked_settings
from ucvme.datasets.path_columns import path_column, paths_in
from ucvme.datasets.paths import files_in
from ucvme.datasets.samples import open_source, read_targets, rows_to_score
from ucvme.datasets.tables import Table, read_table
from ucvme.errors import UserError, first_line, require, require_paths
from ucvme.inference.calibration import units_needed
from ucvme.inference.outputs import Outputs, predict_rows
from ucvme.inference.run_folder import WEIGHTS, RunRecord
from ucvme.inference.scores import all_scores
from ucvme.methods import method_class
from ucvme.methods.base import Method
from ucvme.models.build import Backbone
from ucvme.training.checkpoint import load_snapshot, load_tensors
from ucvme.training.machine import choose_device, place, reusing_memory

type Data = str | Path | pd.DataFrame | Table
DEFAULT_COVERAGE = 0.9
log = logging.getLogger(__name__)


def own_deviation(method: Method, outputs: Outputs) -> np.ndarray:
    """Before calibration. It is 1 for a method with no variance, whose gain is then its RMSE."""
    if not method.has_variance:
        return np.ones_like(outputs.mean)
    return np.sqrt(outputs.variance.clip(np.finfo(float).tiny))


@dataclass
class Model:
    record: RunRecord
    method: Method

    def with_settings(self, **changes: Any) -> "Model":
        """The same weights, scored with other `clips` or another `predict_precision`."""
        method = copy(self.method)
        method.config = replace(method.config, **checked_settings(changes))
        return Model(self.record, method)

    def read(self, data: Data, keep_empty: bool = True) -> Table:
        if isinstance(data, str | Path) and Path(data).is_dir():
            names = files_in(Path(data), self.record.inputs.kind)
            frame = pd.DataFrame({self.record.columns.input: names})
            return replace(read_table(frame), name=str(data), folder=Path(data))
        return read_table(data, keep_empty and self.record.inputs.kind == "table")

    def outputs(self, table: Table, root: str | Path | None) -> Outputs:
        require_paths(root=root)
        spec, paths = self.record.inputs, []
        if column := self.record.columns.input:
            root = Path(root or table.folder)
            if table.find(column) is None:
                column = path_column(table, list(table.frame.columns), root) or column
            paths = paths_in(table, column, root)
        with closing(open_source(spec.kind, table, paths, [], self.record.config)) as source:
            source.use(spec)
            with reusing_memory():
                return predict_rows(self.method, source, np.arange(len(table)), self.record.scaling)

    def half_widths(self, coverage: float | None) -> list[float]:
        """Each target's, in deviations. Too few calibration rows is an error if `coverage` was
        asked for; under the default, it leaves the interval out and says so."""
        level = DEFAULT_COVERAGE if coverage is None else coverage
        require("coverage", level, Real, "a number")
        widths = [calibration.half_width(level) for calibration in self.record.calibration]
        if math.inf in widths:
            have = min(calibration.units for calibration in self.record.calibration)
            message = (
                f"A {100 * level:g}% interval needs {units_needed(level)} calibration rows or "
                f"groups, and this run has {have}. Lower --coverage, or train with more labels."
            )
            if coverage is not None:
                raise UserError(message)
            log.warning(message)
        return widths

    def calibrated_std(self, outputs: Outputs) -> np.ndarray:
        return own_deviation(self.method, outputs) * [c.gain for c in self.record.calibration]

    def columns_for(self, outputs: Outputs, half_widths: list[float]) -> pd.DataFrame:
        std = self.calibrated_std(outputs)
        with np.errstate(invalid="ignore"):  # 0 / 0, so empty, for a method with no variance
            aleatoric, epistemic = np.divide(
                [outputs.aleatoric, outputs.epistemic], outputs.variance
            )
        reach = std * np.where(np.isfinite(half_widths), half_widths, np.nan)
        parts = {
            "prediction": outputs.mean,
            "std": std,
            "aleatoric_std": std * np.sqrt(aleatoric),
            "epistemic_std": std * np.sqrt(epistemic),
            "lower": outputs.mean - reach,
            "upper": outputs.mean + reach,
        }
        return pd.DataFrame(
            {
                prefix + name: values[:, target]
                for target, prefix in enumerate(self.prefixes)
                for name, values in parts.items()
            }
        )

    def beside_inputs(self, table: Table, outputs: Outputs, widths: list[float]) -> pd.DataFrame:
        ours, theirs = self.columns_for(outputs, widths), table.frame.reset_index(drop=True)
        theirs = theirs.rename(columns=lambda name: f"input_{name}" if name in ours else name)
        return pd.concat([theirs, ours], axis=1)

    @property
    def prefixes(self) -> list[str]:
        targets = self.record.columns.target
        return [f"{name}_" for name in targets] if len(targets) > 1 else [""]

    def scores_for(
        self, outputs: Outputs, truth: np.ndarray, widths: list[float]
    ) -> dict[str, Any]:
        """With several targets, each has its own scores, and the top level has their means."""
        columns = zip(truth.T, outputs.mean.T, self.calibrated_std(outputs).T, widths, strict=True)
        each = [all_scores(*column) for column in columns]
        if len(each) == 1:
            return each[0]
        means = pd.DataFrame(each, dtype=float).mean()
        overall = {name: None if math.isnan(value) else value for name, value in means.items()}
        by_name = dict(zip(self.record.columns.target, each, strict=True))
        return overall | {"n": len(truth), "targets": by_name}

    def predict(
        self, data: Data, root: str | Path | None = None, coverage: float | None = None
    ) -> pd.DataFrame:
        """One row for each of a table's rows or a folder's files: its columns, then ours."""
        widths, table = self.half_widths(coverage), self.read(data)
        result = self.beside_inputs(table, self.outputs(table, root), widths)
        return result.set_axis(data.index) if isinstance(data, pd.DataFrame) else result

    def evaluate(
        self,
        data: Data,
        root: str | Path | None = None,
        coverage: float | None = None,
        split: str | None = None,
    ) -> dict[str, Any]:
        """Score the labelled rows: those of `split`, or else the test rows if any are marked."""
        widths, table = self.half_widths(coverage), read_table(data)
        table, split = rows_to_score(table, self.record.columns, split)
        truth = read_targets(table, self.record.columns)
        labeled = ~np.isnan(truth).all(1)
        if not labeled.any():
            which = f"{split} rows. Choose others with --split" if split else "rows"
            raise UserError(f"{table.name} has no labelled {which}.")
        scores = self.scores_for(self.outputs(table.rows(labeled), root), truth[labeled], widths)
        if self.record.inputs.kind == "video":
            scores["clips"] = self.method.config.clips
        return scores


def load(
    run: str | Path,
    device: str = "auto",
    encoder: nn.Module | None = None,
    clips: Clips | None = None,
    precision: Precision | None = None,
) -> Model:
    """Open a finished run. It needs no network and no training data, and executes no saved code.

    `encoder` is for a run that was trained on your own module. `clips` and `precision` override
    the run's `clips` and `predict_precision`.
    """
    require("run", run, (str, PathLike), "a path")
    folder, target = Path(run), choose_device(device)
    record = RunRecord.read(folder)
    if not record.finished:
        raise UserError(f"{folder} has not finished training. Run its fit command again.")
    config = replace(record.config, weights=None)
    with torch.random.fork_rng(devices=[]):
        backbone = Backbone(config, record.inputs.shape, encoder, load_pretrained=False)
        method = method_class(config.method)(backbone, config, record.task)
    weights, _ = load_tensors(folder / WEIGHTS, "Restore it from a copy.")
    try:
        load_snapshot(method, weights)
    except RuntimeError as error:
        raise UserError(f"{folder}'s weights do not fit its encoder: {first_line(error)}") from None
    overrides = {"clips": clips, "predict_precision": precision}
    given = {name: value for name, value in overrides.items() if value is not None}
    return Model(record, place(method, target).eval()).with_settings(**given)
