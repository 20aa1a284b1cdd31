"""Small data sets with known answers, and quick settings for each kind."""

import json
import re
import struct
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

from experiments.datasets.phantom import write_video
from ucvme.datasets.images import ImageSource
from ucvme.datasets.video import VideoSource
from ucvme.methods import all_methods, method_class
from ucvme.methods.base import Batch, Task
from ucvme.models.build import Backbone
from ucvme.recipes.resolve import Facts, inapplicable, resolve

COMMAND = [sys.executable, "-m", "ucvme"]
CPU = torch.device("cpu")
FILES = {"encoder": "small_cnn", "size": 16, "batch": 8, "precision": "float32"}
FILES |= {"augment": {"shift": 0.1}, "strong_augment": {"noise": 0.1}}
QUICK = {
    "table": {"method": "ucvme", "folds": 0, "batch": 16},
    "image": FILES,
    "video": FILES | {"frames": 4, "frame_step": 2},
}


def usable(settings, kind="image"):
    """Without those that the method would refuse."""
    unused = inapplicable(settings, kind)
    return {name: value for name, value in settings.items() if name not in unused}


def flags(kind, **changes):
    method = {"method": changes.get("method", "ucvme")}
    quick = usable(QUICK[kind] | method, kind) if method["method"] in all_methods() else {}
    settings = {"target": "y", "steps": 6, "validations": 2} | quick | changes
    return [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in settings.items()
    ]


def feature_frame(rows, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, rows)).round(2)
    return pd.DataFrame({"a": a, "b": b, "y": (10 + 3 * a - b + rng.normal(0, 0.2, rows)).round(2)})


def save_image(path, pixels):
    cv2.imencode(path.suffix, pixels)[1].tofile(path)


def standardized(source, count):
    """A source's first pictures, as [count, size, size, bands], scaled by its statistics."""
    pixels = source.read(np.arange(count)).permute(0, 2, 3, 1).numpy()
    top = 255 if pixels.dtype == np.uint8 else 1
    return (pixels / top - source.spec.mean) / source.spec.deviation


def huge_png(side):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"")) + chunk(b"IEND", b"")


def write_images(folder, count):
    """The target is the picture's brightness."""
    rng = np.random.default_rng(0)
    levels = rng.uniform(40, 200, count).round(1)
    for number, level in enumerate(levels):
        save_image(folder / f"{number}.png", rng.normal(level, 8, (20, 24, 3)).astype(np.uint8))
    return {"path": [f"{number}.png" for number in range(count)], "y": levels}


def write_videos(folder, count):
    """The target is how strongly the picture flickers."""
    rng = np.random.default_rng(0)
    swings = rng.uniform(5, 80, count).round(1)
    for number, swing in enumerate(swings):
        levels = 128 + swing * np.sin(np.arange(12) + rng.uniform(0, 6))
        frames = rng.normal(levels[:, None, None], 4, (12, 16, 16)).astype(np.uint8)
        write_video(folder / f"{number}.avi", frames, 50)
    return {"path": [f"{number}.avi" for number in range(count)], "y": swings}


def same_weights(first, second):
    a, b = (load_file(run / "model.safetensors") for run in (first, second))
    return a.keys() == b.keys() and all(a[k].nan_to_num().equal(b[k].nan_to_num()) for k in a)


def record(run):
    return json.loads((run / "run.json").read_text())


def pixels_of(model, paths):
    spec, paths = model.record.inputs, [Path(path) for path in paths]
    size, frames = spec.shape[-1], (spec.shape[1], spec.frame_step)
    source = ImageSource(paths, size) if spec.kind == "image" else VideoSource(paths, size, *frames)
    source.use(spec)
    pixels = source.read(np.arange(len(paths))) / 255
    source.close()
    return pixels


def assert_exported(path, inputs, expected):
    """The ONNX file gives the columns of `predict`."""
    import onnxruntime

    names = ["prediction", "std", "lower", "upper"]
    feed = {name: np.asarray(x, np.float32) for name, x in inputs.items()}
    outputs = np.hstack(onnxruntime.InferenceSession(path).run(names, feed))
    spread = expected.prediction.std()
    np.testing.assert_allclose(outputs, expected[names], rtol=1e-5, atol=1e-3 * spread)


def build(name, shape=(3,), targets=1, **settings):
    """An untrained method."""
    torch.manual_seed(0)
    kind = {1: "table", 3: "image", 4: "video"}[len(shape)]
    settings = usable({"method": name, "dropout": 0.0} | settings, kind)
    config = resolve(settings, Facts(kind, 100)).config
    backbone = Backbone(config, shape, load_pretrained=False)
    return method_class(name)(backbone, config, Task([-2.0] * targets, [2.0] * targets, 20))


def batch(rows=6, shape=(3,), targets=1, views=("weak", "strong", "teacher")):
    inputs = {name: torch.randn(rows, *shape) for name in views}
    mask = torch.ones(rows, targets, dtype=torch.bool)
    return Batch(inputs, torch.arange(rows), torch.randn(rows, targets), mask, torch.ones(rows, 1))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
