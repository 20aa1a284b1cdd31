"""Co-training for regression (Zhou and Li, 2005), with deep networks as in the UCVME paper."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from ucvme.config import Config
from ucvme.losses import PseudoLabelConsistencyLoss
from ucvme.methods import register
from ucvme.methods.base import Batch, Method, Prediction, Task, Terms
from ucvme.models.build import Backbone
from ucvme.models.dropout import Dropout, no_dropout
from ucvme.models.networks import Regressor


@register("coreg")
class CoReg(Method):
    unlabeled_views = ("weak",)
    defaults: ClassVar = {"unlabeled_weight": 1.0}

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.networks = nn.ModuleList(Regressor(backbone.encoder(), task.targets) for _ in range(2))
        self.pseudo_loss = PseudoLabelConsistencyLoss(pseudo_weight=1.0)

    def _both(self, x: Tensor, drop: Dropout) -> Tensor:
        return torch.cat([network(x, drop) for network in self.networks])

    def labeled_terms(self, batch: Batch) -> Terms:
        errors = self._both(batch.views["weak"], self.drop) - batch.target
        return {"regression": batch.average(errors.square().sum(0))}

    def unlabeled_terms(self, batch: Batch, labeled: Batch) -> Terms:
        a, b = self._both(batch.views["weak"], self.drop)
        loss = self.pseudo_loss
        return {"co_training": loss(a, None, pseudo_target=b) + loss(b, None, pseudo_target=a)}

    def predict(self, x: Tensor) -> Prediction:
        return Prediction(self._both(x, no_dropout).mean(0))
