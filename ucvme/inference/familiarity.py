"""Whether an input is like those that a run learned from. It needs no pass through a network."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

SIDE, SCALES, GRID, FRAMES = 64, 4, 4, 4
FLAT = 0.02  # contrast below this, in the training pixels' deviations, counts as none
MOST_ROWS, MOST_DIRECTIONS, MOST_NUMBERS, LEAST_VARIANCE = 1000, 24, 5000, 0.01
FOLDS, QUANTILE, MARGIN = 5, 0.99, 1.25


def _of_pictures(x: Tensor) -> Tensor:
    x = F.adaptive_avg_pool2d(x, SIDE)
    grey = x.mean(1, keepdim=True)
    levels = [x.mean((2, 3)), F.avg_pool2d(grey, SIDE // GRID).flatten(1)]
    contrasts = [x.flatten(2).std(2), (x - grey).abs().mean((1, 2, 3))[:, None]]
    for scale in range(SCALES):
        edges = [grey.diff(dim=dim).abs() for dim in (2, 3)]
        contrasts += [each.mean((2, 3)) for each in edges]
        if scale == 1:
            down, across = (F.adaptive_avg_pool2d(each, GRID) for each in edges)
            contrasts.append((down + across).flatten(1))
        grey = F.avg_pool2d(grey, 2)
    return torch.cat([*levels, (torch.cat(contrasts, dim=1) + FLAT).log()], dim=1)


def appearance(x: Tensor) -> Tensor:
    """A table's features as they are; a picture's brightness, colour and texture; and for a clip,
    those of some frames, and how much they change."""
    if x.ndim < 5:
        return x if x.ndim == 2 else _of_pictures(x)
    frames = x[:, :, :: max(x.shape[2] // FRAMES, 1)].transpose(1, 2)
    stills = _of_pictures(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]).mean(1)
    motion = (frames - frames[:, :1]).abs().flatten(1).mean(1, keepdim=True)
    return torch.cat([stills, (motion + FLAT).log()], dim=1)


@dataclass(frozen=True)
class Familiarity:
    """A Gaussian over appearances, and the distance from it that held-out rows stay within."""

    center: list[float]
    directions: list[list[float]]  # its principal axes
    variances: list[float]  # along each, and then along any other
    limit: float

    @classmethod
    def _gaussian(cls, seen: Tensor, limit: float = 1.0) -> Self:
        center = seen.mean(0)
        _, lengths, directions = torch.linalg.svd(seen - center, full_matrices=False)
        # So few axes that no training row can be rebuilt from them, or is fitted by them.
        kept = min(MOST_DIRECTIONS, MOST_NUMBERS // len(center), len(seen) // 4, len(lengths))
        variances = lengths**2 / len(seen)
        rest = variances[kept:].sum(0, keepdim=True) / max(len(center) - kept, 1)
        variances = torch.cat([variances[:kept], rest]) + LEAST_VARIANCE
        return cls(center.tolist(), directions[:kept].tolist(), variances.tolist(), limit)

    @classmethod
    def learn(cls, seen: Tensor, units: np.ndarray) -> Self:
        distinct, unit = np.unique(units, return_inverse=True)
        folds = [torch.from_numpy(unit % FOLDS == n) for n in range(min(FOLDS, len(distinct)))]
        held_out = torch.cat([cls._gaussian(seen[~fold]).distance(seen[fold]) for fold in folds])
        # A new row passes the farthest of n groups once in n + 1 times, so few need more room.
        margin = MARGIN + 10 / len(distinct)
        return cls._gaussian(seen, margin * held_out.quantile(QUANTILE).item() + 1e-3)

    @cached_property
    def _tensors(self) -> list[Tensor]:
        directions = torch.tensor(self.directions).reshape(-1, len(self.center))
        return [torch.tensor(self.center), directions, torch.tensor(self.variances)]

    def distance(self, appearances: Tensor) -> Tensor:
        """Mahalanobis distances, over the limit: beyond 1 is unfamiliar."""
        center, directions, variances = (x.to(appearances.device) for x in self._tensors)
        with torch.autocast(appearances.device.type, enabled=False):
            offsets = appearances.float() - center
            along = (offsets @ directions.T).square()
            rest = (offsets.square().sum(1) - along.sum(1)).clamp_min(0)
            return (torch.column_stack([along, rest]) / variances).sum(1).sqrt() / self.limit
