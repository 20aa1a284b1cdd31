"""An encoder is a list of stages, with dropout before the last few, and a pooling module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ucvme.models.dropout import Dropout, no_dropout


@contextmanager
def statistics_held(module: nn.Module) -> Iterator[None]:
    """BatchNorm's running averages ignore the batches that pass meanwhile."""
    norms = [m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum


def run_stage(stage: nn.Module, x: Tensor) -> Tensor:
    return stage(x)


class Encoder(nn.Module):
    """Maps inputs to [batch, width]. Dropout draws can share `prefix`, which has none."""

    def __init__(
        self,
        stages: Sequence[nn.Module],
        pool: nn.Module,
        width: int,
        dropout_stages: int,
        checkpoint_activations: bool = False,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.pool = pool
        self.width = width
        self.first_dropout = max(len(stages) - dropout_stages, 0)
        self.checkpoint_activations = checkpoint_activations
        self.train_stage: Callable[[nn.Module, Tensor], Tensor] = run_stage  # or a compiled one

    def _run(self, stage: nn.Module, x: Tensor) -> Tensor:
        if not self.training:
            return stage(x)
        if self.checkpoint_activations and torch.is_grad_enabled():
            contexts = nullcontext(), statistics_held(stage)  # the recomputation is no new batch
            return checkpoint(stage, x, use_reentrant=False, context_fn=lambda: contexts)
        return self.train_stage(stage, x)

    def prefix(self, x: Tensor) -> Tensor:
        for stage in list(self.stages)[: self.first_dropout]:
            x = self._run(stage, x)
        return x

    def suffix(self, h: Tensor, drop: Dropout = no_dropout) -> Tensor:
        for stage in list(self.stages)[self.first_dropout :]:
            h = self._run(stage, drop(h))
        return self.pool(h).float()

    def forward(self, x: Tensor, drop: Dropout = no_dropout) -> Tensor:
        return self.suffix(self.prefix(x), drop)


class Trunk(nn.Sequential):
    """The frozen leading stages, run once for all of a method's networks."""

    scaling: Tensor | None
    side: int | None = None  # where the encoder is to see smaller pictures than were read

    def __init__(self, stages: Sequence[nn.Module], scaling: Tensor | None = None) -> None:
        """`scaling` is each band's gain and offset, from standardised pixels to the encoder's."""
        super().__init__(*stages)
        self.register_buffer("scaling", scaling, persistent=False)
        self.requires_grad_(False).eval()

    def rescale(self, x: Tensor) -> Tensor:
        if self.side:
            planes = F.interpolate(x.flatten(1, -3), self.side, mode="bicubic")
            x = planes.unflatten(1, x.shape[1:-2]) if x.ndim == 5 else planes
        if self.scaling is None:
            return x
        gain, offset = self.scaling.reshape(2, -1, *[1] * (x.ndim - 2))
        return x * gain + offset

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.rescale(input))

    def train(self, mode: bool = True) -> "Trunk":
        return super().train(False)  # BatchNorm statistics are frozen too


class MeanPool(nn.Module):
    """Averages [batch, channels, ...] over space and time."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(tuple(range(2, x.ndim)), dtype=torch.float32) if x.ndim > 2 else x
