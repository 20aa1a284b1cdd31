"""A trained model: its predictor, its preprocessing and its calibration."""

import logging
import math
from collections.abc import Sequence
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
from ucvme.datasets.tables import Table
from ucvme.devices import choose_device, place
from ucvme.errors import UserError, first_line, require
from ucvme.inference.calibration import calibrated, units_needed
from ucvme.inference.evaluation import evaluate
from ucvme.inference.export import Standalone, export_onnx
from ucvme.inference.inputs import Data, Pictures, as_table, opened
from ucvme.inference.run_folder import SEEN, RunRecord, read_weights
from ucvme.inference.scores import Scores, all_scores, prefixes_of
from ucvme.inference.seen import Seen
from ucvme.predictors.base import Predictor, Workshop, rebuild
from ucvme.predictors.scoring import Scorer
from ucvme.setting import Clips, Precision
from ucvme.weights import load_snapshot

DEFAULT_COVERAGE = 0.9
log = logging.getLogger(__name__)


@dataclass
class Model:
    record: RunRecord
    predictor: Predictor
    device: torch.device
    seen: Seen | None = None

    def with_settings(self, **changes: Any) -> "Model":
        """The same weights, scored with other `clips` or another `predict_precision`."""
        config = replace(self.record.config, **checked_settings(changes))
        return replace(self, record=replace(self.record, config=config))

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.device, self.record.config.predict_precision, self.record.config.clips)

    def read(self, data: Data, keep_empty: bool = True) -> Table:
        return as_table(data, self.record, keep_empty)[0]

    def assess(
        self, table: Table, root: str | Path | None, pictures: Pictures | None = None
    ) -> tuple[Outputs, np.ndarray]:
        """The outputs, and which rows are unfamiliar."""
        record, rows = self.record, np.arange(len(table))
        with opened(table, record, self.scorer, root, pictures) as inputs:
            opinion, unfamiliar = inputs.assess(self.predictor, record.familiarity, rows)
        return record.scaling.outputs(opinion), unfamiliar

    def half_widths(self, coverage: float | None) -> list[float]:
        """Each target's, in deviations. Too few calibration rows is an error if `coverage` was
        asked for; under the default, it leaves the interval out and says so."""
        level = DEFAULT_COVERAGE if coverage is None else coverage
        require("coverage", level, Real, "a number")
        widths = [calibration.half_width(level) for calibration in self.record.calibration]
        if math.inf in widths:
            have = min(calibration.units for calibration in self.record.calibration)
            remedy = "Lower --coverage, or train with more labels." if have else "It gives none."
            message = (
                f"A {100 * level:g}% interval needs {units_needed(level)} calibration rows or "
                f"groups, and this run has {have}. {remedy}"
            )
            if coverage is not None:
                raise UserError(message)
            log.warning(message)
        return widths

    def calibrated(
        self, outputs: Outputs, half_widths: list[float], unfamiliar: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Nothing is known of the coverage of an unfamiliar row, so it gets no interval."""
        opinion, has_variance = torch.from_numpy(np.stack(outputs)), self.predictor.has_variance
        columns = calibrated(opinion, has_variance, self.record.calibration, half_widths)
        if unfamiliar is not None:
            columns["lower"][unfamiliar] = columns["upper"][unfamiliar] = math.nan
        return {name: values.numpy() for name, values in columns.items()}

    def columns_for(
        self, outputs: Outputs, widths: list[float], unfamiliar: np.ndarray | None = None
    ) -> pd.DataFrame:
        parts = self.calibrated(outputs, widths, unfamiliar)
        columns = {
            prefix + name: values[:, target]
            for target, prefix in enumerate(self.prefixes)
            for name, values in parts.items()
        }
        return pd.DataFrame(columns).assign(unfamiliar=False if unfamiliar is None else unfamiliar)

    def beside_labels(
        self,
        outputs: Outputs,
        truth: np.ndarray,
        widths: list[float],
        unfamiliar: np.ndarray | None = None,
    ) -> pd.DataFrame:
        labels = pd.DataFrame(truth, columns=[prefix + "label" for prefix in self.prefixes])
        return labels.join(self.columns_for(outputs, widths, unfamiliar))

    @property
    def prefixes(self) -> list[str]:
        return prefixes_of(self.record.columns.target)

    def score(self, rows: pd.DataFrame) -> Scores:
        return all_scores(rows, self.record.columns.target, self.record.medians)

    def predict(
        self,
        data: Data | Sequence[str | Path | np.ndarray] | np.ndarray,
        root: str | Path | None = None,
        coverage: float | None = None,
    ) -> pd.DataFrame:
        """One row for each row, file or picture: its own columns, then ours."""
        widths, (table, pictures) = self.half_widths(coverage), as_table(data, self.record, True)
        outputs, unfamiliar = self.assess(table, root, pictures)
        ours, theirs = self.columns_for(outputs, widths, unfamiliar), table.frame
        theirs = theirs.rename(columns=lambda name: f"input_{name}" if name in ours else name)
        result = pd.concat([theirs.reset_index(drop=True), ours], axis=1)
        return result.set_axis(data.index) if isinstance(data, pd.DataFrame | pd.Series) else result

    def evaluate(
        self,
        data: Data,
        root: str | Path | None = None,
        coverage: float | None = None,
        split: str | None = None,
        by: str | Sequence[str] | None = None,
    ) -> Scores:
        """Score the labelled rows: those of `split`, or else the test rows if any are marked.

        Rows that trained the run are scored out of fold, or left out. Each value of the columns
        `by` also gets scores of its own.
        """
        return evaluate(self, data, root, coverage, split, by).scores

    def export(self, path: str | Path, coverage: float | None = None) -> None:
        """Write the model as ONNX, with its scaling and its intervals inside."""
        predictor = self.predictor if self.device.type == "cpu" else deepcopy(self.predictor).cpu()
        whole = Standalone(predictor, self.record, self.half_widths(coverage))
        export_onnx(whole, Path(path), float(coverage or DEFAULT_COVERAGE))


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
    seen = Seen.read(folder / SEEN) if (folder / SEEN).exists() else None
    return Model(record, place(predictor, target).eval(), target, seen).with_settings(**given)
