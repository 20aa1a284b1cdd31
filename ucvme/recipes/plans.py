"""From settings to the learner that carries them out."""

from dataclasses import replace
from typing import Any

from ucvme.config import Config
from ucvme.learners.base import Learner
from ucvme.learners.distill import TwoRounds
from ucvme.learners.finetune import Finetune
from ucvme.learners.frozen import Frozen
from ucvme.predictors.base import Workshop


def plan(
    config: Config, requested: dict[str, Any], facts: dict[str, Any], workshop: Workshop
) -> Learner:
    workshop.backbone(config)  # a bad encoder is refused before anything is written
    return _one_method(config)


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
