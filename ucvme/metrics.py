"""Metrics for uncertain ground truth. Each value is a 0-d tensor."""

from torch import Tensor

from ucvme.losses import NoisyTargetGaussianNLL
from ucvme.losses.weighting import require_same_shape


def noisy_target_gaussian_nll(
    pred_mean: Tensor,
    pred_variance: Tensor,
    target: Tensor,
    target_variance: Tensor,
    *,
    min_variance: float = 1e-8,
) -> Tensor:
    """Mean Gaussian NLL under the predicted variance plus the label's known variance."""
    if (pred_variance < 0).any():
        raise ValueError("pred_variance must not be negative.")
    loss = NoisyTargetGaussianNLL(min_variance)
    return loss((pred_mean, pred_variance.log()), target, target_variance)


def consistency_error(student_pred: Tensor, teacher_pred: Tensor, *, p: float = 2) -> Tensor:
    """Mean of |student − teacher| to the power p. No root is taken."""
    require_same_shape(student_pred, teacher_pred=teacher_pred)
    return (student_pred - teacher_pred).abs().pow(p).mean()


def pseudo_label_acceptance_rate(pseudo_confidence: Tensor, *, threshold: float = 0.5) -> Tensor:
    """The share of pseudo-labels whose confidence is at or above the threshold."""
    return (pseudo_confidence >= threshold).float().mean()


def uncertain_gt_metrics_report(
    *,
    pred_mean: Tensor,
    pred_variance: Tensor,
    target: Tensor,
    target_variance: Tensor,
    teacher_pred: Tensor | None = None,
    pseudo_confidence: Tensor | None = None,
) -> dict[str, Tensor]:
    """The three metrics above, each where its inputs are given."""
    nll = noisy_target_gaussian_nll(pred_mean, pred_variance, target, target_variance)
    report = {"NoisyTargetNLL": nll}
    if teacher_pred is not None:
        report["ConsistencyMSE"] = consistency_error(pred_mean, teacher_pred)
    if pseudo_confidence is not None:
        report["PseudoAcceptanceRate"] = pseudo_label_acceptance_rate(pseudo_confidence)
    return report
