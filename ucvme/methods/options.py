"""The built-in methods' settings. Each method names those that it reads."""

from dataclasses import dataclass
from typing import Literal

from ucvme.setting import setting


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    """The method."""

    method: str = setting("Train this alone: ucvme, supervised, … (docs/methods.md).", "ucvme")
    draws: int = setting("Dropout draws per network, the paper's T.", 5, 1, 1000)
    pseudo_labels: Literal["sampled", "fast", "bulk"] = setting(
        "The mean of the draws; one pass with dropout off; or, for images, made once, by a teacher."
    )
    teacher_share: float = setting(
        "Of a bulk pseudo-label. The rest is the students' own, from a weak view.", 1.0, 0, 1
    )
    consistency: bool = setting("Use the uncertainty-consistency terms.", True)
    shared_variance: bool = setting("As the authors' code; false is the paper's Eq. 3.", True)
    likelihood: Literal["gaussian", "laplace", "absolute", "damped"] = setting(
        "UCVME's regression loss."
    )
    inference: Literal["sampled", "fast"] = setting("Predict by draws or by one pass.", "fast")
    momentum: float = setting("Momentum of an EMA teacher or a temporal ensemble.", 0.99, 0, 0.9999)
    confidence_threshold: float = setting("Gate of pseudo_label and rankup.", 0.35, 0, 1)
    align: bool = setting("rankup: add distribution alignment.", False)
    linear_pair_head: bool = setting("tnnr: a linear head, as in the UCVME paper.", False)
    options: dict[str, bool | int | float | str] | None = setting(
        "The options of a method of your own.", None
    )
