import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import flags

from ucvme import load
from ucvme.methods import all_methods

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
]
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[1])}


@pytest.mark.slow
def test_two_processes_agree_share_validation_write_once_and_resume(tables, tmp_path):
    worker = Path(__file__).with_name("ddp_worker.py")
    command = [*TORCHRUN, "--master-port=29531", worker, tables["image"], tmp_path]
    subprocess.run(command, check=True, timeout=600, env=os.environ | VARIABLES)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["weights"] == second["weights"] and len(first["weights"]) == len(all_methods()) + 1
    bulk_rounds = [0, 1] * 2
    assert first["steps"] == second["steps"] == [0, 1, 2, 3] * len(all_methods()) + bulk_rounds
    assert first["writes"] > 0 == second["writes"]
    held_out = pd.read_csv(tmp_path / "ucvme/validation.csv").row - 2  # the header is row 1
    assert first["validated"][0] + second["validated"][0] == list(held_out)


@pytest.mark.slow
def test_the_command_runs_under_torchrun(tables, tmp_path):
    command = [
        "-m",
        "ucvme",
        "fit",
        tables["table"],
        "--out",
        tmp_path,
        *flags("table", steps=80, folds=2),
    ]
    subprocess.run(
        [*TORCHRUN, "--master-port=29532", *command],
        check=True,
        timeout=300,
        env=os.environ | VARIABLES,
    )
    assert load(tmp_path).evaluate(tables["table"])["r2"] > 0.8
