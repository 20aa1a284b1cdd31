"""Cheap fine-tuning of transformer blocks: low-rank adapters (Hu et al., 2022), fewer tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucvme.models.images import PatchEmbedding


class Adapted(nn.Module):
    """A fixed linear layer plus a trained product of two thin matrices, which starts at zero."""

    def __init__(self, fixed: nn.Linear, rank: int) -> None:
        super().__init__()
        self.fixed = fixed
        self.down = nn.Parameter(torch.randn(rank, fixed.in_features) / fixed.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(rank, fixed.out_features))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y = self.fixed(rows)
        # In place, which saves a pass over the output; autocast leaves such calls alone.
        return y.addmm_(F.linear(rows, self.down), self.up.to(y.dtype)).unflatten(0, x.shape[:-1])


@contextmanager
def fixed_layers_cast(module: nn.Module, to_bf16: bool) -> Iterator[None]:
    """Round the layers under adapters once, where autocast would round them in every pass."""
    layers = nn.ModuleList(m.fixed for m in module.modules() if isinstance(m, Adapted))
    if to_bf16:
        layers.bfloat16()
    try:
        yield
    finally:
        layers.float()


def _add_adapters(module: nn.Module, rank: int) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, Adapted(child, rank))
        else:
            _add_adapters(child, rank)


class DropTokens(nn.Module):
    """While `active`, passes that learn see a random subset of the patches."""

    active = True

    def __init__(self, rate: float, prefix_tokens: int) -> None:
        super().__init__()
        self.rate, self.prefix_tokens = rate, prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        if not (self.active and self.training and torch.is_grad_enabled()):
            return tokens
        count, length, width = tokens.shape
        priority = torch.rand(count, length, device=tokens.device)
        priority[:, : self.prefix_tokens].fill_(-1)
        patches = max(round((1 - self.rate) * (length - self.prefix_tokens)), 1)
        kept = priority.argsort(dim=1, stable=True)[:, : self.prefix_tokens + patches]
        return tokens.gather(1, kept[..., None].expand(-1, -1, width))


def tunable_copies(
    stages: list[nn.Module], rank: int, token_drop: float, prefix_tokens: int
) -> list[nn.Module]:
    """One network's stages. With adapters, every network shares the blocks' fixed weights."""
    embedding = [stage for stage in stages if isinstance(stage, PatchEmbedding)]
    blocks = nn.ModuleList(stages[len(embedding) :])
    shared = {id(weight): weight for weight in blocks.parameters()} if rank else {}
    blocks = deepcopy(blocks, shared)
    if rank:
        _add_adapters(blocks.requires_grad_(False), rank)
    if token_drop and blocks:
        blocks[0] = nn.Sequential(DropTokens(token_drop, prefix_tokens), blocks[0])
    return [*deepcopy(embedding), *blocks]
