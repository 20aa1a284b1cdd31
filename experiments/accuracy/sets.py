"""The sets of a folder, each with a number of its training labels kept."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ucvme.datasets.paths import kind_of
from ucvme.datasets.tables import read_table
from ucvme.errors import UserError, listing

LABELS = {"image": [250], "video": [200, 800], "table": [200]}


@dataclass(frozen=True)
class Problem:
    name: str
    path: Path
    kind: str
    labels: int

    def table(self, seed: int) -> pd.DataFrame:
        """Its target is `y`. A table of features is split by the seed: two thirds train."""
        if self.kind == "table":
            frame = read_table(self.path).frame.astype(float)
            frame = frame.rename(columns={frame.columns[-1]: "y"})
            order = np.random.default_rng(seed).permutation(len(frame))
            frame["split"] = np.where(order < len(frame) * 2 // 3, "train", "test")
        else:
            frame = pd.read_csv(self.path)
            order, frame = frame["order"], frame.filter(["file", "y", "split", "patient"])
        frame["y"] = frame["y"].where((order < self.labels) | (frame["split"] == "test"))
        return frame


def find_problems(data: Path, wanted: list[str] | None) -> list[Problem]:
    """`wanted` holds names, each perhaps with a number of labels, as in faces:1000."""
    found = {path.stem: (path, "table") for path in sorted(data.glob("tabular/*.csv"))}
    for path in sorted(data.glob("*/table.csv")):
        found[path.parent.name] = path, kind_of([path.parent / pd.read_csv(path)["file"][0]])
    if not found:
        raise UserError(f"{data} holds no set. data/README.md says how to lay one out.")
    problems = []
    for name, _, count in (entry.partition(":") for entry in wanted or found):
        if name not in found:
            raise UserError(f"{data} has no set {name!r}. It has {listing(list(found), 20)}.")
        path, kind = found[name]
        problems += [
            Problem(name, path, kind, n) for n in ([int(count)] if count else LABELS[kind])
        ]
    return problems
