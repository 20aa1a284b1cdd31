"""A training step and a prediction on random weights and inputs: ours, and the literal ones."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ucvme.config import Config
from ucvme.datasets.batches import scoring_batch_size
from ucvme.datasets.source import InputSpec
from ucvme.devices import autocast, in_fast_layout, place
from ucvme.losses import UCVMELoss
from ucvme.methods import method_class
from ucvme.methods.base import Batch, Task
from ucvme.models.build import Backbone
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
        self.stepper = Stepper(place(self.method, self.device), self.device, self.assemble)

    def inputs(self, count: int) -> Tensor:
        return in_fast_layout(torch.randn(count, *self.shape))

    def _batch(self, views: dict[str, Tensor], target: Tensor) -> Batch:
        ones = torch.ones_like(target)
        return Batch(views, torch.arange(len(ones), device=self.device), target, ones.bool(), ones)

    def assemble(self, drawn: dict[str, Tensor]) -> tuple[Batch, Batch | None]:
        views = {name: drawn[name] for name in self.method.unlabeled_views}
        labeled = self._batch({"weak": drawn["labeled"]}, drawn["target"])
        return labeled, self._batch(views, drawn["no target"]) if views else None

    def draw(self) -> None:
        labels, others = self.config.batch, self.config.unlabeled_batch
        with self.device:
            self.drawn = {name: self.inputs(others) for name in self.method.unlabeled_views}
            self.drawn |= {"labeled": self.inputs(labels), "target": torch.randn(labels, 1)}
            self.drawn["no target"] = torch.zeros(others, 1)
        self.labeled, self.unlabeled = self.assemble(self.drawn)

    def step(self) -> None:
        terms = self.stepper(self.steps, self.drawn)
        next(iter(terms.values())).item()
        self.steps += 1

    @torch.no_grad()
    def predict(self) -> None:
        size = scoring_batch_size(InputSpec("image", self.shape), self.device)
        with autocast(self.device, self.config.precision):
            for x in self.labeled.views["weak"].split(size):
                self.method.eval().predict(self.method.trunk(x)).mean.cpu()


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
