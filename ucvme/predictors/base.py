"""What every trained thing offers, and how it is saved as tensors and JSON."""

from dataclasses import dataclass, field
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ucvme import predictors
from ucvme.datasets.source import InputSpec
from ucvme.errors import UserError
from ucvme.models.build import Backbone
from ucvme.models.options import EncoderOptions
from ucvme.weights import Weights, under


@dataclass(frozen=True)
class Workshop:
    """What it takes to build a network, beside its settings."""

    spec: InputSpec
    custom: nn.Module | None = None  # the user's own encoder
    load_pretrained: bool = True
    _fixed: dict[tuple[Any, ...], Backbone] = field(default_factory=dict)

    def backbone(self, options: EncoderOptions, shape: tuple[int, ...] | None = None) -> Backbone:
        pixels = (self.spec.mean, self.spec.deviation)
        shape = shape or self.spec.shape
        return Backbone(options, shape, self.custom, self.load_pretrained, pixels)

    def backbone_to_train(self, options: EncoderOptions) -> Backbone:
        """Adapters leave their backbone as it is, so all the networks of a run hold one copy."""
        if not options.adapter_rank:
            return self.backbone(options)
        key = (self.load_pretrained, *options.encoder_settings().values())
        if key not in self._fixed:
            self._fixed[key] = self.backbone(options)
        return self._fixed[key]


class Predictor(nn.Module):
    """Maps standardised inputs to [3, batch, targets]: the mean, and its aleatoric and epistemic
    variances, in the standard units of `Examples`.

    Each keyword becomes an attribute, and is saved: a tensor, a dictionary of predictors named
    `members`, or anything that JSON can hold.
    """

    kinds: ClassVar[dict[str, type["Predictor"]]] = {}
    has_variance = False

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("torch."):  # an export makes proxies of the same name
            Predictor.kinds[cls.__name__] = cls

    def __init__(self, members: dict[str, "Predictor"] | None = None, **parts: Any) -> None:
        super().__init__()
        self.members: Any = nn.ModuleDict(members)
        self.notes: dict[str, Any] = {}  # on how training went; no prediction depends on them
        self.facts = {name: part for name, part in parts.items() if not isinstance(part, Tensor)}
        for name, part in parts.items():
            if isinstance(part, Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def build(self, workshop: Workshop) -> "Predictor":
        """Add the modules that the parts describe. Their weights are loaded afterwards."""
        return self

    def embed(self, x: Tensor, *columns: Tensor) -> list[Tensor]:
        """A [batch, width] for each model within, where rows that it takes as alike lie close."""
        parts = [part for member in self.members.values() for part in member.embed(x)]
        return parts or [x.flatten(1)]

    def each_fold(self, x: Tensor) -> Tensor:
        """A teacher's [folds + 1, 3, batch, targets]: each fold's opinion, and then its own."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        return {
            "kind": type(self).__name__,
            "facts": self.facts,
            "tensors": [name for name, _ in self.named_buffers(recurse=False)],
            "members": {name: member.describe() for name, member in self.members.items()},
        }


def opinion(
    mean: Tensor, aleatoric: Tensor | None = None, epistemic: Tensor | None = None
) -> Tensor:
    """[3, batch, targets], with zeros for a variance that the model does not have."""
    variances = (torch.zeros_like(mean) if v is None else v for v in (aleatoric, epistemic))
    return torch.stack([mean, *variances]).float()


def rebuild(description: dict[str, Any], weights: Weights, workshop: Workshop) -> Predictor:
    """Kinds are looked up among the classes that exist already, so no saved name runs code."""
    for module in iter_modules(predictors.__path__):
        import_module(f"{predictors.__name__}.{module.name}")
    if (kind := description["kind"]) not in Predictor.kinds:
        raise UserError(f"This run holds your own predictor, {kind}. Import it before loading.")
    members = {
        name: rebuild(member, under(weights, f"members.{name}."), workshop)
        for name, member in description["members"].items()
    }
    tensors = {name: weights[name] for name in description["tensors"]}
    return Predictor.kinds[kind](members, **description["facts"], **tensors).build(workshop)
