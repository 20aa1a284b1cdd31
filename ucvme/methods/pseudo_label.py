"""Self-training (Lee, 2013) with a Gaussian head, an EMA teacher and a confidence gate."""

from typing import ClassVar

import torch
from torch import Tensor

from ucvme.config import Config
from ucvme.losses import NoisyTargetGaussianNLL, PseudoLabelNLL
from ucvme.methods import register
from ucvme.methods.averages import Teacher
from ucvme.methods.base import Batch, Method, Prediction, Task, Terms
from ucvme.models.build import Backbone
from ucvme.models.networks import BayesianRegressor
from ucvme.utils import generate_pseudo_labels


@register("pseudo_label")
class PseudoLabel(Method):
    unlabeled_views = ("weak", "strong")
    has_variance = True
    reads = ("momentum", "confidence_threshold")
    defaults: ClassVar = {"unlabeled_weight": 1.0, "momentum": 0.95}

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.network = BayesianRegressor(backbone.encoder(), task.targets)
        self.teacher = Teacher(self.network, config.momentum)
        self.labeled_loss = NoisyTargetGaussianNLL(check_values=False)
        self.pseudo_loss = PseudoLabelNLL(1.0, config.confidence_threshold, check_values=False)

    def labeled_terms(self, batch: Batch) -> Terms:
        outputs = tuple(self.network(batch.views["weak"], self.drop))
        options = {"mask": batch.mask, "propensity_weights": batch.weight[:, 0]}
        return {"regression": self.labeled_loss(outputs, batch.target, batch.variance, **options)}

    def unlabeled_terms(self, batch: Batch, labeled: Batch) -> Terms:
        teacher_mean, teacher_log_var = self.teacher(batch.views["weak"])
        target, confidence, _ = generate_pseudo_labels(teacher_mean, log_variance=teacher_log_var)
        mean, log_var = self.network(batch.views["strong"], self.drop)
        # Pseudo-labels hold no label noise, so fitting the variance to them would collapse it.
        outputs = (mean, log_var.detach())
        loss = self.pseudo_loss(outputs, None, pseudo_target=target, pseudo_confidence=confidence)
        return {"pseudo_label": loss}

    def after_step(self, step: int) -> None:
        self.teacher.follow(self.network, step)

    def predict(self, x: Tensor) -> Prediction:
        mean, log_var = self.teacher(x)
        return Prediction(mean, log_var.exp(), torch.zeros_like(mean))
