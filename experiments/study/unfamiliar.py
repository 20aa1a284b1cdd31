"""The share of rows marked unfamiliar: a set's own test rows, other sets' pictures, and tables with
one column in other units."""

import argparse
import logging
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.accuracy.sets import Problem, find_problems
from ucvme import fit
from ucvme.recipes.presets import RESNET

FACTORS, TESTED, FOREIGN = (1000, 10, 2.2, 0.1, 0.001), 400, 100


def sides(problem: Problem, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    table = problem.table(seed).dropna(subset="y")
    return table[table["split"] == "train"], table[table["split"] == "test"][:TESTED]


def of_table(problem: Problem, seed: int) -> dict[str, float]:
    train, test = sides(problem, seed)
    model = fit(train, target="y", effort="quick", seed=seed)
    shares = [("own", model.predict(test)["unfamiliar"].mean())]
    for name, factor in product(test.columns.drop(["y", "split"]), FACTORS):
        scaled = test.assign(**{name: factor * test[name]})
        shares.append((f"× {factor}", model.predict(scaled)["unfamiliar"].mean()))
    return pd.DataFrame(shares).groupby(0, sort=False)[1].mean().to_dict()


def of_pictures(problem: Problem, others: list[Problem]) -> dict[str, float]:
    train, root = sides(problem, 0)[0], problem.path.parent
    model = fit(train, target="y", root=root, effort="quick", encoder=RESNET)
    blanks = [np.full((64, 64), level, np.uint8) for level in range(0, 256, 15)]
    shares = {"blank": model.predict(blanks)["unfamiliar"].mean()}
    for other in others:
        files = sides(other, 0)[1]["file"][: TESTED if other == problem else FOREIGN]
        shares[other.name] = model.predict(files, other.path.parent)["unfamiliar"].mean()
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="for tables")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    problems = [each for each in find_problems(args.data, args.sets) if each.kind != "video"]
    for problem in problems:
        if problem.kind == "table":
            shares = pd.DataFrame(of_table(problem, seed) for seed in args.seeds).mean().to_dict()
        else:
            shares = of_pictures(problem, [each for each in problems if each.kind == "image"])
        print(f"{problem.name}:", ", ".join(f"{k} {v:.1%}" for k, v in shares.items()), flush=True)


if __name__ == "__main__":
    main()
