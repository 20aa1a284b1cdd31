"""The records of `make accuracy` as one table, which is saved and printed."""

import argparse
import math
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.paper.pages import save_table
from experiments.paper.records import read_records

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "experiments/results/accuracy"
ARMS = ("median", "plain", "forest", "boosting", "quick", "default", "control")
BASELINES = {"image": ["plain"], "video": ["median"], "table": ["forest", "boosting"]}
COLUMNS = ["task", "kind", "labels", "method", "seed", "hardware", "seconds", "test.mae"]
COLUMNS += ["test.coverage", "test.interval_width", "test.constant_width"]
MISSING = "-"
NOTE = (
    "Test MAE, as the mean over seeds; an arm with fewer seeds than its row has their number in "
    "brackets. A ratio takes only the seeds that both arms have, and a ratio of times only runs on "
    "the same hardware. The baseline is `plain` for images, `median` for video, and the better of "
    "`forest` and `boosting` for tables. Coverage and width are of the default's 90% intervals. "
    "The constant width is the least that would cover 90% of the test rows. A dash marks what was "
    "not run. The defaults were developed on these sets, so their figures are optimistic."
)


def _ratio(runs: pd.DataFrame, column: str, arm: str, other: str) -> float:
    same = ["seed", "hardware"] if column == "seconds" else ["seed"]
    own, theirs = (runs[runs["method"] == name].dropna(subset=column) for name in (arm, other))
    pairs = own.merge(theirs, on=same)
    return pairs[f"{column}_x"].mean() / pairs[f"{column}_y"].mean() if len(pairs) else math.nan


def _ratios(runs: pd.DataFrame, kind: str) -> dict[str, float]:
    default = runs[runs["method"] == "default"]
    against = pd.Series([_ratio(runs, "test.mae", "default", arm) for arm in BASELINES[kind]])
    widths = default["test.interval_width"] / default["test.constant_width"]
    return {
        "Default / baseline": against.max(),
        "Default / control": _ratio(runs, "test.mae", "default", "control"),
        "Width / constant": widths.mean(),
        "Time, default / plain": _ratio(runs, "seconds", "default", "plain"),
        "Time, quick / plain": _ratio(runs, "seconds", "quick", "plain"),
    }


def _text(value: float, form: str = ".2f") -> str:
    return MISSING if pd.isna(value) else format(value, form)


def _row(runs: pd.DataFrame) -> dict[str, str]:
    seeds = runs["seed"].nunique()
    row = {"Seeds": str(seeds)}
    for arm in ARMS:
        errors = runs["test.mae"][runs["method"] == arm]
        fewer = f" ({len(errors)})" if 0 < len(errors) < seeds else ""
        row[arm] = _text(errors.mean(), ".0f" if errors.mean() >= 99.95 else "#.3g") + fewer
    coverage = runs["test.coverage"][runs["method"] == "default"].mean()
    return row | {"Coverage": _text(coverage, ".1%")}


def _hardware(runs: pd.DataFrame) -> str:
    """Of the arms that train networks; the others give the same on any machine."""
    networks = runs[~runs["method"].isin(["median", *BASELINES["table"]])]
    arms = networks.groupby("hardware")["method"].unique()
    return "; ".join(f"{machine} ({', '.join(names)})" for machine, names in arms.items())


def accuracy_table(results: Path) -> pd.DataFrame:
    records, rows = read_records(results, COLUMNS), []
    for kind in BASELINES:
        ratios = []
        for (name, labels), runs in records[records["kind"] == kind].groupby(["task", "labels"]):
            ratios.append(_ratios(runs, kind))
            row = {"Set": str(name), "Labels": f"{labels:,}"} | _row(runs)
            row |= {title: _text(value) for title, value in ratios[-1].items()}
            rows.append(row | {"Hardware": _hardware(runs)})
        if len(ratios) > 1:
            row = {"Set": f"Geometric mean, {kind}"}
            for title, column in pd.DataFrame(ratios).items():
                known = column.dropna()
                fewer = f" ({len(known)} of {len(column)})" if 0 < len(known) < len(column) else ""
                row[str(title)] = _text(np.exp(np.log(known).mean())) + fewer
            rows.append(row)
    return pd.DataFrame(rows).fillna("")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--results", type=Path, default=RESULTS, help="others keep their own table")
    results = parser.parse_known_args(argv)[0].results  # make passes the run's flags on
    page = (
        ROOT / "docs/tables" if results.resolve() == RESULTS.resolve() else results
    ) / "accuracy"
    save_table(accuracy_table(results), page, "Accuracy on real sets", NOTE)
    print(page.with_suffix(".md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
