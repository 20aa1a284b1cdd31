"""Regression with few labels on images, video and tables, with calibrated intervals."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that `ucvme --help` needs no torch and `ucvme.losses` nothing else.
_HOMES = {
    "fit": "ucvme.fitting",
    "compare": "ucvme.comparing",
    "register": "ucvme.methods",
    "load": "ucvme.inference.model",
    "UCVMERegressor": "ucvme.estimator",
    "LabeledKFold": "ucvme.estimator",
    "UserError": "ucvme.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ucvme' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
