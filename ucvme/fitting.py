"""The one `fit`. The command line, the estimator and the grids all call it."""

import hashlib
import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from ucvme import parallel
from ucvme.config import MACHINE_SETTINGS, Columns, checked_settings
from ucvme.datasets.samples import Samples, read_samples
from ucvme.datasets.tables import read_table, write_csv
from ucvme.devices import choose_device, describe, precision_used
from ucvme.errors import UserError, import_extra, require_paths
from ucvme.inference.held_out import calibrate, validation_rows
from ucvme.inference.inputs import Data
from ucvme.inference.model import Model, load
from ucvme.inference.resuming import check_same_settings, data_digest
from ucvme.inference.run_folder import SEEN, RunRecord, claimed, earlier_record, write_weights
from ucvme.learners.base import History, Learner, Place, Watch
from ucvme.learners.folds import cross_fit
from ucvme.methods import method_class
from ucvme.models.build import CUSTOM
from ucvme.predictors.base import Workshop
from ucvme.predictors.scoring import Scorer
from ucvme.recipes.plans import plan
from ucvme.recipes.preparation import Preparation, Prepared
from ucvme.recipes.presets import ENSEMBLE
from ucvme.recipes.resolve import Facts, Recipe
from ucvme.reporting.account import account, rows_line
from ucvme.training.signals import stopping_on_signals

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A table, read, and the checked settings that the user gave."""

    samples: Samples
    requested: dict[str, Any]
    custom: nn.Module | None = None  # the user's own encoder


def read_job(
    table: Data, root: str | Path | None, unlabeled: str | Path | None, settings: dict[str, Any]
) -> Job:
    roles = {f.name: settings.pop(f.name) for f in fields(Columns) if f.name in settings}
    columns, custom = Columns(target=roles.pop("target", []), **roles), None
    if isinstance(settings.get("encoder"), nn.Module):
        custom, settings["encoder"] = settings["encoder"], CUSTOM
    named = str(settings.get("method", ENSEMBLE))
    method = method_class("ucvme" if named == ENSEMBLE else named)
    if own := {name: settings.pop(name) for name in method.options if name in settings}:
        settings["options"] = own
    if columns.variance and not method.has_variance:
        raise UserError("--variance needs a method that models variance: ucvme or pseudo_label.")
    requested = checked_settings(settings)
    choose_device(requested.get("device", "auto"))
    if requested.get("tensorboard"):
        import_extra("tensorboard", "tensorboard")
    require_paths(root=root, unlabeled=unlabeled)
    root, unlabeled = (None if path is None else Path(path) for path in (root, unlabeled))
    return Job(read_samples(read_table(table), columns, root, unlabeled), requested, custom)


def _write_history(out: Path, tensorboard: bool, stage: str, history: History) -> None:
    write_csv(pd.DataFrame(history), out / "history.csv")
    if tensorboard:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(out / "tensorboard" / stage)) as writer:
            for name, value in history[-1].items():
                writer.add_scalar(name, value, history[-1]["step"])


def _record(samples: Samples, prepared: Prepared, requested: dict[str, Any]) -> RunRecord:
    split, examples = prepared.split, prepared.examples
    rows = {
        "labeled": len(split.labeled),
        "unlabeled": len(split.unlabeled),
        "selection": len(split.selection),
        "calibration": sum(map(len, (split.calibration, *split.folds))),
        "test": int((samples.split == "test").sum()),
    }
    digest, spec = data_digest(samples, examples.source), examples.source.spec
    facts = (prepared.facts, samples.columns, spec, examples.scaling, rows)
    return RunRecord(requested, digest, prepared.recipe.config, prepared.recipe.origins, *facts)


def _shared_folder(stages: Path | None, record: RunRecord) -> Path | None:
    if stages is None:
        return None
    settings = sorted(item for item in record.requested.items() if item[0] != "unlabeled_weight")
    folder = stages / hashlib.sha256(repr([record.data_digest, settings]).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _train(
    samples: Samples, prepared: Prepared, record: RunRecord, learner: Learner, place: Place
) -> Model:
    out = place.folder if parallel.rank() == 0 else None
    config, examples, started = record.config, prepared.examples, time.perf_counter()
    if out:
        record.write(out)
        place = replace(place, on_history=partial(_write_history, out, config.tensorboard))
    log.info(rows_line(record))
    precision = precision_used(place.device, config.precision)
    log.info("Device: %s (%s). Precision: %s.", place.device, describe(place.device), precision)
    predictor, judged = cross_fit(learner, examples, place)
    result = dict(predictor.notes)
    history, seconds = result.pop("history", []), result.pop("seconds", None)
    if seconds is None or examples.folds:  # it counts one network's steps, in all processes so far
        seconds = time.perf_counter() - started
    result["training_seconds"] = round(seconds, 1)
    model = Model(
        replace(record, predictor=predictor.describe(), result=result), predictor, place.device
    )
    out_of_fold = judged[:, : sum(map(len, examples.folds))]
    model, held_out = calibrate(model, samples, examples, prepared.split, out_of_fold)
    for line in account(model.record):
        log.info(line)
    if out:
        from ucvme.reporting.report import write_report  # matplotlib is slow to import

        write_weights(out, predictor)
        if model.seen:
            model.seen.write(out / SEEN)
        write_csv(pd.DataFrame(history or {"step": []}), out / "history.csv")
        write_csv(held_out, out / "validation.csv")
        write_report(out / "report.html", model, pd.DataFrame(history), validation_rows(held_out))
        model.record.write(out)  # last: this is what marks the run as finished
        place.discard()
    return model


def fit(
    table: Data,
    *,
    out: str | Path | None = None,
    root: str | Path | None = None,
    unlabeled: str | Path | None = None,
    watch: Watch | None = None,
    learner: Learner | None = None,
    stages: Path | None = None,
    **settings: Any,
) -> Model:
    """Train on a table's labelled and unlabelled rows, and calibrate the intervals.

    `settings` are the fields of `Columns` and `Config`; `encoder` may also be an `nn.Module` that
    maps a batch to [batch, width]. With `out`, the run is saved there, and resumed if it was
    interrupted. `unlabeled` is a folder of further files. `watch(step, predict)` is called at each
    validation; `predict` takes row positions and gives the outputs of the current weights.
    `learner` is your own, in place of the one that the settings describe. Runs that differ only in
    `unlabeled_weight` train their teachers once, if they name the same folder as `stages`.
    """
    require_paths(out=out)
    job = read_job(table, root, unlabeled, settings)
    return run_job(job, None if out is None else Path(out), watch, learner, stages)


def run_job(
    job: Job,
    out: Path | None = None,
    watch: Watch | None = None,
    learner: Learner | None = None,
    stages: Path | None = None,
) -> Model:
    samples, custom, requested = job.samples, job.custom, dict(job.requested)
    machine = {name: requested.pop(name) for name in MACHINE_SETTINGS if name in requested}
    device = choose_device(machine.get("device", "auto"))
    with ExitStack() as stack:
        stack.enter_context(parallel.process_group(device))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        preparation = Preparation(samples, device, custom, stack)
        if earlier := out and earlier_record(out):
            check_same_settings(earlier, requested, out)
            config = replace(earlier.config, **machine)
            source = preparation.open(config, earlier.inputs)
            if earlier.data_digest != data_digest(samples, source):
                raise UserError(f"{out} holds a run on other data. Choose a new --out.")
            if earlier.finished:
                log.info("%s has already finished; there is nothing to do.", out)
                return load(out, str(device), custom)
            examples, split = preparation.examples(source, config, earlier.inputs)
            prepared = Prepared(examples, split, Recipe(config, earlier.origins), earlier.facts)
        else:
            prepared = preparation.new(requested | machine)
        record = _record(samples, prepared, requested)
        workshop = Workshop(record.inputs, custom)
        facts = Facts(**record.facts) if record.facts else Facts(samples.kind, 0)  # format 1
        learner = learner or plan(record.config, requested | machine, facts, workshop)
        parallel.gather(None)  # every process has looked at the folder before the first writes
        if out and parallel.rank() == 0:
            stack.enter_context(claimed(out))
            if earlier_record(out) != earlier:
                raise UserError(f"Another process has just used {out}. Run the command again.")
            stack.enter_context(stopping_on_signals())
        scorer = Scorer(device, record.config.precision, record.config.clips)
        place = Place(workshop, scorer, out, watch=watch, shared=_shared_folder(stages, record))
        return _train(samples, prepared, record, learner, place)
