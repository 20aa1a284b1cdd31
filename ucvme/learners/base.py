"""What a learner is, where it works, and how a finished stage survives an interruption."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from ucvme import parallel
from ucvme.datasets.examples import Examples, Outputs
from ucvme.devices import place
from ucvme.errors import UserError
from ucvme.predictors.base import Predictor, Workshop, rebuild
from ucvme.predictors.scoring import Scorer
from ucvme.weights import load_snapshot, load_tensors, save_tensors, snapshot, under

History = list[dict[str, float]]
Watch = Callable[[int, Callable[[np.ndarray], Outputs]], None]
SCRATCH_FILES = ("checkpoint", "best", "stage")


class Fit(NamedTuple):
    predictor: Predictor
    held_out: Tensor  # [3, judged rows, targets], each from a model that did not train on it


@dataclass(frozen=True)
class Place:
    """A learner's device, and its own part of the run folder if the run has one."""

    workshop: Workshop
    scorer: Scorer
    folder: Path | None = None
    path: tuple[str, ...] = ()  # the stages that it is within
    on_history: Callable[[str, History], None] | None = None
    watch: Watch | None = None
    shared: Path | None = None  # keeps the stages that a run and its control have in common

    @property
    def device(self) -> torch.device:
        return self.scorer.device

    @property
    def title(self) -> str:
        return ", ".join(self.path)

    def within(self, name: str) -> Self:
        return replace(self, path=(*self.path, name))

    def sharing(self) -> Self:
        return replace(self, folder=self.shared or self.folder)

    def file(self, kind: str) -> Path | None:
        name = ".".join([kind, *self.path, "safetensors"]).replace(" ", "-")
        return self.folder and self.folder / name

    def stage(self, name: str, work: Callable[["Place"], Fit]) -> Fit:
        """Do the work, or read back its result if an earlier process finished it."""
        inner = self.within(name)
        if (path := inner.file("stage")) and parallel.gather(path.exists())[0]:
            return self._read(path)
        fit = work(inner)
        if path and parallel.rank() == 0:
            tensors = {f"model/{key}": x for key, x in snapshot(fit.predictor).items()}
            tensors["held_out"] = fit.held_out.clone()
            save_tensors(path, tensors, json.dumps([fit.predictor.describe(), fit.predictor.notes]))
            inner.discard(but=path)
        return fit

    def _read(self, path: Path) -> Fit:
        tensors, note = load_tensors(path, "Delete it, and that stage will be trained again.")
        (description, notes), weights = json.loads(note), under(tensors, "model/")
        predictor = rebuild(description, weights, replace(self.workshop, load_pretrained=False))
        try:
            load_snapshot(predictor, weights)
        except RuntimeError:
            raise UserError(f"{path} is of another encoder. Choose a new --out.") from None
        predictor.notes = notes
        return Fit(place(predictor, self.device).eval(), tensors["held_out"])

    def discard(self, but: Path | None = None) -> None:
        """Delete the checkpoints and the stages of this place."""
        for own in filter(None, map(self.file, SCRATCH_FILES)):
            for path in {own, *own.parent.glob(f"{own.stem}.*.safetensors")} - {but}:
                path.unlink(missing_ok=True)


class Learner(Protocol):
    def learn(self, examples: Examples, place: Place) -> Predictor: ...


class CrossFitter:
    """A learner that also predicts each of the examples' folds without that fold's labels."""

    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        raise NotImplementedError

    def learn(self, examples: Examples, place: Place) -> Predictor:
        return self.cross_fit(examples, place).predictor
