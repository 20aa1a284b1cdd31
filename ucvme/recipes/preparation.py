"""From a table's samples to a learner's examples, with every setting decided on the way."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import nn

from ucvme.config import Config
from ucvme.datasets.examples import Examples
from ucvme.datasets.features import FeatureSource
from ucvme.datasets.resident import kept_on
from ucvme.datasets.samples import Samples, check_bounds, columns_beside, open_source
from ucvme.datasets.source import InputSpec, Source
from ucvme.datasets.splits import Split, check_given_split, find_units, plan_split
from ucvme.predictors.base import Workshop
from ucvme.recipes import survey
from ucvme.recipes.resolve import Facts, Recipe, resolve


@dataclass(frozen=True)
class Prepared:
    examples: Examples
    split: Split
    recipe: Recipe
    facts: dict[str, Any]


@dataclass(frozen=True)
class Preparation:
    """Sources stay open until `stack` closes."""

    samples: Samples
    device: torch.device
    custom: nn.Module | None
    stack: ExitStack

    def open(self, config: Config, spec: InputSpec | None = None) -> Source:
        samples = self.samples
        source = open_source(samples.kind, samples.table, samples.paths, samples.features, config)
        self.stack.enter_context(closing(source))
        if spec and spec.kind == samples.kind != "table":
            source.use(spec)  # a resumed run keeps its decoders
        return source

    def examples(
        self, source: Source, config: Config, spec: InputSpec | None = None
    ) -> tuple[Examples, Split]:
        samples, digests = self.samples, source.digests
        units = find_units(samples, digests)
        check_bounds(samples, config.bounds)
        split = plan_split(samples, units, config, config.seed)
        if spec is None:
            # Unlabelled rows on another scale must not squeeze the labelled ones' features.
            spec = source.learn_spec(split.labeled if samples.kind == "table" else split.training)
            if samples.kind != "table" and samples.features:
                columns = FeatureSource(samples.table, samples.features)
                spec = replace(spec, features=columns.learn_spec(split.labeled).features)
        source.use(replace(spec, fps=None) if config.echonet_clips else spec)
        examples = Examples.of(samples, kept_on(self.device, source), units, split, config)
        return replace(examples, columns=columns_beside(samples.table, spec)), split

    def new(self, requested: dict[str, Any]) -> Prepared:
        samples, trains = self.samples, self.samples.split == "train"
        facts = Facts(
            samples.kind,
            labels=int((samples.labeled & trains).sum()),
            on_gpu=self.device.type == "cuda",
            has_validation=bool((samples.labeled & (samples.split == "val")).any()),
            has_columns=samples.kind != "table" and bool(samples.features),
            skew=float(pd.DataFrame(samples.targets[trains]).skew().fillna(0).min()),
        )
        source = self.open(resolve(requested, facts).config)
        if samples.kind == "video":  # their length decides the clip, and opening again is cached
            facts = survey.with_length(facts, source, trains.nonzero()[0])
            source = self.open(resolve(requested, facts).config)
        check_given_split(samples, source.digests)
        examples, split = self.examples(source, resolve(requested, facts).config)
        facts = survey.with_pixels(facts, spec := examples.source.spec)
        recipe, workshop = resolve(requested, facts), Workshop(spec, self.custom)
        facts = survey.with_harmless(facts, recipe, examples, workshop, self.device)
        return Prepared(examples, split, resolve(requested, facts), vars(facts))
