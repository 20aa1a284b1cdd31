"""Several learners, weighed on their held-out predictions."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ucvme.datasets.examples import Examples
from ucvme.learners.base import CrossFitter, Fit, Learner, Place
from ucvme.learners.folds import cross_fit
from ucvme.learners.mixing import cross_mixed, fit_mix
from ucvme.predictors.blend import Blend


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

    def _evidence(self, fits: dict[str, Fit], examples: Examples) -> tuple[Any, ...]:
        rows, opinions = examples.judged, torch.stack([fit.held_out for fit in fits.values()])
        labels = (examples.targets[rows], examples.weights[rows], examples.units[rows])
        return opinions, *labels, self.median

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
        asked = len(examples.asked)
        pools = torch.stack([fit.pool[:, :, :asked] for fit in kept.values()], dim=1)
        pool = torch.stack([blend.mix(fold) for fold in pools])
        notes = [fit.predictor.notes for fit in kept.values()]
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
            "history": next((n["history"] for n in reversed(notes) if "history" in n), []),
            "unlabeled_used": max(n.get("unlabeled_used", 0) for n in notes),
        }
        return Fit(blend.to(place.device), held_out, pool)

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        return self.blend(self.fit_members(examples, place), examples, place)
