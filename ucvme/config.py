"""Every setting, defined once: these dataclasses give the flags, the YAML keys and the help."""

import math
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral
from typing import Any, Literal

from jsonargparse import SUPPRESS, ArgumentError, ArgumentParser

from ucvme.errors import UserError, require

AUGMENTATIONS = ("flip", "shift", "zoom", "rotate", "color", "erase", "noise")
Precision = Literal["auto", "float32", "bf16"]
Clips = int | Literal["all"]


def setting(help: str, default: Any = MISSING, low: float = -math.inf, high: float = 1e9) -> Any:
    """A field with its help and range. Without a default, `ucvme.defaults` chooses one."""
    return field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The roles of a table's columns."""

    target: list[str] = setting("Column(s) to predict. An empty cell marks an unlabelled row.")
    input: str | None = setting("Column of image or video paths.", None)
    group: str | None = setting("Column whose values (patients) stay within one split.", None)
    variance: list[str] | None = setting("Column(s) of known label variance, by target.", None)
    propensity: str | None = setting("Column with the chance that a row was labelled.", None)
    ignore: list[str] | None = setting("Columns that are not to be used.", None)
    features: list[str] | None = setting("The only columns of features, also beside files.", None)
    categorical: list[str] | None = setting("Features whose values are categories.", None)
    split_column: str | None = setting("Column of train, val and test, if several are.", None)
    # Filled in by `fit`: each column's role, and how a target's cells are written.
    meanings: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        """A list may be given as one name, and a data frame's column by its number."""
        for entry in fields(self):
            if entry.name == "meanings" or (given := getattr(self, entry.name)) is None:
                continue
            many = entry.type in (list[str], list[str] | None)
            is_list = many and isinstance(given, Collection) and not isinstance(given, str | dict)
            for name in (names := list(given) if is_list else [given]):
                require(entry.name, name, (str, Integral), "a column's name")
            names = [str(name) for name in names]
            if entry.name == "target":
                names = list(dict.fromkeys(names))
            object.__setattr__(self, entry.name, names if many else names[0])
        if not self.target:
            raise UserError("Name the column to predict, with --target.")

    @property
    def roles(self) -> dict[str, str | list[str]]:
        """The fields that name a column or several."""
        return {key: role for key, role in vars(self).items() if role and key != "meanings"}

    @property
    def named(self) -> list[str]:
        roles = self.roles.values()
        return [name for role in roles for name in (role if isinstance(role, list) else [role])]


@dataclass(frozen=True, kw_only=True)
class Config:
    """A recipe. Settings without a default here are chosen from the data."""

    method: str = setting("ucvme, supervised, or another from docs/methods.md.", "ucvme")
    seed: int = setting("Seeds the splits, the weights and every batch.", 0, 0, 2**32)

    encoder: str = setting("A timm model, small_cnn, r2plus1d_18, or mlp for tables.")
    pretrained: bool = setting("Start from the encoder's published weights.", True)
    weights: str | None = setting("Local file of encoder weights, in place of a download.", None)
    size: int = setting("Side in pixels to which images and frames are resized.", low=8, high=2048)
    depth: int | None = setting("Leading stages of an image encoder to keep. Unset: all.", None, 1)
    frozen_stages: int = setting("Leading encoder stages that stay fixed and shared.", low=0)
    adapter_rank: int = setting("Train adapters of this rank, not a transformer itself.", 0, 0, 256)
    token_drop: float = setting(
        "Share of a transformer's patches that training skips.", 0.0, 0, 0.9
    )
    small_heads: bool = setting("Start the heads at a tenth of torch's usual weights.", False)
    dropout: float = setting("Dropout rate.", low=0, high=0.95)
    dropout_stages: int = setting("Last encoder stages that dropout precedes.", low=0)

    frames: int = setting("Frames in a video clip.", 16, 1, 1024)
    frame_step: int = setting("A clip takes every n-th frame; 0 repeats one.", low=0, high=10_000)
    clips: Clips = setting("Clips averaged to score a video: a count, or all.", 3, 1)
    echonet_clips: bool = setting(
        "As EchoNet's code: ignore frame rates, and start validation clips at random.", False
    )

    steps: int = setting("Optimiser steps.", low=1)
    epochs: int | None = setting("Sets the steps, unless they are given.", None, 1)
    epoch_passes: int = setting("Times that an epoch shows each labelled row.", 1, 1, 1000)
    batch: int = setting("Labelled rows in a step.", low=2)
    unlabeled_batch: int = setting("Unlabelled rows in a step.", low=2)
    optimizer: Literal["adamw", "adam", "sgd"] = setting("SGD has momentum 0.9.", "adamw")
    lr: float = setting("Learning rate of the encoder's last stage.", low=0)
    head_lr: float = setting("Learning rate of the heads.", low=0)
    layer_decay: float = setting("Each earlier stage's rate is this share of the next.", low=0)
    weight_decay: float = setting("Weight decay.", low=0)
    lr_drops: list[float] | None = setting(
        "Shares of training at which the rate falls tenfold. Unset: warm-up, then cosine.", None
    )
    clip_norm: float = setting("Largest gradient norm; 0 for no limit.", 1.0, 0)

    augment: dict[str, float] = setting(f"Strengths of {', '.join(AUGMENTATIONS)} in every view.")
    strong_augment: dict[str, float] = setting("Further augmentation of a student's view.")
    target_center: float | None = setting("Networks fit (y - center) / scale.", None)
    target_scale: float | None = setting("Unset: the labels' own deviation.", None, 1e-30)

    unlabeled_weight: float = setting("Weight of the unlabelled terms; 0 turns them off.", low=0)
    ramp: float = setting(
        "Share of training over which that weight rises; with bulk, before it starts.",
        low=0,
        high=1,
    )
    draws: int = setting("Dropout draws per network, the paper's T.", 5, 1, 1000)
    pseudo_labels: Literal["sampled", "fast", "bulk"] = setting(
        "The mean of the draws; one pass with dropout off; or, for images, made once, with a "
        "linear probe's help."
    )
    consistency: bool = setting("Use the uncertainty-consistency terms.", True)
    shared_variance: bool = setting("As the authors' code; false is the paper's Eq. 3.", True)
    likelihood: Literal["gaussian", "laplace", "absolute", "damped"] = setting(
        "UCVME's regression loss."
    )
    momentum: float = setting("Momentum of an EMA teacher or a temporal ensemble.", 0.99, 0, 0.9999)
    confidence_threshold: float = setting("Gate of pseudo_label and rankup.", 0.35, 0, 1)
    align: bool = setting("rankup: add distribution alignment.", False)
    linear_pair_head: bool = setting("tnnr: a linear head, as in the UCVME paper.", False)

    validations: int = setting("Times that the checkpoint is scored.", low=1)
    select_by: Literal["mae", "rmse"] = setting("What the best checkpoint has least of.", "mae")
    selection_rows: int = setting("Most validation rows that pick the checkpoint.", low=1)
    calibration_share: float = setting("Share of validation rows kept to calibrate.", 0.5, 0, 1)
    folds: int = setting("Cross-conformal folds, where no row is marked val; 0: none.", low=0)
    inference: Literal["sampled", "fast"] = setting("Predict by draws or by one pass.", "fast")
    flip_average: bool = setting("Also predict the mirror image, if flips trained.", False)
    predict_precision: Precision = setting("bf16 is faster, and exact to 2-3 digits.", "float32")

    device: str = setting("auto, cpu, cuda or cuda:N.", "auto")
    precision: Precision = setting("auto is bf16 where the hardware has it.", "auto")
    checkpoint_activations: bool = setting("Recompute activations to save memory.", False)
    compile: bool = setting("Train through torch.compile: faster steps after a slow start.", False)
    cuda_graph: bool = setting("On CUDA, replay each step as a graph.", True)
    save_seconds: float = setting("Longest time between saves.", 120.0, 0)
    tensorboard: bool = setting("Also write TensorBoard logs into the run folder.", False)

    def __post_init__(self) -> None:
        check_ranges(vars(self))

    @property
    def first_round(self) -> int:
        """The steps before pseudo-labels are made in bulk; 0 if each step makes its own."""
        return max(round(self.ramp * self.steps), 1) if self.pseudo_labels == "bulk" else 0


# These may differ between a run's start and its resumption.
MACHINE_SETTINGS = (
    "device",
    "checkpoint_activations",
    "compile",
    "cuda_graph",
    "save_seconds",
    "tensorboard",
)


def check_ranges(settings: Mapping[str, Any]) -> None:
    for entry in fields(Config):
        value, low, high = settings.get(entry.name), entry.metadata["low"], entry.metadata["high"]
        if isinstance(value, int | float) and not low <= value <= high:
            raise UserError(f"{entry.name} must be between {low:g} and {high:g}, not {value}.")
    for name, strength in [
        *settings.get("augment", {}).items(),
        *settings.get("strong_augment", {}).items(),
    ]:
        if name not in AUGMENTATIONS or not 0 <= strength <= 1:
            raise UserError(
                f"Cannot augment with {name}: {strength}. Give a strength from 0 to 1 for any of "
                f"{', '.join(AUGMENTATIONS)}."
            )
    if settings.get("folds") == 1:
        raise UserError("folds must be 0 or at least 2.")


def add_flags(parser: ArgumentParser, definition: type) -> None:
    """One flag a field. A flag that is not given stays absent, so that the data can decide."""
    group = parser.add_argument_group((definition.__doc__ or "").rstrip("."))
    for entry in (entry for entry in fields(definition) if entry.metadata):
        shown = "" if entry.default in (MISSING, None) else f" Default: {entry.default}."
        many = entry.type in (list[str], list[str] | None)
        group.add_argument(
            "--" + entry.name.replace("_", "-"),
            help=entry.metadata["help"] + shown,
            default=SUPPRESS,
            **({"action": "extend", "nargs": "+"} if many else {"type": entry.type}),
        )


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse unknown names, wrong types and values out of range."""
    parser = ArgumentParser(exit_on_error=False)
    add_flags(parser, Config)
    # A parameter grid hands over NumPy scalars.
    plain = {k: v.item() if hasattr(v, "item") else v for k, v in settings.items()}
    try:
        checked = parser.parse_object(plain).as_dict()
    except ArgumentError as error:
        raise UserError(f"Bad setting: {' '.join(str(error).split())}") from None
    check_ranges(checked)
    return checked
