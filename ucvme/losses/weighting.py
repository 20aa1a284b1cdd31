"""Masks, weights and reductions, shared by every loss."""

import torch
from torch import Tensor


def require_same_shape(reference: Tensor, **others: Tensor | None) -> None:
    """Broadcasting [B] against [B, 1] would silently compare every pair of rows."""
    for name, other in others.items():
        if other is not None and other.shape != reference.shape:
            raise ValueError(
                f"{name} has shape {list(other.shape)} but the prediction has "
                f"{list(reference.shape)}; reshape it to match."
            )


def per_entry(name: str, values: Tensor, like: Tensor) -> Tensor:
    """Spread a [B] mask or weight over the rows of `like`; any other shape must match it."""
    if values.ndim == 1 and like.ndim > 1 and len(values) == len(like):
        return values.reshape(-1, *[1] * (like.ndim - 1)).expand_as(like)
    require_same_shape(like, **{name: values})
    return values


def only(keep: Tensor, values: Tensor) -> Tensor:
    """Zero what is excluded before any arithmetic, so that a NaN there reaches no gradient.

    Half precision is widened: losses are computed in float32 at least.
    """
    return torch.where(keep, values, 0).to(torch.promote_types(values.dtype, torch.float32))


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the entries of `mask`, or 0 if it has none. `values` must be finite."""
    mask = mask.expand_as(values)
    return (values * mask).sum() / mask.sum().clamp_min(1)


def inverse_propensity(scores: Tensor, observed: Tensor, clip: float = 20.0) -> Tensor:
    """Weights 1/p, at most `clip`, rescaled to mean 1 over the observed entries; 0 elsewhere."""
    weights = only(observed, 1 / only(observed, scores).clamp_min(1 / clip))
    return weights / masked_mean(weights, observed).clamp_min(1e-12)
