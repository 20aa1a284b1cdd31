"""The data sets of the grids, and what each reports beyond the usual scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock
from sklearn.metrics import roc_auc_score

from experiments.datasets.camus import camus_table
from experiments.datasets.echonet import echonet_table
from experiments.datasets.phantom import write_phantoms
from experiments.datasets.utkface import utkface_table
from ucvme.datasets.images import digest
from ucvme.files import cache_folder
from ucvme.inference.model import Model
from ucvme.inference.scores import point_scores

PHANTOM, PHANTOM_SPLITS = "phantom", (1280, 200, 200)


@dataclass(frozen=True)
class Task:
    table: Callable[[Path, int], tuple[pd.DataFrame, Path]]
    target: str
    labels: tuple[int, ...]  # the counts of the grid, the headline first
    seeds: int
    test_scores: Callable[[Model, pd.DataFrame, Path], dict[str, Any]]


def _scored(model: Model, test: pd.DataFrame, root: Path) -> tuple[dict[str, Any], np.ndarray]:
    """Every test row counts, as published, even one that repeats a training image."""
    rows, label = model.predict(test, root), test[model.record.columns.target[0]]
    rows = rows.assign(label=label, group=test.get("patient", test.index), out_of_fold=False)
    return model.score(rows), rows["prediction"].to_numpy()


def _errors(test: pd.DataFrame, target: str, predicted: np.ndarray) -> dict[str, str]:
    """For paired intervals: each test row's absolute error, or each patient's mean, as text."""
    errors = (test[target] - predicted).abs()
    if "patient" in test:
        errors = errors.groupby(test["patient"]).mean()
    return {"test_errors": " ".join(f"{error:.2f}" for error in errors)}


def _age_scores(model: Model, table: pd.DataFrame, root: Path) -> dict[str, Any]:
    contents = table["image"].map(lambda name: digest((root / name).read_bytes()))
    is_test = table["split"] == "test"
    unseen = ~contents[is_test].isin(contents[table["split"] == "train"]).to_numpy()
    scores, predicted = _scored(model, table[is_test], root)
    ages = table["age"][is_test].to_numpy()
    without = point_scores(ages[unseen], predicted[unseen])
    results = {"test": scores, "test_without_twins": {"n": int(unseen.sum())} | without}
    return results | _errors(table[is_test], "age", predicted)


def clinical_scores(ef: np.ndarray, predicted: np.ndarray) -> dict[str, float | None]:
    """Bland-Altman bias and 95% limits of agreement, and the AUC for detecting a low EF."""
    bias, reach = float(np.mean(predicted - ef)), 1.96 * float(np.std(predicted - ef, ddof=1))
    scores: dict[str, float | None] = {"bias": bias}
    scores |= {"lower_limit": bias - reach, "upper_limit": bias + reach}
    for limit in (40, 50):
        low = ef < limit
        both = 0 < low.sum() < len(low)
        scores[f"auc_under_{limit}"] = round(roc_auc_score(low, -predicted), 4) if both else None
    return scores


def _lvef_scores(model: Model, table: pd.DataFrame, root: Path) -> dict[str, Any]:
    test = table[table["split"] == "test"]
    results: dict[str, Any] = {}
    many = "all" if model.record.config.encoder == "r2plus1d_18" else 4
    # A control: with one frame repeated through the clip, only what a still picture tells is left.
    still = replace(
        model, record=replace(model.record, inputs=replace(model.record.inputs, frame_step=0))
    )
    cases = (("test", model, 1), ("test_many_clips", model, many), ("test_one_frame", still, 1))
    for name, scorer, clips in cases:
        scores, predicted = _scored(scorer.with_settings(clips=clips), test, root)
        results[name] = (
            scores | clinical_scores(test["EF"].to_numpy(), predicted) | {"clips": clips}
        )
        if name == "test":
            results |= _errors(test, "EF", predicted)
    return results


def phantom_folder() -> Path:
    folder = cache_folder() / PHANTOM
    with FileLock(folder.with_suffix(".lock")):  # two grids may start at once
        if not (folder / "FileList.csv").exists():
            write_phantoms(folder, *PHANTOM_SPLITS)
    return folder


TASKS = {
    "age": Task(utkface_table, "age", (1000, 500, 2000), 6, _age_scores),
    "lvef": Task(echonet_table, "EF", (920, 460, 1840), 5, _lvef_scores),
    "camus": Task(camus_table, "EF", (200,), 5, _lvef_scores),
}
PHANTOM_LABELS = tuple(PHANTOM_SPLITS[0] // share for share in (8, 16, 4))
