"""Predictors made of other predictors."""

import torch
from torch import Tensor

from ucvme.predictors.base import Predictor, opinion

LEAST_VARIANCE = 1e-12


def piecewise(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """[batch, targets] through a line with [targets, knots] corners, which is flat beyond them."""
    widths = (knots[:, 1:] - knots[:, :-1]).clamp_min(1e-6)
    passed = ((x[..., None] - knots[:, :-1]) / widths).clamp(0, 1)
    return values[:, 0] + (passed * (values[:, 1:] - values[:, :-1])).sum(-1)


def pooled(opinions: Tensor, shares: Tensor) -> Tensor:
    """[members, 3, batch, targets] to one opinion. Their disagreement is epistemic variance."""
    mean, aleatoric, epistemic = (opinions * shares[:, None, None]).sum(0)
    disagreement = ((opinions[:, 0] - mean).square() * shares[:, None]).sum(0)
    return torch.stack([mean, aleatoric, epistemic + disagreement])


def pooled_evenly(opinions: Tensor) -> Tensor:
    return pooled(opinions, opinions.new_full((len(opinions), 1), 1 / len(opinions)))


def signs_of(opinions: Tensor, shares: Tensor) -> Tensor:
    """As `pooled`, less each member's own epistemic variance, which a fold's model lacks."""
    return pooled(torch.cat([opinions[:, :2], 0 * opinions[:, 2:]], dim=1), shares)


class Composite(Predictor):
    has_variance = True

    def opinions(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self.members.values()])


class Average(Composite):
    def embed(self, x: Tensor, *columns: Tensor) -> list[Tensor]:
        return next(iter(self.members.values())).embed(x)

    def each_fold(self, x: Tensor) -> Tensor:
        opinions = self.opinions(x)
        return torch.cat([opinions, pooled_evenly(opinions)[None]])

    def forward(self, x: Tensor) -> Tensor:
        return pooled_evenly(self.opinions(x))


class Blend(Composite):
    """A weighted mean, moved towards the labels' median, with a deviation fitted to its errors."""

    shares: Tensor  # [members, targets]
    knots: Tensor  # [targets, knots], over the weighted mean
    medians: Tensor  # the labels' median at each knot
    pull: Tensor  # [targets], how far the prediction moves to that median
    spreads: Tensor  # the usual size of an error at each knot
    gains: Tensor  # [2, targets], what the members' two deviations add to it

    def mix(self, opinions: Tensor) -> Tensor:
        mean, aleatoric, disagreement = signs_of(opinions, self.shares)
        own = self.gains[0] * aleatoric.sqrt() + self.gains[1] * disagreement.sqrt()
        epistemic = pooled(opinions, self.shares)[2]
        variance = (piecewise(mean, self.knots, self.spreads) + own).square() + LEAST_VARIANCE
        doubt = epistemic / (epistemic + variance)
        mean = mean + self.pull * (piecewise(mean, self.knots, self.medians) - mean)
        return opinion(mean, variance * (1 - doubt), variance * doubt)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(self.opinions(x))
