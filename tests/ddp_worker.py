"""Run under torchrun: trains every method, and notes what this process saw."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist
from helpers import QUICK, usable

import ucvme.files
import ucvme.reporting.report
from ucvme.errors import Interrupted
from ucvme.methods import all_methods
from ucvme.predictors.scoring import Scorer
from ucvme.training.step import Stepper

table, out = map(Path, sys.argv[1:])
dist.init_process_group("gloo")
seen = {"validated": [], "writes": 0, "weights": {}, "steps": []}
score, fsync, take_step = Scorer.__call__, os.fsync, Stepper.__call__


def noting_rows(self, function, source, rows):
    seen["validated"] += [rows.tolist()] * getattr(function, "quickly", False)
    return score(self, function, source, rows)


def counting_writes(descriptor):
    seen["writes"] += 1
    fsync(descriptor)


def stopping_step(self, step, *batches):
    seen["steps"].append(step)
    if step == 1 and len(seen["steps"]) % 4 == 2 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return take_step(self, step, *batches)


Scorer.__call__, os.fsync, Stepper.__call__ = noting_rows, counting_writes, stopping_step
ucvme.reporting.report.write_report = lambda *_: None
for name in [*all_methods(), "bulk"]:
    settings = {"pseudo_labels": name} if name == "bulk" else {"method": name}
    settings |= {"steps": 4, "validations": 1, "calibration_share": 0.0, "align": True}
    settings |= QUICK["image"] | {"target": "y", "out": out / name}
    settings = usable(settings)
    with suppress(Interrupted):
        ucvme.fit(table, **settings)
    state = ucvme.fit(table, **settings).predictor.state_dict()
    seen["weights"][name] = [x.nan_to_num().double().sum().item() for x in state.values()]
(out / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
