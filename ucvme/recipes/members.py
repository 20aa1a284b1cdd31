"""The members of an assembled run, and their settings. docs/defaults.md describes them."""

from ucvme.datasets.source import Kind
from ucvme.models.images import CLIP
from ucvme.models.video import STILL_FRAMES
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


def first_round(name: str, kind: Kind, labels: int, length: int | None) -> Settings:
    """One network of a fold, on labels alone."""
    settings = ENCODERS[name] | {"method": "median", "validations": 4, "batch": 16}
    if name == LARGE:
        return settings | {"steps": clip(0.25 * labels, 125, 2500)}
    if name == MOTION:
        return settings | {"batch": 8, "steps": clip(labels, 400, 4000)}
    settings |= {"frozen_stages": 0, "depth": 3, "lr": 1e-3, "head_lr": 2e-3, "dropout": 0.0}
    if sees_motion(kind, length):  # every frame is a pass, so the network is cut shorter
        return settings | {"depth": 2, "batch": 8, "steps": clip(0.6 * labels, 300, 4000)}
    settings |= {"size": 96, "steps": clip(labels, 600, 6000)}
    if kind == "video":
        return settings | {"batch": 8, "frame_differences": True}
    return settings | {"flip_average": True, "strong_labels": True}


def after_merging(first: Settings) -> Settings:
    """The mean of the folds' large networks goes on gently, with every label."""
    steps = round(0.4 * first["steps"])
    return first | {"steps": steps, "batch": 8, "lr": 1.5e-4, "head_lr": 4e-4}


def second_round(first: Settings) -> Settings:
    """A fold's network goes on from its first round, on labels and pseudo-labels."""
    settings = first | {"pseudo_labels": "bulk", "ramp": 0.0, "unlabeled_batch": first["batch"]}
    settings["steps"] = round(0.6 * first["steps"])
    return settings | {"unlabeled_weight": 1.0, "teacher_share": 0.3}


def pair(second: Settings, of_motion: bool) -> Settings:
    """Two of the folds' networks go on together, with every label. Cheap steps are doubled."""
    steps = second["steps"] * (1 if of_motion else 2)
    return second | {"method": "ucvme", "likelihood": "absolute", "steps": steps}
