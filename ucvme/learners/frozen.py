"""A Gaussian process on untuned encoders' features, or on a table's own."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from ucvme import devices
from ucvme.datasets.examples import Examples
from ucvme.learners.base import CrossFitter, Fit, Place
from ucvme.learners.evidence import Labels, kernel_weights, matern_frequencies
from ucvme.models.options import EncoderOptions
from ucvme.predictors.base import opinion
from ucvme.predictors.kernel import Features, Kernel

MOST_LABELS, TUNING_LABELS = 2000, 500  # time grows as the cube of each
FREQUENCIES, WIDEST_WAVED = 512, 1536


def _scale(block: Tensor) -> Tensor:
    """Evens out a block's features, but for the nearly constant, and gives rows a norm near 1."""
    variance = block.var(0, correction=0)
    evened = (variance + 0.1 * variance.mean()).clamp_min(1e-12)
    return (evened * (variance / evened).sum().clamp_min(1)).sqrt()


@dataclass(frozen=True)
class Frozen(CrossFitter):
    """Each block of features has a linear kernel, and a narrow block a curved one too."""

    encoders: tuple[EncoderOptions, ...]
    seed: int
    mirrored: bool = False

    def _features(self, place: Place) -> tuple[Features, list[int]]:
        plain = [encoder.encoder_settings() for encoder in self.encoders]
        features = Features(encoders=plain, mirrored=self.mirrored, motion=True)
        features.build(place.workshop)
        devices.place(features, place.device).eval()
        blocks = features.blocks(torch.zeros(1, *place.workshop.spec.shape, device=place.device))
        return features, [block.shape[1] for block in blocks]

    def _waves(
        self, x: Tensor, widths: list[int], examples: Examples, rows: np.ndarray
    ) -> tuple[list[list[int]], Tensor]:
        kind, spans = examples.source.spec.kind, list(pairwise(accumulate(widths, initial=0)))
        if kind == "table":
            count = examples.targets.shape[1]
            targets = [Labels.of(examples, rows, target, TUNING_LABELS) for target in range(count)]
            return [list(spans[0])], matern_frequencies(x, targets, FREQUENCIES)
        # A video's features are a mean over its clips, which only a linear model commutes with.
        narrow = [[a, b] for a, b in spans[::2] if b - a <= WIDEST_WAVED and kind == "image"]
        scale = torch.cat([x[0, :0], *(_scale(x[:, a:b]) for a, b in narrow)])
        return narrow, torch.randn(len(scale), FREQUENCIES) / scale[:, None]

    def _slopes(
        self, x: Tensor, widths: list[int], examples: Examples, rows: np.ndarray, target: int
    ) -> tuple[Tensor, Tensor]:
        """[features, folds + 1] and the [folds + 1] levels, for centred and scaled features."""
        few, labels = (Labels.of(examples, rows, target, n) for n in (TUNING_LABELS, MOST_LABELS))
        if not len(labels.y):
            return torch.zeros(x.shape[1], len(examples.folds) + 1), torch.zeros(
                len(examples.folds) + 1
            )
        blocks = x.split(widths, dim=1)
        kernels = torch.stack([block[few.at] @ block[few.at].T for block in blocks]).double()
        weights, log_noise = kernel_weights(kernels, few)
        kernel = sum(w * (b @ b.T).double() for w, b in zip(weights, blocks, strict=True))
        covariance = labels.covariance(kernel[labels.at][:, labels.at], log_noise)  # type: ignore[index]
        coefficients = torch.zeros(len(x), len(examples.folds) + 1, dtype=torch.float64)
        for number, fold in enumerate([*examples.folds, rows[:0]]):
            kept = torch.from_numpy(~np.isin(rows[labels.at.numpy()], fold))
            solved = torch.linalg.solve(covariance[kept][:, kept], labels.y[kept])
            coefficients[labels.at[kept], number] = solved
        slopes = [w * b.T.double() @ coefficients for w, b in zip(weights, blocks, strict=True)]
        return torch.cat(slopes).float(), coefficients.sum(0).float()

    @torch.no_grad()
    def cross_fit(self, examples: Examples, place: Place) -> Fit:
        devices.seed_torch(self.seed, place.device)
        features, widths = self._features(place)
        rows = np.random.default_rng(self.seed).permutation(examples.labeled)[:MOST_LABELS]
        known = place.scorer.shared(features, examples.source, rows)
        spans, frequencies = self._waves(known, widths, examples, rows)
        x = Kernel(spans=spans, frequencies=frequencies).expand(known)
        scales = [_scale(block) for block in known.split(widths, dim=1)]
        scale = torch.cat([*scales, torch.full((x.shape[1] - sum(widths),), FREQUENCIES**0.5)])
        center, widths = x.mean(0), widths + [2 * FREQUENCIES] * len(spans)
        x.sub_(center).div_(scale)
        targets = range(examples.targets.shape[1])
        fitted = zip(*(self._slopes(x, widths, examples, rows, t) for t in targets), strict=True)
        slopes, level = (torch.stack(part, dim=-1) for part in fitted)
        slopes /= scale[:, None, None]
        level -= torch.tensordot(center, slopes, 1)
        del x
        parts = {"spans": spans, "frequencies": frequencies, "slopes": slopes, "level": level}
        kernel = Kernel({"features": features}, **parts)
        # The labelled rows' features are at hand, and are not made twice.
        seen = torch.cat([kernel.by_fold(part) for part in known.split(256)], dim=1)
        return self._opinions(kernel.to(place.device), seen, rows, examples, place)

    def _opinions(
        self, kernel: Kernel, seen: Tensor, rows: np.ndarray, examples: Examples, place: Place
    ) -> Fit:
        judged, features = examples.judged, kernel.members["features"]
        others = np.setdiff1d(judged, rows)
        unseen = place.scorer.shared(lambda x: kernel.by_fold(features(x)), examples.source, others)
        means, at = torch.cat([seen, unseen], dim=1), np.zeros(len(examples.units), int)
        at[np.concatenate([rows, others])] = np.arange(means.shape[1])
        sizes = [len(part) for part in (*examples.folds, examples.selection)]
        held_out = means[torch.repeat_interleave(torch.tensor(sizes)), torch.from_numpy(at[judged])]
        return Fit(kernel, opinion(held_out))
