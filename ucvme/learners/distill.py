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
from ucvme.learners.folds import Folds, cross_fit
from ucvme.learners.mixing import tenths
from ucvme.predictors.base import Predictor

LEAST_LEAD = 0.02  # of the held-out error: what a dear step or a dear member has to gain
LEAST_POOL = 1200
BACKING = 0.4  # the share that a frozen encoder needs for its network to be trained too
STUDENT = "{} student"
log = logging.getLogger(__name__)


def _with_pool(examples: Examples, most: int) -> Examples:
    pool = np.sort(np.random.default_rng(0).permutation(examples.unlabeled)[:most])
    return replace(examples, pool=pool, unlabeled=pool)


def _taught(examples: Examples, opinions: Tensor) -> Examples:
    mean, aleatoric, epistemic = opinions.unbind(1)
    return replace(examples, taught=torch.stack([mean, (aleatoric + epistemic).log()], dim=1))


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
class Pupil:
    """A kind of network: a teacher in its first round, and perhaps the student in a second."""

    first: Config  # one network a fold, on its labels
    trial: Config  # each of those goes on under its fold's teachers, to show what a student gains
    pair: Config  # two of them go on under all the teachers, with every label
    backer: str | None = None  # a dear network trains only if this teacher earns a large share


@dataclass(frozen=True)
class Distill(CrossFitter):
    """The student joins its teachers, with the share that its held-out predictions earn.

    A fold's student is taught by that fold's teachers, so no held-out label reaches it.
    """

    frozen: Ensemble
    pupils: dict[str, Pupil]

    def _teachers(self, examples: Examples, place: Place) -> dict[str, Fit]:
        fits = self.frozen.fit_members(examples, place)
        for name, pupil in self.pupils.items():
            if pupil.backer is None or self.frozen.shares(fits, examples)[pupil.backer] >= BACKING:
                folds = Folds(Finetune(pupil.first), final=None)
                fits[name] = place.stage(name, partial(folds.cross_fit, examples))
        return fits

    @property
    def _dear_networks(self) -> dict[str, Pupil]:
        pupils = {name: pupil for name, pupil in self.pupils.items() if pupil.backer}
        return {n: pupils[name] for name in pupils for n in (STUDENT.format(name), name)}

    def _affordable(self, fits: dict[str, Fit], examples: Examples, place: Place) -> Fit:
        """The blend with at most one pass through a dear encoder. It prefers no such pass, then the
        student's, then a teacher's."""
        networks = self._dear_networks
        backers = dict.fromkeys(pupil.backer for pupil in networks.values())
        dear = [name for name in (*networks, *backers) if name in fits]
        blends = [
            self.frozen.blend(fits, examples, place, without=set(dear) - {kept})
            for kept in (None, *dear)
        ]
        return first_good(blends, examples)

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        shown = [pupil.pair for pupil in self.pupils.values()]
        most = min(config.steps * config.unlabeled_batch for config in shown)
        teaches = bool(shown[0].unlabeled_weight or place.shared)
        examples = _with_pool(examples, max(most, LEAST_POOL) * teaches)
        fits = self._teachers(examples, place.sharing())
        teacher = self.frozen.blend(fits, examples, place)
        errors = {member["name"]: member["mae"] for member in teacher.predictor.notes["members"]}
        name = min(fits.keys() & self.pupils.keys(), key=lambda name: (errors[name], name))
        pupil, start = self.pupils[name], fits[name].predictor
        examples, student = _taught(examples, teacher.pool), STUDENT.format(name)
        trials = Folds(Finetune(pupil.trial, start), final=None)
        fits[student] = place.stage("student", partial(trials.cross_fit, examples))
        whole = self._affordable(fits, examples, place)
        blend, members = whole.predictor, whole.predictor.members
        if student in members:  # the pair is dear, so it trains only once it has a share
            pair = Finetune(pupil.pair, start, teacher.held_out[1:].sum(0).log().mean(0))
            members[student] = pair.learn(examples, place.within("student pair"))
        for kept, dear in self._dear_networks.items():
            if kept in members:
                members[kept] = Finetune(dear.first, members[kept]).merged(examples, place)
        blend.notes |= training_notes(blend) | {"teachers_mae": teacher.predictor.notes["mae"]}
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
