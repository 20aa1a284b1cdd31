"""Which augmentations leave the label alone? The labelled rows decide.

A kernel ridge model is fitted to clean inputs, and again to inputs augmented more strongly than
training would. An augmentation passes if the label stays about as predictable. Where the probe
cannot predict the label at all, nothing is shown harmless, and nothing passes.
"""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ucvme.datasets.augment import augment
from ucvme.datasets.batches import Batches
from ucvme.devices import in_fast_layout

PROBE_ROWS, LEAST_GROUPS = 384, 20
TRIAL_STRENGTHS = {"flip": 0.5, "shift": 0.09, "rotate": 0.15, "color": 0.45, "erase": 0.375}
MIN_SKILL, KEPT_SKILL, ERROR_GROWTH, ERROR_SLACK = 0.05, 0.5, 1.75, 0.01


def _descriptions(x: Tensor, encode: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Deep features see shapes, a thumbnail sees positions, and moments see brightness and area."""
    planes = x.flatten(1, -3)
    thumbnail = F.adaptive_avg_pool2d(planes, 12 if x.ndim == 4 else 4).flatten(1)
    flat = x.flatten(2)
    moments = [flat.mean(2), flat.std(2), (flat > 0).float().mean(2), flat.amax(2)]
    return [encode(in_fast_layout(x)).float(), thumbnail, torch.cat(moments, dim=1)]


def _held_out_error(kernel: Tensor, labels: Tensor, groups: Tensor) -> float:
    """The least leave-one-group-out squared error of a few ridges, in closed form."""
    values, vectors = torch.linalg.eigh(kernel)
    errors = []
    for ridge in np.logspace(-4, 1, 6):
        inverse = (vectors / (values + ridge)) @ vectors.T
        within_groups = inverse * (groups[:, None] == groups)
        errors.append(torch.linalg.solve(within_groups, inverse @ labels).square().mean().item())
    return min(errors)


def _unexplained(features: Tensor, labels: Tensor, groups: Tensor) -> float:
    """The least held-out squared error over two kernels, as a share of the variance."""
    features, labels = features.double(), labels.double() - labels.mean()
    distances = torch.cdist(features, features).square()
    kernels = (torch.exp(-distances / (w * distances.mean()).clamp_min(1e-30)) for w in (1, 8))
    error = min(_held_out_error(kernel + 1, labels, groups) for kernel in kernels)
    return error / max(labels.square().mean().item(), 1e-30)


@torch.no_grad()
def harmless_augmentations(
    candidates: Collection[str],
    batches: Batches,
    encode: Callable[[Tensor], Tensor],
) -> set[str]:
    """Judged on the labelled training rows, leaving out a group at a time. Targets must agree."""
    trials: dict[str, dict[str, float]] = {"clean": {}} | {
        name: {name: TRIAL_STRENGTHS[name]} for name in candidates
    }
    described: dict[str, list[list[Tensor]]] = {name: [] for name in trials}
    answers = []
    for batch in batches.plain(batches.examples.labeled, PROBE_ROWS):
        answers.append((batch.target, batch.mask, batch.index))
        for name, strengths in trials.items():
            described[name].append(_descriptions(augment(batch.views["weak"], strengths), encode))
    labels, known, rows = (torch.cat(part).cpu() for part in zip(*answers, strict=True))
    groups = torch.from_numpy(batches.examples.units[rows.numpy()])
    if min(len(groups[has].unique()) for has in known.T) < LEAST_GROUPS:
        return set()

    def errors(name: str) -> np.ndarray:
        kinds = [torch.cat(part).cpu() for part in zip(*described[name], strict=True)]
        targets = zip(labels.T, known.T, strict=True)
        return np.array(
            [min(_unexplained(f[has], y[has], groups[has]) for f in kinds) for y, has in targets]
        )

    clean = errors("clean")
    if (clean > 1 - MIN_SKILL).any():
        return set()
    allowed = np.minimum(ERROR_GROWTH * clean + ERROR_SLACK, 1 - KEPT_SKILL * (1 - clean))
    return {name for name in candidates if (errors(name) <= allowed).all()}
