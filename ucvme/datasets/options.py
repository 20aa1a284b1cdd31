"""The settings that say how rows become batches."""

from dataclasses import dataclass

from ucvme.setting import AUGMENTATIONS, setting


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """Inputs and batches."""

    seed: int = setting("Seeds the splits, the weights and every batch.", 0, 0, 2**32)
    size: int = setting("Side in pixels to which images and frames are resized.", low=8, high=2048)
    frames: int = setting("Frames in a video clip.", 16, 1, 1024)
    frame_step: int = setting("A clip takes every n-th frame; 0 repeats one.", low=0, high=10_000)
    echonet_clips: bool = setting(
        "As EchoNet's code: ignore frame rates, and start validation clips at random.", False
    )
    batch: int = setting("Labelled rows in a step.", low=2)
    unlabeled_batch: int = setting("Unlabelled rows in a step.", low=2)
    epoch_passes: int = setting("Times that an epoch shows each labelled row.", 1, 1, 1000)
    augment: dict[str, float] = setting(f"Strengths of {', '.join(AUGMENTATIONS)} in every view.")
    strong_augment: dict[str, float] = setting("Further augmentation of a student's view.")
    strong_labels: bool = setting("Labelled rows get the strong augmentation too.", False)
    target_center: float | None = setting("Networks fit (y - center) / scale.", None)
    target_scale: float | None = setting("Unset: the labels' own deviation.", None, 1e-30)


@dataclass(frozen=True, kw_only=True)
class SplitOptions:
    """Held-out rows."""

    selection_rows: int = setting("Most validation rows that pick the checkpoint.", low=1)
    calibration_share: float = setting("Share of validation rows kept to calibrate.", 0.5, 0, 1)
    folds: int = setting(
        "Folds of the labels that give held-out predictions; 0 sets labels aside.", low=0
    )
