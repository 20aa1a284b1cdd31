"""Pseudo-labels and EMA teachers, for any training loop."""

import torch
from torch import Tensor, nn

from ucvme.losses.weighting import per_entry, require_same_shape


def generate_pseudo_labels(
    prediction: Tensor,
    *,
    log_variance: Tensor | None = None,
    confidence: Tensor | None = None,
    confidence_threshold: float = 0.0,
    max_std: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return detached (pseudo_target, pseudo_confidence, accepted), shaped like `prediction`.

    Confidence is the given one, else clamp(1 − σ / max_std, 0, 1), else 1. Without `max_std` it
    is min(1, median σ / σ): free of units, and 1 for the surer half of the batch.
    """
    require_same_shape(prediction, log_variance=log_variance)
    if max_std is not None and max_std <= 0:
        raise ValueError("max_std must be positive.")
    if confidence is not None:
        confidence = per_entry("confidence", confidence.detach(), prediction)
    elif log_variance is None:
        confidence = torch.ones_like(prediction)
    else:
        log_std = log_variance.detach().to(torch.promote_types(log_variance.dtype, torch.float)) / 2
        if max_std is None:
            confidence = (log_std.nanmedian() - log_std).exp().clamp_max(1)
        else:
            confidence = (1 - log_std.exp() / max_std).clamp(0, 1)
    return prediction.detach(), confidence, confidence >= confidence_threshold


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    compiled = getattr(model, "_orig_mod", None)
    return model if compiled is None else _unwrapped(compiled)


def _shapes(model: nn.Module) -> list[tuple[str, torch.Size]]:
    named = [*model.named_parameters(), *model.named_buffers()]
    return [(name.replace("_orig_mod.", ""), tensor.shape) for name, tensor in named]


@torch.no_grad()
def update_ema_teacher_(teacher: nn.Module, student: nn.Module, *, momentum: float = 0.99) -> None:
    """Move the teacher's parameters towards the student's, and copy its buffers, in place."""
    if not 0 <= momentum <= 1:
        raise ValueError("momentum must lie between 0 and 1.")
    teacher, student = _unwrapped(teacher), _unwrapped(student)
    if _shapes(teacher) != _shapes(student):
        raise ValueError("The teacher and the student must have the same parameters and buffers.")
    for average, current in zip(teacher.parameters(), student.parameters(), strict=True):
        average.lerp_(current.to(average), 1 - momentum)
    for copy, buffer in zip(teacher.buffers(), student.buffers(), strict=True):
        copy.copy_(buffer)
