"""Looking at the inputs, for the facts that some settings depend on."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ucvme import parallel
from ucvme.datasets.batches import Batches
from ucvme.datasets.examples import Examples
from ucvme.datasets.source import InputSpec, Source
from ucvme.datasets.video import VideoSource
from ucvme.devices import autocast, place, seed_torch
from ucvme.errors import listing
from ucvme.predictors.base import Workshop
from ucvme.recipes.resolve import Facts, Recipe
from ucvme.recipes.vetting import harmless_augmentations

log = logging.getLogger(__name__)


def with_length(facts: Facts, source: Source, rows: np.ndarray) -> Facts:
    assert isinstance(source, VideoSource)
    return replace(facts, video_length=source.typical_length(rows))


def with_pixels(facts: Facts, spec: InputSpec) -> Facts:
    return (
        facts
        if spec.kind == "table"
        else replace(facts, bands=spec.shape[0], eight_bit=spec.eight_bit)
    )


def with_harmless(
    facts: Facts, recipe: Recipe, examples: Examples, workshop: Workshop, device: torch.device
) -> Facts:
    """Try each augmentation that the user did not set."""
    config, ours = recipe.config, [name for name, by in recipe.origins.items() if by != "user"]
    views = (getattr(config, view) for view in ("augment", "strong_augment") if view in ours)
    candidates = {name for strengths in views for name in strengths}
    if config.token_drop and "token_drop" in ours:
        candidates.add("erase")
    if facts.kind == "table" or not candidates:
        return facts
    seed_torch(config.seed, device)
    backbone = workshop.backbone(config)
    encoder = place(nn.Sequential(*backbone.parts[0], backbone.parts[1]), device).eval()
    rescale = backbone.trunk.to(device).rescale
    encode = autocast(device, config.precision)(lambda x: encoder(rescale(x)))
    found = harmless_augmentations(sorted(candidates), Batches(examples, config, device), encode)
    passed = sorted(parallel.gather(found)[0])
    log.info("Augmentations that the labels show harmless: %s.", listing(passed) or "none")
    return replace(facts, harmless=passed)
