"""The values that a recipe starts from.

They depend on the kind of input, the encoder's family and the number of labels; none is
particular to a data set. docs/defaults.md describes them.
"""

from collections.abc import Mapping
from typing import Any

from ucvme.datasets.source import Kind
from ucvme.models.build import CUSTOM, FROM_SCRATCH
from ucvme.models.images import CLIP, is_plain_transformer, is_resnet, published

Settings = dict[str, Any]
MAX_CROSS_CONFORMAL_LABELS = 500
RESNET = "resnet18.tv_in1k"
ENSEMBLE = "ensemble"  # the method's name in a run that was assembled from several models

# Candidates: each is used only if the labelled rows show it harmless. Zoom is none of them,
# since it changes a size by less than any probe of a few labels can see.
AUGMENT = {"flip": 0.5, "shift": 0.06}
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
    "pseudo_labels": "fast",
    "likelihood": "laplace",
    "validations": 5,
    "folds": 0,
}


def clip(value: float, low: int, high: int) -> int:
    return int(min(max(value, low), high))


def _default_encoder(kind: Kind, on_gpu: bool, pretrained: bool) -> str:
    if kind == "image":  # random weights cannot stay fixed, so all of them train and must be fewer
        return CLIP if pretrained else "vit_small_patch14_dinov2.lvd142m"
    if kind == "video":
        return "r2plus1d_18" if on_gpu else RESNET
    return "mlp"


def _for_tables(labels: int) -> Settings:
    few = labels <= MAX_CROSS_CONFORMAL_LABELS  # each of six fits is then short
    return {
        "steps": clip(100 + labels, 100, 300) if few else clip(labels, 600, 1500),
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
    settings |= {"steps": clip(0.4 * labels, 250, 4000), "small_heads": True}
    if encoder in FROM_SCRATCH or not pretrained:
        settings |= {"lr": 3e-3, "head_lr": 3e-3, "steps": clip(labels, 600, 8000)}
        settings |= {"small_heads": False} | ({"size": 32} if encoder == "small_cnn" else {})
    elif encoder.startswith("vit_") and is_plain_transformer(encoder):
        settings |= {"size": 112, "lr": 4e-5, "head_lr": 5e-4, "layer_decay": 0.85}
        settings |= {"batch": min(settings["batch"], 16), "unlabeled_batch": 8}
        settings["steps"] = clip(0.4 * labels, 100, 4000)
    elif is_resnet(encoder):
        settings["frozen_stages"] = 1
        if kind == "video":
            # ImageNet's last stages ignore size and position, which motion consists of.
            settings |= {"depth": 2, "lr": 1e-3, "head_lr": 3e-3, "small_heads": False}
            settings["steps"] = clip(labels, 300, 4000)
    if encoder not in (*FROM_SCRATCH, CUSTOM, "r2plus1d_18") and not is_resnet(encoder):
        facts = published(encoder)
        if facts.fixed_input_size and not is_plain_transformer(encoder):
            settings["size"] = facts.input_size[-1]
    if pretrained and encoder not in (*FROM_SCRATCH, CUSTOM):
        settings["pixel_statistics"] = "encoder"
    if kind == "video":  # motion is learned slowly, and early pseudo-labels hold it back
        settings |= {"unlabeled_weight": 0.1, "strong_augment": {}}
    if encoder == CUSTOM:
        settings |= {"lr": 1e-3, "precision": "float32"}
    if encoder == "r2plus1d_18":
        settings |= {"size": 112, "frames": 32, "frame_step": 2, "lr": 1e-4}
    return settings


def _for_clip(depth: int | None) -> Settings:
    """The last block is cut and the first four are shared, which is faster and no less exact."""
    return {"size": 128, "depth": 12, "frozen_stages": max((depth or 12) * 5 // 12, 1)}


def _for_adapters(labels: int) -> Settings:
    """What suits a transformer under adapters. Its students' strong view is the dropped patches."""
    return {
        "steps": clip(0.4 * labels, 200, 4000),
        "token_drop": 0.5,
        "frozen_stages": 1,
        "lr": 4e-4,
        "head_lr": 1e-3,
        "layer_decay": 1.0,
        "dropout_stages": 0,
        "strong_augment": {},
        "likelihood": "absolute",
    }


def for_bulk(ours: Settings) -> Settings:
    """These pseudo-labels are better than their students, so they can outweigh the labels."""
    if ours.get("adapter_rank"):  # a short second round, since each of its rows is dear
        rounds = {"ramp": 0.625, "unlabeled_batch": 16, "unlabeled_weight": 2.0}
    else:
        rounds = {"ramp": 0.5, "unlabeled_batch": 48, "unlabeled_weight": 6.0}
        rounds |= {"steps": 2 * ours["steps"], "validations": 4}
    return rounds | {"pseudo_labels": "bulk", "strong_augment": {}}


def for_network(requested: Mapping[str, Any], kind: Kind, labels: int, on_gpu: bool) -> Settings:
    pretrained = requested.get("pretrained", True)
    encoder = requested.get("encoder") or _default_encoder(kind, on_gpu, pretrained)
    ours = _for_tables(labels) if kind == "table" else _for_files(kind, encoder, pretrained, labels)
    is_clip = kind == "image" and pretrained and encoder == CLIP
    if rank := requested.get("adapter_rank", 8 if is_clip else 0):
        ours |= {"adapter_rank": rank} | _for_adapters(labels)
    if is_clip:
        ours |= _for_clip(requested.get("depth"))
    return COMMON | ours | {"encoder": encoder}


def for_scoring(settings: Settings) -> Settings:
    """How often the checkpoint is scored, and on how many rows, for under 10% of a run."""
    steps = settings["steps"]
    if settings.get("adapter_rank"):  # its steps skip patches and layers, and scoring does not
        rows = clip(1.5 * steps, 300, 5000)
        return {"validations": clip(steps / 400, 1, 10), "selection_rows": rows}
    # A validation row costs about a seventh of a training pair.
    affordable = 0.3 * steps * settings["batch"] / settings["validations"]
    return {"selection_rows": settings.get("selection_rows") or clip(affordable, 64, 5000)}
