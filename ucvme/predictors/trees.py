"""Decision trees, held as arrays."""

import torch
from torch import Tensor

from ucvme.predictors.base import Predictor, opinion

TIE = 1e-6  # rounded data often fall on a threshold, and the last bit must not choose their side


class Forest(Predictor):
    """All trees' nodes in one list. A leaf is its own child, so every row takes `depth` steps."""

    depth: int
    roots: Tensor  # [trees]
    feature: Tensor  # [nodes]
    threshold: Tensor
    value: Tensor
    branches: Tensor  # [2 × nodes], each node's left and right
    gains: Tensor  # [trees, targets]
    level: Tensor  # [targets]

    def _leaves(self, x: Tensor) -> Tensor:
        """[batch, trees], each tree's own prediction."""

        def of(values: Tensor, nodes: Tensor) -> Tensor:
            return values.expand(x.shape[0], -1).gather(1, nodes)

        nodes = self.roots.expand(x.shape[0], -1)
        for _ in range(self.depth):
            goes_right = x.gather(1, of(self.feature, nodes)) > of(self.threshold, nodes) + TIE
            nodes = of(self.branches, 2 * nodes + goes_right.long())
        return of(self.value, nodes)

    def embed(self, x: Tensor, *columns: Tensor) -> list[Tensor]:
        return [self._leaves(x) * self.gains.sum(1)]

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return opinion(self._leaves(x) @ self.gains + self.level)
