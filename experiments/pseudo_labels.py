"""The data of Figure 5: how wrong the pseudo-labels are, by their predicted variance."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ucvme import parallel
from ucvme.config import Config
from ucvme.datasets.examples import Outputs
from ucvme.datasets.source import spread
from ucvme.files import write_json
from ucvme.reporting.plots import binned_by
from ucvme.training.loop import validation_steps

MOMENTS = (5 / 30, 20 / 30)  # the paper's epochs, as shares of training
ROWS, BINS = 3000, 10


class PseudoLabelWatch:
    """Saves pseudo-labels in the run folder, where they outlive an interruption."""

    def __init__(self, labels: pd.Series, config: Config, folder: Path) -> None:
        self.rows, self.folder = spread(np.flatnonzero(labels.isna()), ROWS), folder
        steps = validation_steps(config)
        self.steps = {steps[max(round(share * len(steps)), 1) - 1] for share in MOMENTS}

    def __call__(self, step: int, predict: Callable[[np.ndarray], Outputs]) -> None:
        if step not in self.steps:
            return
        started, outputs = time.perf_counter(), predict(self.rows)
        saved = {"mean": outputs.mean[:, 0].tolist(), "variance": outputs.aleatoric[:, 0].tolist()}
        if parallel.rank() == 0:
            facts = {"step": step, "seconds": time.perf_counter() - started}
            write_json(self.folder / f"pseudo-labels-{step:07}.json", facts | saved)

    def _saved(self) -> list[dict[str, Any]]:
        paths = sorted(self.folder.glob("pseudo-labels-*.json"))
        return [json.loads(path.read_text()) for path in paths]

    @property
    def seconds(self) -> float:
        return sum(moment["seconds"] for moment in self._saved())

    def binned(self, truth: np.ndarray) -> list[dict[str, Any]]:
        moments = []
        for moment in self._saved():
            variance, errors = np.array(moment["variance"]), moment["mean"] - truth[self.rows]
            columns = {"variance": variance, "mse": errors**2}
            bins = {k: binned_by(v, variance, BINS).round(2).tolist() for k, v in columns.items()}
            moments.append({"step": moment["step"], "rows": len(self.rows)} | bins)
        return moments
