"""A kernel model, held as weights on explicit and random features and never as training rows."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ucvme.datasets.augment import with_mirror
from ucvme.models.descriptors import Descriptor
from ucvme.models.options import EncoderOptions
from ucvme.predictors.base import Predictor, Workshop, opinion


def waves(features: Tensor, frequencies: Tensor) -> Tensor:
    """Random Fourier features (Rahimi and Recht, 2007), whose products approximate a kernel."""
    angles = features @ frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Features(Predictor):
    """The blocks of its encoders, side by side. With no encoder, the input is the one block."""

    encoders: list[dict[str, Any]]
    mirrored: bool
    motion = False  # a clip is also described by a picture of its changes

    def build(self, workshop: Workshop) -> Self:
        shape = workshop.spec.shape
        options = (EncoderOptions(**encoder) for encoder in self.encoders)
        if not workshop.load_pretrained:
            options = (replace(each, weights=None) for each in options)
        picture = (shape[0], *shape[-2:])
        backbones = (workshop.backbone(each, picture) for each in options)
        self.descriptors = nn.ModuleList(Descriptor(each, self.motion) for each in backbones)
        return self

    def blocks(self, x: Tensor) -> list[Tensor]:
        return [block for describe in self.descriptors for block in describe(x)] or [x]

    def forward(self, x: Tensor) -> Tensor:
        return with_mirror(lambda view: torch.cat(self.blocks(view), dim=1), x, self.mirrored)


class Kernel(Predictor):
    """`members` holds the features. Each of `spans` is a range of them that has waves too."""

    spans: list[list[int]]
    frequencies: Tensor  # [the spans' features, frequencies]
    slopes: Tensor  # [features and waves, folds + 1, targets]; the last saw every label
    level: Tensor  # [folds + 1, targets]

    def expand(self, features: Tensor) -> Tensor:
        own = self.frequencies.split([end - start for start, end in self.spans] or [0])
        parts = [waves(features[:, a:b], f) for (a, b), f in zip(self.spans, own, strict=False)]
        return torch.cat([features, *parts], dim=1)

    def embed(self, x: Tensor, *columns: Tensor) -> list[Tensor]:
        """Each feature counts by what it adds to the prediction."""
        return [self.expand(self.members["features"](x)) * self.slopes[:, -1].norm(dim=1)]

    def by_fold(self, features: Tensor) -> Tensor:
        """[folds + 1, batch, targets]."""
        with torch.autocast(features.device.type, enabled=False):
            means = self.expand(features) @ self.slopes.flatten(1)
        return (means.unflatten(1, self.level.shape) + self.level).transpose(0, 1)

    def each_fold(self, x: Tensor) -> Tensor:
        return torch.stack([opinion(mean) for mean in self.by_fold(self.members["features"](x))])

    def forward(self, x: Tensor) -> Tensor:
        means = self.by_fold(self.members["features"](x))
        return opinion(means[-1], None, (means - means[-1]).square().mean(0))
