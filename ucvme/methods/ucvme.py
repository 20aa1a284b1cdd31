"""UCVME (Dai, Li and Cheng, 2023) and its ablations."""

from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ucvme.config import Config
from ucvme.losses import UCVMELoss
from ucvme.methods import register
from ucvme.methods.base import Batch, Method, Prediction, Task, Terms
from ucvme.methods.teaching import taught, taught_views
from ucvme.models.build import Backbone
from ucvme.models.dropout import FixedDropout
from ucvme.models.encoder import statistics_held
from ucvme.models.networks import BayesianRegressor, weights_cast_once
from ucvme.models.streams import side_by_side


@register("ucvme")
class UCVME(Method):
    """Two MC-dropout networks learn from their joint pseudo-labels and agree on uncertainty."""

    reads = (
        "draws",
        "pseudo_labels",
        "teacher_share",
        "consistency",
        "shared_variance",
        "likelihood",
        "inference",
    )
    has_variance = True
    unlabeled_views: tuple[str, ...] = ("weak", "strong")

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.networks: Any = nn.ModuleList(
            BayesianRegressor(backbone.encoder(), task.targets) for _ in range(2)
        )
        self.loss = UCVMELoss(
            consistency=config.consistency,
            shared_variance=config.shared_variance,
            likelihood=config.likelihood,
        )
        if config.pseudo_labels == "bulk":
            self.unlabeled_views = taught_views(config)
        elif not (config.strong_augment or config.token_drop):
            self.unlabeled_views = ("weak",)

    def _both(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_var = torch.stack(
            side_by_side(x.device, lambda net: net(x, self.drop), self.networks), dim=1
        )
        return mean, log_var

    def labeled_terms(self, batch: Batch) -> Terms:
        weights = batch.weight.expand_as(batch.target)
        outputs = self._both(batch.views["weak"])
        return self.loss.labeled_terms(outputs, batch.target, batch.mask, weights, batch.variance)

    @torch.no_grad()
    def _pseudo_label(self, network: BayesianRegressor, h: Tensor) -> Tensor:
        if self.config.pseudo_labels == "fast":
            return network.suffix(h)
        # One pass a draw: stacked along the batch, the draws would share BatchNorm statistics.
        with weights_cast_once(h.device):
            draws = [network.suffix(h, self.drop) for _ in range(self.config.draws)]
        return torch.stack(draws).mean(0)

    def _joint_mean(self, x: Tensor) -> Tensor:
        return torch.stack(side_by_side(x.device, lambda net: net(x)[0], self.networks)).mean(0)

    def unlabeled_terms(self, batch: Batch, labeled: Batch) -> Terms:
        if batch.taught is not None:
            with taught(batch, self, self._joint_mean) as pseudo_label:
                return self.loss.unlabeled_terms(self._both(batch.views["strong"]), pseudo_label)
        weak, strong = batch.views["weak"], batch.views.get("strong")
        each, networks = partial(side_by_side, weak.device), self.networks
        # The paper's single view updates BatchNorm's averages, as its authors' code does. Averages
        # from unlabelled rows, which vary less than memorised ones, spread the predictions wider.
        with nullcontext() if strong is None else statistics_held(networks):
            # Nothing before the first dropout is random, so on one view all passes share it.
            with torch.set_grad_enabled(strong is None):
                started = each(lambda net: net.encoder.prefix(weak), networks)
            pseudo = torch.stack(each(self._pseudo_label, networks, started)).mean(0)
            if strong is not None:
                started = each(lambda net: net.encoder.prefix(strong), networks)
            students = each(lambda net, h: net.suffix(h, self.drop), networks, started)
        mean, log_var = torch.stack(students, dim=1)
        return self.loss.unlabeled_terms((mean, log_var), (pseudo[0], pseudo[1]))

    def _combine(self, outputs: list[Tensor], unsampled: Tensor | float = 0.0) -> Prediction:
        means, log_vars = torch.stack(outputs, dim=1)
        mean = means.mean(0)
        aleatoric = self.loss.log_variance(log_vars).exp().mean(0)
        return Prediction(mean, aleatoric, (means - mean).square().mean(0) + unsampled)

    def predict_quickly(self, x: Tensor) -> Prediction:
        """One pass a network. Epistemic variance: their disagreement plus the heads' dropout."""
        outputs, spreads = [], []
        for network in self.networks:
            features = network.encoder(x)
            outputs.append(network.read_out(features))
            spreads.append(network.head_dropout_variance(features, self.config.dropout))
        return self._combine(outputs, torch.stack(spreads).mean(0))

    def predict(self, x: Tensor) -> Prediction:
        if self.config.inference == "fast":
            return self.predict_quickly(x)
        outputs = []
        for seed, network in enumerate(self.networks):
            h, drop = network.encoder.prefix(x), FixedDropout(self.config.dropout, seed)
            outputs += [network.suffix(h, drop) for _ in range(self.config.draws)]
        return self._combine(outputs)


@register("baseline")
class Baseline(UCVME):
    preset: ClassVar = {"consistency": False, "dropout": 0.0, "draws": 1}


@register("baseline+consistency")
class BaselineWithConsistency(UCVME):
    preset: ClassVar = {"consistency": True, "dropout": 0.0, "draws": 1}


@register("baseline+ensembling")
class BaselineWithEnsembling(UCVME):
    preset: ClassVar = {"consistency": False}
