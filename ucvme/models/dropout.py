"""Dropout as a function that a caller hands to a network, so that no module holds a mode."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Dropout = Callable[[Tensor], Tensor]


def no_dropout(x: Tensor) -> Tensor:
    return x


def random_dropout(x: Tensor, rate: float) -> Tensor:
    """A fresh mask for every sample, as in training."""
    if rate == 0:
        return x
    if x.is_cuda:
        return F.dropout(x, rate)
    # The CPU generator is serial and slow; cutting each 64-bit draw in four quarters its cost.
    draws = torch.randint(-(2**63), 2**63 - 1, (-(-x.numel() // 4),), device=x.device).view(
        torch.int16
    )
    keep = draws >= round(rate * 2**16) - 2**15
    layout = torch.empty_like(x, dtype=torch.bool).stride()
    return (x * keep.as_strided(x.shape, layout)).mul_(1 / (1 - rate))


class FixedDropout:
    """Seeded masks that the whole batch shares, for prediction.

    A sample's result then depends on neither its neighbours, nor its position, nor the device.
    """

    def __init__(self, rate: float, seed: int) -> None:
        self.rate = rate
        self.generator = np.random.RandomState(seed)  # its stream is fixed across NumPy versions

    def __call__(self, x: Tensor) -> Tensor:
        keep = self.generator.random_sample([int(side) for side in x.shape[1:]]) >= self.rate
        return (x * torch.from_numpy(keep).to(x)).mul_(1 / (1 - self.rate))
