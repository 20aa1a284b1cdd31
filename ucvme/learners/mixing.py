"""Fitting a blend to its members' held-out predictions."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from ucvme.datasets.splits import deal
from ucvme.predictors.blend import Blend, signs_of

RESAMPLES, LEAST_SHARE = 20, 0.1  # a member with less is not worth its time at prediction
KNOTS, MEDIAN_REACH, SPREAD_REACH = 32, 0.06, 0.15  # reaches are in shares of the rows
LEAST_ROWS, LEAST_GAIN, GRADES, EVEN_SPREAD = 40, 0.03, 10, 0.3
LEAST_LEAD = 0.02  # of the held-out error: what a dear step or a dear member has to gain


def _shares(errors: np.ndarray, weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Of [rows, members] errors, the convex mix with the least square. Its mean over reweightings
    of the groups leans to equal shares where the rows cannot tell members apart."""
    rng, unit = np.random.default_rng(0), np.unique(units, return_inverse=True)[1]
    errors, shares = errors / max(errors.std(), 1e-12), np.zeros(errors.shape[1])
    size = np.abs(errors.mean(1))
    weights = weights / np.maximum(size, size.mean() + 1e-12)  # as Huber's loss: no row decides
    weights = weights / weights.mean()
    for _ in range(RESAMPLES):
        root = np.sqrt(weights * rng.exponential(size=len(unit))[unit] / len(unit))
        system = np.vstack([errors * root[:, None], np.ones(len(shares))])
        found = nnls(system, np.append(np.zeros(len(unit)), 1))[0]
        shares += found / found.sum() / RESAMPLES
    shares[shares < min(LEAST_SHARE, shares.max())] = 0
    return shares / shares.sum()


def _nearness(mean: np.ndarray, at: np.ndarray, reach: float) -> np.ndarray:
    """[at, rows], by rank, so that every neighbourhood holds as many rows."""
    ranks, wanted = (np.searchsorted(np.sort(mean), x) / len(mean) for x in (mean, at))
    return np.exp(-np.square((wanted[:, None] - ranks) / reach) / 2) + 1e-12


def _medians(labels: np.ndarray, nearness: np.ndarray) -> np.ndarray:
    order = np.argsort(labels)
    below = nearness[:, order].cumsum(1)
    return labels[order][(below >= below[:, -1:] / 2).argmax(1)]


def _link(
    mean: np.ndarray, labels: np.ndarray, weights: np.ndarray, knots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The labels' median at each knot, and at each row without that row. Graded or two-ended
    labels have a median far from their mean."""
    at_knots = np.sort(_medians(labels, _nearness(mean, knots, MEDIAN_REACH) * weights))
    others = _nearness(mean, mean, MEDIAN_REACH) * weights * (1 - np.eye(len(mean)))
    return at_knots, _medians(labels, others)


def _one_target(
    opinions: Tensor, labels: np.ndarray, weights: np.ndarray, units: np.ndarray, median: bool
) -> dict[str, np.ndarray]:
    shares = _shares(opinions[:, 0, :, 0].numpy().T - labels[:, None], weights, units)
    mean, *variances = signs_of(opinions, torch.tensor(shares)[:, None])[..., 0].numpy()
    knots = np.quantile(mean, np.linspace(0, 1, KNOTS))
    medians, linked = _link(mean, labels, weights, knots)
    errors, linked_errors = np.abs(labels - mean), np.abs(labels - linked)
    enough = len(labels) >= LEAST_ROWS
    # With few grades the median is far likelier to help, so it is the mean that must prove itself.
    needed = -LEAST_GAIN if len(np.unique(labels)) <= GRADES else LEAST_GAIN
    pull = median and enough and linked_errors @ weights < (1 - needed) * errors @ weights
    errors = linked_errors if pull else errors
    spreads, gains = np.full(KNOTS, errors.mean()), np.zeros(2)
    if enough:
        near = _nearness(mean, knots, SPREAD_REACH)
        local = np.sqrt(near @ errors**2 / near.sum(1))
        signs = [np.ones(len(mean)), np.interp(mean, knots, local), *np.sqrt(variances)]
        even, by_level, *own = (1 - EVEN_SPREAD) * nnls(np.transpose(signs), errors)[0]
        spreads, gains = EVEN_SPREAD * spreads + even + by_level * local, np.array(own)
    parts = {"shares": shares, "knots": knots, "medians": medians, "spreads": spreads}
    return parts | {"pull": np.array(float(pull)), "gains": gains}


def fit_mix(
    opinions: Tensor, labels: np.ndarray, weights: np.ndarray, units: np.ndarray, median: bool
) -> dict[str, Tensor]:
    """A `Blend`'s tensors, from [members, 3, rows, targets] opinions."""
    fits = []
    for target, y in enumerate(labels.T):
        # A target with no label here takes the members' mean as its label, and so an even mix.
        y = opinions[:, 0, :, target].mean(0).numpy() if np.isnan(y).all() else y
        has = ~np.isnan(y)
        own = opinions[:, :, torch.from_numpy(has), target, None].double()
        fits.append(_one_target(own, y[has], weights[has], units[has], median))
    stacked = {
        name: torch.tensor(np.stack([fit[name] for fit in fits])).float() for name in fits[0]
    }
    return stacked | {name: stacked[name].T.contiguous() for name in ("shares", "gains")}


def tenths(units: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Masks of each tenth of the groups, and of the rest. A lone group is its own rest."""
    parts = deal(units, 10)
    for part in np.unique(parts):
        inside = parts == part
        yield inside, inside if inside.all() else ~inside


def cross_mixed(
    opinions: Tensor, labels: np.ndarray, weights: np.ndarray, units: np.ndarray, median: bool
) -> Tensor:
    """Each row's opinion under a mix that was fitted to other groups, so that it may calibrate."""
    mixed = torch.empty_like(opinions[0])
    for inside, rest in tenths(units):
        fitted, own = (opinions[:, :, torch.from_numpy(rows)] for rows in (rest, inside))
        mix = fit_mix(fitted, labels[rest], weights[rest], units[rest], median)
        mixed[:, torch.from_numpy(inside)] = Blend(None, **mix).mix(own)
    return mixed
