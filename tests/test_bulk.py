"""Pseudo-labels made in bulk, and the linear probe that has a share in them."""

import os
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CPU, FILES, flags, same_weights, write_images
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from ucvme import defaults, fit, load
from ucvme.errors import Interrupted
from ucvme.job import Job
from ucvme.methods.base import Batch
from ucvme.models.images import small_cnn, timm_encoder
from ucvme.ridge import best_ridge
from ucvme.training.bulk import BulkLabeler, best_blend
from ucvme.training.linear_probe import GridFeatures, LinearProbe
from ucvme.training.step import Stepper, lr_factor

BULK = FILES | {"pseudo_labels": "bulk", "steps": 8, "ramp": 0.5, "validations": 1}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """40 labelled, 40 unlabelled and 40 validation rows. `truth` has every brightness."""
    folder = tmp_path_factory.mktemp("pictures")
    frame = pd.DataFrame(write_images(folder, 120))
    frame["path"], frame["truth"] = f"{folder}/" + frame["path"], frame["y"]
    frame["split"] = np.repeat(["train", "train", "val"], 40)
    frame.loc[40:79, "y"] = np.nan
    return frame


@pytest.fixture
def made(monkeypatch):
    """Each run's pseudo-labels for the unlabelled pictures, in the networks' units."""
    runs, label = [], BulkLabeler.__call__

    def recording(self):
        assert label(self)
        runs.append(self.method.bulk_labels[0, 40:80, 0].cpu().clone())
        return True

    monkeypatch.setattr(BulkLabeler, "__call__", recording)
    return runs


def stop_at(stop, monkeypatch):
    real_step = Stepper.__call__

    def stopping_step(self, step, *batches):
        if step == stop:
            os.kill(os.getpid(), signal.SIGTERM)
        return real_step(self, step, *batches)

    monkeypatch.setattr(Stepper, "__call__", stopping_step)


def probe_on(x, y, median, weight=None):
    weight = torch.ones(len(x), 1) if weight is None else weight
    rows = Batch({"weak": x}, torch.arange(len(x)), y.nan_to_num(), ~y.isnan(), weight)
    return LinearProbe(lambda features: [features], [rows], median)


def test_the_ridge_has_the_least_error_of_refitting_without_each_row():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(25, 12))
    y, kernel = x[:, 0] + rng.normal(size=25), x @ x.T / 12
    refits = [
        y - cross_val_predict(KernelRidge(ridge, kernel="precomputed"), kernel, y, cv=LeaveOneOut())
        for ridge in np.logspace(-4, 1, 11)
    ]
    found = best_ridge(torch.tensor(kernel), torch.tensor(y))
    np.testing.assert_allclose(found.residuals, min(refits, key=np.linalg.norm), rtol=1e-6)


@pytest.mark.parametrize("median", [False, True])
def test_the_probe_gives_the_mean_or_the_median_of_skewed_labels(median):
    torch.manual_seed(0)
    x, y = torch.randn(600, 2), torch.empty(600, 1).exponential_()
    y = y - y.mean()
    expected = y.median() if median else y.mean()  # about 0.3 apart
    assert probe_on(x, y, median)(x).median().item() == pytest.approx(expected.item(), abs=0.05)


def test_the_probe_is_exact_on_noiseless_skewed_targets_with_gaps():
    torch.manual_seed(0)
    x = torch.empty(200, 3).exponential_()
    truth = x[:, :2] * torch.tensor([2.0, -1.0])
    y = truth.masked_fill(torch.rand(200, 2) < 0.3, torch.nan)
    torch.testing.assert_close(probe_on(x, y, median=True)(x), truth, atol=0.01, rtol=0)


def test_the_probe_weighs_rows_by_their_inverse_propensity():
    x, y = torch.zeros(200, 1), torch.tensor([[0.0], [1.0]]).repeat(100, 1)
    assert probe_on(x, y, False, weight=0.5 + y)(x[:1]).item() == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("encoder", ["cnn", "transformer"])
def test_the_probe_tells_left_from_right_unless_flips_are_harmless(encoder, mirrored):
    torch.manual_seed(0)
    parts = small_cnn(3) if encoder == "cnn" else timm_encoder("test_vit", 3, 64, False, None)
    describe, x = GridFeatures(parts, mirrored).eval(), torch.randn(2, 3, 64, 64)
    plain, flipped = (torch.cat(describe(view), dim=1) for view in (x, x.flip(-1)))
    assert plain.allclose(flipped, atol=1e-5) == mirrored


def test_each_target_takes_the_share_that_its_held_out_rows_favour():
    truth = np.array([[0.0, 0.0, 0.0], [0.0, 0.0, np.nan]])
    pair, probe = np.array([[1.0, 0.0, 3.0]] * 2), np.array([[-1.0, 2.0, -1.0]] * 2)
    shares, gain = best_blend(pair, probe, truth, np.ones(2))
    assert shares.tolist() == [0.5, 0, 0.75] and gain == 1
    assert best_blend(pair, pair * 0.9, truth, np.ones(2))[1] == pytest.approx(0.1)


def test_each_round_warms_up_and_anneals():
    config = defaults.resolve(BULK | {"steps": 300, "ramp": 2 / 3}, "image", 100, CPU)
    rates = [lr_factor(config, step) for step in (0, 100, 199, 200, 250, 299)]
    assert rates == pytest.approx([0.05, 0.5, 0, 0.1, 0.5, 0], abs=1e-3)


def test_the_probe_teaches_networks_that_have_learned_nothing(pictures, made):
    model = fit(pictures.drop(columns="truth"), target="y", lr=0, **BULK)
    scaling = model.record.scaling
    pseudo_labels = made[0].numpy() * scaling.scale + scaling.center
    assert np.abs(pseudo_labels - pictures.truth[40:80]).mean() < 4  # guessing gives 40


def test_the_first_round_is_the_controls_and_the_second_is_not(pictures, tmp_path):
    for weight in (0, 1):
        fit(pictures, target="y", out=tmp_path / f"{weight}", unlabeled_weight=weight, **BULK)
    control, ours = (pd.read_csv(tmp_path / f"{weight}/history.csv") for weight in (0, 1))
    ours = ours.head(2)
    assert list(ours.step) == [4, 8]
    assert list(ours.val_mae == control.val_mae) == [True, False]
    assert list(ours.unlabeled_regression.notna()) == [False, True]


def test_calibration_labels_change_no_weight(pictures, tmp_path):
    fit(pictures, target="y", out=tmp_path / "a", **BULK)
    held_out = pd.read_csv(tmp_path / "a/validation.csv").query("purpose == 'calibration'")
    spoiled = pictures.assign(y=pictures.y.mask(pictures.path.isin(held_out.name), -1000))
    assert (spoiled.y < 0).sum() == 20
    fit(spoiled, target="y", out=tmp_path / "b", **BULK)
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_a_round_that_fails_is_repeated_on_labels_alone(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(
        BulkLabeler, "__call__", lambda self: self.method.bulk_labels[0].fill_(3).all()
    )
    settings = BULK | {"target": "y", "steps": 60}
    misled = fit(pictures, out=tmp_path, unlabeled_weight=50, **settings).record.result
    control = fit(pictures, unlabeled_weight=0, **settings).record.result
    history = pd.read_csv(tmp_path / "history.csv", index_col="step")
    assert history.unlabeled_regression.notna().to_dict() == {30: False, 60: True, 90: False}
    assert misled["best_step"] == 90 and control["best_step"] == 60
    assert history.val_mae[90] < history.val_mae[30] < history.val_mae[60]


def test_a_round_that_helps_is_kept_and_reported_so(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(Job, "_validate", lambda _, __, ___, step: {"mae": 1 / step})
    fit(pictures, target="y", out=tmp_path, **BULK)
    assert list(pd.read_csv(tmp_path / "history.csv").step) == [4, 8]
    assert "those of step 8.</p>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("stop", [2, 3, 5, 7, 9])
def test_a_run_resumes_before_between_or_after_the_rounds(
    stop, pictures, tmp_path, ucvme, monkeypatch
):
    errors = {4: 2.0, 8: 3.0, 12: 1.0}  # so the second round is repeated
    monkeypatch.setattr(Job, "_validate", lambda _, __, ___, step: {"mae": errors[step]})
    pictures.to_csv(table := tmp_path / "table.csv", index=False)
    whole = fit(table, target="y", out=tmp_path / "whole", **BULK)
    stop_at(stop, monkeypatch)
    command = ["fit", table, "--out", tmp_path / "resumed", *flags("image", **BULK)]
    with pytest.raises(SystemExit, match="143"):
        ucvme(*command)
    ucvme(*command)
    assert whole.record.result["best_step"] == 12
    pd.testing.assert_frame_equal(whole.predict(table), load(tmp_path / "resumed").predict(table))


@pytest.mark.parametrize("reason", ["no selection rows", "a useless probe"])
def test_unproven_pseudo_labels_leave_the_controls_weights(reason, pictures, tmp_path, monkeypatch):
    settings = BULK | {"target": "y", "calibration_share": 0.5 if "probe" in reason else 1.0}
    fit(pictures, out=tmp_path / "control", unlabeled_weight=0, **settings)
    monkeypatch.setattr(LinearProbe, "__call__", lambda _, x: torch.full((len(x), 1), 100.0))
    stop_at(5, monkeypatch)
    with pytest.raises(Interrupted):
        fit(pictures, out=tmp_path / "ours", **settings)
    fit(pictures, out=tmp_path / "ours", **settings)
    assert same_weights(tmp_path / "control", tmp_path / "ours")
    assert "labels alone" in (tmp_path / "ours/report.html").read_text()


@pytest.mark.parametrize(("kind", "method"), [("table", "ucvme"), ("image", "mean_teacher")])
def test_other_inputs_and_methods_are_refused(kind, method, tables, tmp_path, refusal):
    settings = flags(kind, method=method, pseudo_labels="bulk")
    assert "UCVME on images" in refusal("fit", tables[kind], "--out", tmp_path, *settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "bulk"),
        ({"encoder": "resnet18.tv_in1k"}, "bulk"),
        ({"encoder": "small_cnn"}, "fast"),
        ({"pretrained": False}, "fast"),
        ({"method": "rankup"}, "fast"),
        ({"ramp": 0}, "fast"),
    ],
)
def test_bulk_is_the_default_only_where_a_probe_has_something_to_read(settings, expected):
    assert defaults.resolve(settings, "image", 1000, CPU).pseudo_labels == expected


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_makes_the_same_pseudo_labels_as_the_cpu(pictures, made):
    for device in ("cpu", "cuda"):
        fit(pictures, target="y", lr=0, device=device, **BULK)
    torch.testing.assert_close(*made, atol=0.05, rtol=0)
