"""Small studies on tables, whose figures the docs quote: `python -m experiments.studies NAME`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ucvme.datasets.tables import read_table
from ucvme.fitting import fit
from ucvme.inference.suggest import suggest

Figures = dict[str, float]


def _generated(rng: np.random.Generator, rows: int) -> pd.DataFrame:
    a, b, c = rng.uniform(-2, 2, (3, rows))
    return pd.DataFrame({"a": a, "b": b, "c": c, "y": np.sin(2 * a) + b**2 / 2 + c})


def label_variance(seed: int) -> Figures:
    """Half of 300 labels have noise of deviation 2, and half 0.1. The error is to the truth."""
    rng = np.random.default_rng(seed)
    train, test = _generated(rng, 300), _generated(rng, 2000)
    deviation = rng.choice([0.1, 2.0], len(train))
    train["y"] += rng.normal(0, deviation)
    shared: dict[str, Any] = {"target": "y", "seed": seed, "folds": 0}
    known = fit(train.assign(v=deviation**2), variance="v", **shared)
    return {
        "MAE without": fit(train, **shared).evaluate(test)["mae"],
        "MAE with": known.evaluate(test)["mae"],
    }


def propensity(seed: int) -> Figures:
    """An unrecorded trait adds 1 to the label, and makes it four times as likely to be measured."""
    rng = np.random.default_rng(seed)
    train, test = _generated(rng, 2000), _generated(rng, 2000)
    trait = rng.integers(2, size=len(train))
    chance = np.where(trait, 0.6, 0.15)
    train["y"] = (train["y"] + trait + rng.normal(0, 0.5, len(train))).where(
        rng.random(len(train)) < chance
    )
    shared: dict[str, Any] = {"target": "y", "seed": seed, "folds": 0}
    models = {
        "bias without": fit(train, **shared),
        "bias with": fit(train.assign(p=chance), propensity="p", **shared),
    }
    truth = test["y"] + 0.5
    return {name: (m.predict(test)["prediction"] - truth).mean() for name, m in models.items()}


def uneven_noise(seed: int) -> Figures:
    """500 labels whose noise grows twentyfold along one feature."""
    rng = np.random.default_rng(seed)
    rows = _generated(rng, 4500)
    rows["y"] += rng.normal(0, 0.1 * 20 ** ((rows["a"] + 2) / 4))
    test = fit(rows[:500], target="y", seed=seed).predict(rows[500:])
    coverage = test["y"].between(test["lower"], test["upper"]).mean()
    return {
        "coverage": coverage,
        "width": (test["upper"] - test["lower"]).mean(),
        "constant width": 2 * (test["y"] - test["prediction"]).abs().quantile(coverage),
    }


def _real_table(path: Path, seed: int, labels: int) -> tuple[pd.DataFrame, ...]:
    """The last column is the target. Returns the pool, the pool with few labels, and test rows."""
    table = read_table(path)
    rows = pd.DataFrame({name: table.numbers(name) for name in table.frame}).drop_duplicates()
    rows = rows.rename(columns={rows.columns[-1]: "y"}).sample(frac=1, random_state=seed)
    pool, test = rows[len(rows) * 3 // 10 :].reset_index(drop=True), rows[: len(rows) * 3 // 10]
    return pool, pool.assign(y=pool["y"][:labels]), test


def suggestions(seed: int, path: Path) -> Figures:
    """Test MAE after adding 50 labels to 100: those that `suggest` names, or random ones."""
    pool, train, test = _real_table(path, seed, 100)
    named = suggest(fit(train, target="y", seed=seed), train.assign(position=train.index))
    figures = {}
    for name, added in (("suggested", named["position"]), ("random", range(100, 150))):
        more = train.assign(y=train["y"].mask(train.index.isin(added), pool["y"]))
        figures[name] = fit(more, target="y", seed=seed).evaluate(test)["mae"]
    return figures


STUDIES: dict[str, Callable[..., Figures]] = {
    study.__name__: study for study in (label_variance, propensity, uneven_noise, suggestions)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("tables", nargs="*", type=Path, help="for suggestions")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for table in [[path] for path in args.tables] or [[]]:
        results = pd.DataFrame(STUDIES[args.study](seed, *table) for seed in args.seeds)
        figures = (f"{name} {x.mean():.3f} ± {x.std():.3f}" for name, x in results.items())
        print(args.study, *(path.name for path in table), "|", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
