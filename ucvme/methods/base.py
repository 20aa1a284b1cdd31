"""What the loop gives a method, and what it asks of one."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from ucvme.config import Config
from ucvme.datasets.batches import Batch
from ucvme.models.adapters import DropTokens
from ucvme.models.build import Backbone
from ucvme.models.dropout import random_dropout

Terms = dict[str, Tensor]
WHOLE_EVERY = 4  # one step in four sees every patch, as predictions do, which would else be biased


@dataclass(frozen=True)
class Task:
    """The labels' range, one entry a target, in the networks' units; and the table's length."""

    low: list[float]
    high: list[float]
    rows: int

    @property
    def targets(self) -> int:
        return len(self.low)


class Prediction(NamedTuple):
    """Each is [B, D]. The two variances are None for a method that has none."""

    mean: Tensor
    aleatoric: Tensor | None = None
    epistemic: Tensor | None = None


class Method(nn.Module):
    """Owns its networks and state, turns batches into named loss terms, and predicts.

    Its inputs have already been through the frozen trunk. Views named "strong" get the strong
    augmentation; any other name is a separate draw of the weak one.
    """

    unlabeled_views: tuple[str, ...] = ()  # none: the method takes no unlabelled batch
    reads: tuple[str, ...] = ()  # its settings, of those in methods/options.py
    options: ClassVar[dict[str, Any]] = {}  # further ones, with defaults, for `config.options`
    has_variance: ClassVar[bool] = False
    defaults: ClassVar[dict[str, Any]] = {}  # settings that the user may override
    preset: ClassVar[dict[str, Any]] = {}  # settings that define the method
    # Whether a CUDA graph may replay the terms: they read no tensor's value and no changing state.
    capturable: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        """A graph would silently freeze the Python of a method that was not written for one."""
        cls.capturable = vars(cls).get("capturable", cls.__module__.startswith(__package__))

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__()
        self.trunk = backbone.trunk
        self.config = config
        self.has_known_stages = len(backbone.parts[0]) > 1
        self.drop = partial(random_dropout, rate=config.dropout)

    def labeled_terms(self, batch: Batch) -> Terms:
        raise NotImplementedError

    def unlabeled_terms(self, batch: Batch, labeled: Batch) -> Terms:
        """Unweighted: the loop applies `unlabeled_weight` and its ramp."""
        raise NotImplementedError

    def predict(self, x: Tensor) -> Prediction:
        raise NotImplementedError

    def predict_quickly(self, x: Tensor) -> Prediction:
        """What validation uses during training."""
        return self.predict(x)

    def before_step(self, step: int) -> Hashable:
        """Called before each step, counted from 0. Steps that run other code return other keys."""
        if not self.config.token_drop:
            return None
        for module in self.modules():
            if isinstance(module, DropTokens):
                module.active = step % WHOLE_EVERY > 0
        return step % WHOLE_EVERY > 0

    def after_step(self, step: int) -> None:
        """Called once the optimiser has made its step, counted from 1."""

    def before_scoring(self, labeled: Iterable[Batch]) -> None:
        """Called before each validation, with the labelled rows, lazily and unaugmented."""

    def finish(self, labeled: Iterable[Batch], unlabeled: Iterable[Batch]) -> None:
        """Called once, on the best checkpoint, for a stage that does not go by steps."""

    def through_trunk(self, batch: Batch) -> Batch:
        return replace(batch, views={name: self.trunk(x) for name, x in batch.views.items()})

    def forward(self, labeled: Batch, unlabeled: Batch | None = None) -> Terms:
        """One half of a step. DDP sees only what goes through `forward`."""
        if unlabeled is None:
            return self.labeled_terms(labeled)
        return self.unlabeled_terms(unlabeled, labeled)
