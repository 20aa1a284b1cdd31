"""Batches as a pure function of the seed and the step: resuming needs no sampler state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucvme import parallel
from ucvme.config import Config
from ucvme.datasets.augment import augment
from ucvme.datasets.samples import Samples
from ucvme.datasets.source import InputSpec, Source
from ucvme.datasets.splits import Split
from ucvme.methods.base import Batch, Task


@dataclass(frozen=True)
class TargetScaling:
    """Networks fit (y − center) / scale, one entry a target."""

    center: list[float]
    scale: list[float]

    @classmethod
    def learn(cls, labels: np.ndarray, config: Config) -> "TargetScaling":
        center, scale = np.nanmean(labels, 0), np.nanstd(labels, 0)
        if config.target_center is not None:
            center[:] = config.target_center
        if config.target_scale is not None:
            scale[:] = config.target_scale
        return cls(center.tolist(), scale.tolist())


def in_fast_layout(x: Any) -> Any:
    """Channels-last, for a tensor of images or clips; convolutions run faster on it."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    return x if layout is None else x.contiguous(memory_format=layout)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x


def network_input(
    raw: Tensor, spec: InputSpec, device: torch.device, strengths: dict[str, float] | None = None
) -> Tensor:
    # Band by band while the arithmetic is done: it does not vectorise over three interleaved bands.
    x = spec.standardize(to_device(raw, device).contiguous())
    return in_fast_layout(augment(x, strengths or {}))


def scoring_batch_size(spec: InputSpec, device: torch.device) -> int:
    """Small enough for the CPU's cache, or large enough to fill a GPU."""
    values = 2**24 if device.type == "cuda" else 2**20
    return int(np.clip(values // np.prod(spec.shape), 1, 4096 if spec.kind == "table" else 256))


class Sampler:
    """Shuffled epochs of `rows`, each without its last partial batch."""

    def __init__(self, rows: np.ndarray, batch: int, passes: int, seed: tuple[int, ...]) -> None:
        least = 2 * parallel.world_size()  # BatchNorm needs two samples in each process
        self.rows = np.resize(rows, max(passes * len(rows), least))
        self.batch, self.seed = max(min(batch, len(self.rows)), least), seed
        self.epoch, self.order = -1, self.rows

    def whole(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, len(self.rows) // self.batch)
        if epoch != self.epoch:
            rng = np.random.default_rng([*self.seed, epoch])
            self.epoch, self.order = epoch, rng.permutation(self.rows)
        return self.order[position * self.batch :][: self.batch]

    def at(self, step: int) -> np.ndarray:
        """This process's share of the step's rows."""
        return self.whole(step)[parallel.rank() :: parallel.world_size()]


class Batches:
    def __init__(
        self,
        samples: Samples,
        source: Source,
        split: Split,
        scaling: TargetScaling,
        config: Config,
        device: torch.device,
    ) -> None:
        self.source, self.split, self.config, self.device = source, split, config, device
        # Only training labels are copied in, so no batch can carry a held-out one.
        targets = np.full_like(samples.targets, np.nan)
        targets[split.labeled] = (samples.targets[split.labeled] - scaling.center) / scaling.scale
        self.task = Task(
            np.nanmin(targets, 0).tolist(), np.nanmax(targets, 0).tolist(), len(targets)
        )
        self.mask = torch.from_numpy(~np.isnan(targets)).to(device)
        self.targets = torch.from_numpy(targets).float().nan_to_num().to(device)
        weights = np.ones(len(targets), np.float32)
        weights[split.labeled] = samples.weights(split.labeled)
        self.weights = torch.from_numpy(weights).to(device)
        self.variance = None
        if samples.variance is not None:
            variance = torch.from_numpy(samples.variance / np.square(scaling.scale))
            self.variance = variance.float().nan_to_num().to(device)
        self.labeled = Sampler(split.labeled, config.batch, config.epoch_passes, (config.seed, 0))
        self.unlabeled = Sampler(split.unlabeled, config.unlabeled_batch, 1, (config.seed, 1))

    def _batch(self, rows: np.ndarray, views: dict[str, Tensor]) -> Batch:
        index = to_device(torch.from_numpy(np.ascontiguousarray(rows)), self.device)
        variance = None if self.variance is None else self.variance[index]
        labels = (self.targets[index], self.mask[index], self.weights[index, None], variance)
        return Batch(views, index, *labels)

    def _augmented(self, rows: np.ndarray, names: tuple[str, ...], seed: list[int]) -> Batch:
        rng, views = np.random.default_rng([self.config.seed, parallel.rank(), *seed]), {}
        for name in names:
            strong = self.config.strong_augment if name == "strong" else {}
            raw, strengths = self.source.read(rows, rng), self.config.augment | strong
            views[name] = network_input(raw, self.source.spec, self.device, strengths)
        return self._batch(rows, views)

    def has_unlabeled(self, step: int) -> bool:
        config = self.config
        in_use = len(self.split.unlabeled) > 0 and config.unlabeled_weight > 0
        return in_use and config.first_round <= step < config.steps

    def second_round_rows(self) -> np.ndarray:
        """The unlabelled rows that are drawn after the first round."""
        steps = range(self.config.first_round, self.config.steps)
        return np.unique([self.unlabeled.whole(step) for step in steps])

    def at(self, step: int, unlabeled_views: tuple[str, ...]) -> tuple[Batch, Batch | None]:
        labeled = self._augmented(self.labeled.at(step), ("weak",), [step, 0])
        if not (unlabeled_views and self.has_unlabeled(step)):
            return labeled, None
        return labeled, self._augmented(self.unlabeled.at(step), unlabeled_views, [step, 1])

    def plain(self, rows: np.ndarray, most: int = 10_000) -> Iterator[Batch]:
        """Some of the rows, shuffled and unaugmented, the same in every process."""
        rows = np.random.default_rng(self.config.seed).permutation(rows)[:most]
        size = scoring_batch_size(self.source.spec, self.device)
        for positions, raw in self.source.scoring_batches(rows, size, clips=1):
            x = network_input(raw, self.source.spec, self.device)
            yield self._batch(rows[positions], {"weak": x})
