"""Fit each arm on each set and record its test scores: what `make accuracy` calls."""

import argparse
import json
import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

from experiments.accuracy.sets import Problem, find_problems
from experiments.benchmarks.ratios import run_python
from experiments.cells import HERE, environment, source_commit
from ucvme import fit, load
from ucvme.cli import run_for_user
from ucvme.files import write_json
from ucvme.inference.scores import point_scores

SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "control": {"unlabeled_weight": 0},
    "quick": {"effort": "quick"},
}
TREES = {"forest": RandomForestRegressor, "boosting": HistGradientBoostingRegressor}
ARMS = {
    "image": ("median", "plain", "quick", "default", "control"),
    "video": ("median", "quick", "default", "control"),
    "table": ("median", "forest", "boosting", "default"),
}


def _timed(*arguments: object) -> tuple[str, dict[str, float]]:
    """A whole command, with the weights on disk and nothing else cached."""
    with tempfile.TemporaryDirectory() as cache:
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        started = time.perf_counter()
        printed, peak = run_python(*arguments, variables={"HF_HOME": hub, "XDG_CACHE_HOME": cache})
    return printed, {"seconds": round(time.perf_counter() - started, 1), "peak_gib": round(peak, 2)}


def _ours(
    table: pd.DataFrame, root: Path, folder: Path, settings: dict[str, Any], stages: Path | None
) -> dict[str, Any]:
    """With `stages`, the default and its control train their teachers once, and are not timed."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path := folder.with_suffix(".csv"), index=False)
    is_resumed, settings, cost = folder.exists(), settings | {"root": root, "out": folder}, {}
    if stages:
        fit(path, target="y", stages=stages, **settings)
    else:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        cost = _timed("-m", "ucvme", "fit", path, "--target=y", *flags)[1]
    model = load(folder, settings["device"])
    predicted = model.predict(table[table["split"] == "test"], root)
    truth, has_interval = table["y"][predicted.index], predicted["lower"].notna()
    scores = point_scores(truth.to_numpy(), predicted["prediction"].to_numpy()) | {
        "n": len(truth),
        "n_unfamiliar": int(predicted["unfamiliar"].sum()),
        "coverage": truth.between(predicted["lower"], predicted["upper"])[has_interval].mean(),
        "interval_width": (predicted["upper"] - predicted["lower"]).mean(),
        "constant_width": 2 * (truth - predicted["prediction"]).abs().quantile(0.9),
    }
    result = model.record.result
    chosen = {
        name: result.get(name) for name in ("val", "members", "teachers_mae", "unlabeled_used")
    }
    return {"test": scores} | chosen | ({} if is_resumed else cost)


def measure(problem: Problem, arm: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    table = problem.table(seed)
    if arm in SETTINGS:
        folder = args.runs / f"{problem.name}-{problem.labels}-{arm}-{seed}"
        settings = SETTINGS[arm] | {"seed": seed, "device": args.device}
        stages = args.runs / "stages" if args.untimed else None
        return _ours(table, problem.path.parent, folder, settings, stages)
    if arm == "plain":
        flags = [f"--labels={problem.labels}", f"--seed={seed}"]
        printed, cost = _timed(args.baseline, problem.path, *flags)
        return {"test": {"mae": json.loads(printed)["mae"]}, "script": args.baseline.name} | cost
    train, test = (table[table["split"] == side].dropna(subset="y") for side in ("train", "test"))
    guess = np.full(len(test), train["y"].median())
    if arm in TREES:
        x, x_test = (side.drop(columns=["y", "split"]) for side in (train, test))
        guess = TREES[arm](random_state=seed).fit(x, train["y"]).predict(x_test)
    return {"test": point_scores(test["y"].to_numpy(), guess)}


def run(args: argparse.Namespace) -> None:
    args.results.mkdir(parents=True, exist_ok=True)
    for seed, problem in product(args.seeds, find_problems(args.data, args.sets)):
        for arm in (arm for arm in ARMS[problem.kind] if arm in (args.arms or [arm])):
            path = args.results / f"{problem.name}-{problem.labels}-{arm}-{seed}.json"
            if not path.exists():
                record = {"task": problem.name, "scale": "accuracy", "method": arm}
                record |= {"labels": problem.labels, "seed": seed, "kind": problem.kind}
                record |= {"commit": source_commit()} | measure(problem, arm, seed, args)
                if args.untimed:
                    record.pop("seconds", None)
                device = args.device if arm in SETTINGS else "cpu"
                write_json(path, record | environment(device, "auto"))
            mae = json.loads(path.read_text())["test"]["mae"]
            print(f"{path.stem}: MAE {mae:.4g}", file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=Path("data"))
    add("--sets", nargs="+", help="each perhaps with a number of labels, as in faces:1000")
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--arms", nargs="+", choices=sorted(set().union(*ARMS.values())))
    add("--baseline", type=Path, default=Path(__file__).with_name("plain.py"))
    add("--device", default="auto")
    add("--untimed", action="store_true", help="record no times, as on a busy machine")
    add("--runs", type=Path, default=Path("runs/accuracy"))
    add("--results", type=Path, default=HERE / "results/accuracy")
    args = parser.parse_args(argv)
    run_for_user(lambda: run(args))


if __name__ == "__main__":
    main()
