"""Kernel ridge regression, which the probes fit to a few labelled rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class RidgeFit(NamedTuple):
    coefficients: Tensor
    residuals: Tensor  # each label less its prediction by a fit to the others

    @property
    def error(self) -> float:
        return self.residuals.square().mean().item()


def best_ridge(kernel: Tensor, labels: Tensor) -> RidgeFit:
    """Of a few ridges, the one with the least leave-one-out squared error."""
    values, vectors = torch.linalg.eigh(kernel)
    fits = []
    for ridge in np.logspace(-4, 1, 11):
        scaled = vectors / (values + ridge)
        coefficients = scaled @ (vectors.T @ labels)
        fits.append(RidgeFit(coefficients, coefficients / (scaled * vectors).sum(1)))
    return min(fits, key=lambda fit: fit.error)
