"""Everything else that a user waits for, on generated data."""

import subprocess
import sys
import tempfile
import time
import timeit
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import torch

from experiments.benchmarks.ratios import Rows
from experiments.benchmarks.workload import Workload
from ucvme import defaults, losses
from ucvme.config import Columns
from ucvme.datasets.batches import Batches
from ucvme.datasets.phantom import write_phantoms
from ucvme.datasets.samples import open_source, read_samples
from ucvme.datasets.tables import read_table
from ucvme.datasets.video import VideoSource
from ucvme.estimator import UCVMERegressor
from ucvme.fitting import fit
from ucvme.inference.model import load
from ucvme.job import Job
from ucvme.methods import METHODS
from ucvme.training.machine import choose_device, reusing_memory


def _seconds(action: Callable[[], object], repeat: int = 1) -> float:
    return float(np.median(timeit.repeat(action, number=1, repeat=repeat)))


def _write_images(folder: Path, count: int, side: int) -> Path:
    rng = np.random.default_rng(0)
    levels = rng.uniform(50, 200, count)
    for number, level in enumerate(levels):
        picture = cv2.resize(rng.normal(level, 15, (8, 8, 3)).astype(np.uint8), (side, side))
        cv2.imwrite(str(folder / f"{number}.jpg"), picture)
    return _write_table(
        folder, pd.DataFrame({"path": [f"{n}.jpg" for n in range(count)], "y": levels})
    )


def _write_features(folder: Path, count: int) -> Path:
    x = np.random.default_rng(0).normal(size=(count, 10)).round(4)
    return _write_table(folder, pd.DataFrame(x).assign(y=np.sin(x[:, 0]) + x[:, 1] * x[:, 2]))


def _write_table(folder: Path, frame: pd.DataFrame) -> Path:
    frame.assign(y=frame["y"][:200]).to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


def _write_videos(folder: Path, count: int) -> Path:
    write_phantoms(folder, count, 0, 0)
    listed = pd.read_csv(folder / "FileList.csv")
    return _write_table(folder, pd.DataFrame({"path": listed["FileName"], "y": listed["EF"]}))


def loading(args: Namespace) -> Rows:
    """Reading and augmenting a step's batches, with every default augmentation on."""
    device = choose_device(args.device)
    cases: list[tuple[Callable[[Path, int], Path], dict[str, Any]]] = [
        (partial(_write_images, side=200), {"encoder": "resnet18"}),
        (partial(_write_images, side=200), {}),
        (_write_videos, {}),
    ]
    for write, settings in cases:
        with tempfile.TemporaryDirectory() as folder, reusing_memory():
            samples = read_samples(read_table(write(Path(folder), 64)), Columns(target=["y"]))
            config = replace(defaults.resolve(settings, samples.kind, 64, device), pretrained=False)
            source = open_source(samples.kind, samples.table, samples.paths, [], config)
            job = Job(samples, source, config, device, None)
            split = replace(job.split, unlabeled=job.split.labeled)
            batches = Batches(samples, source, split, job.scaling, config, device)
            work = Workload(config, device, samples.kind == "video")
            read = _seconds(partial(batches.at, 0, work.method.unlabeled_views), 7)
            step = _seconds(work.step, 3)
        name = f"{samples.kind}, {config.encoder}, {config.size} px"
        yield {
            "Work": name,
            "Loading, ms": 1000 * read,
            "Step, ms": 1000 * step,
            "Share, %": 100 * read / step,
        }


def video_cache(args: Namespace) -> Rows:
    """Clips of 32 frames at 112 px, on one core, with the files in the page cache."""

    def decode(path: Path) -> None:
        capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        while capture.read()[0]:
            pass

    with tempfile.TemporaryDirectory() as folder:
        write_phantoms(Path(folder), 40, 0, 0)
        paths, rows = sorted(Path(folder).glob("Videos/*")), np.arange(40)
        source = VideoSource(paths, 112, 32, 2)
        source.use(source.learn_spec(rows))
        cached = _seconds(lambda: source.read(rows, np.random.default_rng(0)), 5)
        plain = _seconds(lambda: [decode(path) for path in paths], 3)
    yield {"Cache, clips/s": len(rows) / cached, "OpenCV, clips/s": len(rows) / plain}


def _command(*arguments: object, status: int = 0) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "ucvme", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != status:
        raise RuntimeError(result.stderr)
    return time.perf_counter() - started


def start_up(args: Namespace) -> Rows:
    yield {
        "--help, s": _command("--help"),
        "Mistyped flag, s": _command("fit", "--stpes", status=2),
    }


def commands(args: Namespace) -> Rows:
    """Each has 200 labels at most. Files get 20 steps of a tiny encoder, to show the overheads."""
    tiny: dict[str, Any] = {"encoder": "small_cnn", "steps": 20}
    cases: list[tuple[str, Callable[[Path, int], Path], tuple[int, ...], dict[str, Any]]] = [
        ("table rows", _write_features, (10_000, 1_000_000), {}),
        ("images", partial(_write_images, side=64), (200, 20_000), tiny),
        ("videos", _write_videos, (20, 200), tiny),
    ]
    for name, write, counts, settings in cases:
        for count in counts:
            with tempfile.TemporaryDirectory() as scratch:
                table, run = write(Path(scratch), count), Path(scratch) / "run"
                flags = [f"--{key}={value}" for key, value in settings.items()]
                row = {
                    "Input": f"{count:,} {name}",
                    "fit": _command("fit", table, "--target=y", "--out", run, *flags),
                    "predict": _command("predict", run, table, "--out", run / "p.csv"),
                    "evaluate": _command("evaluate", run, table),
                    "Python fit": _seconds(partial(fit, table, target="y", **settings)),
                    "Python predict": _seconds(partial(load(run).predict, table)),
                }
            yield row


def estimator(args: Namespace) -> Rows:
    x = np.random.default_rng(0).normal(size=(10_000, 10))
    for labels in (200, 2000, 10_000):
        y = np.where(np.arange(len(x)) < labels, np.sin(x[:, 0]) + x[:, 1] * x[:, 2], np.nan)
        model = UCVMERegressor(random_state=0, device=args.device)
        row = {
            "Labels among 10,000 rows": f"{labels:,}",
            "fit, s": _seconds(partial(model.fit, x, y)),
        }
        yield row | {"predict, s": _seconds(partial(model.predict, x))}


def methods(args: Namespace) -> Rows:
    """A step and a prediction with ResNet-18 at 64 px, on 32 + 32 images."""
    device = choose_device(args.device)
    for name in METHODS:
        settings = {"method": name, "encoder": "resnet18", "strong_augment": {}}
        work = Workload(defaults.resolve(settings, "image", 1000, device), device, video=False)
        with reusing_memory():
            step, predict = _seconds(work.step, 3), _seconds(work.predict, 3)
        yield {"Method": name, "Step, ms": 1000 * step, "Prediction, ms": 1000 * predict}


def loss_functions(args: Namespace) -> Rows:
    """Forward and backward."""
    calls: dict[str, Callable[..., torch.Tensor]] = {
        "NoisyTargetGaussianNLL": lambda m, s, y: losses.NoisyTargetGaussianNLL()(
            (m[0], s[0]), y, y.abs()
        ),
        "ConsistencyRegLoss": lambda m, s, y: losses.ConsistencyRegLoss()(m[0], y),
        "PseudoLabelNLL": lambda m, s, y: losses.PseudoLabelNLL()(
            (m[0], s[0]), y, pseudo_target=y, label_mask=y > 0
        ),
        "PseudoLabelConsistencyLoss": lambda m, s, y: losses.PseudoLabelConsistencyLoss()(
            m[0], y, pseudo_target=y, teacher_pred=y, label_mask=y > 0
        ),
        "UCVMELoss": lambda m, s, y: losses.UCVMELoss()((m, s), y, (m, s), (y, y)),
    }

    def once(call: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> None:
        call(*tensors).backward()

    for name, call in calls.items():
        row: dict[str, Any] = {"Loss": name}
        for count in (64, 1_000_000):
            outputs = (torch.randn(2, count, 1, requires_grad=True) for _ in range(2))
            action = partial(once, call, *outputs, torch.randn(count, 1))
            row[f"{count:,} rows, ms"] = 1000 * _seconds(action, 9)
        yield row
