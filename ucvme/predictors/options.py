"""The settings of prediction."""

from dataclasses import dataclass

from ucvme.setting import Clips, Precision, setting


@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    """Prediction."""

    clips: Clips = setting("Clips averaged to score a video: a count, or all.", 3, 1)
    bounds: list[float] | None = setting(
        "LOW HIGH: the least and the most that a target can be.", None
    )
    flip_average: bool = setting("Also predict the mirror image, if flips trained.", False)
    predict_precision: Precision = setting("bf16 is faster, and exact to 2-3 digits.", "float32")
