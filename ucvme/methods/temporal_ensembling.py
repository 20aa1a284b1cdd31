"""Temporal ensembling (Laine and Aila, 2017)."""

from typing import ClassVar

from ucvme.config import Config
from ucvme.losses import ConsistencyRegLoss
from ucvme.methods import register
from ucvme.methods.averages import RunningAverage
from ucvme.methods.base import Batch, Task, Terms
from ucvme.methods.supervised import Supervised
from ucvme.models.build import Backbone


@register("temporal_ensembling")
class TemporalEnsembling(Supervised):
    unlabeled_views = ("weak",)
    reads = ("momentum",)
    defaults: ClassVar = {"unlabeled_weight": 1.0, "momentum": 0.6}

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.ensemble = RunningAverage(task, config.momentum)
        self.consistency = ConsistencyRegLoss()

    def unlabeled_terms(self, batch: Batch, labeled: Batch) -> Terms:
        mean = self.network(batch.views["weak"], self.drop)[0]
        target, seen = self.ensemble.read(batch.index)
        self.ensemble.update(batch.index, mean)
        return {"ensemble": self.consistency(mean, target, mask=seen)}
