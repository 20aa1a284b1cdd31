"""Twin neural network regression (Wetzel et al., 2021): learn differences, close the loops."""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor, nn

from ucvme.config import Config
from ucvme.losses.weighting import masked_mean
from ucvme.methods import register
from ucvme.methods.base import Batch, Method, Prediction, Task, Terms
from ucvme.models.build import Backbone
from ucvme.models.networks import Head

ANCHORS, HIDDEN = 5, 128


@register("tnnr")
class TNNR(Method):
    unlabeled_views = ("weak",)
    reads = ("linear_pair_head",)
    defaults: ClassVar = {"unlabeled_weight": 0.1}
    anchor_features: Tensor  # [targets, anchors, width]: a run holds no input itself
    anchor_labels: Tensor  # [targets, anchors]

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.encoder = backbone.encoder()
        pair = 2 * backbone.width
        if config.linear_pair_head:
            self.head: nn.Module = Head(pair, task.targets)
        else:
            hidden = (nn.Linear(pair, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())
            self.head = nn.Sequential(*hidden, Head(HIDDEN, task.targets))
        self.register_buffer("anchor_features", torch.zeros(task.targets, ANCHORS, backbone.width))
        self.register_buffer("anchor_labels", torch.zeros(task.targets, ANCHORS))

    def difference(self, a: Tensor, b: Tensor) -> Tensor:
        """F(a, b), the estimate of y_a − y_b from two sets of features."""
        return self.head(torch.cat(torch.broadcast_tensors(a, b), dim=-1))

    def _features(self, batch: Batch) -> Tensor:
        return self.drop(self.encoder(batch.views["weak"], self.drop))

    def labeled_terms(self, batch: Batch) -> Terms:
        features = self._features(batch)
        rows = torch.arange(len(features), device=features.device)
        # Each row meets the next few: all pairs would cost the square of a table's large batch.
        partners = (rows + rows[1:9, None]) % len(rows)
        wanted = batch.target - batch.target[partners]
        errors = (self.difference(features, features[partners]) - wanted).square()
        weights = batch.weight * batch.weight[partners]
        return {"pairs": masked_mean(errors * weights, batch.mask & batch.mask[partners])}

    def loop_loss(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        loop = self.difference(a, b) + self.difference(b, c) + self.difference(c, a)
        return loop.square().mean()

    def unlabeled_terms(self, batch: Batch, labeled: Batch) -> Terms:
        a, known = self._features(batch), self._features(labeled)
        b, c = a.roll(1, 0), a.roll(2, 0)
        known = known[torch.arange(len(a), device=a.device) % len(known)]
        return {"loop": self.loop_loss(a, b, c), "mixed_loop": self.loop_loss(a, b, known)}

    def before_scoring(self, labeled: Iterable[Batch]) -> None:
        seen = []
        for batch in labeled:
            seen.append((self.encoder(batch.views["weak"]), batch.target, batch.mask))
            if (sum(mask.sum(0) for *_, mask in seen) >= ANCHORS).all():  # type: ignore[union-attr]
                break
        features, labels, mask = (torch.cat(part) for part in zip(*seen, strict=True))
        for target in range(labels.shape[1]):
            rows = mask[:, target].nonzero()[:, 0]
            rows = rows[torch.arange(ANCHORS) % len(rows)]
            self.anchor_features[target] = features[rows]
            self.anchor_labels[target] = labels[rows, target]

    def predict(self, x: Tensor) -> Prediction:
        features, anchors = self.encoder(x)[:, None, None], self.anchor_features
        offsets = (self.difference(features, anchors) - self.difference(anchors, features)) / 2
        own_offsets = offsets.diagonal(dim1=1, dim2=3)  # each target from its own anchors
        return Prediction((self.anchor_labels.T + own_offsets).mean(1))
