"""Each learner by itself, on a matrix, against an independent computation."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from helpers import CPU
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from ucvme.datasets.examples import Examples, TargetScaling
from ucvme.datasets.source import InputSpec, Matrix
from ucvme.learners import frozen
from ucvme.learners.base import Fit, Place
from ucvme.learners.ensemble import Ensemble
from ucvme.learners.evidence import Labels
from ucvme.learners.folds import Folds, cross_fit
from ucvme.learners.frozen import Frozen
from ucvme.learners.large import first_good
from ucvme.learners.logged import Logged
from ucvme.learners.mixing import cross_mixed, fit_mix
from ucvme.learners.trees import MARGIN, Trees
from ucvme.predictors.base import Predictor, Workshop, opinion
from ucvme.predictors.blend import Blend
from ucvme.predictors.scoring import Scorer

FOLDS = 3


def examples_of(x, y, units=None):
    """Unit u is in fold u % FOLDS. The labels are taken as standardised already."""
    y, rows = y.reshape(len(x), -1), np.arange(len(x))
    units, has_label = rows if units is None else units, ~np.isnan(y).all(1)
    source = Matrix(InputSpec("table", x.shape[1:]), torch.tensor(x).float())
    scaling = TargetScaling([0.0] * y.shape[1], [1.0] * y.shape[1])
    folds = tuple(rows[has_label & (units % FOLDS == number)] for number in range(FOLDS))
    purposes = rows[has_label], rows[~has_label], rows[:0], folds
    return Examples(source, scaling, y, np.ones(len(x)), None, units, *purposes)


def place_for(examples, folder=None):
    return Place(Workshop(examples.source.spec), Scorer(CPU, "float32", 1), folder)


def fitted(learner, examples):
    return cross_fit(learner, examples, place_for(examples))


def means(predictor, x):
    return predictor(torch.tensor(x).float())[0].numpy()


def curved(rows, seed=0, columns=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)).astype(np.float32)
    return x, np.sin(2 * x[:, 0]) + x[:, 1] / 2 + rng.normal(0, 0.1, rows)


def in_row_order(fit, examples):
    return fit.held_out[0, np.argsort(examples.judged)].numpy()


class Plane(Predictor):
    def forward(self, x):
        return opinion(x @ self.slopes + self.level)


@dataclass
class LeastSquares:
    given: list = field(default_factory=list)

    def learn(self, examples, place):
        self.given.append(examples)
        rows = examples.labeled
        line = LinearRegression().fit(examples.source.read(rows), examples.targets[rows])
        slopes, level = (torch.tensor(part).float() for part in (line.coef_.T, line.intercept_))
        return Plane(slopes=slopes.contiguous(), level=level)


def test_the_kernel_models_held_out_predictions_are_kernel_ridge_without_that_fold(monkeypatch):
    x, y = curved(60)
    rng, tuned, tune = np.random.default_rng(1), [], frozen.kernel_weights
    weights, variance = rng.uniform(0.5, 2, 60), rng.uniform(0, 0.05, 60)
    examples = replace(examples_of(x, y), weights=weights, variance=variance[:, None])

    def noting(kernels, labels):
        tuned.append((kernels, labels, *tune(kernels, labels)))
        return tuned[-1][2:]

    monkeypatch.setattr(frozen, "kernel_weights", noting)
    fit = fitted(Frozen((), 0), examples)
    kernels, labels, gains, log_noise = tuned[-1]
    at = np.argsort(labels.y.numpy())[np.argsort(np.argsort(y))]
    kernel = 1 + np.tensordot(gains, kernels, 1)[at][:, at]
    trust = {"sample_weight": 1 / (log_noise.exp().item() / weights + variance)}
    ridge, split = KernelRidge(1, kernel="precomputed"), PredefinedSplit(np.arange(60) % FOLDS)
    expected = cross_val_predict(ridge, kernel, y, cv=split, params=trust)
    np.testing.assert_allclose(in_row_order(fit, examples)[:, 0], expected, atol=2e-3)
    whole = ridge.fit(kernel, y, **trust).predict(kernel)
    np.testing.assert_allclose(means(fit.predictor, x)[:, 0], whole, atol=2e-3)
    each = fit.predictor.each_fold(torch.tensor(x))[:, 0, :, 0].numpy()
    np.testing.assert_allclose(each[np.arange(60) % FOLDS, np.arange(60)], expected, atol=2e-3)
    np.testing.assert_allclose(each[-1], whole, atol=2e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_kernel_model_is_about_as_exact_as_scikit_learns_gaussian_process():
    (x, y), (new, truth) = curved(120, columns=5), curved(500, seed=1, columns=5)
    process = GaussianProcessRegressor(1 * Matern(np.ones(5), nu=2.5) + WhiteKernel()).fit(x, y)
    ours = means(fitted(Frozen((), 0), examples_of(x, y)).predictor, new)[:, 0]
    assert np.abs(ours - truth).mean() < 1.25 * np.abs(process.predict(new) - truth).mean()


def test_the_kernel_is_tuned_down_the_gradient_of_the_marginal_likelihood():
    x, y = curved(20)
    labels = Labels.of(examples_of(x, y), np.arange(20), 0, 20)
    rates, log_noise = (torch.tensor(v).double().requires_grad_() for v in ([1, 2, 0.5], -1.0))
    kernel = (torch.tensor(x) * rates) @ torch.tensor(x).double().T
    covariance = kernel + 1 + log_noise.exp() * torch.eye(20)
    exact = -torch.distributions.MultivariateNormal(0 * labels.y, covariance).log_prob(labels.y)
    ours, expected = (
        torch.autograd.grad(loss, (rates, log_noise), retain_graph=True)
        for loss in (labels.surprise(kernel, log_noise), exact)
    )
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


@pytest.fixture
def grown(monkeypatch):
    """The scikit-learn models that have been fitted."""
    models = []
    for kind in (ExtraTreesRegressor, GradientBoostingRegressor):
        monkeypatch.setattr(kind, "fit", lambda m, *a, f=kind.fit: models.append(m) or f(m, *a))
    return models


@pytest.mark.parametrize("boosted", [False, True])
def test_trees_as_arrays_predict_as_scikit_learn_does_for_targets_with_gaps(boosted, grown):
    x, y = curved(90)
    y = np.c_[y, x[:, 2] ** 2]
    y[:20, 0] = y[60:, 1] = np.nan
    examples, new = examples_of(x, y), np.r_[x, 3 * curved(200, seed=1)[0]]
    forest = Trees(boosted, 0).learn(examples, place_for(examples))
    expected = np.transpose([model.predict(new - MARGIN) for model in grown])
    np.testing.assert_allclose(means(forest, new), expected, atol=1e-5)
    assert (np.nanmean(np.abs(expected[:90] - y), 0) < 0.3 * np.nanstd(y, 0)).all()


def test_rounding_does_not_move_a_value_that_lies_midway_between_two_known_ones():
    known = np.arange(60)[:, None] % 6 / 7
    examples = examples_of(known, known**2)
    forest, midway = Trees(True, 0).learn(examples, place_for(examples)), known[:5] + 1 / 14
    np.testing.assert_array_equal(means(forest, midway - 1e-6), means(forest, midway + 1e-6))


def test_no_leaf_is_a_copy_of_a_label():
    examples = examples_of(*curved(90))
    forest = Trees(boosted=False, seed=0).learn(examples, place_for(examples))
    assert not np.isin(examples.targets.astype(np.float32), forest.value).any()


def test_a_line_through_the_logarithms_fits_an_exponential_exactly():
    (x, _), (new, _) = curved(60), curved(20, seed=1)
    center, scale = 30.0, 7.0

    def standardised(x):
        return (np.exp(2 + x[:, :1] - x[:, 1:2] / 2).astype(float) - center) / scale

    examples = replace(examples_of(x, standardised(x)), scaling=TargetScaling([center], [scale]))
    fit = fitted(Logged(LeastSquares()), examples)
    np.testing.assert_allclose(in_row_order(fit, examples), standardised(x), atol=1e-3)
    np.testing.assert_allclose(means(fit.predictor, new), standardised(new), atol=1e-3)
    assert means(fit.predictor, np.array([[1e4, 0, 0]])) < 1000 * standardised(x).max()


@pytest.mark.parametrize("least", [0.0, -5.0])
def test_a_skewed_target_that_reaches_zero_or_below_has_a_logarithm_too(least):
    x = curved(90)[0]
    y = least + (np.exp(x[:, 0]) - 0.5).clip(0).astype(float)
    examples = examples_of(x, y)
    errors = in_row_order(fitted(Logged(Trees(False, 0)), examples), examples)[:, 0] - y
    assert np.abs(errors).mean() < 0.3 * np.abs(y - np.median(y)).mean()


def test_folds_give_scikit_learns_cross_validated_predictions_and_then_use_every_label():
    x, y = curved(45)
    y[36:] = np.nan
    examples = examples_of(x, y)
    fit, line = fitted(LeastSquares(), examples), LinearRegression()
    split = PredefinedSplit(np.arange(36) % FOLDS)
    expected = cross_val_predict(line, x[:36], y[:36], cv=split)
    np.testing.assert_allclose(in_row_order(fit, examples)[:, 0], expected, atol=1e-5)
    kept = [rows for rows, _ in split.split()] + [np.arange(36)]
    pools = [line.fit(x[rows], y[rows]).predict(x[36:]) for rows in kept]
    np.testing.assert_allclose(means(fit.predictor, x[36:])[:, 0], pools[-1], atol=1e-5)
    mean = fitted(Folds(LeastSquares(), final=None), examples).predictor
    np.testing.assert_allclose(means(mean, x[36:])[:, 0], np.mean(pools[:-1], 0), atol=1e-5)
    each = mean.each_fold(torch.tensor(x[36:]))[:, 0, :, 0]
    np.testing.assert_allclose(each, [*pools[:-1], np.mean(pools[:-1], 0)], atol=1e-5)


def test_a_folds_model_gets_no_row_of_its_groups_and_only_its_own_teachers_labels():
    x, y = curved(60)
    y[1::2] = np.nan
    examples, learner = examples_of(x, y, units=np.arange(60) // 4), LeastSquares()
    taught = torch.arange(FOLDS + 1.0)[:, None, None, None].expand(-1, 2, 30, 1)
    fitted(learner, replace(examples, pool=examples.unlabeled, taught=taught))
    assert len(learner.given) == FOLDS + 1
    for number, given in enumerate(learner.given):
        others = np.flatnonzero(np.arange(60) // 4 % FOLDS != number)
        assert np.union1d(given.labeled, given.unlabeled).tolist() == others.tolist()
        assert (given.taught[-1] == number).all()


@pytest.mark.parametrize("keeps_folds", [False, True])
def test_finished_folds_are_read_back_and_not_trained_again(keeps_folds, tmp_path):
    x, y = curved(30)
    examples, learner = examples_of(x, y), LeastSquares()
    folds = Folds(learner, None if keeps_folds else LeastSquares())
    first, again = (folds.cross_fit(examples, place_for(examples, tmp_path)) for _ in range(2))
    assert len(learner.given) == FOLDS and again.held_out.equal(first.held_out)
    np.testing.assert_array_equal(means(again.predictor, x), means(first.predictor, x))


def evidence(guesses, labels, median=False):
    """Of members with [members, rows, targets] guesses and no variances."""
    opinions = torch.stack([opinion(torch.tensor(guess)) for guess in guesses])
    return opinions, labels, np.ones(len(labels)), np.arange(len(labels)), median


def mixed(*evidence):
    return Blend(None, **fit_mix(*evidence)).mix(evidence[0])[..., 0].numpy()


def test_each_targets_shares_follow_the_inverse_variances_and_leave_out_a_useless_member():
    rng = np.random.default_rng(0)
    labels, deviations = rng.normal(size=(1500, 2)), np.array([[0.2, 0.3], [0.3, 0.2], [5, 5]])
    guesses = labels + deviations[:, None] * rng.normal(size=(3, 1500, 2))
    shares = fit_mix(*evidence(guesses, labels))["shares"]
    np.testing.assert_allclose(shares, deviations**-2 / (deviations**-2).sum(0), atol=0.06)
    np.testing.assert_allclose(shares.sum(0), 1, atol=1e-6)
    assert not shares[2].any()


def test_a_blend_moves_to_the_median_of_two_ended_labels_only_if_asked():
    rng = np.random.default_rng(0)
    chance = rng.random((600, 1))
    labels = (rng.random((600, 1)) < chance).astype(float)
    mean, median = (mixed(*evidence([chance], labels, asked))[0] for asked in (False, True))
    np.testing.assert_allclose(mean, chance[:, 0], atol=1e-6)
    assert np.abs(median - (chance[:, 0] > 0.5)).mean() < 0.1  # the chance itself gives 0.25


def test_a_blends_deviation_grows_where_its_errors_do():
    rng = np.random.default_rng(0)
    level = np.sort(rng.uniform(0.1, 1, (600, 1)), 0)
    labels = level + 0.2 * level * rng.normal(size=(600, 1))
    deviation = np.sqrt(mixed(*evidence([level], labels))[1:].sum(0))
    assert deviation[-100:].mean() > 1.7 * deviation[:100].mean()  # in truth, five times


def test_a_groups_labels_have_no_say_in_the_mix_that_calibrates_on_it():
    rng = np.random.default_rng(0)
    labels, units = rng.normal(size=(120, 1)), np.arange(120) // 4
    opinions, _, weights, _, _ = evidence(labels + rng.normal(size=(3, 120, 1)), labels)
    spoiled = labels + 50 * (units == 7)[:, None]
    plain, moved = (cross_mixed(opinions, y, weights, units, True) for y in (labels, spoiled))
    assert plain[:, units == 7].equal(moved[:, units == 7])
    assert not plain[:, units == 8].equal(moved[:, units == 8])


def test_a_choice_among_equals_does_not_flatter_the_held_out_error():
    rng, reported, luckiest = np.random.default_rng(0), [], []
    examples = examples_of(np.zeros((20, 1)), np.zeros(20))
    for _ in range(200):
        guesses = torch.tensor(rng.normal(size=(8, 20, 1)))
        fit = first_good([Fit(Predictor(), opinion(guess)) for guess in guesses], examples)
        reported.append(fit.predictor.notes["mae"])
        luckiest.append(guesses.abs().mean(1).min())
        assert reported[-1] == pytest.approx(fit.held_out[0].abs().mean())
    assert np.mean(luckiest) < 0.65
    assert np.mean(reported) == pytest.approx((2 / np.pi) ** 0.5, abs=0.04)  # of a normal's size


def test_a_folds_labels_have_no_say_in_how_its_teachers_are_mixed():
    x, y = curved(90)
    y[75:] = np.nan
    examples = examples_of(x, y)
    members, place = (
        Ensemble({"trees": Trees(False, 0), "line": LeastSquares()}),
        place_for(examples),
    )
    fits = members.fit_members(examples, place)
    theirs = opinion(torch.tensor(x[75:, :2].T[..., None])).transpose(0, 1)
    spoiled = np.where(np.arange(90) % FOLDS == 0, x[:, 1], y)[:, None]
    plain, moved = (
        members.mix_each_fold(fits, theirs.expand(FOLDS + 1, -1, -1, -1, -1), each)
        for each in (examples, replace(examples, targets=spoiled))
    )
    assert [a.equal(b) for a, b in zip(plain, moved, strict=True)] == [True] + [False] * FOLDS


def test_an_ensemble_reports_each_members_error_and_keeps_only_those_with_a_share():
    x = curved(90)[0]
    y = x @ [1, -1, 0.5] + np.random.default_rng(1).normal(0, 0.05, 90)
    members = {"trees": Trees(False, 0), "line": LeastSquares()}
    blend = fitted(Ensemble(members), examples_of(x, y)).predictor
    split = PredefinedSplit(np.arange(90) % FOLDS)
    error = np.abs(cross_val_predict(LinearRegression(), x, y, cv=split) - y).mean()
    trees, line = blend.notes["members"]
    assert (line["mae"], line["share"], trees["share"]) == pytest.approx((error, 1, 0), abs=1e-5)
    assert list(blend.members) == ["line"]
