"""One network, labelled rows only, squared error."""

from torch import Tensor

from ucvme.config import Config
from ucvme.methods import register
from ucvme.methods.base import Batch, Method, Prediction, Task, Terms
from ucvme.models.build import Backbone
from ucvme.models.networks import Regressor


@register("supervised")
class Supervised(Method):
    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.network = Regressor(backbone.encoder(), task.targets)

    def labeled_terms(self, batch: Batch) -> Terms:
        mean = self.network(batch.views["weak"], self.drop)[0]
        return {"regression": batch.average((mean - batch.target).square())}

    def predict(self, x: Tensor) -> Prediction:
        return Prediction(self.network(x)[0])
