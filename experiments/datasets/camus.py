"""CAMUS as two-frame clips: an open source of ejection fractions, beside EchoNet-Dynamic."""

from pathlib import Path

import pandas as pd

from ucvme.errors import UserError, listing

LIST, COLUMNS = "table.csv", ["file", "y", "split", "order", "patient"]
VALIDATION_SHARE = 1 / 8


def camus_table(data: Path, labels: int) -> tuple[pd.DataFrame, Path]:
    """By `order`, the first training clips keep their labels and the last patients validate."""
    listed = pd.read_csv(data / LIST)
    if absent := [name for name in COLUMNS if name not in listed]:
        raise UserError(f"{data / LIST} lacks {listing(absent)}. data/README.md gives its layout.")
    pool = listed[listed["split"] == "train"].sort_values("order")
    patients = pool["patient"].unique()
    validates = pool["patient"].isin(patients[int(len(patients) * (1 - VALIDATION_SHARE)) :])
    training = pool.index[~validates]
    if not 0 < labels <= len(training):
        raise UserError(f"{data} has {len(training)} training clips, so not {labels} labels.")
    listed.loc[pool.index[validates], "split"] = "val"
    listed["EF"] = listed["y"].mask(listed.index.isin(training[labels:]))
    return listed.rename(columns={"file": "video"})[["video", "EF", "split", "patient"]], data
