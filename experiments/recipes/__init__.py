"""Recipes: one file for each task and scale, and what each method changes in it."""

from pathlib import Path
from typing import Any

import torch
import yaml

from ucvme import defaults
from ucvme.config import Config, checked_settings
from ucvme.errors import UserError

FOLDER = Path(__file__).parent


def recipe(task: str, scale: str, method: str, variant: str = "") -> dict[str, Any]:
    """`variant` changes the recipe, as in "unlabeled_weight=5,dropout=0"."""
    name = f"{task}-{scale}"
    if not (path := FOLDER / f"{name}.yaml").exists():
        scales = sorted(other.stem.split("-")[1] for other in FOLDER.glob(f"{task}-*.yaml"))
        raise UserError(f"There is no scale {scale!r}. Choose from {', '.join(scales)}.")
    per_method = yaml.safe_load((FOLDER / "methods.yaml").read_text()).get(name, {})
    changes = yaml.safe_load("{" + variant.replace("=", ": ") + "}")
    settings = yaml.safe_load(path.read_text()) | per_method.get(method, {}) | changes
    return checked_settings(settings | {"method": method})


def resolved(task: str, settings: dict[str, Any], labels: int = 1000) -> Config:
    """The settings, with what they leave open filled in."""
    kind = "image" if task == "age" else "video"
    return defaults.resolve(settings, kind, labels, torch.device("cpu"))  # type: ignore[arg-type]
