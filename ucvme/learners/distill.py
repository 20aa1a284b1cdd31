"""Teachers label the unlabelled rows once, and a student learns from those labels."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ucvme.config import Config
from ucvme.datasets.examples import Examples
from ucvme.learners.base import CrossFitter, Fit, Learner, Place
from ucvme.learners.ensemble import Ensemble, training_notes
from ucvme.learners.finetune import Finetune
from ucvme.learners.folds import cross_fit, fold_networks
from ucvme.learners.large import Large
from ucvme.learners.mixing import LEAST_LEAD
from ucvme.predictors.base import Predictor

LEAST_POOL = 1200
DEAR_POOL = 3  # unlabelled rows for each label, where a large encoder has to see them all
log = logging.getLogger(__name__)


def _with_pool(examples: Examples, most: int) -> Examples:
    pool = np.sort(np.random.default_rng(0).permutation(examples.unlabeled)[:most])
    return replace(examples, pool=pool, unlabeled=pool)


def _taught(examples: Examples, opinions: Tensor) -> Examples:
    mean, aleatoric, epistemic = opinions.unbind(1)
    return replace(examples, taught=torch.stack([mean, (aleatoric + epistemic).log()], dim=1))


class PseudoLabels(Predictor):
    """Stands for the teachers' blend, of which only the predictions are kept."""

    opinions: Tensor  # [folds + 1, 3, pool, targets]


@dataclass(frozen=True)
class Pupil:
    """A kind of network: a teacher in its first round, and perhaps the student in a second."""

    first: Config  # one network a fold, on its labels
    trial: Config  # each of those goes on under its fold's teachers, to show what a student gains
    pair: Config  # two of them go on under all the teachers, with every label


@dataclass(frozen=True)
class Distill(CrossFitter):
    """The best network goes on as the student, with the share that its held-out predictions earn.

    A fold's student is taught by that fold's teachers, so no held-out label reaches it.
    """

    frozen: Ensemble
    pupils: dict[str, Pupil]
    large: Large | None = None  # where its network is the best, there is no student

    def _pool_size(self, examples: Examples) -> int:
        pairs = [pupil.pair for pupil in self.pupils.values()]
        if not pairs[0].unlabeled_weight:
            return 0
        most = min(config.steps * config.unlabeled_batch for config in pairs)
        if self.large:
            most = min(most, DEAR_POOL * len(examples.labeled))
        return max(most, LEAST_POOL)

    def _teachers(self, examples: Examples, place: Place) -> dict[str, Fit]:
        return self.frozen.fit_members(examples, place) | {
            name: fold_networks(name, Finetune(pupil.first), examples, place)
            for name, pupil in self.pupils.items()
        }

    def _label(self, teachers: dict[str, Fit], examples: Examples, place: Place) -> Fit:
        score = partial(place.scorer.shared, source=examples.source, rows=examples.pool)
        theirs = torch.stack([score(fit.predictor.each_fold) for fit in teachers.values()], dim=1)
        labels = PseudoLabels(opinions=self.frozen.mix_each_fold(teachers, theirs, examples))
        return Fit(labels, self.frozen.blend(teachers, examples, place).held_out)

    def _blend(self, fits: dict[str, Fit], examples: Examples, place: Place) -> Fit:
        alone = _with_pool(examples, 0)
        if self.large:
            return self.large.blend(self.frozen, fits, alone, place)
        return self.frozen.blend(fits, alone, place)

    def _with_student(
        self, name: str, teacher: Fit, fits: dict[str, Fit], examples: Examples, place: Place
    ) -> Fit:
        pupil, start, student = self.pupils[name], fits[name].predictor, f"{name} student"
        taught = _taught(examples, teacher.predictor.get_buffer("opinions"))
        trials = fold_networks("student", Finetune(pupil.trial, start), taught, place)
        whole = self._blend(fits | {student: trials}, examples, place)
        members = whole.predictor.members
        if student in members:  # the pair is dear, so it trains only once it has a share
            pair = Finetune(pupil.pair, start, teacher.held_out[1:].sum(0).log().mean(0))
            members[student] = pair.learn(taught, place.within("student pair"))
        return whole

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        def error(name: str) -> float:
            return examples.errors(examples.judged, fits[name].held_out[0])["mae"]

        alone = _with_pool(examples, 0)
        fits = teachers = self._teachers(alone, place.sharing())
        if self.large:
            shares = self.frozen.shares(teachers, alone)
            fits = teachers | self.large.fit_if_backed(shares, alone, place.sharing())
        name = min(sorted(fits.keys() - self.frozen.members.keys()), key=error)
        if name in self.pupils:
            examples = _with_pool(examples, self._pool_size(examples))
            teacher = place.stage("pseudo-labels", partial(self._label, teachers, examples))
            notes = {"teachers_mae": self.frozen.blend(fits, alone, place).predictor.notes["mae"]}
            whole = self._with_student(name, teacher, fits, examples, place)
        else:
            whole, notes = self._blend(fits, alone, place), {"led_by": name}
        whole.predictor.notes |= training_notes(whole.predictor) | notes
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
