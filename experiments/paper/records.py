"""The grids' result records, and the paper's own figures, as data frames."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

CELL = ["method", "variant", "labels"]
SCALES = ("paper", "cpu", "short")  # the recipes that compare methods, the largest first
BEST = "best"  # our own default, which reproduces nothing
COLUMNS = ["task", "scale", "synthetic", "seed", *CELL, "test.mae", "test.r2", "pseudo_labels"]
COLUMNS += ["hardware", "precision", "test_errors", "test_block_mae", "test_without_twins.mae"]
COLUMNS += ["config.unlabeled_weight", "config.depth"]


def read_records(folder: Path, columns: list[str]) -> pd.DataFrame:
    """One row a run, with nested keys as in "test.mae". It has `columns` even if no run does."""
    records = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    runs = pd.json_normalize(records)
    return runs.reindex(columns=runs.columns.union(columns))


def _at_any_precision(runs: pd.DataFrame) -> pd.DataFrame:
    """A run that changes only the precision fills its cell, unless the recipe's own has run too."""
    runs = runs.sort_values("variant")  # the recipe's own comes first
    is_stand_in = runs["variant"].astype(str).str.fullmatch(r"precision=\w+")
    runs = runs.assign(variant=runs["variant"].mask(is_stand_in, ""))
    is_twice = runs.duplicated(["scale", "seed", *CELL])
    return runs[~(is_stand_in & is_twice)].sort_index()


def read_published(experiments: Path, task: str) -> pd.DataFrame:
    published = pd.read_csv(experiments / "published/errors.csv").fillna({"variant": ""})
    return published[published["task"] == task]


def paired_errors(runs: pd.DataFrame) -> np.ndarray:
    """[runs, test units]. If a run has only the means of interleaved blocks, all are so reduced."""
    errors = [
        np.array(rows.split() if isinstance(rows, str) else blocks, float)
        for rows, blocks in zip(runs["test_errors"], runs["test_block_mae"], strict=True)
    ]
    units = min(map(len, errors))
    return np.stack([pd.Series(own).groupby(lambda row: row % units).mean() for own in errors])


@dataclass(frozen=True)
class Results:
    """`ours` has one row a run, and `published` one a cell."""

    ours: pd.DataFrame
    published: pd.DataFrame

    @classmethod
    def read(
        cls, experiments: Path, task: str, synthetic: bool = False, folder: str = "results"
    ) -> "Results":
        """Synthetic runs come with no published figure, so no table can set them side by side."""
        ours = read_records(experiments / folder, COLUMNS)
        published = read_published(experiments, task)
        return cls(
            _at_any_precision(ours[(ours["task"] == task) & (ours["synthetic"] == synthetic)]),
            published.head(0) if synthetic else published,
        )

    def runs(self, scale: str, method: str, variant: str, labels: int) -> pd.DataFrame:
        matches = self.ours[["scale", *CELL]] == [scale, method, variant, labels]
        return self.ours[matches.all(axis=1)]

    def printed(self, method: str, variant: str, labels: int) -> pd.DataFrame:
        """For age, the paper's only supervised method is rndb."""
        if method == "supervised" and method not in set(self.published["method"]):
            method = "rndb"
        return self.published[(self.published[CELL] == [method, variant, labels]).all(axis=1)]
