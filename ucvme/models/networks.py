"""Regression heads on an encoder."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ucvme.models.dropout import Dropout, no_dropout
from ucvme.models.encoder import Encoder


@contextmanager
def weights_cast_once(device: torch.device) -> Iterator[None]:
    """For repeated passes without gradients. Their casts must not reach a pass that has them."""
    with torch.autocast(
        device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=True
    ):
        yield
    torch.clear_autocast_cache()


class Head(nn.Linear):
    """A linear layer that stays in float32: bf16 would round an EF of 55.6 to 55.5."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype))


@torch.no_grad()
def shrink_heads(module: nn.Module) -> None:
    """A random head's errors reach new inputs, and its first gradients upset pretrained layers."""
    for head in module.modules():
        if isinstance(head, Head):
            head.weight.mul_(0.1)


class Regressor(nn.Module):
    """An encoder and linear heads, each behind its own dropout. Gives [heads, batch, targets]."""

    def __init__(self, encoder: Encoder, targets: int, heads: int = 1) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = nn.ModuleList(Head(encoder.width, targets) for _ in range(heads))

    def read_out(self, features: Tensor, drop: Dropout = no_dropout) -> Tensor:
        return torch.stack([head(drop(features)) for head in self.heads])

    def suffix(self, h: Tensor, drop: Dropout = no_dropout) -> Tensor:
        return self.read_out(self.encoder.suffix(h, drop), drop)

    def forward(self, x: Tensor, drop: Dropout = no_dropout) -> Tensor:
        return self.suffix(self.encoder.prefix(x), drop)


class BayesianRegressor(Regressor):
    """Two heads: the mean and the log-variance."""

    def __init__(self, encoder: Encoder, targets: int) -> None:
        super().__init__(encoder, targets, heads=2)

    def head_dropout_variance(self, features: Tensor, rate: float) -> Tensor:
        """The exact variance of the mean head's output under its dropout, with no draws."""
        weight = self.get_parameter("heads.0.weight")
        return rate / (1 - rate) * (features[:, None] * weight).square().sum(-1)
