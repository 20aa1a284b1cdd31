"""Regression by classification over many random binnings (Berg et al., 2021)."""

import torch
from torch import Tensor, nn

from ucvme.config import Config
from ucvme.methods import register
from ucvme.methods.base import Batch, Method, Prediction, Task, Terms
from ucvme.models.build import Backbone
from ucvme.models.dropout import Dropout, no_dropout
from ucvme.models.networks import Head

HEADS, BINS = 30, 10


@register("rndb")
class RandomBins(Method):
    centres: Tensor  # [targets, heads, bins]

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.encoder = backbone.encoder()
        self.shared = nn.Sequential(nn.Linear(backbone.width, backbone.width), nn.ReLU())
        self.heads = Head(backbone.width, task.targets * HEADS * BINS)
        low, high = torch.tensor([task.low, task.high])[..., None, None]
        self.register_buffer("centres", low + (high - low) * torch.rand(task.targets, HEADS, BINS))

    def _logits(self, x: Tensor, drop: Dropout) -> Tensor:
        hidden = self.shared(drop(self.encoder(x, drop)))
        return self.heads(hidden).unflatten(1, self.centres.shape)

    def labeled_terms(self, batch: Batch) -> Terms:
        nearest = (batch.target[..., None, None] - self.centres).abs().argmin(-1, keepdim=True)
        log_probability = self._logits(batch.views["weak"], self.drop).log_softmax(-1)
        return {"cross_entropy": batch.average(-log_probability.gather(-1, nearest).sum((-2, -1)))}

    def predict(self, x: Tensor) -> Prediction:
        return Prediction((self._logits(x, no_dropout).softmax(-1) * self.centres).sum(-1).mean(-1))
