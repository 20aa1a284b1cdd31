"""Losses for uncertain ground truth. They need only torch and serve in any training loop."""

from ucvme.losses.likelihoods import gaussian_nll
from ucvme.losses.ucvme import UCVMELoss
from ucvme.losses.uncertain import (
    ConsistencyRegLoss,
    NoisyTargetGaussianNLL,
    PseudoLabelConsistencyLoss,
    PseudoLabelNLL,
)
from ucvme.losses.weighting import inverse_propensity

__all__ = [
    "ConsistencyRegLoss",
    "NoisyTargetGaussianNLL",
    "PseudoLabelConsistencyLoss",
    "PseudoLabelNLL",
    "UCVMELoss",
    "gaussian_nll",
    "inverse_propensity",
]
