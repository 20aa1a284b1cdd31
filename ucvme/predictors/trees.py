"""Decision trees, held as arrays."""

import torch
from torch import Tensor

from ucvme.predictors.base import Predictor, opinion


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

    def forward(self, x: Tensor) -> Tensor:
        def of(values: Tensor, nodes: Tensor) -> Tensor:
            return values.expand(x.shape[0], -1).gather(1, nodes)

        nodes = self.roots.expand(x.shape[0], -1)
        for _ in range(self.depth):
            goes_right = x.gather(1, of(self.feature, nodes)) > of(self.threshold, nodes)
            nodes = of(self.branches, 2 * nodes + goes_right.long())
        with torch.autocast(x.device.type, enabled=False):
            return opinion(of(self.value, nodes) @ self.gains + self.level)
