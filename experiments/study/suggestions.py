"""Test RMSE after adding 100 suggested labels to 100, over that after adding 100 random ones."""

import argparse
import hashlib
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from experiments.accuracy.sets import Problem, find_problems
from ucvme import fit
from ucvme.inference.model import Model
from ucvme.inference.suggest import suggest
from ucvme.models.descriptors import Descriptor
from ucvme.recipes.presets import RESNET

FIRST, ADDED = 100, 100
POOL, TESTED = 1000, 400  # of an image set, so that it is soon encoded


class Remembering:
    """Stands for `Descriptor.forward`, and encodes each picture once."""

    def __init__(self) -> None:
        self.known: dict[bytes, tuple[Tensor, ...]] = {}
        self.encode = Descriptor.forward

    def __call__(self, descriptor: Descriptor, x: Tensor) -> list[Tensor]:
        keys = [hashlib.sha1(picture.numpy().tobytes()).digest() for picture in x]
        if new := [at for at, key in enumerate(keys) if key not in self.known]:
            blocks = zip(*self.encode(descriptor, x[new]), strict=True)
            self.known.update(zip((keys[at] for at in new), blocks, strict=True))
        return [torch.stack(block) for block in zip(*map(self.known.get, keys), strict=True)]


def draw(problem: Problem, seed: int) -> tuple[pd.DataFrame, pd.DataFrame, pd.Index]:
    """The pool, the test rows, and the pool's rows in a random order of whole groups."""
    table = replace(problem, labels=10**9 if problem.kind == "table" else POOL).table(seed)
    pool, test = (table[table["split"] == side].dropna(subset="y") for side in ("train", "test"))
    groups = pd.factorize(pool.get("patient", pool.index))[0]
    tickets = np.random.default_rng([seed, 1]).random(len(pool))[groups]
    test = test if problem.kind == "table" else test[:TESTED]
    return pool, test, pool.index[np.argsort(tickets, kind="stable")]


def ratio(problem: Problem, seed: int) -> float:
    (pool, test, order), root = draw(problem, seed), problem.path.parent
    encoder = {} if problem.kind == "table" else {"encoder": RESNET}

    def with_labels(rows: pd.Index) -> pd.DataFrame:
        return pool.assign(y=pool["y"].where(pool.index.isin(rows)))

    def fitted(rows: pd.Index) -> Model:
        return fit(with_labels(rows), target="y", root=root, effort="quick", seed=seed, **encoder)

    def error(rows: pd.Index) -> float:
        errors = fitted(rows).predict(test, root)["prediction"] - test["y"]
        return float(np.sqrt(np.mean(errors**2)))

    first = order[:FIRST]
    named = suggest(fitted(first), with_labels(first).assign(key=pool.index), root, ADDED)
    return error(first.union(named["key"][:ADDED])) / error(order[: FIRST + ADDED])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    args = parser.parse_args()
    for problem in (each for each in find_problems(args.data, args.sets) if each.kind != "video"):
        remembering = Remembering()
        with patch.object(Descriptor, "forward", lambda *given, to=remembering: to(*given)):
            ratios = pd.Series([ratio(problem, seed) for seed in args.seeds])
        print(f"{problem.name}: {ratios.mean():.3f} ± {ratios.sem():.3f}", flush=True)


if __name__ == "__main__":
    main()
