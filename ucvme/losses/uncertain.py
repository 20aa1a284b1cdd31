"""The torchregress-style losses: noisy targets, a teacher, and pseudo-labels.

Predictions and targets have one shape, [B] or [B, ...]. Masks and weights have that shape or [B].
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucvme.losses.likelihoods import add_variance, full_gaussian_nll
from ucvme.losses.weighting import inverse_propensity, only, per_entry, require_same_shape

Gaussian = tuple[Tensor, Tensor]
Reduction = Literal["mean", "sum", "none"]


def _mean_and_log_var(y_pred: Gaussian) -> Gaussian:
    if isinstance(y_pred, Tensor) or len(y_pred) != 2:
        raise TypeError("y_pred must be a (mean, log_var) pair of tensors.")
    require_same_shape(y_pred[0], log_var=y_pred[1])
    return y_pred[0], y_pred[1]


class _WeightedLoss(nn.Module):
    """`check_values=False` skips the checks that read a tensor, and so wait for the device."""

    def __init__(self, reduction: Reduction, propensity_clip: float, check_values: bool) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
        if propensity_clip < 1:
            raise ValueError("propensity_clip is the largest weight, so it must be at least 1.")
        self.reduction = reduction
        self.propensity_clip = propensity_clip
        self.check_values = check_values

    def _checked(self, name: str, values: Tensor, keep: Tensor, most: float = torch.inf) -> Tensor:
        values = only(keep, per_entry(name, values, keep))
        checking = self.check_values and not torch.compiler.is_compiling()
        if checking and not ((values >= 0) & (values <= most)).all():
            raise ValueError(f"{name} must lie between 0 and {most}.")
        return values

    def _included(self, mask: Tensor | None, like: Tensor) -> Tensor:
        if mask is None:
            return torch.ones_like(like, dtype=torch.bool)
        return per_entry("mask", mask, like).bool()

    def _propensity(
        self, keep: Tensor, scores: Tensor | None, weights: Tensor | None
    ) -> Tensor | float:
        if scores is None:
            return 1.0 if weights is None else self._checked("propensity_weights", weights, keep)
        if weights is not None:
            raise ValueError("Give propensity_scores or propensity_weights, not both.")
        scores = self._checked("propensity_scores", scores, keep, most=1)
        return inverse_propensity(scores, keep, self.propensity_clip)

    def _term(
        self, values: Tensor, keep: Tensor, weights: Tensor | None, among: Tensor | None = None
    ) -> Tensor:
        """Reduce the kept entries. A mean is over `among`, which may hold rejected ones too."""
        values = only(keep, values)
        if weights is not None:
            values = values * self._checked("weights", weights, keep)
        if self.reduction == "mean":
            return values.sum() / (keep if among is None else among).sum().clamp_min(1)
        return values.sum() if self.reduction == "sum" else values


class NoisyTargetGaussianNLL(_WeightedLoss):
    """Gaussian NLL whose variance is the predicted one plus the label's known variance."""

    def __init__(
        self,
        min_variance: float = 1e-8,
        reduction: Reduction = "mean",
        propensity_clip: float = 20.0,
        check_values: bool = True,
    ) -> None:
        super().__init__(reduction, propensity_clip, check_values)
        self.min_variance = min_variance

    def forward(
        self,
        y_pred: Gaussian,
        target: Tensor,
        target_variance: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        propensity_scores: Tensor | None = None,
        propensity_weights: Tensor | None = None,
    ) -> Tensor:
        mean, log_var = _mean_and_log_var(y_pred)
        require_same_shape(mean, target=target, target_variance=target_variance)
        keep = self._included(mask, mean)
        if target_variance is not None:
            target_variance = self._checked("target_variance", target_variance, keep)
        log_var = add_variance(only(keep, log_var), target_variance)
        nll = full_gaussian_nll(only(keep, mean), log_var, only(keep, target), self.min_variance)
        propensity = self._propensity(keep, propensity_scores, propensity_weights)
        return self._term(nll * propensity, keep, weights)


class ConsistencyRegLoss(_WeightedLoss):
    """Squared distance from a teacher's prediction."""

    def __init__(
        self,
        consistency_weight: float = 1.0,
        detach_teacher: bool = True,
        reduction: Reduction = "mean",
        propensity_clip: float = 20.0,
        check_values: bool = True,
    ) -> None:
        super().__init__(reduction, propensity_clip, check_values)
        self.consistency_weight = consistency_weight
        self.detach_teacher = detach_teacher

    def forward(
        self,
        y_pred: Tensor,
        teacher_pred: Tensor,
        *,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        propensity_scores: Tensor | None = None,
        propensity_weights: Tensor | None = None,
    ) -> Tensor:
        require_same_shape(y_pred, teacher_pred=teacher_pred)
        keep = self._included(mask, y_pred)
        teacher = teacher_pred.detach() if self.detach_teacher else teacher_pred
        distance = (only(keep, y_pred) - only(keep, teacher)).square()
        propensity = self._propensity(keep, propensity_scores, propensity_weights)
        return self.consistency_weight * self._term(distance * propensity, keep, weights)


class _PseudoLabelLoss(_WeightedLoss):
    pseudo_weight: float
    confidence_threshold: float

    def _self_training(
        self,
        entry_loss: Callable[..., Tensor],
        outputs: tuple[Tensor, ...],
        target: Tensor | None,
        pseudo_target: Tensor | None,
        confidence: Tensor | None,
        label_mask: Tensor | None,
        mask: Tensor | None,
        weights: Tensor | None,
        propensity: tuple[Tensor | None, Tensor | None],
    ) -> tuple[Tensor, Tensor]:
        """The supervised plus the pseudo-label term, and which entries are unlabelled."""
        mean = outputs[0]
        require_same_shape(mean, target=target, pseudo_target=pseudo_target)
        if target is None:
            target = torch.full_like(mean, torch.nan)
        has_label = per_entry(
            "label_mask", ~target.isnan() if label_mask is None else label_mask.bool(), mean
        )
        included = self._included(mask, mean)
        labeled, unlabeled = included & has_label, included & ~has_label

        values = entry_loss(*(only(labeled, x) for x in (*outputs, target)))
        total = self._term(values * self._propensity(labeled, *propensity), labeled, weights)
        if pseudo_target is not None:
            trust = torch.ones_like(mean) if confidence is None else confidence.detach()
            trust = per_entry("pseudo_confidence", trust, mean)
            accepted = unlabeled & (trust >= self.confidence_threshold) & (trust > 0)
            values = entry_loss(*(only(accepted, x) for x in (*outputs, pseudo_target.detach())))
            pseudo = self._term(values * only(accepted, trust), accepted, weights, unlabeled)
            total = total + self.pseudo_weight * pseudo
        return total, unlabeled


class PseudoLabelNLL(_PseudoLabelLoss):
    """Gaussian NLL on the labels, plus the same on confident pseudo-labels."""

    def __init__(
        self,
        pseudo_weight: float = 0.5,
        confidence_threshold: float = 0.0,
        min_variance: float = 1e-8,
        reduction: Reduction = "mean",
        propensity_clip: float = 20.0,
        check_values: bool = True,
    ) -> None:
        super().__init__(reduction, propensity_clip, check_values)
        self.pseudo_weight = pseudo_weight
        self.confidence_threshold = confidence_threshold
        self.min_variance = min_variance

    def forward(
        self,
        y_pred: Gaussian,
        target: Tensor | None,
        *,
        pseudo_target: Tensor | None = None,
        pseudo_confidence: Tensor | None = None,
        label_mask: Tensor | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        propensity_scores: Tensor | None = None,
        propensity_weights: Tensor | None = None,
    ) -> Tensor:
        return self._self_training(
            partial(full_gaussian_nll, min_variance=self.min_variance),
            _mean_and_log_var(y_pred),
            *(target, pseudo_target, pseudo_confidence, label_mask, mask, weights),
            (propensity_scores, propensity_weights),
        )[0]


class PseudoLabelConsistencyLoss(_PseudoLabelLoss):
    """A point loss on labels and on confident pseudo-labels, plus the distance from a teacher."""

    def __init__(
        self,
        pseudo_weight: float = 0.5,
        consistency_weight: float = 0.25,
        confidence_threshold: float = 0.0,
        supervised_loss: Literal["mse", "mae", "huber"] = "mse",
        delta: float = 1.0,
        reduction: Reduction = "mean",
        propensity_clip: float = 20.0,
        check_values: bool = True,
    ) -> None:
        super().__init__(reduction, propensity_clip, check_values)
        if supervised_loss not in ("mse", "mae", "huber"):
            raise ValueError(f"supervised_loss must be mse, mae or huber, not {supervised_loss!r}.")
        self.pseudo_weight = pseudo_weight
        self.consistency_weight = consistency_weight
        self.confidence_threshold = confidence_threshold
        self.supervised_loss = supervised_loss
        self.delta = delta

    def _point_loss(self, mean: Tensor, target: Tensor) -> Tensor:
        error = mean - target
        if self.supervised_loss == "huber":
            return F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=self.delta)
        return error.square() if self.supervised_loss == "mse" else error.abs()

    def forward(
        self,
        y_pred: Tensor,
        target: Tensor | None,
        *,
        pseudo_target: Tensor | None = None,
        pseudo_confidence: Tensor | None = None,
        teacher_pred: Tensor | None = None,
        label_mask: Tensor | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        propensity_scores: Tensor | None = None,
        propensity_weights: Tensor | None = None,
    ) -> Tensor:
        require_same_shape(y_pred, teacher_pred=teacher_pred)
        total, unlabeled = self._self_training(
            self._point_loss,
            (y_pred,),
            *(target, pseudo_target, pseudo_confidence, label_mask, mask, weights),
            (propensity_scores, propensity_weights),
        )
        if teacher_pred is None:
            return total
        distance = (only(unlabeled, y_pred) - only(unlabeled, teacher_pred.detach())).square()
        return total + self.consistency_weight * self._term(distance, unlabeled, weights)
