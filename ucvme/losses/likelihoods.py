"""Negative log-likelihoods, entry by entry. All arguments broadcast."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

HALF_LOG_2PI = math.log(2 * math.pi) / 2


def add_variance(log_var: Tensor, variance: Tensor | None) -> Tensor:
    """log(exp(log_var) + variance), without overflow."""
    if variance is None:
        return log_var
    return torch.logaddexp(log_var, variance.clamp_min(torch.finfo(variance.dtype).tiny).log())


def gaussian_nll(mean: Tensor, log_var: Tensor, target: Tensor) -> Tensor:
    """The paper's H: the Gaussian NLL less its constant, ½ log 2π."""
    return ((mean - target).square() * torch.exp(-log_var) + log_var) / 2


def full_gaussian_nll(mean: Tensor, log_var: Tensor, target: Tensor, min_variance: float) -> Tensor:
    """The Gaussian NLL with its constant and a floor under the variance."""
    floor = math.log(min_variance) if min_variance > 0 else -math.inf
    return gaussian_nll(mean, log_var.clamp_min(floor), target) + HALF_LOG_2PI


def laplace_nll(mean: Tensor, log_var: Tensor, target: Tensor) -> Tensor:
    """A Laplace NLL, which fits the median. Rounded at zero so that tiny errors pull gently."""
    mean, target = torch.broadcast_tensors(mean, target)
    error = F.smooth_l1_loss(mean, target, reduction="none", beta=0.1)
    return math.sqrt(2) * error * torch.exp(-log_var / 2) + log_var / 2
