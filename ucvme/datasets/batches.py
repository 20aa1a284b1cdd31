"""Batches as a pure function of the seed and the step: resuming needs no sampler state."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ucvme import parallel
from ucvme.datasets.augment import augment
from ucvme.datasets.examples import Examples
from ucvme.datasets.options import InputOptions
from ucvme.datasets.source import InputSpec
from ucvme.devices import in_fast_layout, to_device
from ucvme.losses.weighting import masked_mean


@dataclass(frozen=True)
class Batch:
    views: dict[str, Tensor]  # each [B, ...]
    index: Tensor  # [B], the rows' positions in the table
    target: Tensor  # [B, D], standardised, 0 where missing
    mask: Tensor  # [B, D], true where labelled
    weight: Tensor  # [B, 1], inverse propensity
    variance: Tensor | None = None  # [B, D], known label variance
    taught: Tensor | None = None  # [2, B, D], a teacher's mean and log-variance

    def average(self, losses: Tensor) -> Tensor:
        """The weighted mean of [..., B, D] losses over the labelled entries."""
        return masked_mean(losses * self.weight, self.mask)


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
    PLAIN_ROWS = 10_000

    def __init__(self, examples: Examples, config: InputOptions, device: torch.device) -> None:
        self.examples, self.source, self.config, self.device = (
            examples,
            examples.source,
            config,
            device,
        )
        self.standardize = Standardize(self.source.spec).to(device)
        # Only training labels are copied in, so no batch can carry a held-out one.
        targets = torch.full(examples.targets.shape, torch.nan)
        targets[examples.labeled] = torch.from_numpy(examples.targets[examples.labeled]).float()
        self.mask, self.targets = ~targets.isnan().to(device), targets.nan_to_num().to(device)
        self.weights = torch.from_numpy(examples.weights).float().to(device)
        self.variance = self.taught = None
        if examples.variance is not None:
            self.variance = torch.from_numpy(examples.variance).float().nan_to_num().to(device)
        if examples.taught is not None:
            self.taught = torch.zeros(2, *targets.shape, device=device)
            self.taught[:, examples.pool] = examples.taught[-1].float().to(device)
        self.labeled = Sampler(
            examples.labeled, config.batch, config.epoch_passes, (config.seed, 0)
        )
        others = examples.unlabeled
        if self.taught is None and 0 < len(others) < config.unlabeled_batch:
            others = np.union1d(others, examples.labeled)  # BatchNorm needs a varied batch
        self.unlabeled = Sampler(others, config.unlabeled_batch, 1, (config.seed, 1))

    def _batch(self, index: Tensor, views: dict[str, Tensor]) -> Batch:
        variance = None if self.variance is None else self.variance[index]
        taught = None if self.taught is None else self.taught[:, index]
        labels = (self.targets[index], self.mask[index], self.weights[index, None])
        return Batch(views, index, *labels, variance, taught)

    def unlabeled_drawn(self, steps: int) -> int:
        """How many different unlabelled rows that many steps see."""
        if not len(self.examples.unlabeled):
            return 0
        drawn = [self.unlabeled.whole(step) for step in range(steps)]
        return len(np.intersect1d(drawn, self.examples.unlabeled))

    def draw(self, step: int, unlabeled_views: tuple[str, ...]) -> dict[str, Tensor]:
        """The host's part of a step: the rows' positions and their raw views, on the device."""
        halves: list[tuple[str, Sampler, tuple[str, ...]]] = [("labeled", self.labeled, ("weak",))]
        if unlabeled_views and len(self.examples.unlabeled):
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
                is_strong = view == "strong" or (half == "labeled" and self.config.strong_labels)
                strong = self.config.strong_augment if is_strong else {}
                views[view] = self.standardize(raw, self.config.augment | strong)
        return self._batch(drawn[half], views)

    def assemble(self, drawn: dict[str, Tensor]) -> tuple[Batch, Batch | None]:
        """The device's part: labels, scaling and augmentation."""
        labeled = self._augmented(drawn, "labeled")
        return labeled, self._augmented(drawn, "unlabeled") if "unlabeled" in drawn else None

    def plain(self, rows: np.ndarray, most: int = PLAIN_ROWS) -> Iterator[Batch]:
        """Some of the rows, shuffled and unaugmented, the same in every process."""
        rows = np.random.default_rng(self.config.seed).permutation(rows)[:most]
        size = scoring_batch_size(self.source.spec, self.device)
        for positions, raw in self.source.scoring_batches(rows, size, clips=1):
            index = to_device(torch.tensor(rows[positions]), self.device)
            yield self._batch(index, {"weak": self.standardize(to_device(raw, self.device))})
