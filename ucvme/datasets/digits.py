"""The demo's data: scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998), each turned."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from ucvme.datasets.tables import write_csv

SIDE, MAX_ANGLE = 32, 60


def write_turned_digits(folder: Path, labels: int = 150, seed: int = 0) -> Path:
    """Write the pictures and their table, with `labels` training labels. Returns the table."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(seed), []
    for number, digit in enumerate(rng.permutation(load_digits().images)):
        angle = round(rng.uniform(-MAX_ANGLE, MAX_ANGLE), 1)
        upright = np.pad(cv2.resize(digit * 255 / 16, (24, 24)), (SIDE - 24) // 2)
        turn = cv2.getRotationMatrix2D(((SIDE - 1) / 2,) * 2, angle, 1)
        picture = cv2.warpAffine(upright, turn, (SIDE, SIDE)).round().astype(np.uint8)
        name = f"images/{number:04}.png"
        cv2.imencode(".png", picture)[1].tofile(folder / name)
        split = "test" if number < 400 else "val" if number < 600 else "train"
        rows.append((name, angle if number < 600 + labels else None, split))
    write_csv(pd.DataFrame(rows, columns=["image", "angle", "split"]), folder / "digits.csv")
    return folder / "digits.csv"
