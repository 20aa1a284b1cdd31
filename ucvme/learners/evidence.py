"""Choosing a Gaussian process's kernel by its marginal likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from ucvme.datasets.examples import Examples

STEPS, FIRST_NOISE = 20, -1.5
ADAM: dict[str, Any] = {"lr": 0.35, "beta1": 0.8, "beta2": 0.9, "eps": 1e-8, "weight_decay": 0}
ADAM |= {"amsgrad": False, "maximize": False, "fused": True}
WEIGHT_PRIOR, LENGTH_PRIOR = 0.1, 0.5  # precisions that hold logarithms near their mean


@dataclass(frozen=True)
class Labels:
    """One target's labels."""

    at: Tensor  # their positions among the rows that were asked for
    y: Tensor
    weights: Tensor
    variance: Tensor

    @classmethod
    def of(cls, examples: Examples, rows: np.ndarray, target: int, most: int) -> Self:
        at = np.flatnonzero(~np.isnan(examples.targets[rows, target]))[:most]
        rows, known = rows[at], examples.variance
        variance = np.zeros(len(at)) if known is None else known[rows, target]
        parts = (examples.targets[rows, target], examples.weights[rows], variance)
        return cls(*map(torch.tensor, (at, *parts)))

    def covariance(self, kernel: Tensor, log_noise: Tensor) -> Tensor:
        """The added 1 is an unknown level."""
        diagonal = (
            log_noise.exp() / self.weights + self.variance + 1e-6 * kernel.diagonal().mean() + 1e-9
        )
        return kernel + 1 + diagonal.diag()

    def surprise(self, kernel: Tensor, log_noise: Tensor) -> Tensor:
        """Has the gradient of the negative log marginal likelihood, at the cost of one inverse."""
        covariance = self.covariance(kernel, log_noise)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance.detach()))
        coefficients = inverse @ self.y
        return ((inverse - coefficients.outer(coefficients)) * covariance).sum() / 2


@torch.enable_grad()
def _descend(loss: Callable[..., Tensor], *start: Tensor) -> list[Tensor]:
    """Adam as a function: its class would import torch's compiler, which is slow to load."""
    values = [value.double().clone() for value in start]
    means, squares = ([torch.zeros_like(value) for value in values] for _ in range(2))
    counts = [torch.zeros(()) for _ in values]
    for _ in range(STEPS):
        parameters = [value.detach().requires_grad_() for value in values]
        gradients = list(torch.autograd.grad(loss(*parameters), parameters))
        adam(values, gradients, means, squares, [], counts, **ADAM)
    return values


def _scatter(logarithms: Tensor) -> Tensor:
    return (logarithms - logarithms.mean()).square().sum() / 2


def kernel_weights(kernels: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    """A weight for each of [kernels, labels, labels], and the logarithm of the noise."""

    def loss(log_weights: Tensor, log_noise: Tensor) -> Tensor:
        kernel = torch.tensordot(log_weights.exp(), kernels, 1)
        return labels.surprise(kernel, log_noise) + WEIGHT_PRIOR * _scatter(log_weights)

    even = torch.full((len(kernels),), -math.log(len(kernels)))
    log_weights, log_noise = _descend(loss, even, torch.tensor(FIRST_NOISE))
    return log_weights.exp(), log_noise


def matern_frequencies(features: Tensor, targets: list[Labels], count: int) -> Tensor:
    """Draws from the spectrum of a Matérn-5/2 kernel with a length scale for each feature."""
    features, width = features.double(), features.shape[1]

    def loss(log_rates: Tensor, log_gain: Tensor, log_noise: Tensor) -> Tensor:
        total = LENGTH_PRIOR * _scatter(log_rates)
        for labels, gain, noise in zip(targets, log_gain.exp(), log_noise, strict=True):
            scaled = features[labels.at] * log_rates.exp()
            squares = scaled.square().sum(1)
            r = (5 * (squares[:, None] + squares - 2 * scaled @ scaled.T).clamp_min(1e-12)).sqrt()
            total = total + labels.surprise(gain * (1 + r + r**2 / 3) * (-r).exp(), noise)
        return total

    start = torch.full((width,), -math.log(2 * width) / 2), torch.zeros(len(targets))
    log_rates = _descend(loss, *start, torch.full((len(targets),), FIRST_NOISE))[0]
    student_t = torch.randn(width, count) * torch.randn(5, count).square().mean(0).rsqrt()
    return student_t * log_rates.exp().float()[:, None]
