"""A training step and a prediction on random weights and inputs: ours, and the literal ones."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ucvme.config import Config
from ucvme.datasets.batches import in_fast_layout, scoring_batch_size
from ucvme.datasets.source import InputSpec
from ucvme.inference.outputs import forward
from ucvme.losses import UCVMELoss
from ucvme.methods import method_class
from ucvme.methods.base import Batch, Task
from ucvme.models.build import Backbone
from ucvme.training.machine import autocast, place
from ucvme.training.step import Stepper


class Workload:
    """Each timed call ends by reading a value, which waits for the device."""

    def __init__(self, config: Config, device: torch.device, video: bool) -> None:
        self.shape = (3, *[config.frames] * video, config.size, config.size)
        backbone = Backbone(config, self.shape, load_pretrained=False)
        task = Task([-2.0], [2.0], max(config.batch, config.unlabeled_batch))
        self.method = method_class(config.method)(backbone, config, task)
        self.config, self.device, self.steps = config, device, 0
        self.prepare()
        self.draw()

    def prepare(self) -> None:
        self.stepper = Stepper(place(self.method, self.device), self.config, self.device)

    def inputs(self, count: int) -> Tensor:
        return in_fast_layout(torch.randn(count, *self.shape))

    def _batch(self, count: int, views: tuple[str, ...]) -> Batch:
        with self.device:
            inputs, ones = {name: self.inputs(count) for name in views}, torch.ones(count, 1)
            return Batch(inputs, torch.arange(count), torch.randn(count, 1), ones.bool(), ones)

    def draw(self) -> None:
        views = self.method.unlabeled_views
        self.labeled = self._batch(self.config.batch, ("weak",))
        self.unlabeled = self._batch(self.config.unlabeled_batch, views) if views else None

    def step(self) -> None:
        terms = self.stepper(self.steps, self.labeled, self.unlabeled)
        next(iter(terms.values())).item()
        self.steps += 1

    @torch.no_grad()
    def predict(self) -> None:
        size = scoring_batch_size(InputSpec("image", self.shape), self.device)
        with autocast(self.device, self.config.precision):
            for x in self.labeled.views["weak"].split(size):
                forward(self.method.eval(), x).cpu()


class LiteralWorkload(Workload):
    """UCVME as the paper words it: float32, the default layout, and whole passes throughout."""

    def prepare(self) -> None:
        self.networks = list(self.method.to(self.device).get_submodule("networks").children())
        self.optimizer = torch.optim.Adam(self.method.parameters(), self.config.lr)

    def inputs(self, count: int) -> Tensor:
        return torch.randn(count, *self.shape)

    def _passes(self, batch: Batch | None, draws: int = 1) -> Tensor:
        assert batch is not None
        drop = partial(F.dropout, p=self.config.dropout)
        return torch.stack([net(batch.views["weak"], drop) for net in self.networks * draws], dim=1)

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.no_grad():
            pseudo = self._passes(self.unlabeled, self.config.draws).mean(1)
        labeled, unlabeled = self._passes(self.labeled), self._passes(self.unlabeled)
        loss = UCVMELoss()(tuple(labeled), self.labeled.target, tuple(unlabeled), tuple(pseudo))
        loss.backward()
        self.optimizer.step()
        loss.item()

    @torch.no_grad()
    def predict(self) -> None:
        self.method.eval()
        self._passes(self.labeled, self.config.draws).cpu()
