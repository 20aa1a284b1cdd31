"""Teachers label the unlabelled rows once, and a student learns from those labels."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ucvme.datasets.examples import Examples
from ucvme.learners.base import CrossFitter, Fit, Learner, Place
from ucvme.learners.ensemble import Ensemble
from ucvme.learners.finetune import Finetune
from ucvme.learners.folds import cross_fit
from ucvme.predictors.base import Predictor

LEAST_LEAD = 0.02  # students fall short of their pseudo-labels by about this much
log = logging.getLogger(__name__)


def _with_pool(examples: Examples, most: int) -> Examples:
    pool = np.sort(np.random.default_rng(0).permutation(examples.unlabeled)[:most])
    return replace(examples, pool=pool, unlabeled=pool)


def _taught(examples: Examples, opinions: Tensor) -> Examples:
    mean, aleatoric, epistemic = opinions.unbind(1)
    return replace(examples, taught=torch.stack([mean, (aleatoric + epistemic).log()], dim=1))


@dataclass(frozen=True)
class Distill(CrossFitter):
    """The student joins its teachers, with the share that its held-out predictions earn.

    A fold's student is taught by that fold's teachers, so no held-out label reaches it.
    """

    teachers: Ensemble
    student: Learner
    most_rows: int

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        examples = _with_pool(examples, self.most_rows)
        fits = self.teachers.fit_members(examples, place)
        teacher = self.teachers.blend(fits, examples, place)
        examples = _taught(examples, teacher.pool)
        fits["student"] = place.stage("student", partial(cross_fit, self.student, examples))
        whole = self.teachers.blend(fits, examples, place)
        whole.predictor.notes["teachers_mae"] = teacher.predictor.notes["mae"]
        return whole


@dataclass(frozen=True)
class TwoRounds:
    """One pair of networks trains on the labels, then goes on as the student of itself and
    `partner`. The selection rows choose which round's weights are kept."""

    first: Finetune
    partner: Learner
    second: Finetune

    def _teaching(self, first: Fit, examples: Examples, place: Place) -> Examples | None:
        config, teachers = self.second.config, Ensemble({"partner": self.partner})
        if not (config.unlabeled_weight and len(examples.unlabeled) and len(examples.selection)):
            return None
        fits = {"pair": first} | teachers.fit_members(examples, place)
        teacher = teachers.blend(fits, examples, place).predictor
        lead = 1 - teacher.notes["mae"] / max(teacher.notes["members"][0]["mae"], 1e-30)
        log.info("A frozen model lowers the networks' held-out error by %.1f%%.", 100 * lead)
        if lead < LEAST_LEAD:
            return None
        examples = _with_pool(examples, config.steps * config.unlabeled_batch)
        return _taught(examples, place.scorer.shared(teacher, examples.source, examples.pool)[None])

    def learn(self, examples: Examples, place: Place) -> Predictor:
        def run(name: str, learner: Finetune, given: Examples) -> Fit:
            return place.stage(name, partial(cross_fit, learner, given))

        def score(network: Predictor) -> float:
            return network.notes["best_score"] or 0.0

        alone = replace(examples, unlabeled=examples.unlabeled[:0])
        first = run("first round", self.first, alone)
        second = replace(self.second, start=first.predictor)
        if taught := self._teaching(first, examples, place):
            student = run("second round", second, taught).predictor
            if score(student) < score(first.predictor):
                return student
            log.info("The pseudo-labels did not help. Repeating their round on labels alone.")
        control = run("second round on labels", second, alone).predictor
        best = min(control, first.predictor, key=score)
        best.notes |= {name: control.notes[name] for name in ("history", "seconds")}
        return best
