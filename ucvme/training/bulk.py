"""Pseudo-labels made once, between two rounds of training, by the pair and a linear probe."""

import logging
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from ucvme import parallel
from ucvme.datasets.batches import Batches
from ucvme.methods.ucvme import UCVME
from ucvme.models.images import Parts
from ucvme.progress import progress_bar
from ucvme.training.linear_probe import GridFeatures, LinearProbe
from ucvme.training.machine import place

PROBE_LABELS = 2000  # its memory grows with them, and its time as their cube
SHARES = np.linspace(0, 1, 5)
log = logging.getLogger(__name__)


def probe_shares(
    pair: np.ndarray, probe: np.ndarray, truth: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """For each target, the probe's share that gives the least absolute error. 0 with no rows."""
    blends = pair + SHARES[:, None, None] * (probe - pair)
    return SHARES[np.nansum(np.abs(blends - truth) * weights[:, None], axis=1).argmin(0)]


class BulkLabeler:
    """`truth` and `weights` are the selection rows'. They pick the probe's share, and no more."""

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

    def _opinions(self, rows: np.ndarray, probe: LinearProbe | None) -> Tensor:
        """[3, table rows, targets]: the pair's mean, its log-variance and the probe's guess."""
        method, opinions = self.method, torch.zeros(3, *self.batches.targets.shape)
        share = rows[parallel.rank() :: parallel.world_size()]
        with progress_bar("Pseudo-labelling", len(share)) as bar:
            for batch in self.batches.plain(share, len(share)):
                x, index = batch.views["weak"], batch.index.cpu()
                views = (x, x.flip(-1)) if self.mirrored else (x,)
                pair = torch.stack([method.joint_outputs(method.trunk(view)) for view in views])
                opinions[:2, index] = pair.mean(0).cpu()
                if probe:
                    opinions[2, index] = probe(x).cpu()
                bar.update(len(x))
        return torch.stack(parallel.gather(opinions)).sum(0)

    def __call__(self) -> None:
        batches, selection = self.batches, self.batches.split.selection
        probe = self._probe() if len(selection) else None
        pair, _, guess = self._opinions(selection, probe)[:, selection].numpy()
        shares = probe_shares(pair, guess, self.truth, self.weights)
        log.info("The linear probe's share of the pseudo-labels: %s.", shares.tolist())
        rows = batches.second_round_rows()
        mean, log_var, guess = self._opinions(rows, probe if shares.any() else None)
        blend = mean.lerp(guess, torch.from_numpy(shares).float())
        self.method.bulk_labels.copy_(torch.stack([blend, log_var]))
