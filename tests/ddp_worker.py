"""Run under torchrun: trains every method, and notes what this process saw."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist
from helpers import QUICK

import ucvme.files
import ucvme.job
import ucvme.reporting.report
from ucvme.errors import Interrupted
from ucvme.methods import METHODS
from ucvme.training.step import Stepper

table, out = map(Path, sys.argv[1:])
dist.init_process_group("gloo")
seen = {"validated": [], "writes": 0, "weights": {}, "steps": []}
predict_rows, fsync, take_step = ucvme.job.predict_rows, os.fsync, Stepper.__call__


def noting_rows(method, source, rows, scaling, quickly, rng):
    seen["validated"] += [rows.tolist()] * quickly
    return predict_rows(method, source, rows, scaling, quickly, rng)


def counting_writes(descriptor):
    seen["writes"] += 1
    fsync(descriptor)


def stopping_step(self, step, *batches):
    seen["steps"].append(step)
    if step == 1 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return take_step(self, step, *batches)


ucvme.job.predict_rows, os.fsync, Stepper.__call__ = noting_rows, counting_writes, stopping_step
ucvme.reporting.report.write_report = lambda *_: None
for name in [*METHODS, "bulk"]:
    settings = {"pseudo_labels": name} if name == "bulk" else {"method": name}
    settings |= {"steps": 4, "validations": 1, "calibration_share": 0.0, "align": True}
    settings |= QUICK["image"] | {"target": "y", "out": out / name}
    with suppress(Interrupted):
        ucvme.fit(table, **settings)
    state = ucvme.fit(table, **settings).method.state_dict()
    seen["weights"][name] = [x.nan_to_num().double().sum().item() for x in state.values()]
(out / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
