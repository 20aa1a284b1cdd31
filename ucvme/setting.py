"""A setting is a dataclass field, which gives its flag, its YAML key, its range and its help."""

import math
from dataclasses import MISSING, field
from typing import Any, Literal

AUGMENTATIONS = ("flip", "shift", "zoom", "rotate", "color", "erase", "noise")
Precision = Literal["auto", "float32", "bf16"]
Clips = int | Literal["all"]


def setting(help: str, default: Any = MISSING, low: float = -math.inf, high: float = 1e9) -> Any:
    """A field with its help and range. Without a default, a preset chooses one."""
    return field(default=default, metadata={"help": help, "low": low, "high": high})
