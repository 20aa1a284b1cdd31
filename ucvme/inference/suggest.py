"""Which unlabelled rows are most worth labelling next."""

from collections.abc import Iterator
from functools import cache
from numbers import Integral
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from ucvme.datasets.samples import groups_in, read_split, read_targets
from ucvme.datasets.source import spread
from ucvme.errors import UserError, require
from ucvme.inference.inputs import Data, Inputs, opened
from ucvme.inference.model import Model
from ucvme.predictors.base import Predictor

WIDTH = 128  # random projections keep distances well enough, and bound the time and the memory
MOST_LABELED = 5000


def largest_cluster_maximum_distance(pool: Tensor, labeled: Tensor) -> Iterator[int]:
    """Positions in `pool`, best first (Holzmüller et al., JMLR 2023). Each point joins its nearest
    labelled or chosen one. The next is the farthest point of the cluster with the most scatter."""
    if not len(labeled):
        labeled = pool.mean(0, keepdim=True)
    closest = [torch.cdist(part, labeled).min(1) for part in pool.split(1024)]
    distances, clusters = (torch.cat(each).numpy() for each in zip(*closest, strict=True))
    distances, norms, is_open = distances**2, pool.square().sum(1), np.ones(len(pool), bool)
    for cluster in range(len(labeled), len(labeled) + len(pool)):
        largest = np.bincount(clusters, distances).argmax()
        chosen = int(np.where(is_open, distances * (clusters == largest), -1).argmax())
        yield chosen
        new = (norms + norms[chosen] - 2 * (pool @ pool[chosen])).clamp_min(0).numpy()
        new[chosen], is_open[chosen] = 0, False
        clusters[new < distances] = cluster
        distances = np.minimum(distances, new)


def _embedded(predictor: Predictor, inputs: Inputs) -> Tensor:
    """[rows, WIDTH], in which each of the predictor's models counts alike."""

    @cache
    def projection(number: int, width: int) -> Tensor:
        matrix = torch.randn(width, WIDTH, generator=torch.Generator().manual_seed(number))
        if width <= WIDTH:  # nothing need be lost
            matrix = torch.linalg.qr(matrix.T).Q.T
        return matrix.to(inputs.scorer.device)

    def project(*x: Tensor) -> Tensor:
        parts = enumerate(predictor.embed(*x))
        return torch.stack([part.float() @ projection(n, part.shape[1]) for n, part in parts])

    parts = inputs.scorer(project, inputs.source, np.arange(len(inputs.table)))
    parts -= parts.mean(1, keepdim=True)
    return F.normalize(parts, dim=(1, 2)).sum(0) * parts.shape[1] ** 0.5


def _means(points: Tensor, groups: np.ndarray) -> Tensor:
    return torch.tensor(pd.DataFrame(points.numpy()).groupby(groups).mean().to_numpy())


def suggest(
    model: Model, data: Data, root: str | Path | None = None, count: int = 50
) -> pd.DataFrame:
    """Unlabelled training rows that stand for many others and are unlike the labelled ones.

    With groups, whole groups are taken until there are at least `count` rows.
    """
    require("count", count, Integral, "a whole number")
    if count < 1:
        raise UserError("count must be at least 1.")
    table, columns = model.read(data, keep_empty=False), model.record.columns
    trains, is_open = read_split(table, columns) == "train", np.ones(len(table), bool)
    if all(table.find(name) for name in columns.target):
        is_open = np.isnan(read_targets(table, columns)).any(1)
    if not (trains & is_open).any():
        raise UserError(f"{table.name} has no unlabelled training rows.")
    labeled = spread(np.flatnonzero(trains & ~is_open), MOST_LABELED)
    table = table.rows(np.concatenate([labeled, np.flatnonzero(trains & is_open)]))
    with opened(table, model.record, model.scorer, root) as inputs:
        points = _embedded(model.predictor, inputs)
    groups, first = groups_in(table, columns.group), len(labeled)
    pool = np.unique(groups[first:], return_inverse=True)[1]
    order = largest_cluster_maximum_distance(
        _means(points[first:], pool), _means(points[:first], groups[:first])
    )
    chosen: list[int] = []
    for group in order:
        chosen.extend(first + np.flatnonzero(pool == group))
        if len(chosen) >= count:
            break
    return model.predict(table.rows(np.array(chosen)), root)
