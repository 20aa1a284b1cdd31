"""Each method's defining behaviour, against values worked out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import batch, build
from scipy import stats
from torch import nn

from ucvme.methods.ssdpkl import ParticleEmbedding, gaussian_process

T = torch.tensor


class Columns(nn.Module):
    """Stands in for a network: head i returns input column `picks[i]`."""

    def __init__(self, *picks):
        super().__init__()
        self.picks = list(picks)

    def forward(self, x, drop=None):
        return x.T[self.picks, :, None]


class Unchanged(nn.Module):
    def forward(self, x, drop=None):
        return x


def given(target=None, **views):
    views = {name: T(x, dtype=torch.float32) for name, x in views.items()}
    made = replace(batch(len(views["weak"])), views=views)
    return made if target is None else replace(made, target=T(target, dtype=torch.float32)[:, None])


def test_supervised_is_weighted_mse_over_the_labels():
    method = build("supervised")
    method.network = Columns(0)
    rows = given([0, 0, 0], weak=[[1], [2], [9]])
    rows = replace(rows, mask=T([[True], [True], [False]]), weight=T([[0.5], [1.5], [1]]))
    assert method(rows)["regression"] == pytest.approx((0.5 * 1 + 1.5 * 4) / 2)


@pytest.mark.parametrize("likelihood", ["gaussian", "damped"])
def test_ucvme_predicts_the_ensemble_mean_and_both_variances(likelihood):
    method = build("ucvme", inference="sampled", likelihood=likelihood)
    for network, outputs in zip(method.networks, [(1.0, 0.0), (3.0, 2.0)], strict=True):
        for head, value in zip(network.heads, outputs, strict=True):
            head.weight.data.zero_()
            head.bias.data.fill_(value)
    aleatoric = (1 + math.exp(2)) / 2 if likelihood == "gaussian" else 50 * (1 + math.exp(0.1))
    for predict in (method.predict, method.predict_quickly):
        assert [x.item() for x in predict(torch.zeros(1, 3))] == pytest.approx([2, aleatoric, 1])


@pytest.mark.parametrize(
    ("name", "consistent", "random"),
    [
        ("baseline", False, False),
        ("baseline+consistency", True, False),
        ("baseline+ensembling", False, True),
        ("ucvme", True, True),
    ],
)
def test_ablations(name, consistent, random):
    method, rows = build(name, dropout=0.05), batch()
    terms = method(rows) | method(rows, rows)
    assert ("consistency" in terms) == ("unlabeled_consistency" in terms) == consistent
    assert (method(rows)["regression"] != terms["regression"]) == random


def test_with_a_strong_view_only_labelled_rows_move_batchnorms_averages():
    method = build("ucvme", (3, 8, 8), encoder="small_cnn")
    rows, norm = batch(4, (3, 8, 8)), method.networks[0].encoder.stages[0][1]
    method(rows, rows)
    assert not norm.running_mean.any()
    method(rows)
    assert norm.running_mean.any()


def test_rndb_classifies_to_the_nearest_centre_and_predicts_the_expectation():
    method = build("rndb")
    method.centres[:] = torch.arange(10.0)
    method.heads.weight.data.zero_()
    method.heads.bias.data[:] = (torch.arange(1.0, 11) / 55).log().repeat(30)
    loss = method(given([2.4], weak=[[0, 0, 0]]))["cross_entropy"]
    assert loss.item() == pytest.approx(-30 * math.log(3 / 55))
    assert method.predict(torch.zeros(1, 3)).mean.item() == pytest.approx(330 / 55)


def test_mean_teacher_follows_the_student_and_judges_another_view():
    method = build("mean_teacher", momentum=0.75)
    teacher, student = method.teacher.network.heads[0].bias, method.network.heads[0].bias
    teacher.data.fill_(0), student.data.fill_(4)
    method.after_step(100)
    assert teacher.item() == 1
    method.network = method.teacher.network = Columns(0)
    assert method(batch(), given(weak=[[1], [2]], teacher=[[2], [5]]))["teacher"] == (1 + 9) / 2


def test_temporal_ensembling_corrects_each_row_by_its_own_visits():
    method = build("temporal_ensembling", momentum=0.5)
    method.network = Columns(0)
    assert method(batch(), given(weak=[[2]]))["ensemble"] == 0
    assert method(batch(), given(weak=[[8], [5]]))["ensemble"] == 36  # row 1 has no target yet
    targets, seen = method.ensemble.read(torch.arange(3))
    assert targets[:2, 0].tolist() == pytest.approx([(0.25 * 2 + 0.5 * 8) / 0.75, 5])
    assert seen.tolist() == [True, True, False]


def test_pseudo_label_gates_and_weights_by_the_teachers_variance():
    method = build("pseudo_label", confidence_threshold=0.4)
    method.network = method.teacher.network = Columns(0, 1)
    teacher = [[1, 2 * math.log(std)] for std in (1, 1, 1, 2, 10)]  # confidence 1, 1, 1, ½, 1/10
    loss = method(batch(), given(weak=teacher, strong=[[0, 0]] * 5))["pseudo_label"]
    assert loss.item() == pytest.approx(-stats.norm.logpdf(1) * 3.5 / 5)


def test_coreg_trains_each_network_on_the_other_detached():
    method = build("coreg")
    method.networks = nn.ModuleList([Columns(0), Columns(1)])
    rows = given(weak=[[1, 4]])
    x = rows.views["weak"].requires_grad_()
    loss = method(batch(), rows)["co_training"]
    loss.backward()
    assert loss == 18 and x.grad.tolist() == [[-6, 6]]
    assert method.predict(x).mean == 2.5


def test_tnnr_sums_loops_and_predicts_from_anchors():
    method = build("tnnr")
    method.encoder, method.head = Unchanged(), nn.Linear(2, 1, bias=False)
    method.head.weight.data[:] = T([2.0, -1])  # F(a, b) = 2a − b, so a loop sums to a + b + c
    labeled = given([10, 20], weak=[[0], [1]])
    terms = method(labeled, given(weak=[[1], [2], [3]]))
    assert terms["loop"] == 36
    assert terms["mixed_loop"].item() == pytest.approx((4**2 + 4**2 + 5**2) / 3)
    assert method(labeled)["pairs"] == ((-1 + 10) ** 2 + (2 - 10) ** 2) / 2
    method.anchor_features = torch.zeros(1, 5, 1)
    method.before_scoring([labeled])  # anchors 0, 1, 0, 1, 0
    assert method.predict(T([[2.0]])).mean.item() == pytest.approx(14 + 1.5 * (2 - 0.4))


def test_ssdpkl_process_matches_a_dense_solve():
    rng = np.random.default_rng(0)
    phi, y, new = rng.normal(size=(9, 4)), rng.normal(size=9), rng.normal(size=(5, 4))
    weights, nll, variance = gaussian_process(T(phi), T(y), T(new))
    covariance, cross = phi @ phi.T + np.eye(9), new @ phi.T
    np.testing.assert_allclose(new @ weights.numpy(), cross @ np.linalg.solve(covariance, y))
    np.testing.assert_allclose(
        variance, np.diag(new @ new.T - cross @ np.linalg.solve(covariance, cross.T))
    )
    assert nll.item() == pytest.approx(-stats.multivariate_normal.logpdf(y, cov=covariance))


def test_ssdpkl_smooths_gradients_over_particles():
    embedding = ParticleEmbedding(3)
    for parameter in embedding.parameters():
        parameter.data.zero_()
        parameter.grad = torch.zeros_like(parameter)
    bias = embedding.biases[0]
    bias.data[:, 0, 0], bias.grad[0, 0, 0] = torch.arange(10.0), 1
    embedding.smooth_gradients()  # the median of the 45 squared distances is 9
    np.testing.assert_allclose(bias.grad[:, 0, 0], 10 ** (-(np.arange(10) ** 2) / 9), atol=1e-6)


def test_rankup_ranks_labels_and_confident_pairs():
    method = build("rankup")
    method.network = Columns(0, 1)
    terms = method(given([1, 0], weak=[[0, 2], [0, 0]]))
    assert terms["regression"] == 0.5
    assert terms["ranking"].item() == pytest.approx(
        0.2 * (math.log(2) + math.log1p(math.exp(-2))) / 2
    )
    # Only rows 0 and 2 are far enough apart, and the strong view has them the wrong way round.
    rows = given(weak=[[0, 4], [0, 2], [0, 0]], strong=[[0, 0], [0, 0], [0, 1]])
    assert method(batch(), rows)["unlabeled_ranking"].item() == pytest.approx(
        0.2 * 2 * math.log1p(math.e) / 9
    )


def test_rankup_aligns_to_the_labels_quantiles():
    method = build("rankup", align=True, steps=10)
    method.network = Columns(0, 0)
    method(replace(given([10, 30], weak=[[0], [0]]), index=T([8, 9])))
    rows = given(weak=[[5], [1], [2]], strong=[[0]] * 3)
    method(batch(), rows)
    method.after_step(32)
    assert method(batch(), rows)["alignment"].item() == pytest.approx((25 + 9 + 18) / 3)
