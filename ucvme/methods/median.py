"""One network, fitted to the median: the cheapest member of an ensemble."""

from torch import Tensor
from torch.nn import functional as F

from ucvme.config import Config
from ucvme.methods import register
from ucvme.methods.base import Batch, Task, Terms
from ucvme.methods.supervised import Supervised
from ucvme.methods.teaching import taught, taught_views
from ucvme.models.build import Backbone


@register("median")
class Median(Supervised):
    """Absolute error on the labels, and on a teacher's pseudo-labels where there is a teacher."""

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        if config.pseudo_labels == "bulk":
            self.unlabeled_views = taught_views(config)

    def _errors(self, x: Tensor, target: Tensor) -> Tensor:
        return F.smooth_l1_loss(self.network(x, self.drop)[0], target, reduction="none", beta=0.1)

    def labeled_terms(self, batch: Batch) -> Terms:
        return {"regression": batch.average(self._errors(batch.views["weak"], batch.target))}

    def unlabeled_terms(self, batch: Batch, labeled: Batch) -> Terms:
        with taught(batch, self, lambda x: self.network(x)[0]) as (mean, _):
            return {"unlabeled_regression": self._errors(batch.views["strong"], mean).mean()}
