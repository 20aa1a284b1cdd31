"""A trained method as a predictor."""

from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from ucvme.config import Config, checked_settings
from ucvme.datasets.augment import with_mirror
from ucvme.methods import method_class
from ucvme.methods.base import Task
from ucvme.models.build import Backbone
from ucvme.models.encoder import Encoder
from ucvme.predictors.base import Predictor, Workshop, opinion


class Network(Predictor):
    settings: dict[str, Any]
    task: dict[str, Any]
    quickly = False  # as validation during training predicts

    def build(self, workshop: Workshop) -> Self:
        config = Config(**checked_settings(self.settings))
        return self.on(workshop.backbone_to_train(replace(config, weights=None)), config)

    def on(self, backbone: Backbone, config: Config) -> Self:
        if len(backbone.shape) > 1 and backbone.shape[-1] != config.size:
            backbone.trunk.side = config.size
        self.method = method_class(config.method)(backbone, config, Task(**self.task))
        self.has_variance = self.method.has_variance
        return self

    def embed(self, x: Tensor, *columns: Tensor) -> list[Tensor]:
        """What its first encoder hands to the heads."""
        encoders = [module for module in self.modules() if isinstance(module, Encoder)]
        h = self.method.trunk(x)
        return [encoders[0](h) if encoders else h.flatten(1)]

    def forward(self, x: Tensor) -> Tensor:
        method, config = self.method, self.method.config
        predict = method.predict_quickly if self.quickly else method.predict
        mirrored = bool(config.flip_average and config.augment.get("flip")) and not self.quickly
        return with_mirror(lambda view: opinion(*predict(method.trunk(view))), x, mirrored)
