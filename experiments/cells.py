"""One cell of a grid: its recipe, its run and its result record."""

import hashlib
import json
import os
import subprocess
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from experiments.tasks import PHANTOM, TASKS, phantom_folder
from ucvme.config import MACHINE_SETTINGS, checked_settings
from ucvme.errors import UserError
from ucvme.files import write_json
from ucvme.fitting import fit
from ucvme.methods import method_class
from ucvme.training.machine import choose_device, describe

HERE = Path(__file__).parent


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout.strip()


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

    @property
    def settings(self) -> dict[str, Any]:
        method_class(self.method)
        name = f"{self.task}-{self.scale}"
        if not (path := HERE / "recipes" / f"{name}.yaml").exists():
            scales = (p.stem.split("-")[1] for p in path.parent.glob(f"{self.task}-*.yaml"))
            raise UserError(f"There is no scale {self.scale!r}. Choose {' or '.join(scales)}.")
        per_method = yaml.safe_load((path.parent / "methods.yaml").read_text()).get(name, {})
        variant = yaml.safe_load("{" + self.variant.replace("=", ": ") + "}")
        settings = yaml.safe_load(path.read_text()) | per_method.get(self.method, {}) | variant
        return checked_settings(settings | {"method": self.method, "seed": self.seed})

    @property
    def recipe(self) -> str:
        """A digest of all that decides the weights. A changed recipe gets a new run folder."""
        settings = {k: v for k, v in self.settings.items() if k not in MACHINE_SETTINGS}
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

    def table(self) -> Any:
        folder = phantom_folder() if self.data == PHANTOM else Path(self.data)
        return TASKS[self.task].table(folder, self.labels)

    def run(self) -> dict[str, Any]:
        task, (table, root), commit = TASKS[self.task], self.table(), _commit()
        settings = self.settings | {"target": task.target, "device": self.device}
        model = fit(table, root=root, out=self.folder, **settings)
        started = time.perf_counter()
        tested = task.test_scores(model, table, root) if self.score_test else {}
        record = {
            **{key: getattr(self, key) for key in ("task", "scale", "method", "labels", "seed")},
            "variant": self.variant,
            "synthetic": self.data == PHANTOM,
            "val": model.record.result["val"],
            **tested,
            "seconds": model.record.result["training_seconds"],
            "test_seconds": round(time.perf_counter() - started, 1),
            "hardware": describe(choose_device(self.device)),
            "torch": torch.__version__,
            "commit": commit,
            "recipe": self.recipe,
            "config": asdict(model.record.config),
        }
        if os.environ.get("RANK", "0") == "0":
            self.results.mkdir(parents=True, exist_ok=True)
            write_json(self.results / f"{self.name}.json", record)
        return record
