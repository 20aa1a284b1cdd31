"""Generated tables of each kind. The target is `y`, and the first 200 rows have it."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from experiments.datasets.phantom import write_video


def _write_table(folder: Path, frame: pd.DataFrame) -> Path:
    frame.assign(y=frame["y"][:200]).to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


def features(count: int) -> pd.DataFrame:
    x = np.random.default_rng(0).normal(size=(count, 10)).round(4)
    return pd.DataFrame(x).assign(y=np.sin(x[:, 0]) + x[:, 1] * x[:, 2])


def write_features(folder: Path, count: int) -> Path:
    return _write_table(folder, features(count))


def write_images(folder: Path, count: int, side: int = 64) -> Path:
    rng, names = np.random.default_rng(0), [f"{number}.jpg" for number in range(count)]
    levels = rng.uniform(50, 200, count)
    for name, level in zip(names, levels, strict=True):
        picture = cv2.resize(rng.normal(level, 15, (8, 8, 3)).astype(np.uint8), (side, side))
        cv2.imwrite(str(folder / name), picture)
    return _write_table(folder, pd.DataFrame({"path": names, "y": levels}))


def write_videos(folder: Path, count: int, side: int = 112, frames: int = 100) -> Path:
    rng, names = np.random.default_rng(0), [f"{number}.avi" for number in range(count)]
    levels = rng.integers(50, 200, count)
    for name, level in zip(names, levels, strict=True):
        write_video(
            folder / name, rng.integers(level, size=(frames, side, side), dtype=np.uint8), 50
        )
    return _write_table(folder, pd.DataFrame({"path": names, "y": levels}))
