"""Streaming rows through a predictor, or through any function of a batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ucvme import parallel
from ucvme.datasets.batches import Standardize, scoring_batch_size
from ucvme.datasets.source import Source
from ucvme.devices import autocast, reusing_memory, to_device
from ucvme.progress import progress_bar
from ucvme.setting import Clips, Precision


@dataclass(frozen=True)
class Scorer:
    device: torch.device
    precision: Precision
    clips: Clips | np.random.Generator
    columns: Source | None = None  # the function's second argument

    @torch.no_grad()
    def __call__(self, function: Callable[..., Tensor], source: Source, rows: np.ndarray) -> Tensor:
        """[..., rows, width] on the CPU, where a video's clips are averaged."""
        standardize = Standardize(source.spec).to(self.device)
        sums, counts = None, torch.zeros(len(rows), 1)
        batches = source.scoring_batches(
            rows, scoring_batch_size(source.spec, self.device), self.clips
        )
        bar = progress_bar("Scoring", len(rows))
        with bar, reusing_memory(), autocast(self.device, self.precision):
            for positions, raw in batches:
                inputs = [standardize(to_device(raw, self.device))]
                if self.columns:
                    inputs.append(to_device(self.columns.read(rows[positions]), self.device))
                values = function(*inputs).float().cpu()
                if sums is None:
                    sums = values.new_zeros(*values.shape[:-2], len(rows), values.shape[-1])
                sums.index_add_(-2, torch.from_numpy(positions), values)
                np.add.at(counts.numpy(), positions, 1)
                bar.update(positions[-1] + 1 - bar.n)
        if sums is None:  # no rows, so only the shape is wanted
            return self(function, source, np.arange(1))[..., :0, :]
        return sums.div_(counts)

    def shared(self, function: Callable[..., Tensor], source: Source, rows: np.ndarray) -> Tensor:
        """Under `torchrun`, each process scores its share of the rows, and all get the whole."""
        share = np.array_split(rows, parallel.world_size())[parallel.rank()]
        return torch.cat(parallel.gather(self(function, source, share)), dim=-2)
