"""Augmentation of whole batches, on their device. All frames of a clip get the same."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F


def _uniform(x: Tensor, reach: float, *shape: int) -> Tensor:
    """One draw from ±reach for each sample, shaped to broadcast over `x` unless `shape` is set."""
    size = (len(x), *(shape or [1] * (x.ndim - 1)))
    return (2 * torch.rand(size, device=x.device) - 1) * reach


def _move(x: Tensor, flip: float, shift: float, zoom: float, rotate: float) -> Tensor:
    """One resampling for all of them. Uncovered pixels are 0, which is the mean colour."""
    count, side = len(x), x.shape[-1]
    mirror = torch.where(torch.rand(count, 1, device=x.device) < flip, -1.0, 1.0)
    reach = round(shift * side)  # whole pixels, which is padding and cropping
    offset = torch.randint(-reach, reach + 1, (count, 2), device=x.device) * (2 / side)
    scale, angle = _uniform(x, zoom, 1).exp(), _uniform(x, rotate * math.pi, 1)
    cos, sin = scale * angle.cos(), scale * angle.sin()
    matrix = torch.cat([mirror * cos, -sin, offset[:, :1], mirror * sin, cos, offset[:, 1:]], 1)
    planes = x.flatten(1, -3)
    grid = F.affine_grid(matrix.view(-1, 2, 3), list(planes.shape), align_corners=False)
    # Bilinear blurs every training picture, and sharp ones are then mispredicted. Clips keep it,
    # since they have many times the pixels to resample.
    mode = "bicubic" if (zoom or rotate) and x.ndim == 4 else "bilinear"
    return F.grid_sample(planes, grid, mode, align_corners=False).view(x.shape)


def _recolor(x: Tensor, strength: float) -> Tensor:
    """Saturation, contrast and brightness."""
    grey = x.mean(1, keepdim=True)
    level = grey.mean(tuple(range(1, x.ndim)), keepdim=True)
    x = grey.lerp(x, 1 + _uniform(x, strength))
    return level.lerp(x, 1 + _uniform(x, strength)) + _uniform(x, 2 * strength)


def _erase(x: Tensor, side: float) -> Tensor:
    """Blank one square, whose side is that share of the picture's."""
    positions = torch.linspace(-1, 1, x.shape[-1], device=x.device)
    rows, columns = ((positions - _uniform(x, 1, 1)).abs() < side for _ in range(2))
    square = rows[:, :, None] & columns[:, None]
    return x.masked_fill(square.view(len(x), *[1] * (x.ndim - 3), *square.shape[1:]), 0)


def with_mirror(function: Callable[[Tensor], Tensor], x: Tensor, wanted: bool) -> Tensor:
    """The function's mean over pictures and their mirror images."""
    return (function(x) + function(x.flip(-1))) / 2 if wanted else function(x)


def augment(x: Tensor, strengths: Mapping[str, float]) -> Tensor:
    """Augment standardised inputs. Only `noise` applies to a table's features."""
    if x.ndim > 2:
        motions = [strengths.get(name, 0.0) for name in ("flip", "shift", "zoom", "rotate")]
        if strength := strengths.get("color"):
            x = _recolor(x, strength)
        if any(motions):
            x = _move(x, *motions)
        if strength := strengths.get("erase"):
            x = _erase(x, strength)
    if strength := strengths.get("noise"):
        x = x + strength * torch.randn_like(x)
    return x
