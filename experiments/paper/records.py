"""The grids' result records, and the paper's own figures, as data frames."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

CELL = ["method", "variant", "labels"]
SCALES = ("paper", "cpu")  # the recipes that compare methods
COLUMNS = ["task", "scale", "synthetic", "seed", *CELL, "test.mae", "test.r2", "pseudo_labels"]
COLUMNS += ["test_one_network.mae"]


def read_published(experiments: Path, task: str) -> pd.DataFrame:
    published = pd.read_csv(experiments / "published/errors.csv").fillna({"variant": ""})
    return published[published["task"] == task]


@dataclass(frozen=True)
class Results:
    """`ours` has one row a run, with nested keys as in "test.mae". `published` has one a cell."""

    ours: pd.DataFrame
    published: pd.DataFrame

    @classmethod
    def read(
        cls, experiments: Path, task: str, synthetic: bool = False, folder: str = "results"
    ) -> "Results":
        """Synthetic runs come with no published figure, so no table can set them side by side."""
        paths = sorted((experiments / folder).glob("*.json"))
        ours = pd.json_normalize([json.loads(path.read_text()) for path in paths])
        ours = ours.reindex(columns=ours.columns.union(COLUMNS))
        published = read_published(experiments, task)
        return cls(
            ours[(ours["task"] == task) & (ours["synthetic"] == synthetic)],
            published.head(0) if synthetic else published,
        )

    def runs(self, scale: str, method: str, variant: str, labels: int) -> pd.DataFrame:
        matches = self.ours[["scale", *CELL]] == [scale, method, variant, labels]
        return self.ours[matches.all(axis=1)]

    def printed(self, method: str, variant: str, labels: int) -> pd.DataFrame:
        return self.published[(self.published[CELL] == [method, variant, labels]).all(axis=1)]
