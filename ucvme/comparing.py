"""Is the model better than its labels-only control, a simple model and the median?

Each arm is a run on the same folds, and is scored by the held-out predictions that it keeps.
"""

import json
import logging
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ucvme.config import MACHINE_SETTINGS
from ucvme.datasets.examples import Examples
from ucvme.datasets.samples import Samples
from ucvme.datasets.splits import MIN_LABELS
from ucvme.errors import UserError, require_paths
from ucvme.files import write_json
from ucvme.fitting import Job, read_job, run_job
from ucvme.inference.held_out import held_out_rows
from ucvme.inference.inputs import Data
from ucvme.inference.model import Model
from ucvme.inference.run_folder import RECORD, SEEN, read_history
from ucvme.inference.scores import Scores, for_json, mean_intervals
from ucvme.inference.seen import SET_ASIDE
from ucvme.learners.base import Place
from ucvme.predictors.kernel import Features, Kernel
from ucvme.recipes.presets import RESNET
from ucvme.recipes.resolve import is_assembled
from ucvme.reporting.markup import Digits
from ucvme.reporting.report import write_report

SHARES = (0.25, 0.5)
FOLDS = {"table": 5, "image": 3, "video": 3}  # for a named method, which else sets labels aside
READING = (
    "seed",
    "bounds",
    "size",
    "frames",
    "frame_step",
    "clips",
    "precision",
    *MACHINE_SETTINGS,
)
ENCODER = ("encoder", "pretrained", "weights", "depth")
log = logging.getLogger(__name__)


class Ridge:
    """A linear model of a table's features, with its penalty chosen by leaving one out."""

    def learn(self, examples: Examples, place: Place) -> Kernel:
        from sklearn.linear_model import RidgeCV  # slow to import

        fits = []
        for y in examples.targets.T:
            rows = examples.labeled[~np.isnan(y[examples.labeled])]
            x = examples.source.read(rows).cpu().numpy().astype(float)
            fits.append(RidgeCV(np.logspace(-2, 4, 13)).fit(x, y[rows], examples.weights[rows]))
        return Kernel(
            {"features": Features(encoders=[], mirrored=False).build(place.workshop)},
            spans=[],
            frequencies=torch.zeros(0, 1),
            slopes=torch.tensor(np.stack([fit.coef_ for fit in fits], axis=1)).float()[:, None],
            level=torch.tensor([[fit.intercept_ for fit in fits]]).float(),
        )


def difference(rows: pd.DataFrame, reference: pd.DataFrame, prefixes: list[str]) -> Scores:
    """The MAE of `rows` less that of `reference`, on the same rows, with its paired interval."""
    gaps = np.zeros(len(rows))
    for prefix in prefixes:
        own, other = (
            (each[prefix + "prediction"] - each[prefix + "label"]).abs()
            for each in (rows, reference)
        )
        gaps += (own - other).fillna(0).to_numpy() * len(rows) / max(own.count(), 1) / len(prefixes)
    interval = mean_intervals(gaps[None], rows["group"].to_numpy())[0]
    return {"difference": float(gaps.mean()), "difference_interval": for_json(interval)}


def _median_rows(model: Model, samples: Samples, rows: pd.DataFrame) -> pd.DataFrame:
    """Each row is given the median of the labels that trained its fold's model."""
    assert model.seen is not None
    folds = pd.Series(model.seen.folds, model.seen.positions)
    training = folds[folds != SET_ASIDE]
    medians = {
        fold: np.nanmedian(samples.targets[training.index[training != fold]], axis=0)
        for fold in folds[rows.index].unique()
    }
    guesses = np.stack([medians[fold] for fold in folds[rows.index]])
    for prefix, guess in zip(model.prefixes, guesses.T, strict=True):
        blank = {prefix + part: np.nan for part in ("std", "lower", "upper")}
        rows = rows.assign(**blank, **{prefix + "prediction": guess})
    return rows


def conclusion(models: dict[str, Scores], unlabeled: int) -> str:
    control, show = models["labels_only"], Digits(models["default"]["mae"])
    interval = control["difference_interval"]
    if not unlabeled:
        return "There are no unlabelled rows, so they could not help."
    if not control["difference"]:
        return "The unlabelled rows did not help: this model does not learn from them."
    errors = f"{show(models['default']['mae'])} with them and {show(control['mae'])} without"
    if interval is None:
        return f"There are too few labels to tell whether the unlabelled rows helped: {errors}."
    verdict = "made no difference that could not be chance"
    if interval[0] > 0 or interval[1] < 0:
        verdict = "helped" if interval[0] > 0 else "did harm"
    return (
        f"The unlabelled rows {verdict}: the mean error was {errors} (95% confidence interval of "
        f"the gain, {show(interval)})."
    )


@dataclass(frozen=True)
class Study:
    job: Job
    folder: Path

    def run(self, name: str, job: Job, **options: Any) -> Model:
        log.info("\nFitting %s.", name)
        model = run_job(job, self.folder / name, **options)
        if model.seen is None:
            raise UserError(f"{self.folder / name} has lost its {SEEN}. Choose a new --out.")
        return model

    def frozen(self, folds: int) -> Job:
        """The quick effort on the same inputs and folds, with the user's encoder if it can be."""
        job, settings = self.job, {"effort": "quick", "folds": folds}
        names: tuple[str, ...] = READING
        if job.requested.get("encoder") not in (None, "r2plus1d_18"):
            names += ENCODER
        elif job.samples.kind != "table":
            settings["encoder"] = RESNET
        own = {name: job.requested[name] for name in names if name in job.requested}
        return replace(job, requested=own | settings)

    def learning_curve(self, job: Job, whole: Model, rows: pd.Index) -> list[Scores]:
        """The groups that a point does without become validation rows, so it scores them too."""
        seen, samples = whole.seen, job.samples
        assert seen is not None
        trains = seen.folds != SET_ASIDE
        order = np.random.default_rng(whole.record.config.seed).permutation(
            np.unique(seen.units[trains])
        )

        def point(share: float, model: Model) -> Scores:
            held_out = held_out_rows(model, samples)
            scores = model.score(held_out[held_out.index.isin(rows)])
            counts = {"share": share, "labels": model.record.rows["labeled"]}
            return counts | {name: scores[name] for name in ("n", "mae", "mae_interval")}

        points = []
        for share in SHARES:
            kept = np.isin(seen.units, order[: round(share * len(order))])
            labels = pd.DataFrame(samples.targets[seen.positions[kept]]).groupby(seen.units[kept])
            if labels.first().count().min() < MIN_LABELS or labels.first().nunique().min() < 2:
                continue
            if not (path := self.folder / f".curve-{share}.json").exists():
                log.info("\nFitting %.0f%% of the labels.", 100 * share)
                split = samples.split.astype("U5")
                split[seen.positions[trains & ~kept]] = "val"
                # Unlabelled rows of a group that is set aside would cut it in two.
                if samples.groups is not None:
                    split[np.isin(samples.groups, samples.groups[split == "val"])] = "val"
                fewer = replace(job, samples=replace(samples, split=split))
                write_json(path, point(share, run_job(fewer)))
            points.append(json.loads(path.read_text()))
        return [*points, point(1.0, whole)]

    def compare(self) -> Scores:
        job, stages = self.job, self.folder / ".stages"
        default = control = self.run("default", job, stages=stages)
        config = default.record.config
        if default.record.rows["unlabeled"] and config.effort != "quick":
            alone = replace(job, requested=job.requested | {"unlabeled_weight": 0.0})
            control = self.run("labels_only", alone, stages=stages)
        shutil.rmtree(stages, ignore_errors=True)
        frozen = self.frozen(config.folds)
        if job.samples.kind == "table":
            simple, described = self.run("simple", frozen, learner=Ridge()), "a ridge regression"
            curve, whole = job, default
        else:
            is_default = config.effort == "quick" and "encoder" in job.requested
            simple = default if is_default else self.run("simple", frozen)
            described = f"a kernel model on the frozen encoder {simple.record.config.encoder}"
            curve, whole = (job, default) if config.effort == "quick" else (frozen, simple)

        runs = {"default": default, "labels_only": control, "simple": simple}
        arms = {name: held_out_rows(model, job.samples) for name, model in runs.items()}
        rows = arms["default"]
        arms["median"] = _median_rows(default, job.samples, rows)
        models = {name: default.score(own) for name, own in arms.items()}
        for name in list(models)[1:]:
            models[name] |= difference(arms[name], rows, default.prefixes)
        result = {
            "models": models,
            "simple_model": described,
            "learning_curve": self.learning_curve(curve, whole, rows.index),
            "learning_curve_model": "default" if whole is default else "simple",
            "conclusion": conclusion(models, default.record.rows["unlabeled"]),
        }
        history = read_history(self.folder / "default")
        # The page has the median's own arm, so it does without that of all the training labels.
        shown = replace(default, record=replace(default.record, medians=[]))
        write_report(self.folder / "report.html", shown, history, rows, comparison=result)
        write_json(self.folder / "comparison.json", result)
        return result


def compare(
    table: Data,
    *,
    out: str | Path | None = None,
    root: str | Path | None = None,
    unlabeled: str | Path | None = None,
    **settings: Any,
) -> Scores:
    """Fit a model and three to judge it by, and score them on the same held-out rows.

    The arguments are those of `fit`. With `out`, the runs and a report are saved there, and the
    same call resumes. Test labels are never used.
    """
    require_paths(out=out)
    job = read_job(table, root, unlabeled, settings)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("compare runs in one process. Start it without torchrun.")
    if job.requested.get("folds") == 0 or job.requested.get("unlabeled_weight") == 0:
        raise UserError("compare needs folds, and fits the control itself. Leave out the 0.")
    if not is_assembled(job.requested):
        job = replace(job, requested={"folds": FOLDS[job.samples.kind]} | job.requested)
    if out is None:
        with tempfile.TemporaryDirectory() as scratch:
            return Study(job, Path(scratch)).compare()
    folder = Path(out)
    visible = {entry.name for entry in folder.glob("[!.]*")}
    if folder.is_file() or (
        visible and not (folder / "default" / RECORD).exists() and visible != {"default"}
    ):
        raise UserError(f"{folder} exists and is not a comparison. Choose an empty or new --out.")
    return Study(job, folder).compare()
