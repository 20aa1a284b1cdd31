"""Predictors that change what goes into another, or what comes out of it."""

import torch
from torch import Tensor

from ucvme.predictors.base import Predictor


class Exponential(Predictor):
    """Undoes (log(y − floor) − center) / scale, for each target."""

    floor: Tensor
    center: Tensor
    scale: Tensor
    most: Tensor  # keeps a wild input from giving an astronomic prediction

    def restore(self, inner: Tensor) -> Tensor:
        """Of [..., 3, batch, targets] opinions."""
        above = (inner[..., :1, :, :] * self.scale + self.center).minimum(self.most).exp()
        variances = inner[..., 1:, :, :] * (above * self.scale).square()
        return torch.cat([above + self.floor, variances], dim=-3)

    def forward(self, x: Tensor) -> Tensor:
        return self.restore(self.members["inner"](x))


class Beside(Predictor):
    """A model of a table's columns, to which the files' prediction is one more column."""

    has_variance = True

    def embed(self, x: Tensor, *columns: Tensor) -> list[Tensor]:
        return [*self.members["files"].embed(x), *columns]

    def forward(self, x: Tensor, columns: Tensor) -> Tensor:
        seen = self.members["files"](x)
        with torch.autocast(x.device.type, enabled=False):
            return self.members["columns"](torch.cat([seen[0], columns], dim=1))


class Widened(Predictor):
    """The `inner` member, with deviations times the exponential of a line in the features."""

    has_variance = True
    slopes: Tensor  # [features + 1, targets], with the level last

    def widen(self, opinion: Tensor, x: Tensor) -> Tensor:
        logs = (x[..., None] * self.slopes[:-1]).sum(1) + self.slopes[-1]
        return torch.cat([opinion[:1], opinion[1:] * (2 * logs.clamp(-2, 2)).exp()])

    def forward(self, x: Tensor) -> Tensor:
        return self.widen(self.members["inner"](x), x)
