"""What a user waits for at each interface: the commands, the Python calls and the estimator."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.benchmarks import generated
from experiments.benchmarks.parts import median_seconds
from experiments.benchmarks.ratios import Rows, run_python
from ucvme.estimator import UCVMERegressor
from ucvme.fitting import fit
from ucvme.inference.model import load
from ucvme.inference.suggest import suggest
from ucvme.reporting.report import write_report

# Files get 20 steps of a tiny encoder, so that the overheads show.
TINY: dict[str, Any] = {"encoder": "small_cnn", "steps": 20}
SMALL_VIDEOS = partial(generated.write_videos, side=32, frames=16)
INPUTS: list[tuple[str, Callable[[Path, int], Path], int, dict[str, Any]]] = [
    ("table rows", generated.write_features, 100_000, {}),
    ("images", generated.write_images, 10_000, TINY),
    ("videos", SMALL_VIDEOS, 1_000, TINY | {"frames": 4}),
]


def _inputs(scales: tuple[float, ...]) -> Iterator[tuple[str, Path, Path, dict[str, Any]]]:
    """Each kind at multiples of its usual size: a title, the table, a run folder and settings."""
    for name, write, usual, settings in INPUTS:
        for count in (round(scale * usual) for scale in scales):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                yield f"{count:,} {name}", write(folder, count), folder / "run", settings


def _command(*arguments: object, status: int = 0) -> tuple[float, float]:
    """Seconds, and peak memory in GiB."""
    started, (_, peak) = time.perf_counter(), run_python("-m", "ucvme", *arguments, status=status)
    return time.perf_counter() - started, peak


def start_up(args: Namespace) -> Rows:
    mistyped = _command("fit", "--stpes", status=2)
    yield {"--help, s": _command("--help")[0], "Mistyped flag, s": mistyped[0]}


def commands(args: Namespace) -> Rows:
    for title, table, run, settings in _inputs((1, 10)):
        flags = [f"--{key}={value}" for key, value in settings.items()]
        measured = {
            "fit": _command("fit", table, "--target=y", "--out", run, *flags),
            "predict": _command("predict", run, table, "--out", run / "p.csv"),
            "evaluate": _command("evaluate", run, table),
        }
        row = {"Input": title} | {f"{name}, s": seconds for name, (seconds, _) in measured.items()}
        yield row | {"Peak, GiB": max(peak for _, peak in measured.values())}


def python_calls(args: Namespace) -> Rows:
    for title, table, run, settings in _inputs((0.3,)):
        fitting = median_seconds(partial(fit, table, target="y", out=run, **settings))
        model, frames = (
            load(run),
            (pd.read_csv(run / f"{n}.csv") for n in ("history", "validation")),
        )
        calls: dict[str, Callable[[], object]] = {
            "load": partial(load, run),
            "predict": partial(model.predict, table),
            "suggest": partial(suggest, model, table),
            "report": partial(write_report, run / "report.html", model, *frames),
            "export": partial(model.export, run / "model.onnx"),
        }
        row = {"Input": title, "fit, s": fitting}
        yield row | {f"{name}, s": median_seconds(call) for name, call in calls.items()}


def own_run(args: Namespace) -> Rows:
    """Opening `--run`, a finished run on images, and predicting files that are new to it."""
    if not args.run:
        return
    calls: dict[str, Callable[[Path], object]] = {
        "Command": lambda table: _command("predict", args.run, table, "--out", f"{table}.csv"),
        "Python": lambda table: load(args.run).predict(table),
    }
    for name, call in calls.items():
        with tempfile.TemporaryDirectory() as scratch:
            table = generated.write_images(Path(scratch), args.images, side=200)
            seconds = median_seconds(partial(call, table))
        yield {"Interface": name, "Seconds": seconds, "Images a second": args.images / seconds}


def estimator(args: Namespace) -> Rows:
    rows = generated.features(10_000)
    x = rows.drop(columns="y").to_numpy()
    for labels in (200, 2000, 10_000):
        model = UCVMERegressor(random_state=0, device=args.device)
        fitting = median_seconds(partial(model.fit, x, rows["y"].where(rows.index < labels)))
        row = {"Labels among 10,000 rows": f"{labels:,}", "fit, s": fitting}
        yield row | {"predict, s": median_seconds(partial(model.predict, x))}
