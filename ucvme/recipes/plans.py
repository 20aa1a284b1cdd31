"""From settings to the learner that carries them out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ucvme.config import Config
from ucvme.learners.base import Learner
from ucvme.learners.columns import BesideColumns
from ucvme.learners.distill import Distill, Pupil, TwoRounds
from ucvme.learners.ensemble import Ensemble
from ucvme.learners.finetune import Finetune
from ucvme.learners.folds import Folds
from ucvme.learners.frozen import Frozen
from ucvme.learners.large import Large
from ucvme.learners.logged import Logged
from ucvme.learners.spread import Spread
from ucvme.learners.trees import Trees
from ucvme.predictors.base import Workshop
from ucvme.recipes import members
from ucvme.recipes.members import LARGE, MOTION, SMALL
from ucvme.recipes.presets import ENSEMBLE, Settings
from ucvme.recipes.resolve import Facts, resolve

SKEWED = 0.75


def plan(config: Config, requested: Mapping[str, Any], facts: Facts, workshop: Workshop) -> Learner:
    if config.method != ENSEMBLE:
        workshop.backbone(config)  # a bad encoder is refused before anything is written
        learner = _one_method(config)
    else:
        own = {name: value for name, value in requested.items() if name != "method"}
        learner = Assembly(config, own, facts).learner(workshop)
    if facts.kind != "table" and workshop.spec.features:
        return BesideColumns(learner, Ensemble(_table_models(config, facts)))
    return learner


def _one_method(config: Config) -> Learner:
    if config.pseudo_labels != "bulk":
        return Finetune(config)
    first = max(round(config.ramp * config.steps), 1)

    def part(steps: int, seed: int) -> Finetune:
        validations = max(round(config.validations * steps / config.steps), 1)
        return Finetune(replace(config, steps=steps, seed=seed, validations=validations, ramp=0.0))

    partner = Frozen((config,), config.seed, mirrored=bool(config.augment.get("flip")))
    second = part(max(config.steps - first, 1), (config.seed + 1) % 2**32)
    return TwoRounds(part(first, config.seed), partner, second)


def _table_models(config: Config, facts: Facts) -> dict[str, Learner]:
    kernel = Frozen((), config.seed)
    # Each fold tunes its own length scales, which are many enough to fit held-out labels.
    models: dict[str, Learner] = {"kernel": Folds(kernel, kernel)}
    if config.effort != "quick":
        models["extra trees"] = Trees(boosted=False, seed=config.seed)
        models["boosting"] = Trees(boosted=True, seed=config.seed)
    if facts.skew < SKEWED:
        return models
    return models | {f"log {name}": Logged(model) for name, model in models.items()}


@dataclass(frozen=True)
class Assembly:
    """The learner of a run that names no method."""

    config: Config
    requested: Settings
    facts: Facts

    def _member(self, preset: Settings) -> Config:
        return resolve(self.requested, self.facts, preset).config

    def _later(self, preset: Settings) -> Config:
        """A later round draws other batches."""
        return replace(self._member(preset), seed=(self.config.seed + 1) % 2**32)

    def _for_table(self) -> Learner:
        config, models = self.config, _table_models(self.config, self.facts)
        is_asked_for = self.requested.get("steps") or self.requested.get("unlabeled_weight")
        is_large = self.facts.labels > members.NETWORK_LABELS
        if config.effort != "quick" and (is_asked_for or is_large):
            models["networks"] = Finetune(self._member({"method": "ucvme"}))
        return Ensemble(models) if config.effort == "quick" else Spread(Ensemble(models))

    def _pupil(self, name: str) -> Pupil:
        facts = self.facts
        first = members.first_round(name, facts.kind, facts.labels, facts.video_length)
        if facts.kind == "video":
            first = {n: getattr(self.config, n) for n in ("size", "frames", "frame_step")} | first
        second = members.second_round(first)
        pair = members.pair(second, members.sees_motion(facts.kind, facts.video_length))
        return Pupil(self._member(first), self._later(second), self._later(pair))

    def _large(self) -> Large:
        first = members.first_round(LARGE, self.facts.kind, self.facts.labels, None)
        last = self._later(members.after_merging(first))
        return Large(LARGE, f"frozen {LARGE}", self._member(first), last)

    def learner(self, workshop: Workshop) -> Learner:
        config, facts = self.config, self.facts
        if facts.kind == "table":
            return self._for_table()
        if "encoder" in self.requested:
            workshop.backbone(config)
            return Ensemble({"frozen encoder": Frozen((config,), config.seed)})
        names = [SMALL, LARGE] if facts.kind == "image" else [SMALL]
        frozen: dict[str, Learner] = {
            f"frozen {name}": Frozen((self._member(members.ENCODERS[name]),), config.seed)
            for name in names
        }
        if config.effort == "quick":
            return Ensemble(frozen)
        pupils = {SMALL: self._pupil(SMALL)}
        if members.sees_motion(facts.kind, facts.video_length) and facts.on_gpu:
            pupils[MOTION] = self._pupil(MOTION)
        return Distill(Ensemble(frozen), pupils, self._large() if LARGE in names else None)
