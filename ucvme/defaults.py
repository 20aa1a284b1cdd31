"""The default recipe: each setting that the user left open, chosen from the data.

The values depend on the kind of input, the encoder's family and the number of labels; none is
particular to a data set. docs/defaults.md describes them.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ucvme.config import Config
from ucvme.datasets.source import Kind
from ucvme.methods import method_class
from ucvme.models.build import CUSTOM, FROM_SCRATCH

Settings = dict[str, Any]
MAX_CROSS_CONFORMAL_LABELS = 500

# Candidates: each is used only if the labelled rows show it harmless.
AUGMENT = {"flip": 0.5, "shift": 0.06, "zoom": 0.08}
STRONG_AUGMENT = {"rotate": 0.06, "color": 0.3, "erase": 0.25}

COMMON: Settings = {
    "size": 64,
    "frame_step": 4,
    "frozen_stages": 0,
    "dropout": 0.05,
    "dropout_stages": 1,
    "layer_decay": 1.0,
    "weight_decay": 0.05,
    "augment": AUGMENT,
    "strong_augment": STRONG_AUGMENT,
    "unlabeled_weight": 0.3,
    "ramp": 0.4,
    "likelihood": "laplace",
    "validations": 5,
    "folds": 0,
}


def _clip(value: float, low: int, high: int) -> int:
    return int(min(max(value, low), high))


def _default_encoder(kind: Kind, device: torch.device) -> str:
    if kind == "video":
        return "r2plus1d_18" if device.type == "cuda" else "resnet18.tv_in1k"
    return "vit_small_patch14_dinov2.lvd142m" if kind == "image" else "mlp"


def _for_tables(labels: int) -> Settings:
    few = labels <= MAX_CROSS_CONFORMAL_LABELS  # each of six fits is then short
    return {
        "steps": _clip(100 + labels, 100, 300) if few else _clip(labels, 600, 1500),
        "batch": 128,
        "unlabeled_batch": 64,
        "lr": 5e-3,
        "head_lr": 5e-3,
        "dropout": 0.1,
        "dropout_stages": 2,
        "augment": {},
        "strong_augment": {},
        "precision": "float32",  # features need their digits, and a small MLP gains no speed
        "validations": 10,
        "selection_rows": 5000,
        "folds": 5 if few else 0,
    }


def _for_files(kind: Kind, encoder: str, pretrained: bool, labels: int) -> Settings:
    settings: Settings = {"batch": 8 if kind == "video" else 32, "lr": 5e-4, "head_lr": 1e-3}
    settings |= {"steps": _clip(0.4 * labels, 250, 4000), "small_heads": True}
    if encoder in FROM_SCRATCH or not pretrained:
        settings |= {"lr": 3e-3, "head_lr": 3e-3, "steps": _clip(labels, 600, 8000)}
        settings |= {"small_heads": False} | ({"size": 32} if encoder == "small_cnn" else {})
    elif encoder.startswith("vit_"):
        settings |= {"size": 112, "lr": 4e-5, "head_lr": 5e-4, "layer_decay": 0.85}
        settings |= {"batch": min(settings["batch"], 16), "unlabeled_batch": 8}
        settings["steps"] = _clip(0.4 * labels, 100, 4000)
    elif re.match(r"resnet\d", encoder):
        settings["frozen_stages"] = 1
        if kind == "video":
            # ImageNet's last stages ignore size and position, which motion consists of.
            settings |= {"depth": 2, "lr": 1e-3, "head_lr": 3e-3, "small_heads": False}
            settings["steps"] = _clip(labels, 300, 4000)
    if kind == "video":  # motion is learned slowly, and early pseudo-labels hold it back
        settings |= {"unlabeled_weight": 0.1, "strong_augment": {}}
    if encoder == CUSTOM:
        settings |= {"lr": 1e-3, "precision": "float32"}
    if encoder == "r2plus1d_18":
        settings |= {"size": 112, "frames": 32, "frame_step": 2, "lr": 1e-4}
    return settings


def _for_adapters(steps: int) -> Settings:
    """What suits a transformer under adapters. Its students' strong view is the dropped patches."""
    return {
        "token_drop": 0.4,
        "frozen_stages": 1,
        "lr": 5e-4,
        "layer_decay": 1.0,
        "dropout_stages": 0,
        "strong_augment": {},
        "likelihood": "absolute",
        "validations": _clip(steps / 200, 2, 10),
        "selection_rows": _clip(steps / 2, 200, 5000),
    }


def resolve(requested: Mapping[str, Any], kind: Kind, labels: int, device: torch.device) -> Config:
    """The user's settings over the method's defaults over the data's."""
    method = method_class(requested.get("method", "ucvme"))
    encoder = requested.get("encoder") or _default_encoder(kind, device)
    pretrained = requested.get("pretrained", True)
    ours = _for_tables(labels) if kind == "table" else _for_files(kind, encoder, pretrained, labels)
    if requested.get("adapter_rank"):
        ours |= _for_adapters(requested.get("steps", ours["steps"]))
    settings: Settings = {**COMMON, "encoder": encoder, **ours, **method.defaults, **requested}
    settings |= method.preset
    if "lr" in requested and "head_lr" not in requested:
        settings["head_lr"] = ours["head_lr"] * settings["lr"] / ours["lr"]
    if settings.get("epochs") and "steps" not in requested:
        shown = labels * settings.get("epoch_passes", 1)
        settings["steps"] = settings["epochs"] * max(shown // settings["batch"], 1)
    settings.setdefault("unlabeled_batch", settings["batch"])
    # A validation row costs about a seventh of a training pair, so this is under 10% of a run.
    affordable = 0.3 * settings["steps"] * settings["batch"] / settings["validations"]
    settings.setdefault("selection_rows", _clip(affordable, 64, 5000))
    return Config(**settings)
