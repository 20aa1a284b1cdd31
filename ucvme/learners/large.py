"""An encoder so slow that its network has to earn its training, and a prediction its one pass."""

from dataclasses import dataclass

import numpy as np
import torch

from ucvme.config import Config
from ucvme.datasets.examples import Examples
from ucvme.learners.base import Fit, Place
from ucvme.learners.ensemble import Ensemble
from ucvme.learners.finetune import Finetune
from ucvme.learners.folds import fold_networks
from ucvme.learners.mixing import LEAST_LEAD, tenths

BACKING = 0.4  # the share that the frozen encoder needs for its network to be trained too


def first_good(fits: list[Fit], examples: Examples) -> Fit:
    """The first of the fits whose held-out error is within `LEAST_LEAD` of the least. Luck on
    those rows sways the choice, so each row's held-out opinion is of the other groups' choice."""
    rows = examples.judged

    def chosen(among: np.ndarray) -> Fit:
        errors = [examples.errors(rows[among], fit.held_out[0, among])["mae"] for fit in fits]
        return fits[np.argmax(np.array(errors) <= (1 + LEAST_LEAD) * min(errors))]

    fit = chosen(np.arange(len(rows)))
    held_out = torch.empty_like(fit.held_out)
    for inside, rest in tenths(examples.units[rows]):
        held_out[:, inside] = chosen(rest).held_out[:, inside]
    fit.predictor.notes["mae"] = examples.errors(rows, held_out[0])["mae"]
    return fit._replace(held_out=held_out)


@dataclass(frozen=True)
class Large:
    """It trains on labels alone: pseudo-labels shrink its predictions and rank rows no better."""

    name: str
    backer: str  # the member that is the same encoder, frozen
    first: Config  # one network a fold
    last: Config  # their mean goes on briefly with every label, which mends what merging lost

    def fit_if_backed(
        self, shares: dict[str, float], examples: Examples, place: Place
    ) -> dict[str, Fit]:
        if shares[self.backer] < BACKING:
            return {}
        return {self.name: fold_networks(self.name, Finetune(self.first), examples, place)}

    def blend(self, mixer: Ensemble, fits: dict[str, Fit], examples: Examples, place: Place) -> Fit:
        """It prefers no pass through the encoder, then the network's, then the frozen model's."""
        dear = [name for name in (self.name, self.backer) if name in fits]
        blends = [mixer.blend(fits, examples, place, set(dear) - {kept}) for kept in (None, *dear)]
        whole = first_good(blends, examples)
        members = whole.predictor.members
        if self.name in members:
            merged = Finetune(self.first, members[self.name]).merged(examples, place)
            inner = place.within(f"merged {self.name}")
            members[self.name] = Finetune(self.last, merged).learn(examples, inner)
        return whole
