"""The one `fit`. The command line, the estimator and the grid all call it."""

import hashlib
import logging
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from ucvme import defaults, parallel
from ucvme.config import MACHINE_SETTINGS, Columns, checked_settings
from ucvme.datasets.samples import Samples, open_source, read_samples
from ucvme.datasets.source import Source
from ucvme.datasets.tables import read_table, write_csv
from ucvme.errors import UserError, import_extra, listing, require_paths
from ucvme.inference.model import Data, Model, load
from ucvme.inference.run_folder import WEIGHTS, RunRecord, claimed, earlier_record
from ucvme.job import History, Job, Watch
from ucvme.methods import method_class
from ucvme.models.build import CUSTOM
from ucvme.training.checkpoint import Checkpoints, save_tensors, snapshot
from ucvme.training.machine import choose_device, describe, precision_used, process_group

log = logging.getLogger(__name__)


def _take_columns(settings: dict[str, Any]) -> Columns:
    roles = {f.name: settings.pop(f.name) for f in fields(Columns) if f.name in settings}
    return Columns(target=roles.pop("target", []), **roles)


def _data_digest(samples: Samples, source: Source) -> str:
    """Of all that training reads, so that a resumption with other data is noticed."""
    used = samples.split != "test"
    arrays = (source.digests, samples.targets, samples.split == "val", samples.groups)
    digest = hashlib.sha256(repr(samples.columns).encode())
    for array in (*arrays, samples.variance, samples.propensity):
        digest.update(b"" if array is None else np.ascontiguousarray(array[used]).tobytes())
    return digest.hexdigest()


def _check_same_settings(earlier: RunRecord, requested: dict[str, Any], out: Path) -> None:
    before = earlier.requested
    changed = [
        name
        for name in sorted(before.keys() | requested.keys())
        if name not in requested or requested[name] != getattr(earlier.config, name)
        if requested.get(name) != before.get(name)
    ]
    if changed:
        raise UserError(f"{out} holds a run with another {listing(changed)}. Choose a new --out.")


def _write_history(history: History, out: Path, tensorboard: bool) -> None:
    write_csv(pd.DataFrame(history), out / "history.csv")
    if tensorboard:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(out / "tensorboard")) as writer:
            for name, value in history[-1].items():
                writer.add_scalar(name, value, history[-1]["step"])


def _train_and_save(job: Job, record: RunRecord, out: Path | None) -> Model:
    writes = out is not None and parallel.rank() == 0
    checkpoints, on_history = Checkpoints(out) if out else None, None
    if out and writes:
        record.write(out)
        on_history = partial(_write_history, out=out, tensorboard=job.config.tensorboard)
    log.info(
        "%(labeled)d labelled and %(unlabeled)d unlabelled rows train, %(selection)d pick the "
        "checkpoint and %(calibration)d calibrate.",
        record.rows,
    )
    precision = precision_used(job.device, job.config.precision)
    log.info("Device: %s (%s). Precision: %s.", job.device, describe(job.device), precision)
    method, progress = job.train(job.split, "Training", checkpoints, on_history)
    model, held_out = job.calibrate(record, method, progress)
    if out and checkpoints and writes:
        from ucvme.reporting.report import write_report  # matplotlib is slow to import

        save_tensors(out / WEIGHTS, snapshot(method))
        write_csv(held_out, out / "validation.csv")
        write_report(out / "report.html", model, pd.DataFrame(progress.history), held_out)
        model.record.write(out)  # last: this is what marks the run as finished
        checkpoints.discard()
    return model


def fit(
    table: Data,
    *,
    out: str | Path | None = None,
    root: str | Path | None = None,
    unlabeled: str | Path | None = None,
    watch: Watch | None = None,
    **settings: Any,
) -> Model:
    """Train on a table's labelled and unlabelled rows, and calibrate the intervals.

    `settings` are the fields of `Columns` and `Config`; `encoder` may also be an `nn.Module` that
    maps a batch to [batch, width]. With `out`, the run is saved there, and resumed if it was
    interrupted. `unlabeled` is a folder of further files. `watch(step, predict)` is called at each
    validation; `predict` takes row positions and gives the outputs of the current weights.
    """
    columns, custom = _take_columns(settings), None
    if isinstance(settings.get("encoder"), nn.Module):
        custom, settings["encoder"] = settings["encoder"], CUSTOM
    requested = checked_settings(settings)
    machine = {name: requested.pop(name) for name in MACHINE_SETTINGS if name in requested}
    device = choose_device(machine.get("device", "auto"))
    if columns.variance and not method_class(requested.get("method", "ucvme")).has_variance:
        raise UserError("--variance needs a method that models variance: ucvme or pseudo_label.")
    if machine.get("tensorboard"):
        import_extra("tensorboard", "tensorboard")
    require_paths(out=out, root=root, unlabeled=unlabeled)
    out, root, unlabeled = (None if path is None else Path(path) for path in (out, root, unlabeled))
    samples = read_samples(read_table(table), columns, root, unlabeled)

    with ExitStack() as stack:
        stack.enter_context(process_group(device))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if earlier := out and earlier_record(out):
            _check_same_settings(earlier, requested, out)
            config = replace(earlier.config, **machine)
        else:
            labels = int((samples.labeled & (samples.split == "train")).sum())
            config = defaults.resolve(requested | machine, samples.kind, labels, device)
        source = open_source(samples.kind, samples.table, samples.paths, samples.features, config)
        if earlier and samples.paths and earlier.inputs.kind == samples.kind:
            source.use(earlier.inputs)  # a resumed run keeps its decoders
        digest = _data_digest(samples, stack.enter_context(closing(source)))
        if out and earlier and earlier.data_digest != digest:
            raise UserError(f"{out} holds a run on other data. Choose a new --out.")
        if out and earlier and earlier.finished:
            log.info("%s has already finished; there is nothing to do.", out)
            return load(out, str(device), custom)

        job = Job(samples, source, config, device, custom, watch)
        if not earlier:
            job.adapt(requested)
        parallel.gather(None)  # every process has looked at the folder before the first writes
        if out and parallel.rank() == 0:
            stack.enter_context(claimed(out))
            if earlier_record(out) != earlier:
                raise UserError(f"Another process has just used {out}. Run the command again.")
        return _train_and_save(job, job.record(requested, digest), out)
