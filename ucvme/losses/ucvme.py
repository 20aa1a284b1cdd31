"""The UCVME objective (Dai, Li and Cheng, AAAI 2023). Equation numbers are the paper's."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from ucvme.losses.likelihoods import add_variance, gaussian_nll, laplace_nll
from ucvme.losses.weighting import masked_mean, only, per_entry, require_same_shape

Gaussian = tuple[Tensor, Tensor]
Likelihood = Literal["gaussian", "laplace", "absolute", "damped"]

# The supplement's loss for raw EF, (ŷ − y)² / (2 exp(0.05 z)) + 5 z / 2, is 100 times the
# Gaussian NLL with variance 100 exp(0.05 z), up to a constant.
DAMPED_GAIN, DAMPED_SLOPE = 100.0, 0.05


class UCVMELoss(nn.Module):
    """Heteroscedastic regression and uncertainty consistency for two co-trained networks.

    Network outputs are (mean, log_var) pairs of shape [2, batch, ...]; targets and pseudo-labels
    are [batch, ...]. `shared_variance=True` is the authors' code, which gives both networks the
    mean of their log-variances on labelled data; False is Eq. 3 as printed.
    """

    def __init__(
        self,
        unlabeled_weight: float = 10.0,
        consistency: bool = True,
        shared_variance: bool = True,
        likelihood: Likelihood = "gaussian",
    ) -> None:
        super().__init__()
        if likelihood not in (known := get_args(Likelihood)):
            raise ValueError(f"likelihood must be one of {', '.join(known)}, not {likelihood!r}.")
        self.unlabeled_weight = unlabeled_weight
        self.consistency = consistency
        self.shared_variance = shared_variance
        self.likelihood = likelihood

    def log_variance(self, z: Tensor) -> Tensor:
        """The log of the variance that a network's second output stands for."""
        return DAMPED_SLOPE * z + math.log(DAMPED_GAIN) if self.likelihood == "damped" else z

    def _nll(self, mean: Tensor, z: Tensor, target: Tensor, variance: Tensor | None) -> Tensor:
        log_var = add_variance(self.log_variance(z), variance)
        if self.likelihood == "damped":
            return DAMPED_GAIN * (gaussian_nll(mean, log_var, target) - math.log(DAMPED_GAIN) / 2)
        if self.likelihood == "absolute":  # as β-NLL (Seitzer et al., 2022): no row is discounted
            return laplace_nll(mean, log_var, target) * (log_var.detach() / 2).exp()
        nll = laplace_nll if self.likelihood == "laplace" else gaussian_nll
        return nll(mean, log_var, target)

    def labeled_terms(
        self,
        labeled: Gaussian,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        target_variance: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Eq. 3 and Eq. 2, over the entries of `mask`."""
        mean, z = _two_networks(labeled, target=target, target_variance=target_variance)
        keep = torch.ones_like(target, dtype=torch.bool) if mask is None else mask.bool()
        keep = per_entry("mask", keep, target)
        mean, z, target = only(keep, mean), only(keep, z), only(keep, target)
        variance = None if target_variance is None else only(keep, target_variance)
        nll = self._nll(mean, z.mean(0) if self.shared_variance else z, target, variance).sum(0)
        if weights is not None:
            nll = nll * only(keep, per_entry("weights", weights, target))
        terms = {"regression": masked_mean(nll, keep)}
        if self.consistency:
            terms["consistency"] = masked_mean((z[0] - z[1]).square(), keep)
        return terms

    def unlabeled_terms(self, unlabeled: Gaussian, pseudo: Gaussian) -> dict[str, Tensor]:
        """Eq. 10 and Eq. 9, not yet weighted. No gradient reaches the pseudo-labels."""
        mean, z = _two_networks(unlabeled, pseudo_mean=pseudo[0], pseudo_log_var=pseudo[1])
        pseudo_mean, pseudo_z = (part.detach().to(mean.dtype) for part in pseudo)
        terms = {"unlabeled_regression": self._nll(mean, pseudo_z, pseudo_mean, None).sum(0).mean()}
        if self.consistency:
            terms["unlabeled_consistency"] = (z - pseudo_z).square().sum(0).mean()
        return terms

    def forward(
        self,
        labeled: Gaussian,
        target: Tensor,
        unlabeled: Gaussian | None = None,
        pseudo: Gaussian | None = None,
    ) -> Tensor:
        """Eq. 11, the total."""
        if (unlabeled is None) != (pseudo is None):
            raise ValueError("Give unlabeled and pseudo together, or neither.")
        terms = list(self.labeled_terms(labeled, target).values())
        if unlabeled is not None and pseudo is not None and unlabeled[0].numel():
            unweighted = self.unlabeled_terms(unlabeled, pseudo).values()
            terms += [self.unlabeled_weight * term for term in unweighted]
        return torch.stack(terms).sum()


def _two_networks(outputs: Gaussian, **per_sample: Tensor | None) -> Gaussian:
    mean, z = outputs
    if len(mean) != 2:
        raise ValueError(f"Outputs must be [2 networks, batch, ...], not {list(mean.shape)}.")
    require_same_shape(mean, log_var=z)
    require_same_shape(mean[0], **per_sample)
    dtype = torch.promote_types(mean.dtype, torch.float32)
    return mean.to(dtype), z.to(dtype)
