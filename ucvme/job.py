"""A training job: samples, split and recipe, taken from preprocessing to a calibrated model."""

import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from ucvme import parallel
from ucvme.config import Config
from ucvme.datasets.batches import Batches, TargetScaling
from ucvme.datasets.probe import harmless_augmentations
from ucvme.datasets.resident import kept_on
from ucvme.datasets.samples import Samples
from ucvme.datasets.source import Source
from ucvme.datasets.splits import Split, check_given_split, find_units, plan_splits
from ucvme.datasets.video import VideoSource
from ucvme.defaults import STRONG_AUGMENT
from ucvme.errors import listing
from ucvme.inference.calibration import Calibration
from ucvme.inference.model import DEFAULT_COVERAGE, Model, own_deviation
from ucvme.inference.outputs import Outputs, predict_rows
from ucvme.inference.run_folder import RunRecord
from ucvme.methods import method_class
from ucvme.methods.base import Method
from ucvme.methods.ucvme import UCVME
from ucvme.models.build import Backbone
from ucvme.models.networks import shrink_heads
from ucvme.training.bulk import BulkLabeler
from ucvme.training.checkpoint import Checkpoints, Progress
from ucvme.training.loop import Trainer
from ucvme.training.machine import autocast, place, seed_torch

History = list[dict[str, float]]
Watch = Callable[[int, Callable[[np.ndarray], Outputs]], None]
log = logging.getLogger(__name__)


class Job:
    def __init__(
        self,
        samples: Samples,
        source: Source,
        config: Config,
        device: torch.device,
        custom: nn.Module | None,
        watch: Watch | None = None,
    ) -> None:
        self.watch = watch
        self.samples, self.source, self.config, self.device = samples, source, config, device
        digests = source.digests
        check_given_split(samples, digests)
        self.units = find_units(samples, digests)
        self.split, self.folds = plan_splits(samples, self.units, config)
        spec = source.learn_spec(self.split.training)
        source.use(replace(spec, fps=None) if config.echonet_clips else spec)
        self.source = kept_on(device, source)
        self.scaling = TargetScaling.learn(samples.targets[self.split.labeled], config)
        seed_torch(config.seed, device)
        self.backbone = Backbone(config, source.spec.shape, custom)

    def _batches(self, split: Split) -> Batches:
        return Batches(self.samples, self.source, split, self.scaling, self.config, self.device)

    def _use(self, config: Config) -> None:
        self.config = self.backbone.config = config

    def adapt(self, requested: dict[str, Any]) -> None:
        """Settle the defaults that depend on the inputs themselves."""
        if isinstance(self.source, VideoSource) and "frame_step" not in requested:
            fitting = self.source.typical_length(self.split.training) // self.config.frames
            self._use(replace(self.config, frame_step=min(max(fitting, 1), self.config.frame_step)))
            self.source.use(replace(self.source.spec, frame_step=self.config.frame_step))
        if self.source.spec.shape[0] != 3 and "frozen_stages" not in requested:
            self._use(replace(self.config, frozen_stages=0))  # ImageNet's stem confounds more bands
        vetted = {
            n: getattr(self.config, n) for n in ("augment", "strong_augment") if n not in requested
        }
        candidates = {name: s for strengths in vetted.values() for name, s in strengths.items()}
        # Dropping patches hides parts of a picture, so it stands or falls with erasing.
        vets_token_drop = self.config.token_drop and "token_drop" not in requested
        if vets_token_drop:
            candidates["erase"] = STRONG_AUGMENT["erase"]
        if self.samples.kind == "table" or not candidates:
            return
        stages, pool = deepcopy(self.backbone.parts)
        encoder = place(nn.Sequential(*stages, pool), self.device).eval()
        rows = self.split.labeled[np.unique(self.units[self.split.labeled], return_index=True)[1]]
        encode = autocast(self.device, self.config.precision)(encoder.forward)
        passed = harmless_augmentations(candidates, self._batches(self.split), rows, encode)
        passed = parallel.gather(passed)[0]
        names = listing(sorted(passed)) or "none"
        log.info("Augmentations that the labels show harmless: %s.", names)
        kept: Any = {n: {a: s for a, s in old.items() if a in passed} for n, old in vetted.items()}
        if vets_token_drop and "erase" not in passed:
            kept["token_drop"] = 0.0
        self._use(replace(self.config, **kept))

    def record(self, requested: dict[str, Any], data_digest: str) -> RunRecord:
        split = self.split
        rows = {
            "labeled": len(split.labeled),
            "unlabeled": len(split.unlabeled),
            "selection": len(split.selection),
            "calibration": sum(len(part.calibration) for part in self.folds or [split]),
            "test": int((self.samples.split == "test").sum()),
        }
        facts = (self.samples.columns, self.source.spec, self.scaling, self._batches(split).task)
        return RunRecord(requested, data_digest, self.config, *facts, rows)

    def _predict(
        self, method: Method, rows: np.ndarray, quickly: bool = False, step: int = 0
    ) -> Outputs:
        """Each process scores its share of the rows, and all get the whole."""
        share = np.array_split(rows, parallel.world_size())[parallel.rank()]
        rng = np.random.default_rng([self.config.seed, step])
        outputs = predict_rows(method, self.source, share, self.scaling, quickly, rng)
        return Outputs.joined(parallel.gather(outputs))

    def _validate(self, method: Method, rows: np.ndarray, step: int) -> dict[str, float]:
        """Targets count in units of their scale, and rows by their inverse propensity."""
        if self.watch:
            self.watch(step, partial(self._predict, method, quickly=True))
        mean, truth = self._predict(method, rows, True, step).mean, self.samples.targets[rows]
        if truth.shape[1] > 1:
            mean, truth = ((y - self.scaling.center) / self.scaling.scale for y in (mean, truth))
        known = ~np.isnan(truth)
        errors = np.abs(mean - truth)[known]
        weights = np.broadcast_to(self.samples.weights(rows)[:, None], truth.shape)[known]
        mae, mse = np.average([errors, errors**2], axis=1, weights=weights).tolist()
        return {"mae": mae, "rmse": mse**0.5}

    def _bulk_labeler(self, method: Method, batches: Batches) -> BulkLabeler | None:
        first_round, rows = self.config.first_round, batches.split.selection
        if not (isinstance(method, UCVME) and first_round and batches.has_unlabeled(first_round)):
            return None
        truth = (self.samples.targets[rows] - self.scaling.center) / self.scaling.scale
        return BulkLabeler(method, self.backbone.parts, batches, truth, self.samples.weights(rows))

    def train(
        self,
        split: Split,
        title: str = "Training",
        checkpoints: Checkpoints | None = None,
        on_history: Callable[[History], None] | None = None,
    ) -> tuple[Method, Progress]:
        seed_torch(self.config.seed, self.device)
        batches = self._batches(split)
        method = method_class(self.config.method)(self.backbone, self.config, batches.task)
        if self.config.small_heads:
            shrink_heads(method)
        place(method, self.device)
        validate = (
            partial(self._validate, method, split.selection) if len(split.selection) else None
        )
        labeler = self._bulk_labeler(method, batches)
        trainer = Trainer(method, batches, validate, checkpoints, on_history, labeler)
        return method, trainer.train(title)

    def held_out(self, method: Method) -> tuple[np.ndarray, Outputs]:
        """Rows with predictions from a model that did not train on them."""
        if not self.folds:
            return self.split.validation, self._predict(method, self.split.validation)
        parts = []
        for number, fold in enumerate(self.folds, 1):
            fold_method, _ = self.train(fold, f"Fold {number} of {len(self.folds)}")
            parts.append(self._predict(fold_method, fold.calibration))
        return np.concatenate([fold.calibration for fold in self.folds]), Outputs.joined(parts)

    def calibrate(
        self, record: RunRecord, method: Method, progress: Progress
    ) -> tuple[Model, pd.DataFrame]:
        """The finished model, and its held-out predictions beside their labels."""
        rows, outputs = self.held_out(method)
        truth = self.samples.targets[rows]
        calibrates = np.isin(rows, self.split.calibration) | bool(self.folds)
        residuals = np.where(calibrates[:, None], truth - outputs.mean, np.nan)
        columns = zip(residuals.T, own_deviation(method, outputs).T, strict=True)
        calibration = [Calibration.learn(*column, self.units[rows]) for column in columns]
        model = Model(replace(record, calibration=calibration), method)
        widths = [target.half_width(DEFAULT_COVERAGE) for target in calibration]
        result = {"best_step": progress.best_step, "training_seconds": round(progress.seconds, 1)}
        model.record = replace(
            model.record, result=result | {"val": model.scores_for(outputs, truth, widths)}
        )
        about = {
            "row": self.samples.table.frame.index[rows],
            "name": self.samples.names(rows),
            "purpose": np.where(calibrates, "calibration", "selection"),
        }
        labels = {prefix + "label": y for prefix, y in zip(model.prefixes, truth.T, strict=True)}
        return model, pd.DataFrame(about | labels).join(model.columns_for(outputs, widths))
