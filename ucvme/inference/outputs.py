"""Running a method over rows, and bringing its outputs back to the user's units."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ucvme.datasets.batches import Standardize, TargetScaling, scoring_batch_size
from ucvme.datasets.resident import to_device
from ucvme.datasets.source import Source
from ucvme.methods.base import Method
from ucvme.progress import progress_bar
from ucvme.training.machine import autocast


@dataclass(frozen=True)
class Outputs:
    """Each is [rows, targets]. The variances are 0 for a method that has none."""

    mean: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray

    @classmethod
    def joined(cls, parts: list["Outputs"]) -> "Outputs":
        return cls(*np.concatenate([(p.mean, p.aleatoric, p.epistemic) for p in parts], axis=1))

    @property
    def variance(self) -> np.ndarray:
        return self.aleatoric + self.epistemic


def forward(method: Method, x: Tensor, quickly: bool = False) -> Tensor:
    """[3, batch, targets]: the mean and the two variances, in the networks' units."""
    predict = method.predict_quickly if quickly else method.predict
    mirrored = method.config.flip_average and method.config.augment.get("flip") and not quickly
    results = []
    for view in (x, x.flip(-1)) if mirrored else (x,):
        mean, *variances = predict(method.trunk(view))
        parts = [torch.zeros_like(mean) if part is None else part for part in variances]
        results.append(torch.stack([mean, *parts]))
    return torch.stack(results).mean(0)


@torch.no_grad()
def predict_rows(
    method: Method,
    source: Source,
    rows: np.ndarray,
    scaling: TargetScaling,
    quickly: bool = False,
    rng: np.random.Generator | None = None,
) -> Outputs:
    """Stream the rows, averaging a video's clips. `quickly` is for validation during training."""
    config, device = method.config, next(method.parameters()).device
    sums, counts = np.zeros((len(rows), 3, len(scaling.scale))), np.zeros((len(rows), 1, 1))
    size, standardize = scoring_batch_size(source.spec, device), Standardize(source.spec).to(device)
    clips = config.clips if not quickly else rng if config.echonet_clips and rng else 1
    bar = progress_bar("Scoring", len(rows))
    with bar, autocast(device, config.precision if quickly else config.predict_precision):
        for positions, raw in source.scoring_batches(rows, size, clips):
            values = forward(method, standardize(to_device(raw, device)), quickly)
            np.add.at(sums, positions, values.transpose(0, 1).double().cpu().numpy())
            np.add.at(counts, positions, 1)
            bar.update(positions[-1] + 1 - bar.n)
    mean, aleatoric, epistemic = (sums / counts).transpose(1, 0, 2)
    square = np.square(scaling.scale)
    return Outputs(mean * scaling.scale + scaling.center, aleatoric * square, epistemic * square)
