"""Training one method's networks."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from ucvme import devices
from ucvme.config import Config
from ucvme.datasets.batches import Batches
from ucvme.datasets.examples import Examples
from ucvme.datasets.source import spread
from ucvme.learners.base import History, Place
from ucvme.methods.base import Task
from ucvme.models.networks import Regressor, shrink_heads
from ucvme.predictors.base import Predictor
from ucvme.predictors.network import Network
from ucvme.predictors.scoring import Scorer
from ucvme.training.checkpoint import Checkpoints
from ucvme.training.loop import Trainer

MERGING_ROWS = 128


def _regressors(predictor: Predictor) -> list[Regressor]:
    return [module for module in predictor.modules() if isinstance(module, Regressor)]


@dataclass(frozen=True)
class Finetune:
    """With `start`, training goes on from that network's weights, and its steps count on. Of the
    mean of several folds' networks, a fold takes its own, and a pair takes two."""

    config: Config
    start: Predictor | None = None
    log_variance: Tensor | None = None  # [targets], where a new variance head starts

    @property
    def _earlier(self) -> History:
        return self.start.notes.get("history", []) if self.start else []

    @property
    def _first_step(self) -> int:
        return int(self._earlier[-1]["step"]) if self._earlier else 0

    def _whole(self, history: History) -> History:
        return self._earlier + [e | {"step": e["step"] + self._first_step} for e in history]

    def _untrained(self, examples: Examples, place: Place) -> Network:
        config, labels = self.config, examples.targets[examples.labeled]
        task = Task(
            np.nanmin(labels, 0).tolist(), np.nanmax(labels, 0).tolist(), len(examples.units)
        )
        devices.seed_torch(config.seed, place.device)
        backbone = place.workshop.backbone_to_train(config)
        devices.seed_torch(config.seed, place.device)
        network = Network(settings=asdict(config), task=asdict(task)).on(backbone, config)
        if config.small_heads:
            shrink_heads(network)
        if self.log_variance is not None:
            for own in _regressors(network):
                own.get_parameter("heads.1.bias").data.copy_(self.log_variance)
        if self.start:
            start, fold = self.start, str(examples.fold)
            start = start.members[fold] if fold in start.members else start
            for own, trained in zip(_regressors(network), cycle(_regressors(start))):
                own.load_state_dict(trained.state_dict(), strict=False)  # a new head stays as it is
        return devices.place(network, place.device)

    def merged(self, examples: Examples, place: Place) -> Network:
        """One network with the mean weights of those in `start` (Wortsman et al., 2022). It ranks
        rows as their mean prediction does, but on a shrunken scale, which its head then undoes."""
        assert self.start
        network = self._untrained(examples, place).eval()
        (own,), rows = _regressors(network), spread(examples.labeled, MERGING_ROWS)
        for name, weight in own.named_parameters():
            if weight.requires_grad:
                theirs = [each.get_parameter(name).data for each in _regressors(self.start)]
                weight.data.copy_(torch.stack(theirs).mean(0))
        given, wanted = (
            place.scorer.shared(each, examples.source, rows)[0].to(place.device)
            for each in (network, self.start)
        )
        gain = (wanted.std(0) / given.std(0)).nan_to_num(1.0, 1.0)
        own.get_parameter("heads.0.weight").data.mul_(gain[:, None])
        own.get_parameter("heads.0.bias").data.sub_(given.mean(0)).mul_(gain).add_(wanted.mean(0))
        network.notes = self.start.notes
        return network

    def _validate(
        self, network: Network, examples: Examples, place: Place, step: int
    ) -> dict[str, float]:
        config, source, rows = self.config, examples.source, examples.selection
        scorer = Scorer(place.device, config.precision, 1)
        if place.watch:
            predict = partial(scorer.shared, network, source)
            place.watch(self._first_step + step, lambda at: examples.scaling.outputs(predict(at)))
        if config.echonet_clips:
            scorer = replace(scorer, clips=np.random.default_rng([config.seed, step]))
        return examples.errors(rows, scorer.shared(network, source, rows)[0])

    def learn(self, examples: Examples, place: Place) -> Network:
        config, network = self.config, self._untrained(examples, place)
        batches, report = Batches(examples, config, place.device), place.on_history
        latest, best = place.file("checkpoint"), place.file("best")
        trainer = Trainer(
            network.method,
            batches,
            partial(self._validate, network, examples, place) if len(examples.selection) else None,
            Checkpoints(latest, best) if latest and best else None,
            (lambda history: report(place.title, self._whole(history))) if report else None,
        )
        network.quickly = True
        progress = trainer.train(f"Training {place.title}".strip())
        network.quickly = False
        used = batches.unlabeled_drawn(progress.best_step) if network.method.unlabeled_views else 0
        if "unlabeled_weight" in network.method.reads:  # in a closing stage of its own
            used = min(len(examples.unlabeled), batches.PLAIN_ROWS)
        network.notes = {
            "history": self._whole(progress.history),
            "best_step": self._first_step + progress.best_step,
            "best_score": progress.best_score,
            "seconds": progress.seconds + (self.start.notes.get("seconds", 0) if self.start else 0),
            "unlabeled_used": used if config.unlabeled_weight else 0,
        }
        return network.eval()
