"""Semi-supervised deep probabilistic kernel learning (Mallick et al., 2021).

After supervised training, a Gaussian process is fitted on the network's pooled features. Its
kernel is φφᵀ, so every solve is in φ's 200 dimensions, whatever the number of labels.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from ucvme.config import Config
from ucvme.methods import register
from ucvme.methods.base import Batch, Prediction, Task
from ucvme.methods.supervised import Supervised
from ucvme.models.build import Backbone

PARTICLES, LAYERS, FREQUENCIES, STEPS, RATE = 10, (100, 50, 50, 2), 100, 50, 1e-3


class ParticleEmbedding(nn.Module):
    """φ: the mean, over ten small MLPs, of the random Fourier features of a unit RBF kernel."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        sizes = list(pairwise((width, *LAYERS)))
        weights = (torch.randn(PARTICLES, a, b) * math.sqrt(1 / a) for a, b in sizes)
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(torch.zeros(PARTICLES, 1, b) for _, b in sizes)
        self.register_buffer("frequencies", torch.randn(LAYERS[-1], FREQUENCIES))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
                x = (x.relu() if depth else x) @ weight + bias
            angles = x @ self.frequencies
        return torch.cat([angles.cos().mean(0), angles.sin().mean(0)], -1) / math.sqrt(FREQUENCIES)

    @torch.no_grad()
    def smooth_gradients(self) -> None:
        """Replace each particle's gradient by a kernel-weighted sum over all particles."""
        particles = torch.cat([parameter.flatten(1) for parameter in self.parameters()], dim=1)
        bandwidth = torch.pdist(particles).square().median() / math.log(PARTICLES)
        kernel = torch.exp(-torch.cdist(particles, particles).square() / bandwidth)
        for parameter in self.parameters():
            parameter.grad = torch.einsum("ij,j...->i...", kernel, parameter.grad)


def gaussian_process(phi: Tensor, y: Tensor, unlabeled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With kernel φφᵀ and unit noise: the posterior's weights on φ, the negative log marginal
    likelihood, and the posterior variance at each row of `unlabeled`."""
    precision = phi.T @ phi + torch.eye(phi.shape[1], device=phi.device)
    factor = torch.linalg.cholesky(precision)
    weights = torch.cholesky_solve(phi.T @ y[:, None], factor)[:, 0]
    misfit = y @ (y - phi @ weights)
    nll = (misfit + len(y) * math.log(2 * math.pi)) / 2 + factor.diagonal().log().sum()
    variance = torch.linalg.solve_triangular(factor, unlabeled.T, upper=False).square().sum(0)
    return weights, nll, variance


@register("ssdpkl")
class SSDPKL(Supervised):
    reads = ("unlabeled_weight",)
    defaults: ClassVar = {"unlabeled_weight": 1.0}
    posterior: Tensor  # [2 × frequencies, targets]
    label_scaling: Tensor  # [2, targets]: the mean and the deviation

    def __init__(self, backbone: Backbone, config: Config, task: Task) -> None:
        super().__init__(backbone, config, task)
        self.embedding = ParticleEmbedding(backbone.width).requires_grad_(False)
        self.register_buffer("posterior", torch.zeros(2 * FREQUENCIES, task.targets))
        self.register_buffer("label_scaling", torch.zeros(2, task.targets))

    def finish(self, labeled: Iterable[Batch], unlabeled: Iterable[Batch]) -> None:
        encode = self.network.encoder
        parts = [(encode(b.views["weak"]), b.target, b.mask, b.weight) for b in labeled]
        known, labels, mask, weight = (torch.cat(part) for part in zip(*parts, strict=True))
        pool = torch.cat([known[:0], *(encode(batch.views["weak"]) for batch in unlabeled)])
        for target, rows in enumerate(mask.T):
            self.label_scaling[0, target] = labels[rows, target].mean()
            self.label_scaling[1, target] = labels[rows, target].std(correction=0).clamp_min(1e-6)
        root = weight.sqrt()  # a row of weight w has noise variance 1 / w
        y = (labels - self.label_scaling[0]) / self.label_scaling[1] * root

        def loss() -> Tensor:
            phi, pool_phi = self.embedding(known) * root, self.embedding(pool)
            total = known.new_zeros(())
            for target, rows in enumerate(mask.T):
                weights, nll, variance = gaussian_process(phi[rows], y[rows, target], pool_phi)
                self.posterior[:, target] = weights.detach()
                spread = variance.sum() / max(len(pool), 1)
                total = total + nll / rows.sum() + self.config.unlabeled_weight * spread
            return total

        optimizer = torch.optim.Adam(self.embedding.requires_grad_().parameters(), RATE)
        with torch.autocast(known.device.type, enabled=False):
            for _ in range(STEPS):
                optimizer.zero_grad()
                with torch.enable_grad():
                    loss().backward()
                self.embedding.smooth_gradients()
                optimizer.step()
            loss()  # sets the posterior of the final particles
        self.embedding.requires_grad_(False)

    def predict_quickly(self, x: Tensor) -> Prediction:
        return super().predict(x)  # validation picks the supervised stage's checkpoint

    def predict(self, x: Tensor) -> Prediction:
        phi = self.embedding(self.network.encoder(x))
        center, deviation = self.label_scaling
        return Prediction(center + deviation * (phi[..., None] * self.posterior).sum(1))
