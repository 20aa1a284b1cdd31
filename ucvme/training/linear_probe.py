"""Ridge regression on an untuned encoder. Its errors differ from those of the tuned networks, which
start equal and so err alike, and that makes it worth a share of their pseudo-labels."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucvme.methods.base import Batch
from ucvme.models.encoder import MeanPool
from ucvme.models.images import Parts, TokenPool
from ucvme.ridge import best_ridge

STAGES, GRID = 4, 4
LEAST_SIDE = 128  # ImageNet's filters suit larger pictures than a CPU can afford to train on


class GridFeatures(nn.Module):
    """The outputs of a few evenly spaced stages, each averaged over the cells of a coarse grid."""

    def __init__(self, parts: Parts, mirrored: bool) -> None:
        super().__init__()
        self.stages, self.pool, self.mirrored = nn.ModuleList(parts[0]), parts[1], mirrored
        self.read = {math.ceil(len(self.stages) * n / STAGES) for n in range(1, STAGES + 1)}

    def _cells(self, h: Tensor) -> Tensor:
        if isinstance(self.pool, TokenPool):
            patches = F.layer_norm(h, h.shape[-1:])[:, self.pool.prefix_tokens :]
            h = patches.mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))
        if h.ndim == 4:
            h = F.adaptive_avg_pool2d(h, min(GRID, h.shape[-1]))
        return h.flatten(1).float()

    def _one_view(self, h: Tensor) -> list[Tensor]:
        features = []
        for number, stage in enumerate(self.stages, 1):
            h = stage(h)
            if number in self.read:
                features.append(self._cells(h))
        return features

    def forward(self, x: Tensor) -> list[Tensor]:
        takes_any_size = isinstance(self.pool, MeanPool) and len(self.stages) > 1
        if takes_any_size and x.shape[-1] < LEAST_SIDE:
            x = F.interpolate(x, LEAST_SIDE, mode="bicubic")
        views = (x, x.flip(-1)) if self.mirrored else (x,)
        return [
            torch.stack(stage).mean(0) for stage in zip(*map(self._one_view, views), strict=True)
        ]


def _scale(stage: Tensor) -> Tensor:
    """Evens out a stage's features, but for the nearly constant. Each stage gets one share."""
    variance = stage.var(0)
    evened = (variance + 0.1 * variance.mean()).clamp_min(1e-30)
    return (evened * STAGES * (variance / evened).sum()).clamp_min(1e-30).sqrt()


class _Line:
    """One target's fit. Ridge gives a mean; `median` moves that to a median, if it then fits the
    left-out labels better."""

    def __init__(self, features: Tensor, labels: Tensor, weights: Tensor, median: bool) -> None:
        features, self.labels, root = features.double(), labels.double(), weights.double().sqrt()
        fit = best_ridge((features @ features.T + 1) * root.outer(root), self.labels * root)
        self.slopes, self.level = (fit.coefficients * root) @ features, fit.coefficients @ root
        means = self.labels - fit.residuals / root
        errors = [weights.double() @ (self.labels - y).abs() for y in (means, self._median(means))]
        self.gives_median = median and bool(errors[1] < errors[0])

    def _median(self, means: Tensor) -> Tensor:
        """Where noise is large, a mean's z-score is about normal, and names the median's rank."""
        scores = (means - self.labels.mean()) / self.labels.std(correction=0).clamp_min(1e-30)
        return self.labels.quantile(torch.special.ndtr(scores))

    def __call__(self, features: Tensor) -> Tensor:
        means = features.double() @ self.slopes + self.level
        return (self._median(means) if self.gives_median else means).float()


class LinearProbe:
    def __init__(self, describe: GridFeatures, labeled: Iterable[Batch], median: bool) -> None:
        self.describe = describe
        parts = [(b.target, b.mask, b.weight[:, 0], *describe(b.views["weak"])) for b in labeled]
        labels, known, weights, *stages = map(torch.cat, zip(*parts, strict=True))
        self.center = torch.cat([stage.mean(0) for stage in stages])
        self.scale = torch.cat([_scale(stage) for stage in stages])
        features = self._standardized(stages)
        self.lines = [
            _Line(features[has], y[has], weights[has], median) if has.any() else None
            for y, has in zip(labels.T, known.T, strict=True)
        ]

    def _standardized(self, stages: list[Tensor]) -> Tensor:
        return (torch.cat(stages, dim=1) - self.center) / self.scale

    def __call__(self, x: Tensor) -> Tensor:
        """[batch, targets], in the networks' units. A target with no label here gets its centre."""
        features = self._standardized(self.describe(x))
        centre = features.new_zeros(len(x))
        return torch.stack([line(features) if line else centre for line in self.lines], dim=1)
