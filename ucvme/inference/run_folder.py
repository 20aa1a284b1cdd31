"""The run folder: `run.json`, which describes a model, and `model.safetensors`, its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout
from torch import nn

from ucvme.config import Columns, Config, checked_settings
from ucvme.datasets.examples import TargetScaling
from ucvme.datasets.source import InputSpec
from ucvme.errors import UserError, first_line
from ucvme.files import remove_partial_files, write_json
from ucvme.inference.calibration import Calibration
from ucvme.inference.familiarity import Familiarity
from ucvme.weights import Weights, load_tensors, save_tensors, snapshot

FORMAT_VERSION = 2
RECORD, WEIGHTS, LOCK = "run.json", "model.safetensors", ".lock"
SEEN = "held_out.safetensors"
OWN_FILES = (RECORD, WEIGHTS, SEEN, "history.csv", "validation.csv", "report.html")


def _from_format_1(plain: dict[str, Any]) -> None:
    """Such a run holds one method, whose weights lack the predictor's prefix."""
    config = plain["config"]
    facts = {"settings": config, "task": plain.pop("task")}
    config["folds"] *= not plain["rows"]["selection"]  # marked validation rows overruled them
    plain["predictor"] = {"kind": "Network", "facts": facts, "tensors": [], "members": {}}
    plain["origins"] = {name: "user" if name in plain["requested"] else "preset" for name in config}
    plain["facts"] = {}


@dataclass(frozen=True)
class RunRecord:
    """Everything about a run but its weights. It is finished once it has a calibration."""

    requested: dict[str, Any]  # the settings that the user gave; a resumption must repeat them
    data_digest: str
    config: Config
    origins: dict[str, str]  # where each setting's value came from
    facts: dict[str, Any]  # what was seen of the data when they were chosen
    columns: Columns
    inputs: InputSpec
    scaling: TargetScaling
    rows: dict[str, int]  # how many served each purpose
    predictor: dict[str, Any] = field(default_factory=dict)  # as `Predictor.describe` gives it
    calibration: list[Calibration] = field(default_factory=list)
    result: dict[str, Any] = field(default_factory=dict)
    medians: list[float] = field(default_factory=list)  # of the training labels
    familiarity: Familiarity | None = None

    @property
    def finished(self) -> bool:
        return bool(self.calibration)

    def write(self, folder: Path) -> None:
        plain = asdict(self)
        plain["calibration"] = plain.pop("calibration")  # the long lists go last
        write_json(folder / RECORD, {"format_version": FORMAT_VERSION, **plain})

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        path = folder / RECORD
        if not path.is_file():
            raise UserError(f"{folder} is not a run: it has no {RECORD}.")
        try:
            plain = json.loads(path.read_text(encoding="utf-8"))
            if (version := plain.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{folder} has run format {version}, and this ucvme reads up to "
                    f"{FORMAT_VERSION}. Upgrade ucvme."
                )
            if version == 1:
                _from_format_1(plain)
            parts = {
                "config": Config(**checked_settings(plain["config"])),
                "columns": Columns(**plain["columns"]),
                "inputs": InputSpec(**plain["inputs"] | {"shape": tuple(plain["inputs"]["shape"])}),
                "scaling": TargetScaling(**plain["scaling"]),
                "calibration": [Calibration(**entry) for entry in plain["calibration"]],
            }
            if plain.get("familiarity"):
                parts["familiarity"] = Familiarity(**plain["familiarity"])
            return cls(**plain | parts)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Restore a copy.") from None


def read_weights(folder: Path) -> Weights:
    weights, note = load_tensors(folder / WEIGHTS, "Restore it from a copy.")
    if note:
        return weights
    return {f"method.{name}": x for name, x in weights.items() if name != "bulk_labels"}  # format 1


def write_weights(folder: Path, predictor: nn.Module) -> None:
    save_tensors(folder / WEIGHTS, snapshot(predictor), f"format {FORMAT_VERSION}")


def read_history(folder: Path) -> pd.DataFrame:
    """Empty for a run that was copied without it."""
    path = folder / "history.csv"
    return pd.read_csv(path) if path.exists() else pd.DataFrame()


def earlier_record(folder: Path) -> RunRecord | None:
    """The run that `folder` holds, or None if it is free to use."""
    if (folder / RECORD).exists():
        return RunRecord.read(folder)
    if folder.is_file() or any(not entry.name.startswith(".") for entry in folder.glob("*")):
        raise UserError(f"{folder} exists and is not a run. Choose an empty or new --out.")
    return None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other processes. The lock dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is training in {folder}. Wait, or stop it.") from None
    with lock:
        remove_partial_files(folder)
        yield
