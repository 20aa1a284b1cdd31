"""Mean teacher (Tarvainen and Valpola, 2017)."""

from typing import ClassVar

from torch import Tensor

from ucvme.config import Config
from ucvme.losses import ConsistencyRegLoss
from ucvme.methods import register
from ucvme.methods.averages import Teacher
from ucvme.methods.base import Batch, Prediction, Task, Terms
from ucvme.methods.supervised import Supervised
from ucvme.models.build import Backbone


@register("mean_teacher")
class MeanTeacher(Supervised):
    unlabeled_views = ("weak", "teacher")
    reads = ("momentum",)
    defaults: ClassVar = {"unlabeled_weight": 1.0, "momentum": 0.95}

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.teacher = Teacher(self.network, config.momentum)
        self.consistency = ConsistencyRegLoss()

    def unlabeled_terms(self, batch: Batch, labeled: Batch) -> Terms:
        student = self.network(batch.views["weak"], self.drop)[0]
        return {"teacher": self.consistency(student, self.teacher(batch.views["teacher"])[0])}

    def after_step(self, step: int) -> None:
        self.teacher.follow(self.network, step)

    def predict(self, x: Tensor) -> Prediction:
        return Prediction(self.teacher(x)[0])
