"""Noisy labels, selective labels and uneven noise, on generated tables."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

from ucvme.fitting import fit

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    for study in (label_variance, propensity, uneven_noise):
        results = pd.DataFrame(map(study, seeds))
        figures = (f"{name} {x.mean():.3f} ± {x.std():.3f}" for name, x in results.items())
        print(f"{study.__name__}:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
