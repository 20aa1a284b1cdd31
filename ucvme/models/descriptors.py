"""What an untuned encoder says of a picture or a clip, at several depths."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucvme.devices import in_fast_layout
from ucvme.models.build import Backbone
from ucvme.models.images import TokenPool
from ucvme.models.video import FramesToBatch, motion_picture

DEPTHS, GRID = 4, 4
LEAST_SIDE = 128  # ImageNet's filters suit larger pictures than a CPU can afford to train on


def _over_time(frames: Tensor) -> list[Tensor]:
    """[batch, frames, width] to its level, its trend and the size of its changes."""
    level = frames.mean(1, keepdim=True)
    time = torch.linspace(-1, 1, frames.shape[1], device=frames.device)[:, None]
    return [level[:, 0], (frames * time).mean(1), (frames - level).abs().mean(1)]


class Descriptor(nn.Module):
    """Gives two blocks of features a depth: one pooled, and one on a grid that keeps position."""

    def __init__(self, backbone: Backbone, motion: bool) -> None:
        super().__init__()
        self.motion = motion
        stages, pool = backbone.parts
        self.trunk, self.stages = backbone.trunk, nn.ModuleList(stages)
        self.prefix_tokens = pool.prefix_tokens if isinstance(pool, TokenPool) else None
        self.read = {math.ceil(len(stages) * n / DEPTHS) for n in range(1, DEPTHS + 1)}
        self.enlarges = backbone.config.encoder.startswith("resnet")

    def _blocks(self, h: Tensor) -> list[Tensor]:
        h, summary = h.float(), []
        if self.prefix_tokens is not None:
            h = F.layer_norm(h, h.shape[-1:])
            summary, h = [h[:, 0]], h[:, self.prefix_tokens :]
            h = h.mT.unflatten(2, (math.isqrt(h.shape[1]), -1))
        if h.ndim != 4:
            return [h.flatten(1)]
        cells = F.avg_pool2d(h, math.ceil(h.shape[-1] / GRID), ceil_mode=True)
        return [torch.cat([h.mean((2, 3)), *summary], dim=1), cells.flatten(1)]

    def _of_pictures(self, x: Tensor) -> list[Tensor]:
        h, blocks = in_fast_layout(x), []
        for number, stage in enumerate(self.stages, 1):
            h = stage(h)
            if number in self.read:
                blocks += self._blocks(h)
        return blocks

    def _of_clips(self, x: Tensor) -> list[Tensor]:
        frames = [b.unflatten(0, (-1, x.shape[2])) for b in self._of_pictures(FramesToBatch()(x))]
        blocks = [part for block in frames for part in _over_time(block)]
        return blocks + (self._of_pictures(motion_picture(x)) if self.motion else [])

    def forward(self, x: Tensor) -> list[Tensor]:
        if x.ndim == 5:
            return self._of_clips(self.trunk.rescale(x))
        if self.enlarges and x.shape[-1] < LEAST_SIDE:
            x = F.interpolate(x, LEAST_SIDE, mode="bicubic")
        return self._of_pictures(self.trunk.rescale(x))
