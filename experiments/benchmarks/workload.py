"""The product's own training step, on random weights and inputs."""

import torch

from ucvme.config import Config
from ucvme.datasets.batches import in_fast_layout
from ucvme.methods import method_class
from ucvme.methods.base import Batch, Task
from ucvme.models.build import Backbone
from ucvme.training.machine import place
from ucvme.training.step import Stepper


class Workload:
    def __init__(self, config: Config, device: torch.device, video: bool) -> None:
        self.shape = (3, *[config.frames] * video, config.size, config.size)
        backbone = Backbone(config, self.shape, load_pretrained=False)
        task = Task([-2.0], [2.0], max(config.batch, config.unlabeled_batch))
        self.method = place(method_class(config.method)(backbone, config, task), device)
        self.stepper = Stepper(self.method, config, device)
        self.config, self.device, self.steps = config, device, 0
        self.draw()

    def _batch(self, count: int, views: tuple[str, ...]) -> Batch:
        with self.device:
            inputs = {name: in_fast_layout(torch.randn(count, *self.shape)) for name in views}
            ones = torch.ones(count, 1)
            return Batch(inputs, torch.arange(count), torch.randn(count, 1), ones.bool(), ones)

    def draw(self) -> None:
        views = self.method.unlabeled_views
        self.labeled = self._batch(self.config.batch, ("weak",))
        self.unlabeled = self._batch(self.config.unlabeled_batch, views) if views else None

    def step(self) -> None:
        terms = self.stepper(self.steps, self.labeled, self.unlabeled)
        next(iter(terms.values())).item()  # waits for the device
        self.steps += 1
