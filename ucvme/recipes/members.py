"""The members of an assembled run, and their settings. docs/defaults.md describes them."""

from ucvme.datasets.source import Kind
from ucvme.models.images import CLIP
from ucvme.recipes.presets import ENSEMBLE, RESNET, Settings, clip

# The flags that mean the same to every member. Any other describes one network.
SHARED = frozenset(
    [
        "seed",
        "effort",
        "folds",
        "bounds",
        "steps",
        "unlabeled_weight",
        "size",
        "frames",
        "frame_step",
        "clips",
        "augment",
        "strong_augment",
        "target_center",
        "target_scale",
        "precision",
        "predict_precision",
        "device",
        "compile",
        "cuda_graph",
        "checkpoint_activations",
        "save_seconds",
        "tensorboard",
    ]
)
SMALL, LARGE, MOTION = "ResNet-18", "CLIP", "R2plus1D"
ENCODERS: dict[str, Settings] = {
    SMALL: {"encoder": RESNET},
    LARGE: {"encoder": CLIP, "depth": 12},
    MOTION: {"encoder": "r2plus1d_18"},
}
STILL_FRAMES = 4  # so short a clip can afford a picture's resolution, and shows no motion in 3-D
NETWORK_LABELS = 1000  # with fewer, a table's networks earn no share


def sees_motion(kind: Kind, length: int | None) -> bool:
    return kind == "video" and (length is None or length > STILL_FRAMES)


def for_ensemble(kind: Kind, effort: str | None, length: int | None, on_gpu: bool) -> Settings:
    """What the whole run is described by: how inputs are read, and how labels are held out."""
    settings: Settings = {"method": ENSEMBLE, "folds": 5}
    if kind != "table":
        settings |= ENCODERS[SMALL] | {"folds": 10 if effort == "quick" else 3}
        if not sees_motion(kind, length):
            settings["size"] = 128
        elif on_gpu:
            settings |= {"size": 112, "frames": 32, "frame_step": 2}
    if effort == "quick":
        settings |= {"augment": {}, "strong_augment": {}}
    return settings


def first_round(name: str, kind: Kind, labels: int) -> Settings:
    """One network of a fold, on labels alone."""
    settings = ENCODERS[name] | {"method": "median", "validations": 4, "batch": 16}
    if name == LARGE:
        return settings | {"steps": clip(0.25 * labels, 125, 2500)}
    if name == MOTION:
        return settings | {"batch": 8, "steps": clip(labels, 400, 4000)}
    settings |= {"frozen_stages": 0, "depth": 3, "lr": 1e-3, "head_lr": 2e-3, "dropout": 0.0}
    if kind == "video":
        return settings | {"batch": 8, "steps": clip(0.6 * labels, 400, 4000)}
    return settings | {"size": 96, "flip_average": True, "steps": clip(labels, 600, 6000)}


def second_round(name: str, first: Settings) -> Settings:
    """It goes on from the first, on labels and pseudo-labels."""
    taught = {"pseudo_labels": "bulk", "unlabeled_weight": 2.0, "ramp": 0.0}
    if name == LARGE:
        return first | taught | {"steps": round(0.6 * first["steps"]), "unlabeled_batch": 16}
    rows = 2 * first["batch"]
    return first | taught | {"steps": round(0.6 * first["steps"]), "unlabeled_batch": rows}


PAIR: Settings = {"method": "ucvme", "likelihood": "absolute"}
