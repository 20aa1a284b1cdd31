"""Batches as a pure function of the seed and the step: resuming needs no sampler state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ucvme import parallel
from ucvme.config import Config
from ucvme.datasets.augment import augment
from ucvme.datasets.resident import to_device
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
    return (
        x if layout is None or torch.compiler.is_exporting() else x.contiguous(memory_format=layout)
    )


class Standardize(nn.Module):
    """[B, bands, ...] pixels, as uint8 or as floats, to zero mean and unit deviation."""

    scaling: Tensor

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.register_buffer("scaling", torch.tensor([spec.mean, spec.deviation]), persistent=False)

    def forward(self, raw: Tensor, strengths: dict[str, float] | None = None) -> Tensor:
        # Band by band for the arithmetic, which does not vectorise over three interleaved bands.
        x = raw.contiguous()
        if x.ndim > 2:
            mean, deviation = self.scaling.reshape(2, -1, *[1] * (x.ndim - 2))
            top = 255 if x.dtype == torch.uint8 else 1
            x = (x - top * mean) / (top * deviation)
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
        self.standardize = Standardize(source.spec).to(device)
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

    def _batch(self, index: Tensor, views: dict[str, Tensor]) -> Batch:
        variance = None if self.variance is None else self.variance[index]
        labels = (self.targets[index], self.mask[index], self.weights[index, None], variance)
        return Batch(views, index, *labels)

    def has_unlabeled(self, step: int) -> bool:
        config = self.config
        in_use = len(self.split.unlabeled) > 0 and config.unlabeled_weight > 0
        return in_use and config.first_round <= step < config.steps

    def second_round_rows(self) -> np.ndarray:
        """The unlabelled rows that are drawn after the first round."""
        steps = range(self.config.first_round, self.config.steps)
        return np.unique([self.unlabeled.whole(step) for step in steps])

    def draw(self, step: int, unlabeled_views: tuple[str, ...]) -> dict[str, Tensor]:
        """The host's part of a step: the rows' positions and their raw views, on the device."""
        halves = [("labeled", self.labeled, ("weak",))]
        if unlabeled_views and self.has_unlabeled(step):
            halves.append(("unlabeled", self.unlabeled, unlabeled_views))
        drawn = {}
        for number, (half, sampler, views) in enumerate(halves):
            rng = np.random.default_rng([self.config.seed, parallel.rank(), step, number])
            rows = sampler.at(step)
            drawn[half] = torch.tensor(rows)
            drawn |= {f"{half}/{view}": self.source.read(rows, rng) for view in views}
        return {name: to_device(x, self.device) for name, x in drawn.items()}

    def _augmented(self, drawn: dict[str, Tensor], half: str) -> Batch:
        views = {}
        for name, raw in drawn.items():
            if (view := name.removeprefix(f"{half}/")) != name:
                strong = self.config.strong_augment if view == "strong" else {}
                views[view] = self.standardize(raw, self.config.augment | strong)
        return self._batch(drawn[half], views)

    def assemble(self, drawn: dict[str, Tensor]) -> tuple[Batch, Batch | None]:
        """The device's part: labels, scaling and augmentation."""
        labeled = self._augmented(drawn, "labeled")
        return labeled, self._augmented(drawn, "unlabeled") if "unlabeled" in drawn else None

    def plain(self, rows: np.ndarray, most: int = 10_000) -> Iterator[Batch]:
        """Some of the rows, shuffled and unaugmented, the same in every process."""
        rows = np.random.default_rng(self.config.seed).permutation(rows)[:most]
        size = scoring_batch_size(self.source.spec, self.device)
        for positions, raw in self.source.scoring_batches(rows, size, clips=1):
            index = to_device(torch.tensor(rows[positions]), self.device)
            yield self._batch(index, {"weak": self.standardize(to_device(raw, self.device))})
