"""One cell of a grid: its recipe, its run and its result record."""

import hashlib
import json
import os
import platform
import subprocess
import time
import traceback
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from experiments.pseudo_labels import PseudoLabelWatch
from experiments.recipes import recipe, resolved
from experiments.tasks import PHANTOM, TASKS, phantom_folder
from ucvme.config import MACHINE_SETTINGS, Config
from ucvme.devices import choose_device, describe, precision_used
from ucvme.errors import UserError
from ucvme.files import write_json
from ucvme.fitting import fit
from ucvme.setting import Precision

HERE = Path(__file__).parent
LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pandas", "sklearn", "cv2")
Outcome = dict[str, Any] | str  # a record, or why there is none


def source_commit() -> str:
    """UCVME_COMMIT names it in a copy of the source that has no history."""
    command = ["git", "describe", "--always", "--dirty"]
    return (
        os.environ.get("UCVME_COMMIT")
        or subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout.strip()
    )


def environment(name: str, precision: Precision) -> dict[str, Any]:
    device = choose_device(name)
    versions = {library: import_module(library).__version__ for library in LIBRARIES}
    return {
        "device": device.type,
        "hardware": describe(device),
        "precision": precision_used(device, precision),
        "versions": {"python": platform.python_version()} | versions,
    }


@dataclass(frozen=True)
class Cell:
    task: str
    scale: str
    method: str
    variant: str  # changes to the recipe, as in "unlabeled_weight=5,dropout=0"
    labels: int
    seed: int
    data: str
    device: str
    runs: Path
    results: Path
    score_test: bool

    @property
    def name(self) -> str:
        task = PHANTOM if self.data == PHANTOM else self.task
        parts = (task, self.scale, self.method, self.variant, self.labels, self.seed)
        return "-".join(str(part) for part in parts if part != "").replace("/", "_")

    @cached_property
    def settings(self) -> dict[str, Any]:
        return recipe(self.task, self.scale, self.method, self.variant) | {"seed": self.seed}

    @property
    def config(self) -> Config:
        return resolved(self.task, self.settings, self.labels)

    @property
    def recipe(self) -> str:
        """A digest of all that decides the weights. A changed recipe gets a new run folder."""
        # What is off is left out, so that a new option does not outdate every record.
        settings = {k: v for k, v in asdict(self.config).items() if v and k not in MACHINE_SETTINGS}
        facts = json.dumps([settings, self.labels, self.data == PHANTOM], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:12]

    @property
    def folder(self) -> Path:
        return self.runs / f"{self.task}-{self.method}-{self.labels}-{self.seed}-{self.recipe}"

    def record(self) -> dict[str, Any] | None:
        """The result on file, unless the recipe has changed since."""
        path = self.results / f"{self.name}.json"
        record = json.loads(path.read_text()) if path.exists() else {}
        is_current = record.get("recipe") == self.recipe
        return record if is_current and ("test" in record or not self.score_test) else None

    def table(self, labels: int | None = None) -> Any:
        folder = phantom_folder() if self.data == PHANTOM else Path(self.data)
        return TASKS[self.task].table(folder, labels or self.labels)

    @property
    def feeds_figure_5(self) -> bool:
        is_headline = (self.task, self.labels, self.seed) == ("age", TASKS["age"].labels[0], 0)
        return is_headline and self.method in ("baseline", "baseline+consistency")

    def run(self) -> dict[str, Any]:
        task, (table, root), commit = TASKS[self.task], self.table(), source_commit()
        settings: dict[str, Any] = self.settings | {"target": task.target, "device": self.device}
        watch = None
        if self.feeds_figure_5:
            watch = PseudoLabelWatch(table[task.target], self.config, self.folder)
        model = fit(table, root=root, out=self.folder, watch=watch, **settings)
        seconds, started = model.record.result["training_seconds"], time.perf_counter()
        tested = task.test_scores(model, table, root) if self.score_test else {}
        if watch:  # the only reading of the unlabelled rows' truth, once training is over
            truth = self.table(int((table["split"] == "train").sum()))[0][task.target]
            tested["pseudo_labels"] = watch.binned(truth.to_numpy())
            seconds = round(seconds - watch.seconds, 1)
        record = {
            **{key: getattr(self, key) for key in ("task", "scale", "method", "labels", "seed")},
            "variant": self.variant,
            "synthetic": self.data == PHANTOM,
            "val": model.record.result["val"],
            **tested,
            "seconds": seconds,
            "test_seconds": round(time.perf_counter() - started, 1),
            **environment(self.device, model.record.config.precision),
            "commit": commit,
            "recipe": self.recipe,
            "config": asdict(model.record.config),
        }
        if os.environ.get("RANK", "0") == "0":
            self.results.mkdir(parents=True, exist_ok=True)
            write_json(self.results / f"{self.name}.json", record)
        return record


def attempt(cell: Cell) -> Outcome:
    """One bad cell must not cost the rest of a long grid."""
    try:
        return cell.run()
    except Exception as error:
        return str(error) if isinstance(error, UserError) else traceback.format_exc()
