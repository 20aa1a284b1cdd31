"""Several learners, weighed on their held-out predictions."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucvme.datasets.examples import Examples
from ucvme.learners.base import CrossFitter, Fit, Learner, Place
from ucvme.learners.folds import cross_fit
from ucvme.learners.mixing import cross_mixed, fit_mix
from ucvme.predictors.base import Predictor
from ucvme.predictors.blend import Blend, pooled_evenly


def training_notes(blend: Predictor) -> dict[str, Any]:
    """Its last network's history, and how many unlabelled rows its members learned from."""
    notes = [member.notes for member in blend.members.values()]
    return {
        "history": next((n["history"] for n in reversed(notes) if "history" in n), []),
        "unlabeled_used": max(n.get("unlabeled_used", 0) for n in notes),
    }


@dataclass(frozen=True)
class Ensemble(CrossFitter):
    """With `median`, the blend aims at the least absolute error; without, at the mean."""

    members: dict[str, Learner]
    median: bool = True

    def fit_members(self, examples: Examples, place: Place) -> dict[str, Fit]:
        return {
            name: place.stage(name, partial(cross_fit, learner, examples))
            for name, learner in self.members.items()
        }

    def _evidence(
        self, fits: dict[str, Fit], examples: Examples, without: int | None = None
    ) -> tuple[Any, ...]:
        """The held-out opinions and their labels, but for those of the fold `without`."""
        kept = ~np.isin(examples.judged, [] if without is None else examples.folds[without])
        rows, opinions = examples.judged[kept], torch.stack([fit.held_out for fit in fits.values()])
        labels = (examples.targets[rows], examples.weights[rows], examples.units[rows])
        return opinions[:, :, torch.from_numpy(kept)], *labels, self.median

    def mix_each_fold(self, fits: dict[str, Fit], theirs: Tensor, examples: Examples) -> Tensor:
        """[folds + 1, fits, 3, rows, targets] to [folds + 1, 3, rows, targets]. A fold's own labels
        have no say in how its models' opinions are mixed."""
        mixed = []
        for fold, opinions in zip([*range(len(examples.folds)), None], theirs, strict=True):
            evidence = self._evidence(fits, examples, fold)
            if len(evidence[1]):
                mixed.append(Blend(None, **fit_mix(*evidence)).mix(opinions))
            else:
                mixed.append(pooled_evenly(opinions))
        return torch.stack(mixed)

    def shares(self, fits: dict[str, Fit], examples: Examples) -> dict[str, float]:
        shares = fit_mix(*self._evidence(fits, examples))["shares"]
        return dict(zip(fits, shares.mean(1).tolist(), strict=True))

    def blend(
        self, fits: dict[str, Fit], examples: Examples, place: Place, without: Collection[str] = ()
    ) -> Fit:
        rows, offered = examples.judged, {n: fit for n, fit in fits.items() if n not in without}
        evidence = self._evidence(offered, examples)
        mix, held_out = fit_mix(*evidence), cross_mixed(*evidence)
        shares = dict.fromkeys(fits, 0.0) | dict(
            zip(offered, mix["shares"].mean(1).tolist(), strict=True)
        )
        kept = {name: fit for name, fit in fits.items() if shares[name]}
        mix["shares"] = mix["shares"][mix["shares"].any(1)]
        blend = Blend({name: fit.predictor for name, fit in kept.items()}, **mix)
        blend.notes = {
            "members": [
                {
                    "name": name,
                    "mae": examples.errors(rows, fit.held_out[0])["mae"],
                    "share": shares[name],
                }
                for name, fit in fits.items()
            ],
            "mae": examples.errors(rows, held_out[0])["mae"],
        } | training_notes(blend)
        return Fit(blend.to(place.device), held_out)

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        return self.blend(self.fit_members(examples, place), examples, place)
