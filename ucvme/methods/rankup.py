"""RankUp (Huang et al., 2024): a ranking head, self-trained from weak to strong views."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from ucvme.config import Config
from ucvme.losses.weighting import masked_mean
from ucvme.methods import register
from ucvme.methods.averages import RunningAverage
from ucvme.methods.base import Batch, Method, Prediction, Task, Terms
from ucvme.models.build import Backbone
from ucvme.models.networks import Regressor

RANK_WEIGHT, ALIGN_EVERY, ALIGN_RAMP = 0.2, 32, 0.4


def pair_differences(values: Tensor) -> Tensor:
    """[B, D] to [B, B, D]. For scores, entry (i, j) is the logit of "i is above j"."""
    return values[:, None] - values[None]


def rank_loss(scores: Tensor, order: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(pair_differences(scores), order, reduction="none")


@register("rankup")
class RankUp(Method):
    unlabeled_views = ("weak", "strong")
    reads = ("confidence_threshold", "align")
    defaults: ClassVar = {"unlabeled_weight": 1.0, "ramp": 0.0, "confidence_threshold": 0.95}
    aligned: Tensor  # [rows, targets], NaN until a row has been ranked
    align_weight: Tensor

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.network = Regressor(backbone.encoder(), task.targets, heads=2)
        if config.align:
            self.latest = RunningAverage(task, momentum=0.0)
            self.known = RunningAverage(task, momentum=0.0)
            self.register_buffer("aligned", torch.full((task.rows, task.targets), torch.nan))
            self.register_buffer("align_weight", torch.zeros(()))

    def labeled_terms(self, batch: Batch) -> Terms:
        mean, scores = self.network(batch.views["weak"], self.drop)
        order = (pair_differences(batch.target).sign() + 1) / 2  # a tie is ½
        ranking = rank_loss(scores, order) * batch.weight[:, None] * batch.weight[None]
        if self.config.align:
            self.known.update(batch.index, batch.target.where(batch.mask, torch.nan))
        return {
            "regression": batch.average((mean - batch.target).abs()),
            "ranking": RANK_WEIGHT * masked_mean(ranking, batch.mask[:, None] & batch.mask[None]),
        }

    def unlabeled_terms(self, batch: Batch, labeled: Batch) -> Terms:
        with torch.set_grad_enabled(self.config.align):
            mean, weak_scores = self.network(batch.views["weak"], self.drop)
        logits = pair_differences(weak_scores.detach())
        confident = logits.abs().sigmoid() >= self.config.confidence_threshold
        ranking = rank_loss(self.network(batch.views["strong"], self.drop)[1], (logits > 0).float())
        terms = {"unlabeled_ranking": RANK_WEIGHT * (ranking * confident).mean()}
        if self.config.align:
            self.latest.update(batch.index, mean)
            target = self.aligned[batch.index]
            distance = masked_mean((mean - target.nan_to_num()).abs(), ~target.isnan())
            terms["alignment"] = self.align_weight.clone() * distance
        return terms

    def after_step(self, step: int) -> None:
        if not self.config.align:
            return
        self.align_weight.fill_(min(1.0, step / (ALIGN_RAMP * self.config.steps)))
        if step % ALIGN_EVERY == 0:
            self.align()

    def align(self) -> None:
        """Give each unlabelled row the labels' quantile at the rank of its latest prediction."""
        seen = self.latest.visits[:, 0] > 0
        labels = self.known.average[self.known.visits[:, 0] > 0]
        ranks = self.latest.average[seen].argsort(0).argsort(0)
        levels = torch.linspace(0, 1, len(ranks), device=ranks.device)
        if len(ranks):
            self.aligned[seen] = labels.nanquantile(levels, dim=0).gather(0, ranks)

    def predict(self, x: Tensor) -> Prediction:
        return Prediction(self.network(x)[0])
