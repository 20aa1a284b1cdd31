"""Pseudo-labels made once, between two rounds of training, by the pair and a linear probe."""

import logging
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from ucvme import parallel
from ucvme.datasets.batches import Batches
from ucvme.errors import listing
from ucvme.methods.ucvme import UCVME
from ucvme.models.images import Parts
from ucvme.progress import progress_bar
from ucvme.training.linear_probe import GridFeatures, LinearProbe
from ucvme.training.machine import place

PROBE_LABELS = 2000  # its memory grows with them, and its time as their cube
SHARES = np.linspace(0, 1, 5)
LEAST_GAIN = 0.02  # students fall short of their pseudo-labels by about this much
log = logging.getLogger(__name__)


def best_blend(
    pair: np.ndarray, probe: np.ndarray, truth: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Each target's share for the probe, and the part of the pair's absolute error it saves."""
    blends = pair + SHARES[:, None, None] * (probe - pair)
    errors = np.nansum(np.abs(blends - truth) * weights[:, None], axis=1)
    return SHARES[errors.argmin(0)], 1 - errors.min(0).sum() / max(errors[0].sum(), 1e-30)


class BulkLabeler:
    """`truth` and `weights` are the selection rows'. They judge the probe, and train nothing."""

    def __init__(
        self, method: UCVME, parts: Parts, batches: Batches, truth: np.ndarray, weights: np.ndarray
    ) -> None:
        self.method, self.parts, self.batches = method, parts, batches
        self.truth, self.weights = truth, weights
        self.mirrored = bool(method.config.augment.get("flip"))

    def _probe(self) -> LinearProbe:
        batches, median = self.batches, self.method.config.likelihood in ("laplace", "absolute")
        describe = place(GridFeatures(deepcopy(self.parts), self.mirrored), batches.device).eval()
        return LinearProbe(describe, batches.plain(batches.split.labeled, PROBE_LABELS), median)

    def _opinions(self, rows: np.ndarray, probe: LinearProbe) -> Tensor:
        """[3, table rows, targets]: the pair's mean, its log-variance and the probe's guess."""
        method, opinions = self.method, torch.zeros(3, *self.batches.targets.shape)
        share = rows[parallel.rank() :: parallel.world_size()]
        with progress_bar("Pseudo-labelling", len(share)) as bar:
            for batch in self.batches.plain(share, len(share)):
                x, index = batch.views["weak"], batch.index.cpu()
                views = (x, x.flip(-1)) if self.mirrored else (x,)
                pair = torch.stack([method.joint_outputs(method.trunk(view)) for view in views])
                opinions[:2, index] = pair.mean(0).cpu()
                opinions[2, index] = probe(x).cpu()
                bar.update(len(x))
        return torch.stack(parallel.gather(opinions)).sum(0)

    def __call__(self) -> bool:
        """Whether pseudo-labels were made. They are not, unless they are shown to beat the pair."""
        selection = self.batches.split.selection
        if not len(selection):
            log.info("Too few rows are held out to judge pseudo-labels. Training on labels alone.")
            return False
        probe = self._probe()
        pair, _, guess = self._opinions(selection, probe)[:, selection].numpy()
        shares, gain = best_blend(pair, guess, self.truth, self.weights)
        message = "With a share of %s, a linear probe lowers the networks' error by %.1f%%."
        log.info(message, listing([f"{share:g}" for share in shares]), 100 * gain)
        if gain < LEAST_GAIN:
            log.info("That is too little to teach them. Training on labels alone.")
            return False
        mean, log_var, guess = self._opinions(self.batches.second_round_rows(), probe)
        blend = mean.lerp(guess, torch.from_numpy(shares).float())
        self.method.bulk_labels.copy_(torch.stack([blend, log_var]))
        return True
