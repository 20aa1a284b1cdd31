"""Recipes: one file for each task and scale, and what each method changes in it."""

from pathlib import Path
from typing import Any

import yaml

from ucvme.config import Config, checked_settings
from ucvme.datasets.source import Kind
from ucvme.errors import UserError
from ucvme.recipes.presets import ENSEMBLE
from ucvme.recipes.resolve import Facts, inapplicable, resolve

FOLDER = Path(__file__).parent


def recipe(task: str, scale: str, method: str, variant: str = "") -> dict[str, Any]:
    """`variant` changes the recipe, as in "unlabeled_weight=5,dropout=0"."""
    name = f"{task}-{scale}"
    if not (path := FOLDER / f"{name}.yaml").exists():
        scales = sorted(other.stem.split("-")[1] for other in FOLDER.glob(f"{task}-*.yaml"))
        raise UserError(f"There is no scale {scale!r}. Choose from {', '.join(scales)}.")
    per_method = yaml.safe_load((FOLDER / "methods.yaml").read_text()).get(name, {})
    changes = yaml.safe_load("{" + variant.replace("=", ": ") + "}")
    settings = yaml.safe_load(path.read_text()) | per_method.get(method, {}) | {"method": method}
    # One recipe serves every method.
    unused = {} if method == ENSEMBLE else inapplicable(settings, _kind(task))
    return checked_settings({n: v for n, v in settings.items() if n not in unused} | changes)


def _kind(task: str) -> Kind:
    return "image" if task == "age" else "video"


def resolved(task: str, settings: dict[str, Any], labels: int = 1000) -> Config:
    """The settings, with what they leave open filled in."""
    return resolve(settings, Facts(_kind(task), labels, has_validation=True)).config
