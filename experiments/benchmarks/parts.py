"""The parts of a run, other than UCVME's step: loading, the other methods and the losses."""

import tempfile
import timeit
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from experiments.benchmarks.generated import write_images, write_videos
from experiments.benchmarks.ratios import Rows
from experiments.benchmarks.workload import Workload
from experiments.datasets.phantom import write_phantoms
from ucvme import losses
from ucvme.config import Columns
from ucvme.datasets.batches import Batches
from ucvme.datasets.samples import read_samples
from ucvme.datasets.tables import read_table
from ucvme.datasets.video import VideoSource
from ucvme.devices import choose_device, reusing_memory
from ucvme.methods import all_methods
from ucvme.recipes.preparation import Preparation
from ucvme.recipes.resolve import Facts, inapplicable, resolve


def median_seconds(action: Callable[[], object], repeat: int = 1) -> float:
    return float(np.median(timeit.repeat(action, number=1, repeat=repeat)))


def _load(batches: Batches, views: tuple[str, ...]) -> None:
    batches.assemble(batches.draw(0, views))


def loading(args: Namespace) -> Rows:
    """Reading and augmenting a step's batches, with every augmentation and both views."""
    device = choose_device(args.device)
    cases: list[tuple[Callable[[Path, int], Path], dict[str, Any]]] = [
        (partial(write_images, side=200), {"encoder": "resnet18", "pseudo_labels": "fast"}),
        (partial(write_images, side=200), {"encoder": "vit_small_patch14_dinov2.lvd142m"}),
        (write_videos, {}),
    ]
    for write, settings in cases:
        with tempfile.TemporaryDirectory() as folder, reusing_memory(), ExitStack() as stack:
            samples = read_samples(read_table(write(Path(folder), 64)), Columns(target=["y"]))
            config = resolve({"method": "ucvme"} | settings, Facts(samples.kind, 64)).config
            preparation = Preparation(samples, device, None, stack)
            examples, _ = preparation.examples(preparation.open(config), config)
            batches = Batches(replace(examples, unlabeled=examples.labeled), config, device)
            work = Workload(config, device, samples.kind == "video")
            read = median_seconds(partial(_load, batches, work.method.unlabeled_views), 7)
            step = median_seconds(work.step, 3)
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
        cached = median_seconds(lambda: source.read(rows, np.random.default_rng(0)), 5)
        plain = median_seconds(lambda: list(map(decode, paths)), 3)
    yield {"Cache, clips/s": len(rows) / cached, "OpenCV, clips/s": len(rows) / plain}


def methods(args: Namespace) -> Rows:
    """A step and a prediction with ResNet-18 at 64 px, on 32 + 32 images."""
    device = choose_device(args.device)
    for name in all_methods():
        settings: dict[str, Any] = {"method": name, "encoder": "resnet18", "strong_augment": {}}
        settings |= {"pseudo_labels": "fast"}
        settings = {n: v for n, v in settings.items() if n not in inapplicable(settings, "image")}
        work = Workload(resolve(settings, Facts("image", 1000)).config, device, video=False)
        with reusing_memory():
            step, predict = median_seconds(work.step, 3), median_seconds(work.predict, 3)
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
            row[f"{count:,} rows, ms"] = 1000 * median_seconds(action, 9)
        yield row
