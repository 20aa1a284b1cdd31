"""`make accuracy`: its runs on a generated set, and its table from made-up records."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import feature_frame

from experiments.accuracy import run, table
from experiments.accuracy.sets import find_problems

ROOT = Path(__file__).parents[1]


def add_record(folder, name, kind, arm, seed, mae, hardware="A", seconds=None, **scores):
    record = {"task": name, "kind": kind, "labels": 250, "method": arm, "seed": seed}
    record |= {"hardware": hardware, "test": {"mae": mae} | scores}
    record |= {"seconds": seconds} if seconds else {}
    (folder / f"{name}-{arm}-{seed}.json").write_text(json.dumps(record))


def test_ratios_take_shared_seeds_and_times_the_same_hardware(tmp_path):
    widths = {"coverage": 0.88, "interval_width": 3, "constant_width": 4}
    add_record(tmp_path, "cells", "image", "plain", 0, 4, seconds=100)
    add_record(tmp_path, "cells", "image", "plain", 1, 8, seconds=100)
    add_record(tmp_path, "cells", "image", "default", 0, 1, seconds=150, **widths)
    add_record(tmp_path, "cells", "image", "control", 0, 2)
    add_record(tmp_path, "faces", "image", "plain", 0, 5, seconds=100)
    add_record(tmp_path, "faces", "image", "default", 0, 5, hardware="B", seconds=3)
    cells, faces, mean = table.accuracy_table(tmp_path).to_dict("records")
    expected = {"Seeds": "2", "plain": "6.00", "default": "1.00 (1)", "quick": "-"}
    expected |= {"Default / baseline": "0.25", "Default / control": "0.50", "Coverage": "88.0%"}
    expected |= {"Width / constant": "0.75", "Time, default / plain": "1.50"}
    assert cells.items() >= expected.items()
    assert (faces["Time, default / plain"], faces["Hardware"]) == ("-", "A (plain); B (default)")
    assert (mean["Default / baseline"], mean["Default / control"]) == ("0.50", "0.50 (1 of 2)")


def test_a_tables_baseline_is_the_better_trees(tmp_path):
    for arm, mae in {"forest": 5, "boosting": 4, "median": 9, "default": 3}.items():
        add_record(tmp_path, "wine", "table", arm, 0, mae)
    assert list(table.accuracy_table(tmp_path)["Default / baseline"]) == ["0.75"]


def test_with_no_record_the_table_says_so(tmp_path, capsys):
    table.main([f"--results={tmp_path}"])
    assert "not run" in capsys.readouterr().out


@pytest.fixture
def sets(tmp_path):
    (tmp_path / "sets/tabular").mkdir(parents=True)
    feature_frame(150)[["a", "b", "y"]].to_csv(tmp_path / "sets/tabular/made.csv", index=False)
    return tmp_path / "sets"


def test_a_run_scores_the_test_rows_and_keeps_what_is_recorded(sets, tmp_path):
    arguments = [f"--data={sets}", "--sets=made:40", "--seeds=0", f"--results={tmp_path / 'out'}"]
    run.main([*arguments, "--arms", "median", "forest"])
    rows, truth = (
        find_problems(sets, ["made:40"])[0].table(0),
        pd.read_csv(sets / "tabular/made.csv"),
    )
    labels = rows["y"][rows["split"] == "train"].dropna()
    errors = truth["y"][rows["split"].to_numpy() == "test"] - np.median(labels)
    assert (len(labels), len(errors)) == (40, 50)
    path = tmp_path / "out/made-40-median-0.json"
    record = json.loads(path.read_text())
    assert record["test"]["mae"] == pytest.approx(errors.abs().mean())
    path.write_text(json.dumps(record | {"test": {"mae": 123}}))
    run.main([*arguments, "--arms", "median"])
    assert list(table.accuracy_table(tmp_path / "out")["median"]) == ["123"]
    with pytest.raises(SystemExit, match="has no set 'other'"):
        run.main([*arguments, "--sets=other"])


@pytest.mark.slow
def test_make_accuracy_fits_the_default_and_prints_the_table(sets, tmp_path):
    committed = (ROOT / "docs/tables/accuracy.md").read_text()
    flags = f"--results {tmp_path / 'out'} --runs {tmp_path / 'runs'} --arms median forest default"
    command = ["make", "accuracy", "VENV=", f"PYTHON={sys.executable}", f"DATA={sets}"]
    command += ["SETS=made:40", "SEEDS=0", f"FLAGS={flags}"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert (tmp_path / "out/accuracy.md").read_text() in printed
    (row,) = table.accuracy_table(tmp_path / "out").to_dict("records")
    assert float(row["default"]) < float(row["median"]) / 2 and row["Coverage"].endswith("%")
    assert (ROOT / "docs/tables/accuracy.md").read_text() == committed
