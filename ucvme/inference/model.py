"""A trained model: its predictor, its preprocessing and its calibration."""

import logging
import math
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from ucvme.config import checked_settings
from ucvme.datasets.examples import Outputs
from ucvme.datasets.path_columns import path_column, paths_in
from ucvme.datasets.paths import files_in
from ucvme.datasets.samples import columns_beside, open_source, read_targets, rows_to_score
from ucvme.datasets.tables import Table, read_table
from ucvme.devices import choose_device, place
from ucvme.errors import UserError, first_line, require, require_paths
from ucvme.inference.calibration import calibrated, units_needed
from ucvme.inference.export import Standalone, export_onnx
from ucvme.inference.run_folder import RunRecord, read_weights
from ucvme.inference.scores import all_scores
from ucvme.predictors.base import Predictor, Workshop, rebuild
from ucvme.predictors.scoring import Scorer
from ucvme.setting import Clips, Precision
from ucvme.weights import load_snapshot

type Data = str | Path | pd.DataFrame | Table
DEFAULT_COVERAGE = 0.9
log = logging.getLogger(__name__)


@dataclass
class Model:
    record: RunRecord
    predictor: Predictor
    device: torch.device

    def with_settings(self, **changes: Any) -> "Model":
        """The same weights, scored with other `clips` or another `predict_precision`."""
        config = replace(self.record.config, **checked_settings(changes))
        return replace(self, record=replace(self.record, config=config))

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.device, self.record.config.predict_precision, self.record.config.clips)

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
            scorer = replace(self.scorer, columns=columns_beside(table, spec))
            opinion = scorer(self.predictor, source, np.arange(len(table)))
        return self.record.scaling.outputs(opinion)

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

    def calibrated(self, outputs: Outputs, half_widths: list[float]) -> dict[str, np.ndarray]:
        opinion, has_variance = torch.from_numpy(np.stack(outputs)), self.predictor.has_variance
        columns = calibrated(opinion, has_variance, self.record.calibration, half_widths)
        return {name: values.numpy() for name, values in columns.items()}

    def columns_for(self, outputs: Outputs, half_widths: list[float]) -> pd.DataFrame:
        parts = self.calibrated(outputs, half_widths)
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
        columns = self.calibrated(outputs, widths).items()
        each = [all_scores(y, {k: v[:, t] for k, v in columns}) for t, y in enumerate(truth.T)]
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
            scores["clips"] = self.record.config.clips
        return scores

    def export(self, path: str | Path, coverage: float | None = None) -> None:
        """Write the model as ONNX, with its scaling and its intervals inside."""
        predictor = self.predictor if self.device.type == "cpu" else deepcopy(self.predictor).cpu()
        export_onnx(Standalone(predictor, self.record, self.half_widths(coverage)), Path(path))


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
    weights, workshop = (
        read_weights(folder),
        Workshop(record.inputs, encoder, load_pretrained=False),
    )
    try:
        with torch.random.fork_rng(devices=[]):
            predictor = rebuild(record.predictor, weights, workshop)
        load_snapshot(predictor, weights)
    except (RuntimeError, KeyError, TypeError) as error:
        raise UserError(f"{folder}'s weights do not fit its encoder: {first_line(error)}") from None
    overrides = {"clips": clips, "predict_precision": precision}
    given = {name: value for name, value in overrides.items() if value is not None}
    return Model(record, place(predictor, target).eval(), target).with_settings(**given)
