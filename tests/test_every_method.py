"""Every method, on every kind of data, through the real commands."""

import os
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, feature_frame, flags, same_weights, usable

from ucvme import fit, load
from ucvme.methods import all_methods, method_class
from ucvme.training.step import Stepper


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("ucvme.reporting.report.write_report", lambda *_: None)  # a second each


@pytest.mark.parametrize("kind", ["table", "image", "video"])
@pytest.mark.parametrize("method", all_methods())
def test_trains_resumes_saves_loads_and_predicts(
    method, kind, tables, tmp_path, ucvme, monkeypatch
):
    monkeypatch.setattr("ucvme.methods.ssdpkl.STEPS", 3)
    settings = usable(
        QUICK[kind] | {"method": method, "steps": 6, "validations": 2, "align": True}, kind
    )
    whole = fit(tables[kind], target="y", out=tmp_path / "whole", **settings)

    real_step, steps = Stepper.__call__, []

    def stopping_step(self, step, *batches):
        steps.append(step)
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return real_step(self, step, *batches)

    monkeypatch.setattr(Stepper, "__call__", stopping_step)
    command = ["fit", tables[kind], "--out", tmp_path / "resumed", *flags(kind, **settings)]
    with pytest.raises(SystemExit, match="143"):
        ucvme(*command)
    ucvme(*command)
    assert steps == [0, 1, 2, 3, 4, 5]
    assert same_weights(tmp_path / "whole", tmp_path / "resumed")

    ucvme("predict", tmp_path / "resumed", tables[kind], "--out", tmp_path / "p.csv")
    predicted, expected = pd.read_csv(tmp_path / "p.csv"), whole.predict(tables[kind])
    ours = ["prediction", "std", "aleatoric_std", "epistemic_std", "lower", "upper"]
    assert list(predicted.columns[-7:]) == [*ours, "unfamiliar"]
    np.testing.assert_allclose(predicted[ours], expected[ours], rtol=1e-6)
    assert ((predicted.lower < predicted.prediction) ^ predicted.unfamiliar).all()
    if method_class(method).has_variance:
        np.testing.assert_allclose(
            np.hypot(predicted.aleatoric_std, predicted.epistemic_std), predicted["std"]
        )
    else:
        assert predicted["std"].nunique() == 1 and predicted.aleatoric_std.isna().all()


@pytest.mark.parametrize("method", all_methods())
def test_learns_two_targets_with_gaps(method):
    frame = feature_frame(300).assign(z=lambda f: 2000 + 3000 * f.b)
    truth = frame.copy()
    frame.loc[100:, "y"] = frame.loc[:49, "z"] = frame.loc[150:, "z"] = np.nan
    model = fit(frame, target=["y", "z"], method=method, steps=80, batch=32, folds=0)
    scores = model.evaluate(truth[150:])["targets"]
    assert scores["y"]["r2"] > 0.8 and scores["z"]["r2"] > 0.8


@pytest.mark.parametrize("method", sorted(all_methods().keys() - {"supervised", "rndb", "median"}))
def test_unlabelled_rows_reach_the_weights(method, tables):
    # The same batches and random draws; only the unlabelled term's weight differs.
    settings = {"target": "y", "method": method, "steps": 30, "folds": 0, "calibration_share": 1.0}
    faint, full = (fit(tables["table"], unlabeled_weight=w, **settings) for w in (1e-30, 5.0))
    difference = (
        faint.predict(tables["table"]).prediction - full.predict(tables["table"]).prediction
    )
    assert difference.abs().max() > 1e-3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("kind", ["table", "image", "video"])
@pytest.mark.parametrize("method", all_methods())
def test_a_cuda_run_predicts_the_same_on_the_cpu(method, kind, tables, tmp_path):
    settings = usable(
        QUICK[kind] | {"method": method, "steps": 25, "precision": "bf16", "device": "cuda"}, kind
    )
    on_gpu = fit(tables[kind], target="y", out=tmp_path, **settings).predict(tables[kind])
    on_cpu = load(tmp_path, device="cpu").predict(tables[kind])
    np.testing.assert_allclose(on_gpu.prediction, on_cpu.prediction, rtol=0.02)
