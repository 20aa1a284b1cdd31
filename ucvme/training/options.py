"""The settings of the training loop."""

from dataclasses import dataclass
from typing import Literal

from ucvme.setting import Precision, setting


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The schedule."""

    steps: int = setting("Optimiser steps.", low=1)
    epochs: int | None = setting("Sets the steps, unless they are given.", None, 1)
    optimizer: Literal["adamw", "adam", "sgd"] = setting("SGD has momentum 0.9.", "adamw")
    lr: float = setting("Learning rate of the encoder's last stage.", low=0)
    head_lr: float = setting("Learning rate of the heads.", low=0)
    layer_decay: float = setting("Each earlier stage's rate is this share of the next.", low=0)
    weight_decay: float = setting("Weight decay.", low=0)
    lr_drops: list[float] | None = setting(
        "Shares of training at which the rate falls tenfold. Unset: warm-up, then cosine.", None
    )
    clip_norm: float = setting("Largest gradient norm; 0 for no limit.", 1.0, 0)
    unlabeled_weight: float = setting("Weight of the unlabelled terms; 0 turns them off.", low=0)
    ramp: float = setting(
        "Share of training over which that weight rises; with bulk, before it starts.",
        low=0,
        high=1,
    )
    validations: int = setting("Times that the checkpoint is scored.", low=1)
    select_by: Literal["mae", "rmse"] = setting("What the best checkpoint has least of.", "mae")


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The machine."""

    device: str = setting("auto, cpu, cuda or cuda:N.", "auto")
    precision: Precision = setting("auto is bf16 where the hardware has it.", "auto")
    compile: bool = setting("Train through torch.compile: faster steps after a slow start.", False)
    cuda_graph: bool = setting("On CUDA, replay each step as a graph. Not yet run on a GPU.", False)
    save_seconds: float = setting("Longest time between saves.", 120.0, 0)
    tensorboard: bool = setting("Also write TensorBoard logs into the run folder.", False)
