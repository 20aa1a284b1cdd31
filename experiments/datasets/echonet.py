"""EchoNet-Dynamic with its official splits, as a table of paths and ejection fractions."""

from pathlib import Path

import pandas as pd

from experiments.datasets.utkface import first_of_shuffle
from ucvme.datasets.samples import read_split
from ucvme.datasets.tables import read_table
from ucvme.errors import UserError


def echonet_table(data: Path, labels: int) -> tuple[pd.DataFrame, Path]:
    """The table, with `labels` training labels, and the folder that its paths are relative to."""
    if not ((data / "FileList.csv").is_file() and (data / "Videos").is_dir()):
        raise UserError(
            f"{data} has no FileList.csv and Videos/. Apply for EchoNet-Dynamic at "
            "https://echonet.github.io/dynamic (it needs a signed agreement), unpack it, and give "
            "DATA=<its folder>. DATA=phantom SCALE=cpu runs on synthetic videos, and "
            "data/README.md describes CAMUS, which is open."
        )
    listed = read_table(data / "FileList.csv")
    split, ef = read_split(listed), listed.numbers("EF").copy()
    training = (split == "train").nonzero()[0]
    ef[training[~first_of_shuffle(len(training), labels)]] = float("nan")
    return pd.DataFrame({"video": listed.text("FileName"), "EF": ef, "split": split}), data
